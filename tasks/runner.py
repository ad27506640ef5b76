"""A stage as a Prefect task. The store decides what is cached: Prefect's cache cannot see files change."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from flipdial.storage import Location, explaining_failures
from tasks.locks import locked
from tasks.stage import Stage
from tasks.step import Services, Step
from tasks.store import is_finished


def as_task(stage: Stage, folder: Location, services: Services) -> Task[[dict[str, Location]], Location]:
    say = partial(services.terminal.status, stage.name)

    @task(name=stage.kind, task_run_name=lambda: stage.name, cache_policy=NO_CACHE, persist_result=False)
    def run(inputs: dict[str, Location]) -> Location:
        try:
            with explaining_failures(folder), locked(folder, lambda: say("waiting for another run's lock")) as confirm:
                if is_finished(folder):  # another run made it in the meantime
                    say("cached", "dim")
                else:
                    _work(stage, inputs, folder, confirm, services)
        except Exception:
            say("failed", "red")
            raise
        return folder

    return run


def _work(
    stage: Stage, inputs: dict[str, Location], folder: Location, confirm: Callable[[], None], services: Services
) -> None:
    store, cluster = services.store, services.cluster
    with cluster.slot if cluster and stage.needs_slot else nullcontext():
        started = time.monotonic()
        if stage.on_ray:  # its workers take a while to report
            services.terminal.status(stage.name, "started", "dim")
        local = {name: store.local(each) for name, each in inputs.items()}
        with store.writing(folder, confirm) as out:
            step = Step(stage.name, stage.label, folder, out, services)
            resolve_name(f"tasks.{stage.task}")(step, **stage.settings, **stage.context, **local)
    step.say(f"done in {time.monotonic() - started:.0f} s", "green")
