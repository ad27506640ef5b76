"""Dialogues as tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from flipdial.data.dialogues import ABSENT, Dialogues, Sentences
from flipdial.data.features import Features, Rows
from flipdial.data.shape import Shape
from flipdial.data.vocabulary import PAD

QUESTION, ANSWER = 0, 1
# Features beyond this many bytes on a CPU, or this share of a GPU's free memory, are read batch by batch.
HELD_BYTES, HELD_SHARE = 2**28, 0.25

Encode = Callable[[Sentences, int], np.ndarray]


@dataclass(frozen=True)
class Batch:
    """image: (dialogues, features). caption: (dialogues, caption length).
    words: (dialogues, rounds, 2, length), each round's question and answer.
    present: (dialogues, rounds), false after a dialogue's end.
    seeds: (dialogues,), so that what is sampled for a dialogue does not depend on its batch.
    """

    image: Tensor
    caption: Tensor
    words: Tensor
    present: Tensor
    seeds: Tensor

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, rows: Tensor | slice) -> "Batch":
        return Batch(*(getattr(self, part.name)[rows] for part in fields(self)))

    @property
    def rounds(self) -> int:
        return self.words.shape[1]

    def between(self, first: int, stop: int) -> "Batch":
        return replace(self, words=self.words[:, first:stop], present=self.present[:, first:stop])

    def before(self, round_: int, slot: int) -> "Batch":
        """The dialogues as they stood before that question or answer was given: it and all after it are gone."""
        visible = self.between(0, round_ + 1)
        words = visible.words.clone()
        words[:, -1, slot:] = PAD
        return replace(visible, words=words)

    def blank(self, rounds: int) -> "Batch":
        """The same images and captions, with room for dialogues of `rounds` rounds."""
        words = self.words.new_full((len(self), rounds, *self.words.shape[2:]), PAD)
        return replace(self, words=words, present=self.present.new_ones(len(self), rounds))


class Corpus:
    """A split, encoded once and kept on the device, from which batches are cut by indexing."""

    def __init__(
        self, dialogues: Dialogues, features: Features | np.ndarray, encode: Encode, shape: Shape, device: torch.device
    ) -> None:
        self.dialogues, self.device = dialogues, device
        ids = encode(dialogues.sentences, max(shape.length, shape.caption_length))
        ids = np.pad(ids, ((0, 1), (0, 0)), constant_values=PAD)  # ABSENT reads this last row
        self.sentences = torch.as_tensor(ids[:, : shape.length], device=device)
        self.captions = torch.as_tensor(ids[dialogues.captions, : shape.caption_length], device=device)
        self.entries = torch.as_tensor(np.stack([dialogues.questions, dialogues.answers], axis=-1), device=device)
        room = HELD_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HELD_BYTES
        fits = 4 * features.shape[0] * features.shape[1] <= room
        self.features = torch.as_tensor(features[:], dtype=torch.float32, device=device) if fits else features
        self.seeds = torch.tensor(dialogues.image_ids, device=device)
        self.rounds = dialogues.rounds

    def __len__(self) -> int:
        return len(self.entries)

    def batch(self, rows: np.ndarray) -> Batch:
        index = torch.as_tensor(rows, device=self.device)
        entries = self.entries[index, : self.rounds[rows].max()]
        return Batch(
            self.images(rows),
            self.captions[index].long(),
            self.sentences[entries].long(),
            entries[..., QUESTION] != ABSENT,
            self.seeds[index],
        )

    def images(self, rows: Rows = slice(None)) -> Tensor:
        return torch.as_tensor(self.features[rows], dtype=torch.float32, device=self.device)

    def spoken(self, slot: int | slice = slice(None)) -> Tensor:
        """Every question or answer of the split, or both: (sentences, length)."""
        entries = self.entries[..., slot]
        return self.sentences[entries[entries != ABSENT]]

    def in_order(self, size: int) -> Sequence[np.ndarray]:
        return split_evenly(np.arange(len(self)), size)


def split_evenly(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Batches of at most `size` rows that differ by one row at most, so that there is no tiny last batch."""
    return np.array_split(rows, max(1, -(-len(rows) // size)))
