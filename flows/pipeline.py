"""The Prefect flow: the plan's stages as tasks, each starting once its inputs are there."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, cast
from uuid import UUID

import httpx
from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.futures import PrefectConcurrentFuture
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.states import Cancelled
from prefect.task_runners import ThreadPoolTaskRunner

from flipdial.errors import UserError
from flipdial.storage import Location
from flows.plan import Plan
from tasks.runner import as_task
from tasks.stage import Stage
from tasks.step import Services

MODEL_STAGES = ("train", "evaluate", "report", "relabel", "fit", "play")
RECORDING_SECONDS = 10


class Pipeline:
    def __init__(self, name: str, plan: Plan, services: Services) -> None:
        self.name, self.plan, self.services = name, plan, services
        self.run_id: UUID | None = None
        self.futures: dict[Stage, PrefectConcurrentFuture[Location]] = {}

    def run(self, on_start: Callable[[], None]) -> None:
        threads = ThreadPoolTaskRunner[Any](max_workers=len(self.plan.to_run))

        @flow(name="flipdial", flow_run_name=lambda: self.name, task_runner=threads, persist_result=False)
        def flipdial() -> None:
            self.run_id = UUID(flow_run.id)
            on_start()
            # The text is checked before images take hours, and all the data before any training.
            self._finish([stage for stage in self.plan.to_run if stage.kind not in ("features", *MODEL_STAGES)])
            for stage in self.plan.to_run:
                if stage.kind == "features":
                    self._finish([stage])
            self._finish([stage for stage in self.plan.to_run if stage.kind in MODEL_STAGES])

        try:
            flipdial()
        except httpx.HTTPError as error:
            raise UserError(
                f"Prefect's server failed ({error!r}). Finished stages stay cached: run this again."
            ) from None
        finally:
            with suppress(httpx.HTTPError):
                self._await_records()

    def cancel(self) -> None:
        if self.run_id:
            with get_client(sync_client=True) as client:
                client.set_flow_run_state(self.run_id, Cancelled(message="Interrupted"), force=True)

    def _finish(self, stages: list[Stage]) -> None:
        """Run all that can run, so that it is cached, and then raise the first failure."""
        for stage in stages:
            # Prefect waits for the futures among these, and hands the task their results.
            inputs: dict[str, Any] = {
                name: self.futures.get(earlier, self.plan.folders[earlier]) for name, earlier in stage.inputs.items()
            }
            submitted = as_task(stage, self.plan.folders[stage], self.services).submit(inputs)
            self.futures[stage] = cast(PrefectConcurrentFuture[Location], submitted)
        for future in (self.futures[stage] for stage in stages):
            # In short waits, because a signal that lands on another thread is handled only when this one wakes.
            while wait([future.wrapped_future], timeout=0.5).not_done:
                pass
            future.wait()  # takes in its final state
        for stage in stages:
            self.futures[stage].result()

    def _await_records(self) -> None:
        """Prefect sends logs and records tasks in the background, and would lose them if the server stopped now."""
        APILogWorker.drain_all(RECORDING_SECONDS)
        EventsWorker.drain_all(RECORDING_SECONDS)
        if not self.run_id:
            return
        ended = sum(future.state.is_final() for future in self.futures.values())
        this_run, deadline = FlowRunFilter(id=FlowRunFilterId(any_=[self.run_id])), time.monotonic() + RECORDING_SECONDS
        with get_client(sync_client=True) as client:
            while time.monotonic() < deadline:
                records = client.read_task_runs(flow_run_filter=this_run)
                if sum(bool(record.state and record.state.is_final()) for record in records) >= min(ended, 200):
                    return
                time.sleep(0.1)
