"""The one training loop. It runs alone, or as one of several workers if torch.distributed is set up."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flipdial.data.batches import Batch, Corpus, split_evenly
from flipdial.data.dialogues import Dialogues
from flipdial.data.features import load_features
from flipdial.data.vocabulary import PAD
from flipdial.errors import UserError
from flipdial.evaluation.ranking import fit_calibration
from flipdial.models.base import DialogueModel, Loss
from flipdial.models.card import ModelCard
from flipdial.models.saved import save_model
from flipdial.precision import lowered
from flipdial.training.checkpoint import Checkpoints
from flipdial.training.job import TrainingJob, require_enough_for_each
from flipdial.training.optimiser import build_optimisers, schedule
from flipdial.training.start import take_weights, untrained_model

NORM_BATCHES = 16
MOST_EPOCHS = 50  # that `min_steps` can lead to
STEPS_BETWEEN_LOOKS = 10
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm

# Told the step, the steps in all and the curves, every few steps.
Progress = Callable[[int, int, list[dict[str, float]]], None]


def epoch_batches(dialogues: int, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Every dialogue once. The batches do not depend on the number of workers, who share each one."""
    return split_evenly(np.random.default_rng([seed, epoch]).permutation(dialogues), batch_size)


class Trainer:
    """Carries on from the job's last checkpoint, if it has one."""

    def __init__(self, job: TrainingJob, device: torch.device) -> None:
        self.job, self.settings, self.device = job, job.recipe.train, device
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.own_shares = range(self.rank, job.shares, self.workers)
        train, dev = (Dialogues.load(job.tokens, split) for split in ("train", "dev"))
        features = load_features(job.features, train.image_ids)

        torch.manual_seed(self.settings.seed)
        model = untrained_model(job, train, features.shape[1])
        if self.workers > 1 and device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model: DialogueModel = model.to(device)
        self.train_set = self.model.corpus(train, features)
        self.dev_set = self.model.corpus(dev, load_features(job.features, dev.image_ids))
        self.model.fit_statistics(self.train_set)
        if job.init:
            take_weights(self.model, job.init)
        for part in self.model.compilable() if self.settings.compile else ():
            part.compile(dynamic=True)
        self.parallel: Any = (
            DistributedDataParallel(self.model, broadcast_buffers=False) if self.workers > 1 else self.model
        )
        self.optimisers = build_optimisers(self.model, self.settings)
        self._weights = sum(parameter.numel() for parameter in self.model.parameters())
        self.checkpoints = Checkpoints(job.checkpoints, self.model, self.optimisers)
        self.state = self.checkpoints.restore()

        batches = self._batches(0)
        require_enough_for_each(job.variant, len(batches[-1]), job.shares)
        self.steps_per_epoch = len(batches)
        epochs = max(self.settings.epochs, min(math.ceil(self.settings.min_steps / len(batches)), MOST_EPOCHS))
        self.steps = min(epochs * len(batches), self.settings.max_steps or 2**63)

    def run(self, progress: Progress = lambda step, steps, curves: None) -> None:
        """Train to the end, and save the weights that did best on the dev set."""
        state, checkpointed = self.state, time.monotonic()
        progress(state.step, self.steps, state.curves)
        while state.step < self.steps:
            epoch, done = divmod(state.step, self.steps_per_epoch)
            batches = self._batches(epoch)[done:][: self.steps - state.step]
            for start in range(0, len(batches), STEPS_BETWEEN_LOOKS):
                self._record(torch.stack([self.step(rows) for rows in batches[start : start + STEPS_BETWEEN_LOOKS]]))
                if epoch_over := start + STEPS_BETWEEN_LOOKS >= len(batches):
                    self._end_epoch(epoch)
                overdue = time.monotonic() - checkpointed > self.settings.checkpoint_seconds
                if epoch_over or self._summed(torch.tensor(float(overdue), device=self.device)):
                    self._checkpoint()
                    checkpointed = time.monotonic()
                progress(state.step, self.steps, state.curves)
        self.model.load_state_dict(state.best)
        if self.rank == 0:
            if "calibrated" in self.model.protocols:
                fit_calibration(self.model.eval(), self.dev_set)
            save_model(self.model, self._card(), self.job.out)

    def step(self, rows: np.ndarray) -> Tensor:
        """One update on a batch that the workers share. Returns this worker's sums."""
        sums = self.backward(rows)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip)
        for optimiser in self.optimisers:
            schedule(optimiser, self.settings, self.state.step, self.steps)
            optimiser.step()
        self.state.step += 1
        return sums

    def backward(self, rows: np.ndarray) -> Tensor:
        """Leave in the model the gradient of the mean loss over the whole batch's rounds."""
        self.parallel.train()
        self.model.zero_grad()
        sums = torch.zeros(4, dtype=torch.float64, device=self.device)
        for share in self.own_shares:
            # Seeded by step and share, so that neither resuming nor losing a worker changes what is drawn.
            seed = np.random.SeedSequence([self.settings.seed, self.state.step, share])
            torch.manual_seed(int(seed.generate_state(1)[0]))
            batch = self._without_some_captions(self._share(self.train_set, rows, share))
            with self.parallel.no_sync() if self.workers > 1 and share != self.own_shares[-1] else nullcontext():
                with lowered(self.device, self._weights):
                    loss: Loss = self.parallel(batch, self.state.step / self.steps)
                # Times the workers, whose gradients are averaged.
                (loss.objective * self.workers / self.train_set.rounds[rows].sum().item()).backward()
            sums += _sums(loss, batch)
        return sums

    def _checkpoint(self) -> None:
        # The last update comes after the last loss that was checked.
        self._require_finite(
            [torch.stack([weights.detach().sum() for weights in self.model.parameters()]).sum().item()]
        )
        if self.rank == 0:
            self.checkpoints.save(self.state)

    def _batches(self, epoch: int) -> list[np.ndarray]:
        return epoch_batches(len(self.train_set), self.settings.batch_size, self.settings.seed, epoch)

    def _share(self, corpus: Corpus, rows: np.ndarray, share: int) -> Batch:
        return corpus.batch(rows[share :: self.job.shares])

    def _without_some_captions(self, batch: Batch) -> Batch:
        dropped = torch.rand(len(batch), 1, device=self.device) < self.settings.caption_dropout
        return replace(batch, caption=batch.caption.masked_fill(dropped, PAD))

    def _summed(self, values: Tensor) -> Tensor:
        if self.workers > 1:
            dist.all_reduce(values)
        return values

    def _record(self, sums: Tensor) -> None:
        self.state.sums = (self._summed(sums.sum(dim=0)).cpu().numpy() + self.state.sums).tolist()
        self._require_finite(self.state.sums)

    def _require_finite(self, sums: list[float]) -> None:
        if not all(map(math.isfinite, sums)):
            kept = f" The last good checkpoint is {self.checkpoints.latest}." if self.checkpoints.latest else ""
            raise UserError(
                f"training {self.job.variant}: the loss is not a number by step {self.state.step}. "
                f"Lower {self.job.variant}.learning_rate, or set {self.job.variant}.clip.{kept}"
            )

    @torch.no_grad()
    def _end_epoch(self, epoch: int) -> None:
        state = self.state
        self._recompute_norms()
        self.model.eval()
        dev = torch.zeros(4, dtype=torch.float64, device=self.device)
        for batch in self._own_parts(self.dev_set, self.dev_set.in_order(self.settings.batch_size)):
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

    def _own_parts(self, corpus: Corpus, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        """This worker's shares of the batches, with the same noise in every epoch."""
        for share in self.own_shares:
            torch.manual_seed(self.settings.seed + share)
            yield from (self._share(corpus, rows, share) for rows in batches if len(rows) > share)

    def _recompute_norms(self) -> None:
        """At the paper's momentum of 0.001, batch norm's running statistics lag by thousands of steps."""
        norms = [(module, module.momentum) for module in self.model.modules() if isinstance(module, BatchNorm)]
        if not norms:
            return
        self.model.eval()
        for norm, _ in norms:
            norm.reset_running_stats()
            norm.train().momentum = None  # a plain mean over the batches
        for batch in self._own_parts(self.train_set, self._batches(0)[: min(NORM_BATCHES, self.state.step)]):
            self.model(batch, 1.0)
        for norm, momentum in norms:
            norm.momentum = momentum
            for statistic in (norm.running_mean, norm.running_var):
                assert statistic is not None
                self._summed(statistic).div_(self.workers)

    def _card(self) -> ModelCard:
        job, state = self.job, self.state
        shape = asdict(self.model.shape)
        return ModelCard(
            job.variant, job.recipe, job.split, job.precomputed_features, shape, state.curves, state.best_epoch
        )


def _sums(loss: Loss, batch: Batch) -> Tensor:
    return torch.stack([loss.objective.detach(), loss.ce, loss.kl, batch.present.sum()])
