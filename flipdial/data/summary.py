"""The summary stage: what the data holds, and how much of it each model will not be able to read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues
from flipdial.data.shape import Shape, measure_shape
from flipdial.data.vocabulary import Vocabulary
from flipdial.models.card import ModelCard
from flipdial.settings import ModelSettings


@dataclass(frozen=True)
class _Counts:
    """One split under one vocabulary. lengths, unknown: the words of each distinct sentence."""

    split: Dialogues
    lengths: np.ndarray
    unknown: np.ndarray

    def unknown_words(self) -> str:
        said = np.concatenate([self.split.captions, self._spoken()])
        return _share(self.unknown[said].sum(), self.lengths[said].sum())

    def cut_sentences(self, shape: Shape) -> str:
        captions, spoken = self.lengths[self.split.captions], self.lengths[self._spoken()]
        cut = (captions > shape.caption_length).sum() + (spoken > shape.length).sum()
        return _share(cut, len(spoken) + int(np.count_nonzero(captions)))

    def _spoken(self) -> np.ndarray:
        both = np.stack([self.split.questions, self.split.answers])
        return np.asarray(both[both != ABSENT])


def summarise_data(
    tokens: Path, vocabulary: Path | None, trained: dict[str, ModelSettings], saved: dict[str, Path]
) -> list[str]:
    """trained: the models that will be trained. saved: the folders of those that are fine-tuned or only evaluated."""
    splits = {
        name: split for name in ("train", "dev", "val", "test") if (split := Dialogues.load_if_present(tokens, name))
    }
    lines = [
        f"{name}: {len(split):,} dialogues, {split.rounds.sum():,} rounds, {len(set(split.image_ids)):,} images, "
        f"{sum(map(bool, split.words_of(split.captions))):,} captions"
        for name, split in splits.items()
    ]
    splits.pop("dev", None)
    given = {name: offered for name in splits if (offered := Candidates.load_if_present(tokens, name))}
    lines += [
        f"{name}: {len(offered):,} rounds with candidates, {offered.relevance.any(axis=1).sum():,} densely annotated"
        for name, offered in given.items()
    ]
    counted: dict[tuple[str, ...], dict[str, _Counts]] = {}
    alike: dict[str, list[str]] = {}
    for name in trained or saved:
        known = Vocabulary.of_folders(saved.get(name), vocabulary)
        if (words := (str(known.spells_numbers), *known.words)) not in counted:
            counted[words] = {key: _Counts(split, *known.count(split.sentences)) for key, split in splits.items()}
        counts, shape = counted[words], Shape(**ModelCard.load(saved[name]).shape) if name in saved else None
        if name in trained:
            shape = measure_shape(splits["train"], counts["train"].lengths, trained[name], 0, shape)
        assert shape
        cut = [f"{each.cut_sentences(shape)} in {key}" for key, each in counts.items()]
        for offered in given.values():
            too_long = (known.count(offered.sentences)[0] > shape.length)[offered.options]
            cut.append(f"{_share(too_long.sum(), too_long.size)} of its candidates")
        unknown = ", ".join(f"{each.unknown_words()} in {key}" for key, each in counts.items())
        facts = (
            f"unknown words, beside {len(known) - 2:,} known: {unknown}",
            f"sentences cut to {shape.length} words, or captions to {shape.caption_length}: {', '.join(cut)}",
        )
        for fact in facts:
            alike.setdefault(fact, []).append(name)
    return lines + [f"{', '.join(names)}: {fact}" for fact, names in alike.items()]


def _share(part: int, whole: int) -> str:
    return f"{part / max(1, whole):.1%} ({part:,})"
