"""Fixed word vectors: they embed captions, and S_w2v compares sentences by them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.columns import from_lists, to_lists
from flipdial.data.text import normalise


class WordVectors:
    """`source` says in words where the vectors came from, since S_w2v depends on it."""

    FILE = "vectors.parquet"

    def __init__(self, words: Sequence[str], vectors: np.ndarray, source: str) -> None:
        self.words, self.vectors, self.source = list(words), vectors.astype(np.float32), source
        self._rows = {word: row for row, word in enumerate(words)}

    def of_sentences(self, sentences: Sequence[str]) -> np.ndarray:
        """The mean of each tokenised sentence's known words, or zeros if it has none: (sentences, size)."""
        means = np.zeros((len(sentences), self.vectors.shape[1]), dtype=np.float32)
        for mean, sentence in zip(means, sentences, strict=True):
            # Sorted, so that the same words in another order give the same bits and tie.
            if rows := sorted(self._rows[word] for word in sentence.split() if word in self._rows):
                mean[:] = self.vectors[rows].sum(axis=0) / len(rows)
        return means

    def directions(self, sentences: Sequence[str]) -> np.ndarray:
        """Sentence vectors of length 1 (or 0), whose dot products are cosines."""
        means = self.of_sentences(sentences)
        return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True).clip(min=1e-12))

    def of_words(self, vocabulary: Sequence[str]) -> np.ndarray:
        """As `of_sentences`, for a vocabulary that may keep numbers as digits."""
        return self.of_sentences([normalise(word) if word[0].isdigit() else word for word in vocabulary])

    def extended(self, other: "WordVectors") -> "WordVectors":
        """With the other's vectors for the words that are new, brought to the size and the scale of these."""
        new = [word for word in other.words if word not in self._rows]
        size = self.vectors.shape[1]
        added = np.pad(other.of_sentences(new), ((0, 0), (0, size)))[:, :size]
        added *= self.vectors.std() / max(1e-8, other.vectors.std())
        return WordVectors([*self.words, *new], np.concatenate([self.vectors, added]), self.source)

    def save(self, folder: Path) -> None:
        table = pa.table({"word": self.words, "vector": to_lists(self.vectors)}, metadata={"source": self.source})
        pq.write_table(table, folder / self.FILE, use_dictionary=False)

    @classmethod
    def load(cls, folder: Path) -> "WordVectors":
        table = pq.read_table(folder / cls.FILE)
        return cls(table["word"].to_pylist(), from_lists(table["vector"]), table.schema.metadata[b"source"].decode())
