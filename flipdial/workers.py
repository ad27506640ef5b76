"""What runs inside Ray's workers. The driver imports this too, so torch is only imported once a worker needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import ray

from flipdial.evaluation.job import EvaluationJob
from flipdial.settings import FeatureSettings
from flipdial.training.job import TrainingJob


class Board:
    """An actor where workers leave their latest news for the driver, which may be on another machine."""

    def __init__(self) -> None:
        self._news: dict[str, dict[str, Any]] = {}

    def post(self, topic: str, news: dict[str, Any]) -> None:
        self._news.setdefault(topic, {}).update(news)

    def read(self, topic: str) -> dict[str, Any]:
        return self._news.get(topic, {})


@dataclass(frozen=True)
class Channel:
    board: Any
    topic: str

    def post(self, **news: Any) -> None:
        ray.get(self.board.post.remote(self.topic, news))

    def read(self) -> dict[str, Any]:
        return dict(ray.get(self.board.read.remote(self.topic)))


def _use_threads(count: int) -> None:
    import torch

    torch.set_num_threads(count)


class Extractor:
    """An actor that keeps an image encoder loaded."""

    def __init__(self, settings: FeatureSettings, threads: int) -> None:
        self._settings, self._threads = settings, threads
        self._encoder: Callable[[list[Path]], np.ndarray] | None = None

    def extract(self, images: list[Path]) -> np.ndarray:
        # Loaded here, since an error in the constructor would reach the driver only as a dead actor.
        if self._encoder is None:
            from flipdial.data.encoders import ImageEncoder
            from flipdial.models.saved import best_device

            _use_threads(self._threads)
            self._encoder = ImageEncoder(self._settings, best_device())
        return self._encoder(images)


def train(job: TrainingJob, threads: int, channel: Channel) -> None:
    from flipdial.training.worker import train_in_worker

    _use_threads(threads)
    train_in_worker(job, channel.post)


def evaluate(job: EvaluationJob, model: Path, features: Path | None, threads: int, channel: Channel) -> None:
    from flipdial.evaluation.evaluator import Evaluator

    _use_threads(threads)
    Evaluator(job, model, features, lambda done, total: channel.post(done=done, total=total)).run()
