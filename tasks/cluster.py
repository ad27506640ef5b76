"""Feature extraction, training and evaluation on Ray, carried through the loss of workers and nodes."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError

from flipdial import workers
from flipdial.errors import UserError
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.parts import Part
from flipdial.files import read_json, read_own_json
from flipdial.settings import FeatureSettings
from flipdial.storage import Location
from flipdial.training.job import TrainingJob
from tasks.capacity import Device, Nodes, Shares, places
from tasks.step import Step

RESTARTS = 3  # in a row, with no step gained
QUIET_SECONDS, EMPTY_SECONDS = 60, 120
# What must outlive the workers goes on the head, without which there is no cluster anyway.
ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}

Listener = Callable[[dict[str, Any]], None]


class Cluster:
    """Needs an open connection. models: how many could be at work at once."""

    def __init__(self, models: int, workers_each: int, device: Device, joined: bool) -> None:
        self.workers, self.joined = workers_each, joined
        self._board = ray.remote(**ON_HEAD)(workers.Board).remote()
        up, most = self._survey()
        self.shares = Shares.of(most, models, workers_each, device)
        self._up_at_start = places(up, 1, self.shares.gpus)
        # Held while a model trains or is evaluated, so that the others wait here and not in Ray, which times out.
        self.slot = threading.Semaphore(self.shares.slots)

    def extract(
        self, step: Step, pieces: list[dict[str, Location]], shards: Location, settings: FeatureSettings
    ) -> None:
        """Make a shard of each piece's images, given by their stamps: one extractor for each GPU, or else each CPU."""
        count = max(self._up_at_start, self.shares.slots * self.workers)
        self._spread(step, {}, count, pieces, workers.extract, shards, settings)

    def evaluate(self, step: Step, job: EvaluationJob, inputs: dict[str, Location], parts: list[range]) -> list[Part]:
        missing = [part for part in parts if not read_own_json(workers.part_file(step.scratch, part))]
        if len(missing) < len(parts):
            step.say(f"resumed with {len(parts) - len(missing)} of {len(parts)} parts done")
        count = self.workers * (1 if self.shares.gpus else self.shares.cpus)
        self._spread(step, inputs, count, missing, workers.evaluate, job)
        return [read_json(workers.part_file(step.scratch, part)) for part in parts]

    def train(self, step: Step, job: TrainingJob, inputs: dict[str, Location], listener: Listener) -> Location:
        """Carries on from the last checkpoint, with fewer workers if nodes are gone. Returns the model's folder."""
        job, furthest, failures = replace(job, shares=self.workers), 0, 0
        while True:
            desk = self._desk(step, inputs, self.shares.cpus)
            count = self._wait_for_room(step)
            attempt = desk, job, count, self.shares.resources
            with ThreadPoolExecutor(1) as thread:
                # Ray Train's controller starts beside its caller, which must be on a node that will stay.
                on_head = ray.remote(**ON_HEAD)(workers.fit)
                work = on_head.remote(*attempt).future() if self.joined else thread.submit(workers.fit, *attempt)
                news = self._follow(step, desk, [work], count, listener)
            if work.result():
                return step.scratch / workers.RESULT
            failures = 1 if news.get("resumed", 0) > furthest else failures + 1
            furthest = max(furthest, news.get("resumed", 0))
            if failures > RESTARTS:
                raise UserError(f"{step.name} failed {failures} times in a row. The last time: {news['failure']}")
            step.say("lost a worker; going back to the last checkpoint", "yellow")

    def call(self, step: Step, function: str, settings: dict[str, Any], inputs: dict[str, Location]) -> Location:
        """Run one function of the library on one worker. Returns the folder that it filled."""
        desk = self._desk(step, inputs, self.shares.cpus)
        self._run(step, desk, workers.call, [(function, settings)], 1)
        return step.scratch / workers.RESULT

    def _spread(
        self,
        step: Step,
        inputs: dict[str, Location],
        count: int,
        pieces: Sequence[Any],
        function: Callable[..., None],
        *arguments: Any,
    ) -> None:
        """Deal the pieces out among tasks."""
        # One thread each on CPUs: it is the fastest, and rounding then does not depend on the cluster.
        desk = self._desk(step, inputs, self.shares.cpus if self.shares.gpus else 1)
        count = min(count, len(pieces))
        self._run(
            step,
            desk,
            function,
            [(pieces[worker::count], *arguments) for worker in range(count)],
            sum(map(len, pieces)),
        )

    def _run(
        self, step: Step, desk: workers.Desk, function: Callable[..., None], calls: list[tuple[Any, ...]], total: int
    ) -> None:
        """One task for each call. Ray runs a task again if its worker or its node dies."""
        task = ray.remote(num_cpus=desk.threads, num_gpus=self.shares.gpus, max_retries=RESTARTS)(function)
        tasks = [task.remote(desk, worker, *arguments) for worker, arguments in enumerate(calls)]

        def listen(news: dict[str, Any]) -> None:
            step.progress(min(total, sum(done for key, done in news.items() if key.startswith("done"))), total)

        try:
            self._follow(step, desk, [each.future() for each in tasks], len(tasks), listen)
        except BaseException:
            for each in tasks:
                ray.cancel(each, force=True)
            raise

    def _desk(self, step: Step, inputs: dict[str, Location], threads: int) -> workers.Desk:
        (token := step.scratch / uuid4().hex).write_bytes(b"")
        return workers.Desk(self._board, token, threads, inputs)

    def _follow(
        self, step: Step, desk: workers.Desk, work: list[Future[Any]], count: int, listener: Listener
    ) -> dict[str, Any]:
        """Pass on the workers' news until they end. Returns the last of it."""
        news: dict[str, Any] = {}
        heard = warned = time.monotonic()
        while True:
            ended, running = wait(work, timeout=0.5, return_when=FIRST_EXCEPTION)
            if (latest := desk.read()) != news:
                if self.joined and _places(latest) != _places(news) and len(_places(latest)) == count:
                    step.say(f"on {', '.join(_places(latest))}", "dim")
                news, heard = latest, time.monotonic()
                listener(news)
            failed = next((error for each in ended if (error := each.exception())), None)
            if failed or not running:
                break
            if time.monotonic() - max(heard, warned) > QUIET_SECONDS:
                warned, started = time.monotonic(), len(_places(news)) == count
                state = "no word from its workers" if started else "waiting for Ray to have room"
                step.services.terminal.remark(step.name, f"{state} for {warned - heard:.0f} s")
                self._require_workers(self._survey()[1], heard)
        if "error" in news:
            raise UserError(news["error"])
        if isinstance(failed, RayError) and not isinstance(failed, RayTaskError):
            raise UserError(f"{step.name}: its workers kept dying, which is often for lack of memory: {failed}")
        if failed:
            raise failed
        return news

    def _wait_for_room(self, step: Step) -> int:
        """How many workers to train on, once they can start. Asking for room is also what wakes an autoscaler."""
        since, announced = time.monotonic(), 0
        while True:
            self._require_workers(nodes := self._survey()[1], since)
            if count := self.shares.workers_left(nodes, self.workers):
                room = ray.util.placement_group([self.shares.resources] * count)
                free = room.wait(5 if time.monotonic() - since < QUIET_SECONDS else 30)
                ray.util.remove_placement_group(room)
                if free:
                    if count < self.workers:
                        step.say(f"room for {count} of {self.workers} workers, who share the same batches", "yellow")
                    return count
            else:
                time.sleep(2)
            if (waited := time.monotonic() - since) >= announced * QUIET_SECONDS:
                announced += 1
                step.say(f"waiting for Ray to have room for {waited:.0f} s")

    def _require_workers(self, nodes: Nodes, since: float) -> None:
        if not self.shares.workers_left(nodes, 1) and time.monotonic() - since > EMPTY_SECONDS:
            raise UserError("the cluster has lost all its worker nodes. Once it has some, the same command carries on.")

    def _survey(self) -> tuple[Nodes, Nodes]:
        """The nodes that are up, and the most that there can be."""
        up, most = ray.get(ray.remote(**ON_HEAD)(workers.survey).remote()) if self.joined else workers.survey()
        return up, most or up


def _places(news: dict[str, Any]) -> list[str]:
    return [news[key] for key in sorted(news) if key.startswith("place")]
