"""The work of the guessing games' stages."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from flipdial.aqm.results import GAMES, SCORES, game_table
from flipdial.evaluation.results import markdown_table
from flipdial.files import read_json, write_json
from flipdial.storage import Location, copy_folder
from tasks.step import Step
from tasks.store import result_files


def games(step: Step, files: dict[str, Location]) -> None:
    from flipdial.data.guesswhat import convert

    convert(step.out, files)


def fit(step: Step, function: str, **arguments: Any) -> None:
    """Make a small model, or data for one."""
    settings = _call(step, function, arguments)
    with step.services.tracker.run(step.name) as run:
        run.log_settings({"function": function, **settings})
        run.log_values(read_json(step.out / SCORES) if (step.out / SCORES).exists() else {})
        run.log_files(result_files(step.out), under="result")


def play(step: Step, function: str, **arguments: Any) -> None:
    settings = asdict(_call(step, function, arguments)["settings"])
    played = read_json(step.out / GAMES)
    for row in played["rows"]:
        with step.services.tracker.run(
            " ".join([step.label, row["questioner"], row["answer_model"], row["questions"]])
        ) as run:
            run.log_settings(settings)
            percentiles = [
                {"epoch": turn, "play/percentile": value} for turn, value in enumerate(row.get("percentile", []))
            ]
            run.log_curves(
                [*percentiles, *({"epoch": turn, "play/accuracy": x} for turn, x in enumerate(row["accuracy"], 1))]
            )
        row["run_id"] = run.id
    write_json(step.out / GAMES, played)


def report(step: Step, game: str, played: Path, images: Location | None = None) -> None:
    from flipdial.aqm.report import write_report

    rows = read_json(played / GAMES)["rows"]
    write_json(step.out / "results.json", rows)
    write_report(game, played, images, step.out / "report.html")
    step.announce(markdown_table(game_table(rows)), f"flipdial-{game}")


def _call(step: Step, function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Run a function of the library on Ray. Returns those of its arguments that are settings."""
    folders = {name: folder for name, folder in arguments.items() if isinstance(folder, Path)}
    settings = {name: value for name, value in arguments.items() if name not in folders}
    copy_folder(step.cluster.call(step, function, settings, step.for_workers(**folders)), step.out)
    return settings
