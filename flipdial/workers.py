"""What runs on Ray's nodes. The driver imports this too, so torch is only imported once a worker needs it.

Workers read and write through the store alone. Work that is already there is skipped, so any task can be run again.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

import ray

from flipdial.errors import UserError
from flipdial.evaluation.job import EvaluationJob
from flipdial.files import read_own_json, write_json
from flipdial.settings import FeatureSettings
from flipdial.storage import Location, copy_folder, explaining_failures, keep_off_metadata, local_copy
from flipdial.training.job import TrainingJob

RESULT = "result"


class Board:
    """An actor where workers leave their latest news for the driver, which may be on another machine."""

    def __init__(self) -> None:
        self._news: dict[str, dict[str, Any]] = {}

    def post(self, topic: str, news: dict[str, Any]) -> None:
        self._news.setdefault(topic, {}).update(news)

    def read(self, topic: str) -> dict[str, Any]:
        return self._news.get(topic, {})


@dataclass(frozen=True)
class Desk:
    """What every worker of one stage is given.

    token: a file that the driver left in the stage's scratch folder. inputs: where the folders that it reads are.
    """

    board: Any
    token: Location
    threads: int
    inputs: dict[str, Location]

    @property
    def scratch(self) -> Location:
        return self.token.parent

    def post(self, **news: Any) -> None:
        ray.get(self.board.post.remote(self.token.name, news))

    def read(self) -> dict[str, Any]:
        return dict(ray.get(self.board.read.remote(self.token.name)))

    @contextmanager
    def working(self, worker: int) -> Iterator[dict[str, Any]]:
        """Gives local copies of the inputs. An error that trying again would not cure is posted."""
        if not ray.get_gpu_ids():  # Ray would leave it every GPU of the node, reserved by others or not
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import torch

        keep_off_metadata()
        torch.set_num_threads(self.threads)
        node = ray.get_runtime_context().get_node_id()[:8]
        self.post(**{f"place {worker}": f"node {node}" + "".join(f" GPU {gpu}" for gpu in ray.get_gpu_ids())})
        try:
            with explaining_failures(f"{self.scratch}, from {socket.gethostname()}"), ExitStack() as copies:
                if not self.token.exists():
                    raise UserError(
                        f"Ray's node {node} on {socket.gethostname()} cannot see {self.scratch}. "
                        "Give --store and --data as s3:// URIs, or as folders that every node has."
                    )
                yield {name: copies.enter_context(local_copy(folder)) for name, folder in self.inputs.items()}
        except UserError as error:
            self.post(error=str(error))
            raise

    @contextmanager
    def result(self) -> Iterator[Path]:
        """A local folder whose files end up in the scratch folder, for the driver to take."""
        if isinstance(folder := self.scratch / RESULT, Path):
            folder.mkdir(exist_ok=True)
            yield folder
        else:
            with TemporaryDirectory() as local:
                yield Path(local)
                copy_folder(Path(local), folder)


def survey() -> tuple[list[tuple[dict[str, float], int]], list[tuple[dict[str, float], int]]]:
    """Each kind of node's resources and number: those that are up, and the most that an autoscaler would start."""
    from ray._private.state import state

    config = state.get_cluster_config()
    groups = config.node_group_configs if config else []
    return (
        [(node["Resources"], 1) for node in ray.nodes() if node["Alive"]],
        [(dict(group.resources), group.max_count) for group in groups],
    )


def extract(
    desk: Desk, worker: int, shards: list[dict[str, Location]], folder: Location, settings: FeatureSettings
) -> None:
    """shards: each one's images, by their stamps."""
    with desk.working(worker):
        from flipdial.data.encoders import ImageEncoder
        from flipdial.data.shards import Shards
        from flipdial.models.saved import best_device

        encoder, kept, done = ImageEncoder(settings, best_device()), Shards(folder), 0
        for images in shards:
            if not kept.file_for(images).exists():
                kept.add(list(images), encoder(list(images.values())))
            desk.post(**{f"done {worker}": (done := done + len(images))})


def part_file(scratch: Location, dialogues: range) -> Location:
    return scratch / f"part-{dialogues.start}-{dialogues.stop}.json"


def evaluate(desk: Desk, worker: int, parts: list[range], job: EvaluationJob) -> None:
    done = 0.0

    def advance(dialogues: float) -> None:
        nonlocal done
        desk.post(**{f"done {worker}": (done := done + dialogues)})

    with desk.working(worker) as inputs:
        from flipdial.evaluation.evaluator import Evaluator

        model, features = inputs.pop("model"), inputs.pop("features", None)
        evaluator = Evaluator(replace(job, **inputs), model, features)
        for dialogues in parts:
            if read_own_json(file := part_file(desk.scratch, dialogues)):
                advance(len(dialogues))
            else:
                write_json(file, evaluator.measure(dialogues, advance), indent=None)


def call(desk: Desk, worker: int, function: str, settings: dict[str, Any]) -> None:
    """function: MODULE:NAME. It is given a folder for its result, a way to tell its progress, and its arguments."""
    with desk.working(worker) as inputs, desk.result() as out:
        resolve_name(function)(out, lambda done, total: desk.post(done=done / total), **settings, **inputs)


def fit(desk: Desk, job: TrainingJob, workers: int, resources: dict[str, int]) -> bool:
    """One attempt at a training under Ray Train. Returns whether it ended well; a worker's error is posted."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    with TemporaryDirectory() as unused:  # checkpoints go to the store, which checks that they are whole
        # Not TorchTrainer, which would open a port on every interface, and load torch in two more processes.
        trainer = DataParallelTrainer(
            partial(_train, desk, job),
            scaling_config=ScalingConfig(
                num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=desk.token.name,
                storage_path=unused,
                # The driver tries again itself, with as many workers as are left.
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            desk.post(failure=str(error))
            return False
    return True


def _train(desk: Desk, job: TrainingJob) -> None:
    from ray.train import get_context

    with desk.working(get_context().get_world_rank()) as inputs, desk.result() as out:
        from flipdial.training.worker import train_in_worker

        train_in_worker(replace(job, out=out, **inputs), desk.post)
