"""Filling a run's own folder from the store."""

import filecmp
import os
import shutil
from pathlib import Path

from flipdial.evaluation.results import Row, collect_rows
from flipdial.files import replacing, write_json
from flows.plan import Plan
from tasks.store import is_finished, result_files


def publish(plan: Plan, out: Path) -> list[Row]:
    """Copy out what the plan has finished. Returns the results, if every model has been evaluated."""
    models = {name: folder for name, folder in plan.of_kind("train").items() if is_finished(folder)}
    for name, folder in models.items():
        for file in result_files(folder):
            _copy(file, out / "models" / name / file.name)

    evaluations, (report,) = plan.of_kind("evaluate"), plan.of_kind("report").values()
    rows = collect_rows(evaluations) if all(map(is_finished, evaluations.values())) else []
    if rows:
        write_json(out / "results.json", rows)
    elif models:  # an earlier command's results would pass for these models'
        (out / "results.json").unlink(missing_ok=True)
    if is_finished(report):
        _copy(report / "report.html", out / "report.html")
    elif models:
        (out / "report.html").unlink(missing_ok=True)
    return rows


def link_latest(workspace: Path, out: Path) -> None:
    with replacing(workspace / "latest") as link:
        link.symlink_to(os.path.relpath(out, workspace) if out.is_relative_to(workspace) else out)


def _copy(source: Path, target: Path) -> None:
    if not (target.exists() and filecmp.cmp(source, target)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            shutil.copy2(source, draft)
