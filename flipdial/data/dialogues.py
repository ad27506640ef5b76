"""One split's dialogues in memory, and as Parquet."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flipdial.data.columns import from_lists, to_lists
from flipdial.data.text import normalise

ABSENT = -1


def by_round(dialogues: Sequence[Sequence[tuple[int, int]]]) -> np.ndarray:
    """Each round's question and answer as (dialogues, rounds, 2), with ABSENT after a dialogue's end."""
    rounds = np.array([len(dialogue) for dialogue in dialogues])
    table = np.full((len(rounds), rounds.max(), 2), ABSENT, dtype=np.int32)
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(dialogues)), np.int32)
    table[np.arange(rounds.max()) < rounds[:, None]] = numbers.reshape(-1, 2)
    return table


@dataclass(frozen=True)
class Sentences:
    """Each distinct sentence as it was written (`texts`) and after tokenising (`words`)."""

    texts: list[str]
    words: list[str]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Sentences":
        return cls(list(texts), [normalise(text) for text in texts])

    def used_by(self, *indices: np.ndarray) -> tuple["Sentences", list[np.ndarray]]:
        """Only the sentences that the index arrays name, and the arrays renumbered to match."""
        used = np.flatnonzero(np.bincount(np.concatenate([array[array != ABSENT] for array in indices])))
        renumbered = np.full(len(self.texts) + 1, ABSENT, dtype=np.int32)  # ABSENT reads the spare last cell
        renumbered[used] = np.arange(len(used))
        kept = Sentences(*([column[index] for index in used.tolist()] for column in (self.texts, self.words)))
        return kept, [renumbered[array] for array in indices]

    def save(self, path: Path) -> None:
        pq.write_table(pa.table({"text": self.texts, "words": self.words}), path)

    @classmethod
    def load(cls, path: Path) -> "Sentences":
        table = pq.read_table(path)
        return cls(table["text"].to_pylist(), table["words"].to_pylist())


@dataclass(frozen=True)
class Dialogues:
    """Captions, questions and answers are indices into `sentences`, or ABSENT.

    image_ids, captions: (dialogues,). questions, answers: (dialogues, rounds).
    """

    sentences: Sentences
    image_ids: np.ndarray
    captions: np.ndarray
    questions: np.ndarray
    answers: np.ndarray

    @classmethod
    def of(
        cls, image_ids: Sequence[int], captions: Sequence[str], rounds: Sequence[Sequence[tuple[str, str | None]]]
    ) -> "Dialogues":
        """rounds: each dialogue's questions and answers. An answer that is None has not been given yet."""
        numbers: dict[str, int] = {}

        def number(text: str | None) -> int:
            return ABSENT if text is None else numbers.setdefault(text, len(numbers))

        table = by_round([[(number(question), number(answer)) for question, answer in own] for own in rounds])
        captioned = np.array([number(caption) for caption in captions], dtype=np.int32)
        return cls(Sentences.of(list(numbers)), np.array(image_ids), captioned, table[..., 0], table[..., 1])

    def __len__(self) -> int:
        return len(self.image_ids)

    @property
    def rounds(self) -> np.ndarray:
        """How many rounds each dialogue has."""
        return np.asarray((self.questions != ABSENT).sum(axis=1))

    def words_of(self, indices: np.ndarray) -> list[str]:
        """The tokenised sentences at `indices`, row by row, leaving out the absent ones."""
        return [self.sentences.words[index] for index in indices[indices != ABSENT].tolist()]

    def texts_of(self, indices: np.ndarray) -> list[str]:
        """The same, as they were written."""
        return [self.sentences.texts[index] for index in indices[indices != ABSENT].tolist()]

    def pairs(self) -> list[tuple[int, int]]:
        """The question and answer of every answered round."""
        answered = self.answers != ABSENT
        return list(zip(self.questions[answered].tolist(), self.answers[answered].tolist(), strict=True))

    def select(self, rows: np.ndarray) -> "Dialogues":
        sentences, (captions, questions, answers) = self.sentences.used_by(
            self.captions[rows], self.questions[rows], self.answers[rows]
        )
        return Dialogues(sentences, self.image_ids[rows], captions, questions, answers)

    def save(self, folder: Path, split: str) -> None:
        self.sentences.save(folder / f"{split}.sentences.parquet")
        columns = {
            "image_id": self.image_ids,
            "caption": self.captions,
            "questions": to_lists(self.questions),
            "answers": to_lists(self.answers),
        }
        pq.write_table(pa.table(columns), folder / f"{split}.dialogues.parquet")

    @classmethod
    def load(cls, folder: Path, split: str) -> "Dialogues":
        table = pq.read_table(folder / f"{split}.dialogues.parquet")
        return cls(
            Sentences.load(folder / f"{split}.sentences.parquet"),
            table["image_id"].to_numpy(),
            table["caption"].to_numpy(),
            from_lists(table["questions"]),
            from_lists(table["answers"]),
        )

    @classmethod
    def load_if_present(cls, folder: Path, split: str) -> "Dialogues | None":
        return cls.load(folder, split) if (folder / f"{split}.dialogues.parquet").exists() else None


@dataclass(frozen=True)
class Candidates:
    """The answers to rank, one row for each round that has any.

    dialogue, round: (rows,), where in the split the round is, counted from 0.
    options: (rows, options), indices into `sentences`.
    truth: (rows,), which option is the true answer, or ABSENT.
    relevance: (rows, options), from dense annotations, and all 0 where the round has none.
    built: whether they were built from training answers, and are not the data set's own.
    """

    sentences: Sentences
    dialogue: np.ndarray
    round: np.ndarray
    options: np.ndarray
    truth: np.ndarray
    relevance: np.ndarray
    built: bool = False

    def __len__(self) -> int:
        return len(self.options)

    def select(self, rows: np.ndarray) -> "Candidates":
        return replace(
            self,
            dialogue=self.dialogue[rows],
            round=self.round[rows],
            options=self.options[rows],
            truth=self.truth[rows],
            relevance=self.relevance[rows],
        )

    def of_dialogues(self, dialogues: range) -> "Candidates":
        """The rounds of these dialogues, numbered as in a split of them alone."""
        own = self.select((self.dialogue >= dialogues.start) & (self.dialogue < dialogues.stop))
        sentences, (options,) = own.sentences.used_by(own.options)
        return replace(own, sentences=sentences, options=options, dialogue=own.dialogue - dialogues.start)

    def save(self, folder: Path, split: str) -> None:
        self.sentences.save(folder / f"{split}.options.parquet")
        columns = {
            "dialogue": self.dialogue,
            "round": self.round,
            "options": to_lists(self.options),
            "truth": self.truth,
            "relevance": to_lists(self.relevance),
            "built": np.full(len(self), self.built),
        }
        pq.write_table(pa.table(columns), folder / f"{split}.candidates.parquet")

    @classmethod
    def load(cls, folder: Path, split: str) -> "Candidates":
        table = pq.read_table(folder / f"{split}.candidates.parquet")
        return cls(
            Sentences.load(folder / f"{split}.options.parquet"),
            table["dialogue"].to_numpy(),
            table["round"].to_numpy(),
            from_lists(table["options"]),
            table["truth"].to_numpy(),
            from_lists(table["relevance"]),
            table["built"][0].as_py(),
        )

    @classmethod
    def load_if_present(cls, folder: Path, split: str) -> "Candidates | None":
        return cls.load(folder, split) if (folder / f"{split}.candidates.parquet").exists() else None
