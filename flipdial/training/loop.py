"""The one training loop. It runs alone, or as one of several workers if torch.distributed is set up."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flipdial.data.batches import Batch, Corpus, split_evenly
from flipdial.data.dialogues import Dialogues
from flipdial.data.features import load_features
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.errors import UserError
from flipdial.models.base import DialogueModel, Loss
from flipdial.models.card import ModelCard
from flipdial.models.registry import VARIANTS
from flipdial.models.saved import save_model
from flipdial.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from flipdial.training.job import TrainingJob
from flipdial.training.optimiser import build_optimisers, schedule

NORM_BATCHES = 16
STEPS_BETWEEN_LOOKS = 10
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm


class Observer:
    """Told how training goes. Every worker calls its own, at the same steps."""

    def progress(self, step: int, steps: int, curves: list[dict[str, float]]) -> None:
        """Called every few steps."""

    def checkpoint(self, write: Callable[[Path], None]) -> None:
        """Called when a checkpoint is due. `write` puts it in a folder."""


def epoch_batches(dialogues: int, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Every dialogue once. The batches do not depend on the number of workers, who share each one."""
    return split_evenly(np.random.default_rng([seed, epoch]).permutation(dialogues), batch_size)


class Trainer:
    def __init__(self, job: TrainingJob, device: torch.device) -> None:
        self.job, self.settings, self.device = job, job.recipe.train, device
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        train, dev = (Dialogues.load(job.tokens, split) for split in ("train", "dev"))
        features = load_features(job.features, np.concatenate([train.image_ids, dev.image_ids]))

        torch.manual_seed(self.settings.seed)
        model = (
            VARIANTS[job.variant]
            .model_class()
            .untrained(
                job.recipe.model,
                train,
                features.shape[1],
                Vocabulary.load(job.vocabulary),
                WordVectors.load(job.vectors),
            )
        )
        if self.workers > 1 and device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model: DialogueModel = model.to(device)
        self.train_set = self.model.corpus(train, features[: len(train)])
        self.dev_set = self.model.corpus(dev, features[len(train) :])
        self.model.fit_statistics(self.train_set)
        self.parallel = DistributedDataParallel(self.model, broadcast_buffers=False) if self.workers > 1 else self.model
        self.optimisers = build_optimisers(self.model, self.settings)
        self.state = TrainingState()

        batches = self._batches(0)
        if len(batches[-1]) < self.workers:
            raise UserError(
                f"batches of {len(batches[-1])} dialogues are too few for {self.workers} workers to share. "
                "Raise train.batch_size, or lower --workers."
            )
        self.steps_per_epoch = len(batches)
        self.steps = min(self.settings.epochs * len(batches), self.settings.max_steps or 2**63)

    def resume(self, checkpoint: Path) -> None:
        self.state = load_checkpoint(checkpoint, self.model, self.optimisers)

    def run(self, observer: Observer) -> None:
        """Train to the end, and save the weights that did best on the dev set."""
        state, checkpointed = self.state, time.monotonic()
        observer.progress(state.step, self.steps, state.curves)
        while state.step < self.steps:
            epoch, done = divmod(state.step, self.steps_per_epoch)
            batches = self._batches(epoch)[done:][: self.steps - state.step]
            for start in range(0, len(batches), STEPS_BETWEEN_LOOKS):
                self._record(torch.stack([self.step(rows) for rows in batches[start : start + STEPS_BETWEEN_LOOKS]]))
                if epoch_over := start + STEPS_BETWEEN_LOOKS >= len(batches):
                    self._end_epoch(epoch)
                observer.progress(state.step, self.steps, state.curves)
                overdue = time.monotonic() - checkpointed > self.settings.checkpoint_seconds
                if epoch_over or self._summed(torch.tensor(float(overdue), device=self.device)):
                    observer.checkpoint(lambda folder: save_checkpoint(folder, state, self.model, self.optimisers))
                    checkpointed = time.monotonic()
        self.model.load_state_dict(state.best)
        if self.rank == 0:
            self.model.eval().fit_to_dev(self.dev_set)
            save_model(self.model, self._card(), self.job.out)

    def step(self, rows: np.ndarray) -> Tensor:
        """One update on a batch that the workers share. Returns this worker's sums."""
        # Seeded by step, so that a resumed run draws what an uninterrupted one would.
        torch.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, self.state.step, self.rank]).generate_state(1)[0])
        )
        batch = self._without_some_captions(self._share(self.train_set, rows))
        self.parallel.train()
        loss: Loss = self.parallel(batch, self.state.step / self.steps)
        self.model.zero_grad()
        # The mean over the whole batch's rounds, given that the workers' gradients are averaged.
        (loss.objective * self.workers / self.train_set.rounds[rows].sum().item()).backward()
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip)
        for optimiser in self.optimisers:
            schedule(optimiser, self.settings, self.state.step, self.steps)
            optimiser.step()
        self.state.step += 1
        return _sums(loss, batch)

    def _batches(self, epoch: int) -> list[np.ndarray]:
        return epoch_batches(len(self.train_set), self.settings.batch_size, self.settings.seed, epoch)

    def _share(self, corpus: Corpus, rows: np.ndarray) -> Batch:
        return corpus.batch(rows[self.rank :: self.workers])

    def _without_some_captions(self, batch: Batch) -> Batch:
        dropped = torch.rand(len(batch), 1, device=self.device) < self.settings.caption_dropout
        return replace(batch, caption=batch.caption.masked_fill(dropped, PAD))

    def _summed(self, values: Tensor) -> Tensor:
        if self.workers > 1:
            dist.all_reduce(values)
        return values

    def _record(self, sums: Tensor) -> None:
        self.state.sums = (self._summed(sums.double().sum(dim=0)).cpu().numpy() + self.state.sums).tolist()
        self._require_finite(self.state.sums)

    def _require_finite(self, sums: list[float]) -> None:
        if not all(map(math.isfinite, sums)):
            raise UserError(
                f"training {self.job.variant}: the loss is not a number by step {self.state.step}. "
                f"Lower {self.job.variant}.learning_rate, or set {self.job.variant}.clip."
            )

    @torch.no_grad()
    def _end_epoch(self, epoch: int) -> None:
        state = self.state
        torch.manual_seed(self.settings.seed + self.rank)
        self._recompute_norms()
        self.model.eval()
        dev = torch.zeros(4, device=self.device)
        for rows in self.dev_set.in_order(self.settings.batch_size):
            if len(rows) > self.rank:
                batch = self._share(self.dev_set, rows)
                dev += _sums(self.model(batch, 1.0), batch)
        dev_sums = self._summed(dev).tolist()
        self._require_finite(dev_sums)

        point: dict[str, float] = {"epoch": epoch + 1, "step": state.step}
        for split, (*sums, rounds) in (("train", state.sums), ("dev", dev_sums)):
            point |= {f"{split}/{name}": total / rounds for name, total in zip(("loss", "ce", "kl"), sums, strict=True)}
        if all(point["dev/loss"] < earlier["dev/loss"] for earlier in state.curves):
            state.best_epoch = epoch + 1
            state.best = {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
        state.curves.append(point)
        state.sums = [0.0] * 4

    def _recompute_norms(self) -> None:
        """At the paper's momentum of 0.001, batch norm's running statistics lag by thousands of steps."""
        norms = [(module, module.momentum) for module in self.model.modules() if isinstance(module, BatchNorm)]
        if not norms:
            return
        self.model.eval()
        for norm, _ in norms:
            norm.reset_running_stats()
            norm.train().momentum = None  # a plain mean over the batches
        for rows in self._batches(0)[: min(NORM_BATCHES, self.state.step)]:
            self.model(self._share(self.train_set, rows), 1.0)
        for norm, momentum in norms:
            norm.momentum = momentum
            for statistic in (norm.running_mean, norm.running_var):
                assert statistic is not None
                self._summed(statistic).div_(self.workers)

    def _card(self) -> ModelCard:
        job, state = self.job, self.state
        shape = asdict(self.model.shape)
        return ModelCard(
            job.variant, job.recipe, job.dev, job.precomputed_features, shape, state.curves, state.best_epoch
        )


def _sums(loss: Loss, batch: Batch) -> Tensor:
    return torch.stack([loss.objective.detach(), loss.ce, loss.kl, batch.present.sum()])
