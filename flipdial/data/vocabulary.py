"""Words to ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.dialogues import Dialogues

PAD, UNKNOWN = 0, 1


class Vocabulary:
    """The training text's words, most frequent first, after the padding and unknown-word tokens."""

    FILE = "vocabulary.parquet"

    def __init__(self, words: Sequence[str]) -> None:
        self.words = ["<pad>", "<unk>", *words]
        self._ids = {word: index for index, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    @classmethod
    def build(cls, train: Dialogues, min_count: int) -> "Vocabulary":
        parts = (train.captions, train.questions, train.answers)
        return cls.of_texts((" ".join(train.words_of(indices)) for indices in parts), min_count)

    @classmethod
    def of_texts(cls, tokenised: Iterable[str], min_count: int) -> "Vocabulary":
        counts: Counter[str] = Counter()
        for text in tokenised:
            counts.update(text.split())
        frequent = [word for word, count in counts.items() if count >= min_count]
        return cls(sorted(frequent, key=lambda word: (-counts[word], word)))

    def encode(self, sentences: Sequence[str], length: int) -> np.ndarray:
        """Tokenised sentences as ids, cut or padded to (sentences, length)."""
        ids = np.full((len(sentences), length), PAD, dtype=np.int32)
        for row, sentence in zip(ids, sentences, strict=True):
            words = sentence.split()[:length]
            row[: len(words)] = [self._ids.get(word, UNKNOWN) for word in words]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.words[index] for index in ids if index not in (PAD, UNKNOWN))

    def save(self, folder: Path) -> None:
        pq.write_table(pa.table({"word": pa.array(self.words[UNKNOWN + 1 :], pa.string())}), folder / self.FILE)

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        return cls(pq.read_table(folder / cls.FILE)["word"].to_pylist())
