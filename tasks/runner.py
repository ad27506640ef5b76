"""A stage as a Prefect task. The store decides what is cached: Prefect's cache cannot see files change."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from tasks import stages
from tasks.cluster import Cluster
from tasks.stage import Stage
from tasks.store import is_finished, lock, writing
from tasks.terminal import Terminal
from tasks.tracking import Tracker


@dataclass(frozen=True)
class Services:
    cluster: Cluster
    tracker: Tracker
    terminal: Terminal


def as_task(stage: Stage, out: Path, services: Services) -> Task[[dict[str, Path]], Path]:
    @task(name=stage.kind, task_run_name=lambda: stage.name, cache_policy=NO_CACHE, persist_result=False)
    def run(inputs: dict[str, Path]) -> Path:
        with lock(out):
            if is_finished(out):  # another run made it in the meantime
                services.terminal.status(stage.name, "cached", "dim")
            else:
                _work(stage, inputs, out, services)
        return out

    return run


def _work(stage: Stage, inputs: dict[str, Path], out: Path, services: Services) -> None:
    step = stages.Step(stage.name, stage.label, out, services.cluster, services.tracker, services.terminal)
    with services.cluster.slot() if stage.on_ray and stage.kind != "features" else nullcontext():
        started = time.monotonic()
        if stage.on_ray:  # its workers take a while to report
            services.terminal.status(stage.name, "started", "dim")
        try:
            with writing(out):
                getattr(stages, stage.task)(step, **stage.settings, **stage.context, **inputs)
        except Exception:
            services.terminal.status(stage.name, "failed", "red")
            raise
    services.terminal.status(stage.name, f"done in {time.monotonic() - started:.0f} s", "green")
