"""Words to ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.dialogues import ABSENT, Dialogues, Sentences
from flipdial.data.text import normalise, written

PAD, UNKNOWN = 0, 1
USUAL_MIN_COUNT, MOST_UNKNOWN = 5, 0.03


class Vocabulary:
    """The training text's words, most frequent first, after the padding and unknown-word tokens.

    spells_numbers: whether "2" is the word "two", which only suits English.
    """

    FILE = "vocabulary.parquet"

    def __init__(self, words: Sequence[str], spells_numbers: bool = True) -> None:
        self.words, self.spells_numbers = ["<pad>", "<unk>", *words], spells_numbers
        self._ids = {word: index for index, word in enumerate(self.words)}

    def __len__(self) -> int:
        return len(self.words)

    @classmethod
    def build(cls, train: Dialogues, min_count: int, spells_numbers: bool = True) -> "Vocabulary":
        said = np.concatenate([part[part != ABSENT] for part in (train.captions, train.questions, train.answers)])
        words = cls([], spells_numbers).tokenised(train.sentences)
        return cls.of_texts((words[index] for index in said.tolist()), min_count, spells_numbers)

    @classmethod
    def of_texts(cls, tokenised: Iterable[str], min_count: int, spells_numbers: bool = True) -> "Vocabulary":
        """With no `min_count`, it is the paper's, or lower if that would leave much of a small text unknown."""
        counts = Counter(word for text in tokenised for word in text.split())
        if not min_count:
            min_count = USUAL_MIN_COUNT
            while sum(count for count in counts.values() if count < min_count) > MOST_UNKNOWN * counts.total():
                min_count -= 1
        frequent = [word for word, count in counts.items() if count >= min_count]
        return cls(sorted(frequent, key=lambda word: (-counts[word], word)), spells_numbers)

    @classmethod
    def of_folders(cls, *folders: Path | None) -> "Vocabulary":
        """The first one's words under their own ids, and then whatever the others add."""
        parts = [cls.load(folder) for folder in folders if folder]
        words = dict.fromkeys(word for part in parts for word in part.words[UNKNOWN + 1 :])
        return cls(list(words), parts[0].spells_numbers)

    def tokenised(self, sentences: Sentences) -> list[str]:
        return sentences.words if self.spells_numbers else [normalise(text, False) for text in sentences.texts]

    def count(self, sentences: Sentences) -> tuple[np.ndarray, np.ndarray]:
        """How many words each sentence has, and how many unknown ones."""
        tokenised = self.tokenised(sentences)
        lengths = np.array([text.count(" ") + bool(text) for text in tokenised])
        unknown = np.fromiter((word not in self._ids for text in tokenised for word in text.split()), bool)
        return lengths, np.bincount(np.arange(len(lengths)).repeat(lengths)[unknown], minlength=len(lengths))

    def encode(self, sentences: Sequence[str], length: int) -> np.ndarray:
        """Tokenised sentences as ids, cut or padded to (sentences, length)."""
        ids = np.full((len(sentences), length), PAD, dtype=np.int32)
        for row, sentence in zip(ids, sentences, strict=True):
            words = sentence.split()[:length]
            row[: len(words)] = [self._ids.get(word, UNKNOWN) for word in words]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return written([self.words[index] for index in ids if index not in (PAD, UNKNOWN)])

    def save(self, folder: Path) -> None:
        words, numbers = pa.array(self.words[UNKNOWN + 1 :], pa.string()), "words" if self.spells_numbers else "digits"
        pq.write_table(pa.table({"word": words}, metadata={"numbers": numbers}), folder / self.FILE)

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        table = pq.read_table(folder / cls.FILE)
        return cls(table["word"].to_pylist(), table.schema.metadata[b"numbers"] == b"words")
