"""From a command's stages to a plan, its running, and the run's own folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from flipdial.evaluation.results import SUMMARY
from flipdial.files import read_json
from flipdial.storage import Location, absolute, explaining_failures, make_folder
from flows.plan import Plan, make_plan
from flows.publish import link_latest
from flows.request import Request
from tasks import environment
from tasks.fingerprints import FileFacts
from tasks.stage import Stage
from tasks.store import discard
from tasks.terminal import Terminal
from tasks.tracking import Tracker


class Done(NamedTuple):
    plan: Plan
    out: Location


@contextmanager
def carry_out(
    request: Request, stages: list[Stage], facts: FileFacts, purpose: str, heading: str, data: str | None = None
) -> Iterator[Done | None]:
    """Run what is not cached. The block then fills the run's folder. It is given None in a dry run.

    data: what to call the data, if not after --data.
    """
    workspace, terminal = request.home, Terminal()
    with explaining_failures(workspace.store.root):
        plan = make_plan(stages, workspace.store, request.only, request.force)
    if data is None:
        data = absolute(request.data).name if request.data else "scenes"
        heading += f", with {request.data or 'drawn scenes'}"
    out = absolute(request.out or workspace.path / f"{data}-{purpose}-{stages[-1].intent[:8]}".lstrip("-"))

    terminal.say(f"{heading}.", "bold")
    for stage in plan.cached:
        older = stage in plan.by_older_code
        terminal.status(
            stage.name, "cached, but made by older code" if older else "cached", "yellow" if older else "dim"
        )
        if stage.kind == "summary":
            terminal.list(read_json(plan.folders[stage] / SUMMARY))
    if request.dry_run:
        for stage in plan.to_run:
            terminal.status(stage.name, "would run")
        yield None
        return

    used = [*plan.folders.values(), *plan.shards(list(plan.folders))]
    with explaining_failures(out):
        make_folder(out)
        if not isinstance(out, Path):  # this makes the folder in S3, and shows now that it can be written to
            (out / ".flipdial").write_bytes(b"")
    with explaining_failures(workspace.store.root):
        workspace.path.mkdir(parents=True, exist_ok=True)
        workspace.store.create()
        workspace.claim(out, used, only=False)
        facts.save()
        for folder in [*(plan.folders[stage] for stage in plan.forced), *plan.shards(plan.forced)]:
            discard(folder)
    tracker = Tracker(
        workspace, {"data": data, "preset": purpose, "out": str(out)}, lambda text: terminal.say(text, "yellow")
    )
    if plan.to_run:
        from flows.execute import execute

        execute(out.name, plan, request, tracker, terminal)
    if tracker.has_unsent():
        environment.prepare(workspace.prefect, local_ray=False)
        tracker.send_unsent()

    with explaining_failures(out):
        yield Done(plan, out)
        workspace.claim(out, used, only=request.only is None)
    if isinstance(out, Path):
        link_latest(workspace.path, out)
    if written := [name for name in ("report.html", "results.json", "models") if (out / name).exists()]:
        terminal.say(f"In {out}: {', '.join(written)}")
