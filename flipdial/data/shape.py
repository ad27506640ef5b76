"""The sizes that a model takes from its training data."""

from dataclasses import dataclass

import numpy as np

from flipdial.data.dialogues import ABSENT, Dialogues
from flipdial.settings import ModelSettings

LONGEST = 256  # that a length becomes without being asked for


@dataclass(frozen=True)
class Shape:
    """Lengths are in tokens. `features` is 0 without images."""

    length: int
    caption_length: int
    rounds: int
    features: int


def measure_shape(
    train: Dialogues, lengths: np.ndarray, settings: ModelSettings, features: int, saved: Shape | None = None
) -> Shape:
    """Room for 99% of the sentences and their end mark, unless the settings fix it. lengths: of each sentence.

    saved: that of the model being fine-tuned, whose decoder has weights for each position.
    """

    def room(*kinds: np.ndarray) -> int:
        usual = max(int(np.quantile(lengths[kind[kind != ABSENT]], 0.99, method="higher")) for kind in kinds)
        return settings.length or max(settings.min_length, min(usual + 1, LONGEST))

    length, caption_length = room(train.questions, train.answers), room(train.captions)
    if saved is None:
        return Shape(length, caption_length, train.questions.shape[1], features)
    length = length if settings.length or settings.min_length else saved.length
    return Shape(length, max(caption_length, saved.caption_length), saved.rounds, saved.features)
