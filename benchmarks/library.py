"""Training, ranking and feature extraction, with random weights, on a GPU if there is one."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from benchmarks import inputs
from benchmarks.measuring import Line, apart
from flipdial.config import load_settings
from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.encoders import ImageEncoder
from flipdial.data.features import load_features
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.models.base import Sampling
from flipdial.models.saved import best_device
from flipdial.models.words import TiedWords
from flipdial.settings import FeatureSettings, SplitSettings
from flipdial.training import loop
from flipdial.training.job import TrainingJob

PAPERS_DIALOGUES, PAPERS_EPOCHS = 82_783, 150
DEFAULT_LENGTHS = ["model.length=0", "model.score_padding=false"]


def training(folder: Path) -> Iterator[Line]:
    """On a GPU, a whole epoch of the paper's size; on a CPU, a few steps."""
    on_gpu = torch.cuda.is_available()
    data = inputs.write_dialogues(folder / "data", PAPERS_DIALOGUES if on_gpu else 1002, 1)
    prepared = inputs.prepare(data, folder / "prepared", generated=True)
    forms = {"literal": [], "paper preset": [], "default lengths": DEFAULT_LENGTHS}
    forms |= {"default lengths, compiled": [*DEFAULT_LENGTHS, "train.compile=true"]} if on_gpu else {}
    for variant in ("a", "b", "bar10"):
        speeds = {}
        for form, settings in forms.items():
            steps = (50 if form == "literal" else None) if on_gpu else 5 if settings else 1
            speeds[form], peak = apart(_train, prepared, variant, "paper", settings, steps, form == "literal")
            hours = PAPERS_DIALOGUES * PAPERS_EPOCHS / speeds[form] / 3600
            figure = (
                f"{speeds[form]:.1f} dialogues/s, {speeds[form] / speeds['literal']:.1f}×, 150 epochs {hours:.2f} h"
            )
            yield f"{variant}, {form}", figure, peak
    speed, peak = apart(_train, prepared, "transformer", "small", ["model.image=false"], None if on_gpu else 30, False)
    yield "transformer, small preset", f"{speed:.1f} dialogues/s", peak


def ranking(folder: Path, data: Path | None) -> Iterator[Line]:
    """On a CPU with one thread, so that seconds are CPU-seconds."""
    sizes = (206, 2064) if torch.cuda.is_available() else (5, 50)
    source = data or inputs.write_dialogues(folder / "data", 1002, sizes[1])
    prepared = inputs.prepare(source, folder / "prepared", generated=not data)
    for variant, samples in (("a", 64), ("a", 16), ("transformer", 1)):
        for dialogues in sizes:
            (rounds, seconds), peak = apart(_rank, prepared, variant, samples, dialogues)
            what = f"{variant}{f' with {samples} samples' * (variant == 'a')}, {rounds:,} rounds"
            yield what, f"{seconds:.1f} s, {1000 * seconds / rounds:.1f} ms a round", peak


def features(folder: Path) -> Iterator[Line]:
    many = 8192 if torch.cuda.is_available() else 96
    for settings, count in ((FeatureSettings(), many), (FeatureSettings("vgg16-grid", 64), 5 * many)):
        (from_files, ready), peak = apart(_extract, settings, inputs.write_photos(folder, count))
        figure = f"{from_files:.1f} images/s, {from_files / ready:.0%} of that on ready pixels"
        yield f"{settings.encoder} at {settings.image_size} px, {count} JPEG files", figure, peak


def _trainer(prepared: Path, variant: str, preset: str, settings: list[str]) -> loop.Trainer:
    recipe, unused = load_settings(preset, None, settings).recipes[variant], prepared / "unused"
    images = prepared if recipe.model.image else None
    job = TrainingJob(variant, recipe, SplitSettings(), prepared, prepared, prepared, images, True, unused, unused)
    return loop.Trainer(job, best_device())


def _literal_loss(words: TiedWords, states: Tensor, sentences: Tensor) -> Tensor:
    return cross_entropy(linear(states, words.weight, words.bias).flatten(0, -2), sentences.flatten(), reduction="sum")


def _train(prepared: Path, variant: str, preset: str, settings: list[str], steps: int | None, literal: bool) -> float:
    trainer = _trainer(prepared, variant, preset, settings)
    if literal:  # every position projected to the vocabulary at once, in float32, with plain Adam
        vars(trainer.model.words)["total_cross_entropy"] = partial(_literal_loss, trainer.model.words)  # type: ignore[arg-type]
        vars(loop)["lowered"] = lambda device, weights: torch.autocast(device.type, enabled=False)
        trainer.optimisers = [torch.optim.Adam(trainer.model.parameters())]
    batches = loop.epoch_batches(len(trainer.train_set), trainer.settings.batch_size, 0, 0)
    for rows in batches[:20] if torch.cuda.is_available() else [np.arange(2)]:
        trainer.step(rows).cpu()
    started = time.perf_counter()
    torch.stack([trainer.step(rows) for rows in batches[:steps]]).cpu()
    return sum(map(len, batches[:steps])) / (time.perf_counter() - started)


def _rank(prepared: Path, variant: str, samples: int, dialogues: int) -> tuple[int, float]:
    torch.set_num_threads(1)
    model = _trainer(prepared, variant, "small", ["model.image=false"]).model.eval()
    split, candidates = Dialogues.load(prepared, "val"), Candidates.load(prepared, "val")
    for count in (1, min(dialogues, len(split))):  # the first is not counted
        own, offered = split.select(np.arange(count)), candidates.of_dialogues(range(count))
        started, corpus = time.perf_counter(), model.corpus(own, load_features(None, own.image_ids))
        likelihood_scores(model, corpus, offered, model.protocols[0], Sampling(prior_samples=samples))
    return len(offered), time.perf_counter() - started


def _extract(settings: FeatureSettings, files: list[Path]) -> tuple[float, float]:
    encoder = ImageEncoder(settings, best_device())
    pixels = np.stack([encoder.pixels(file) for file in files[: encoder.batch_size]])
    encoder.encode(pixels)
    started = time.perf_counter()
    encoder(files)
    between = time.perf_counter()
    for _ in range(len(files) // len(pixels)):
        encoder.encode(pixels)
    return len(files) / (between - started), len(files) / (time.perf_counter() - between)
