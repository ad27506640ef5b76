"""How common an answer is in itself, whatever the question. The `calibrated` protocol takes some of that away."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flipdial.data.vocabulary import PAD
from flipdial.models.words import up_to_first_pad

# Pairs of words are counted in a table of one size, so that saved weights have a shape that is known beforehand.
CELLS = 1_048_573
SMOOTHING = 10.0


class Calibration(nn.Module):
    """A bigram model of answers, smoothed towards the words' own frequencies, and the weight that it is given."""

    weight: Tensor
    pairs: Tensor
    words: Tensor

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(()))
        self.register_buffer("pairs", torch.zeros(min(CELLS, vocabulary**2), dtype=torch.int32))
        self.register_buffer("words", torch.zeros(vocabulary))

    def count(self, answers: Tensor) -> None:
        counted = up_to_first_pad(answers)
        self.pairs.copy_(torch.bincount(self._cells(answers)[1][counted], minlength=len(self.pairs)))
        self.words.copy_(torch.bincount(answers[counted], minlength=len(self.words)))

    def forward(self, answers: Tensor) -> Tensor:
        """The log-probability of each of answers, (..., length)."""
        previous, cells = self._cells(answers)
        alone = (self.words[answers] + 1) / (self.words + 1).sum()
        # The pad that ends an answer also stands for its start, and there are as many of each.
        probability = (self.pairs[cells] + SMOOTHING * alone) / (self.words[previous] + SMOOTHING)
        return (probability.clamp(max=1).log() * up_to_first_pad(answers)).sum(dim=-1)

    def _cells(self, answers: Tensor) -> tuple[Tensor, Tensor]:
        previous = pad(answers[..., :-1], (1, 0), value=PAD)
        return previous, (previous * len(self.words) + answers) % len(self.pairs)
