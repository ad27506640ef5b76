"""What the training loop, the evaluation and the API may ask of a model."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flipdial.data.batches import Batch, Corpus
from flipdial.data.dialogues import Dialogues, Sentences
from flipdial.data.features import Features
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.errors import UserError
from flipdial.models.calibration import Calibration
from flipdial.models.gaussian import Gaussian
from flipdial.models.whiten import Whiten, spread
from flipdial.settings import EvaluateSettings

# Names the noise of a caption or a whole round, beside that of QUESTION and ANSWER.
OTHER_NOISE = 2


class Loss(NamedTuple):
    """Sums over a batch, in nats. `objective` is what training minimises."""

    objective: Tensor
    ce: Tensor
    kl: Tensor


class Written(NamedTuple):
    """Rounds that a model wrote. words: (dialogues, rounds, 2, length).

    cross_entropy: given other words of that shape, each sentence's cross-entropy under the same output.
    """

    words: Tensor
    cross_entropy: Callable[[Tensor], Tensor]


class Transcript(NamedTuple):
    """dialogue: the questions that were given or written, and the answers that were written.
    output: what the model put out for each round, with its reconstruction of a question that it was given.
    cross_entropy: (dialogues, rounds, 2), of the true sentences under that output.
    """

    dialogue: Batch
    output: Tensor
    cross_entropy: Tensor


def round_by_round(
    batch: Batch, slots: tuple[int, ...], own_history: bool, write: Callable[[Batch, int, int], Written]
) -> Transcript:
    """Fill `slots` of every round. `write` is given the true or the model's own dialogues, the round and slot."""
    own = replace(batch, words=batch.words.clone())
    output, cross_entropy = batch.words.clone(), torch.zeros(batch.words.shape[:3], device=batch.words.device)
    for round_ in range(batch.rounds):
        going = batch.present[:, round_]
        for slot in slots:
            written = write((own if own_history else batch)[going], round_, slot)
            own.words[going, round_, slot] = written.words[:, 0, slot]
            kept = slice(None) if slot == slots[0] else slice(slot, None)
            output[going, round_, kept] = written.words[:, 0, kept]
            cross_entropy[going, round_, kept] = written.cross_entropy(batch.words[going, round_, None])[:, 0, kept]
    return Transcript(own, output, cross_entropy)


@dataclass(frozen=True)
class Sampling:
    """Seeded randomness that depends on what it is drawn for, and not on batches, devices or earlier draws."""

    seed: int = 0
    prior_samples: int = 1
    posterior_samples: int = 1
    greedy: bool = False

    @classmethod
    def of(cls, settings: EvaluateSettings) -> "Sampling":
        return cls(settings.seed, settings.prior_samples, settings.posterior_samples)

    def normal(self, keys: Tensor, *shape: int) -> Tensor:
        """Standard normal noise, (rows, *shape), one stream for each row of the whole numbers in `keys`."""
        draws = [
            np.random.default_rng([self.seed, zlib.crc32(key.tobytes())]).standard_normal(shape, dtype=np.float32)
            for key in keys.cpu().numpy()
        ]
        return torch.from_numpy(np.stack(draws)).to(keys.device)

    def for_writing(self, batch: Batch, slot: int, *shape: int) -> Tensor:
        """Noise for one slot of the batch's last round."""
        place = batch.seeds.new_tensor([batch.rounds, slot]).expand(len(batch), 2)
        return self.normal(torch.column_stack([batch.seeds, place]), *shape) * (not self.greedy)


class DialogueModel(nn.Module):
    """A model implements `forward`, and the methods that its `protocols` need (see docs/models.md)."""

    # The evaluation protocols that the model supports. The first ranks by default.
    protocols: ClassVar[tuple[str, ...]]
    has_latent: ClassVar[bool] = False
    writes_captions: ClassVar[bool] = False
    asks_blind: ClassVar[bool] = False  # whether it takes NaN features for no image
    calibration: Calibration  # a model that has the `calibrated` protocol sets it

    def __init__(self, settings: Any, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors) -> None:
        super().__init__()
        self.settings, self.shape, self.vocabulary, self.vectors = settings, shape, vocabulary, vectors

    @classmethod
    def from_folder(
        cls, settings: Any, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors, folder: Path
    ) -> "DialogueModel":
        """A model that is ready for the weights in a saved folder."""
        return cls(settings, shape, vocabulary, vectors)

    def save_extras(self, folder: Path) -> None:
        """Save whatever else `from_folder` needs."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, sentences: Sentences, length: int) -> np.ndarray:
        return self.vocabulary.encode(self.vocabulary.tokenised(sentences), length)

    def text(self, ids: list[int]) -> str:
        return self.vocabulary.decode(ids)

    def decode(self, ids: Tensor) -> list[str]:
        """The text of each sentence in ids, (..., length), in row-major order."""
        return [self.text(row) for row in ids.reshape(-1, ids.shape[-1]).tolist()]

    def corpus(self, dialogues: Dialogues, features: Features | np.ndarray) -> Corpus:
        if features.shape[1] != self.shape.features:
            raise UserError(
                f"the model takes {self.shape.features} features an image, but this data has {features.shape[1]}"
            )
        return Corpus(dialogues, features, self.encode, self.shape, self.device)

    def fit_statistics(self, train: Corpus) -> None:
        """Take from the training data whatever is set once, before the first step."""
        for module in self.modules():
            if isinstance(module, Whiten):
                module.fit(train.images(spread(len(train))))

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """Those that learn at `train.pretrained_rate`."""
        return []

    def hidden_matrices(self) -> list[nn.Parameter]:
        """Those that Muon may optimise."""
        return []

    def compilable(self) -> list[nn.Module]:
        """Parts whose steps do not depend on the values that they are given, so that each compiles whole."""
        return []

    def visible_caption(self, batch: Batch) -> Tensor:
        return batch.caption if self.settings.caption else torch.full_like(batch.caption, PAD)

    def forward(self, batch: Batch, progress: float) -> Loss:
        """The loss when training is `progress` of the way through."""
        raise NotImplementedError

    def score(self, batch: Batch, places: Tensor, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        """Log-likelihoods, (rows, options), of options (rows, options, length) as answers.

        places: (rows, 2), each row's dialogue and round. That round's answer and later rounds must not be read.
        """
        raise NotImplementedError

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        """The last round, with the question or answer at `slot` filled in. It is blank in `batch`."""
        raise NotImplementedError

    def converse(self, batch: Batch, slots: tuple[int, ...], own_history: bool, sampling: Sampling) -> Transcript:
        """Write these slots of every round, after the true rounds before it or after the model's own."""
        return round_by_round(
            batch, slots, own_history, lambda so_far, t, slot: self.write(so_far.before(t, slot), slot, sampling)
        )

    def reconstruct(self, batch: Batch, sampling: Sampling) -> Written:
        """The last round, decoded from a posterior that has seen its answer."""
        raise NotImplementedError

    def imagine(self, batch: Batch, sampling: Sampling) -> Written:
        """Whole dialogues in place of the batch's blank ones, from the prior alone."""
        raise NotImplementedError

    def describe(self, batch: Batch, sampling: Sampling) -> Tensor:
        """A caption for each image, (dialogues, caption length)."""
        raise NotImplementedError

    def latents(self, batch: Batch) -> tuple[Gaussian, Gaussian, Tensor]:
        """The prior and the posterior, (latents, size), and which dialogue each latent belongs to."""
        raise NotImplementedError
