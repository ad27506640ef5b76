"""S_w2v: candidates scored by the cosine of their mean word vector with an answer's (FlipDial, section 4.3.1)."""

from collections.abc import Sequence

import numpy as np

from flipdial.data.dialogues import Candidates
from flipdial.data.vectors import WordVectors


class Similarity:
    def __init__(self, candidates: Candidates, vectors: WordVectors) -> None:
        self.vectors, self.options = vectors, candidates.options
        self.directions = vectors.directions(candidates.sentences.words)

    def scores(self, answers: Sequence[str]) -> np.ndarray:
        """(rows, options), given a tokenised answer for each row."""
        # Not a matrix product, whose rounding depends on an option's position and so would break ties.
        pairs = zip(self.options, self.vectors.directions(answers), strict=True)
        return np.stack([(self.directions[options] * answer).sum(axis=1) for options, answer in pairs])

    def constant_scores(self, answer: str) -> np.ndarray:
        """(rows, options), for one answer to every question."""
        return np.asarray((self.directions * self.vectors.directions([answer])).sum(axis=1)[self.options])
