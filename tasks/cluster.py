"""The connection to Ray, and how its CPUs and GPUs are shared out."""

import logging
import os
import secrets
import shutil
import site
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from flipdial.errors import UserError
from flipdial.evaluation.job import EvaluationJob
from flipdial.settings import FeatureSettings
from flipdial.training.job import TrainingJob
from tasks import processes

CPU_SHARD, GPU_SHARD = 64, 1024
RESTARTS = 2

Listener = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Shares:
    """`slots` models run side by side, each on workers that have `cpus` CPUs and `gpus` GPUs apiece."""

    slots: int
    cpus: int
    gpus: int

    @classmethod
    def of(cls, cpus: int, gpus: int, models: int, workers: int) -> "Shares":
        devices, kind = (min(gpus, cpus), "GPUs") if gpus else (cpus, "CPUs")
        if workers > devices:
            raise UserError(f"--workers {workers} needs {workers} {kind}, but Ray has {devices}.")
        slots = max(1, min(models, devices // workers))
        return cls(slots, cpus // (slots * workers), min(gpus, 1))


class Cluster:
    """Made before Ray is started, which happens once, and only if a stage needs it."""

    def __init__(self, address: str | None, workers: int) -> None:
        self.address, self.workers = address, workers
        self._home: Path | None = None
        self._not_rays = processes.descendants()

    def start(self, models: int) -> None:
        import ray

        from flipdial.workers import Board

        self._not_rays = processes.descendants()
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if self.address:
            ray.init(self.address, **options)
        else:
            os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # one process less for each training
            with self._own_home() as home:
                ray.init("local", include_dashboard=False, _temp_dir=str(home), **options)
        resources = ray.cluster_resources()
        self._cpus, self._gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        self._shares = Shares.of(self._cpus, self._gpus, models, self.workers)
        self._slots = threading.Semaphore(self._shares.slots)
        self._board = ray.remote(num_cpus=0)(Board).remote()

    @contextmanager
    def _own_home(self) -> Iterator[Path]:
        """A head node asks the cloud providers' metadata addresses where it is, unless its home holds this file."""
        self._home = Path(tempfile.mkdtemp(prefix="flipdial-", dir="/tmp"))  # short, for the paths of Ray's sockets
        (self._home / "ray_bootstrap_config.yaml").write_text("{}\n")
        token = self._home / ".ray" / "auth_token"  # Ray would announce one that it made itself
        token.parent.mkdir(mode=0o700)
        token.touch(mode=0o600)
        token.write_text(secrets.token_hex(32))
        home = os.environ.get("HOME", str(Path.home()))
        # Workers keep the new home, and must still find the user's downloads and packages.
        os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", f"{home}/.cache"), "huggingface")))
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ["HOME"] = str(self._home)
        try:
            yield self._home
        finally:
            os.environ["HOME"] = home

    def stop(self) -> None:
        import ray

        # Listed first: a worker that outlives its node is no longer a descendant.
        started = [process for process in processes.descendants() if process not in self._not_rays]
        ray.shutdown()
        processes.end(started)

    def remove_files(self) -> None:
        if self._home:
            shutil.rmtree(self._home, ignore_errors=True)

    def extract(self, images: list[Path], settings: FeatureSettings) -> Iterator[np.ndarray]:
        """The images' features, a shard at a time and in order, from one extractor for each GPU or else each CPU."""
        import ray
        from ray.util import ActorPool

        from flipdial.workers import Extractor

        size = GPU_SHARD if self._gpus else CPU_SHARD
        shards = [images[start : start + size] for start in range(0, len(images), size)]
        count = min(self._gpus or self._cpus, self._cpus, len(shards))
        cpus = self._cpus // count
        extractor = ray.remote(num_cpus=cpus, num_gpus=self._shares.gpus)(Extractor)
        actors = [extractor.remote(settings, cpus) for _ in range(count)]
        try:
            with _users_errors():
                yield from ActorPool(actors).map(lambda actor, shard: actor.extract.remote(shard), shards)
        finally:
            for actor in actors:
                ray.kill(actor)

    def train(self, job: TrainingJob, checkpoints: Path, listener: Listener) -> None:
        """Resumes from whatever is in `checkpoints`."""
        from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from flipdial import workers

        shares, channel = self._shares, workers.Channel(self._board, uuid4().hex)
        resources = {"CPU": shares.cpus} | ({"GPU": 1} if shares.gpus else {})
        # Not TorchTrainer, which would open a port on every interface, and load torch in two more processes.
        trainer = DataParallelTrainer(
            partial(workers.train, job, shares.cpus, channel),
            scaling_config=ScalingConfig(
                num_workers=self.workers, use_gpu=bool(shares.gpus), resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=checkpoints.name,
                storage_path=str(checkpoints.parent),
                checkpoint_config=CheckpointConfig(num_to_keep=2),
                failure_config=FailureConfig(max_failures=RESTARTS),
            ),
        )
        with ThreadPoolExecutor(1) as thread:
            _follow(thread.submit(trainer.fit), channel.read, listener)

    def evaluate(self, job: EvaluationJob, model: Path, features: Path | None, listener: Listener) -> None:
        import ray

        from flipdial import workers

        channel, cpus = (
            workers.Channel(self._board, uuid4().hex),
            self._shares.cpus * (1 if self._gpus else self.workers),
        )
        task = ray.remote(num_cpus=cpus, num_gpus=self._shares.gpus)(workers.evaluate)
        with _users_errors():
            _follow(task.remote(job, model, features, cpus, channel).future(), channel.read, listener)

    def slot(self) -> threading.Semaphore:
        """Held while a model trains or is evaluated, so that the others wait here and not in Ray, which times out."""
        return self._slots


def _follow(work: Future[Any], read: Callable[[], dict[str, Any]], listener: Listener) -> None:
    finished = False
    while not finished:
        finished = bool(wait([work], timeout=0.5).done)
        if news := read():
            listener(news)
    work.result()
    if "error" in news:
        raise UserError(news["error"])


@contextmanager
def _users_errors() -> Iterator[None]:
    """Unwrap a worker's UserError from the traceback that Ray puts around it."""
    from ray.exceptions import RayTaskError

    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise
