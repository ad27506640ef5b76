"""The candidates stage: answers to rank, built as VisDial's were, for a split that has none."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path

import numpy as np

from flipdial.data.dialogues import ABSENT, Candidates, Dialogues, Sentences
from flipdial.errors import UserError

OPTIONS, PLAUSIBLE, POPULAR = 100, 50, 30
NEIGHBOURS = 200


def provide_candidates(tokens: Path, split: str, seed: int, out: Path) -> None:
    """Write the held-out split's own candidates if it has them, and built ones otherwise and for the dev split."""
    train, given = Dialogues.load_if_present(tokens, "train"), Candidates.load_if_present(tokens, split)
    if train:
        build_candidates(Dialogues.load(tokens, "dev"), train, seed).save(out, "dev")
        given = given or build_candidates(Dialogues.load(tokens, split), train, seed)
    if not given:
        raise UserError(f"the {split} file has no answer_options, and there is no train file to build them from")
    given.save(out, split)


def build_candidates(split: Dialogues, train: Dialogues, seed: int) -> Candidates:
    """For each round: the true answer, answers to similar training questions, frequent answers, and random ones."""
    random = np.random.default_rng(seed)
    pool = _AnswerPool(train, random)
    dialogue, round_ = np.nonzero(split.answers != ABSENT)
    texts = pool.texts | dict(zip(split.sentences.words, split.sentences.texts, strict=True))
    numbering = {words: index for index, words in enumerate(texts)}

    options = np.empty((len(dialogue), min(OPTIONS, len(pool.answers))), dtype=np.int32)
    truth = np.empty(len(dialogue), dtype=np.int64)
    for row, (question, answer) in enumerate(split.pairs()):
        chosen = pool.options(split.sentences.words[question], split.sentences.words[answer], options.shape[1])
        order = random.permutation(len(chosen))
        options[row], truth[row] = [numbering[chosen[index]] for index in order.tolist()], order.argmin()
    sentences, (options,) = Sentences(list(texts.values()), list(texts)).used_by(options)
    return Candidates(sentences, dialogue, round_, options, truth, np.zeros(options.shape, np.float32), built=True)


class _AnswerPool:
    """The training answers, which count as distinct when their words differ."""

    def __init__(self, train: Dialogues, random: np.random.Generator) -> None:
        words, pairs = train.sentences.words, train.pairs()
        self.random = random
        self.texts = {words[answer]: train.sentences.texts[answer] for _, answer in pairs}
        self.answers = [answer for answer, _ in Counter(words[answer] for _, answer in pairs).most_common()]
        distinct = list(dict.fromkeys((words[question], words[answer]) for question, answer in pairs))
        # Shuffled first, so that one question's answers come in no particular order.
        self.pairs = sorted(
            (distinct[index] for index in random.permutation(len(distinct)).tolist()), key=itemgetter(0)
        )
        self.questions = [question for question, _ in self.pairs]

    def options(self, question: str, truth: str, count: int) -> list[str]:
        """`count` distinct answers, the true one first."""
        chosen = {truth: None}
        _extend(chosen, self.answers[:POPULAR], count)
        _extend(chosen, self._plausible(question), min(count, len(chosen) + PLAUSIBLE))
        _extend(chosen, (self.answers[i] for i in self.random.choice(len(self.answers), count, replace=False)), count)
        return list(chosen)

    def _plausible(self, question: str) -> list[str]:
        """Answers to the questions that begin most like this one, those that share the most words first.

        Such questions are neighbours in alphabetical order, so the cost does not grow with the training set.
        """
        first, last = bisect_left(self.questions, question), bisect_right(self.questions, question)
        centre = int(self.random.integers(first, last + 1))
        nearby = self.pairs[max(0, centre - NEIGHBOURS // 2) : centre + NEIGHBOURS // 2]
        asked = set(question.split())

        def overlap(other: set[str]) -> float:
            shared = len(asked & other)
            return shared / max(1, len(asked) + len(other) - shared)

        overlaps = {other: overlap(set(other.split())) for other in {other for other, _ in nearby}}
        return [answer for _, answer in sorted(nearby, key=lambda pair: overlaps[pair[0]], reverse=True)]


def _extend(chosen: dict[str, None], answers: Iterable[str], limit: int) -> None:
    for answer in answers:
        if len(chosen) >= limit:
            return
        chosen[answer] = None
