"""Filling a run's own folder from the store."""

import filecmp
import os
from pathlib import Path

from flipdial.evaluation.results import Row, collect_rows
from flipdial.files import read_json, write_json
from flipdial.storage import Location, copy_file, remove, replacing
from flows.plan import Plan
from tasks.store import Store, is_finished, result_files


def publish(plan: Plan, store: Store, out: Location) -> list[Row]:
    """Copy out what the plan has finished. Returns the results, if every model has been evaluated."""
    models = _publish_models(plan, store, out)
    evaluations, (report,) = plan.of_kind("evaluate"), plan.of_kind("report").values()
    evaluated = all(map(is_finished, evaluations.values()))
    rows = collect_rows({name: store.local(folder) for name, folder in evaluations.items()}) if evaluated else []
    if rows:
        write_json(out / "results.json", rows)
    elif models:  # an earlier command's results would pass for these models'
        remove(out / "results.json")
    if is_finished(report):
        _copy(store.local(report) / "report.html", out / "report.html")
    elif models:
        remove(out / "report.html")
    return rows


def publish_game(plan: Plan, store: Store, out: Location) -> list[Row]:
    _publish_models(plan, store, out)
    (report,) = map(store.local, plan.of_kind("report").values())
    for file in result_files(report):
        _copy(file, out / file.name)
    return list(read_json(report / "results.json"))


def link_latest(workspace: Path, out: Path) -> None:
    with replacing(workspace / "latest") as link:
        link.symlink_to(os.path.relpath(out, workspace) if out.is_relative_to(workspace) else out)


def _publish_models(plan: Plan, store: Store, out: Location) -> list[str]:
    models = {name: folder for name, folder in plan.of_kind("train").items() if is_finished(folder)}
    for name, folder in models.items():
        for file in result_files(store.local(folder)):
            _copy(file, out / "models" / name / file.name)
    return list(models)


def _copy(source: Path, target: Location) -> None:
    if not (isinstance(target, Path) and target.exists() and filecmp.cmp(source, target)):
        copy_file(source, target)
