"""What can be had without a model. "Yes" and "no" are 38% of VisDial's answers, so this is a lot."""

from collections import Counter

import numpy as np

from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.vectors import WordVectors
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.metrics import ranked, ranking_metrics
from flipdial.evaluation.results import EVALUATION, RECIPROCAL_RANKS
from flipdial.evaluation.similarity import Similarity
from flipdial.files import write_json

CONSTANTS_TRIED = 30


def evaluate_baselines(job: EvaluationJob) -> None:
    split, candidates = (
        Dialogues.load(job.tokens, job.settings.split),
        Candidates.load(job.candidates, job.settings.split),
    )
    counts, vectors = AnswerCounts(Dialogues.load(job.tokens, "train")), WordVectors.load(job.vectors)
    constant = counts.best_constant(Candidates.load(job.candidates, "dev"), vectors)
    by_frequency = ranked(counts.frequency_scores(candidates), candidates)
    by_type = ranked(counts.question_type_scores(split, candidates), candidates)
    by_constant = ranked(Similarity(candidates, vectors).constant_scores(constant), candidates)
    rows = [
        {"model": "baseline-frequency", **job.row("likelihood", candidates, by_frequency)},
        {"model": "baseline-question-type", **job.row("likelihood", candidates, by_type)},
        {"model": "baseline-constant", **job.row("w2v", candidates, by_constant)},
    ]
    np.save(job.out / RECIPROCAL_RANKS, by_type["mrr"][0])
    write_json(job.out / EVALUATION, {"rows": rows, "constant": constant})


class AnswerCounts:
    def __init__(self, train: Dialogues) -> None:
        words = train.sentences.words
        self.overall = Counter(train.words_of(train.answers))
        self.by_type: dict[str, Counter[str]] = {}
        for question, answer in train.pairs():
            self.by_type.setdefault(question_type(words[question]), Counter())[words[answer]] += 1

    def frequency_scores(self, candidates: Candidates) -> np.ndarray:
        return np.array([self.overall[words] for words in candidates.sentences.words], dtype=float)[candidates.options]

    def question_type_scores(self, split: Dialogues, candidates: Candidates) -> np.ndarray:
        """Frequency after questions with the same first two words. Overall frequency breaks ties."""
        scores = self.frequency_scores(candidates) / (self.overall.total() + 1)
        questions = split.words_of(split.questions[candidates.dialogue, candidates.round])
        for row, question, options in zip(scores, questions, candidates.options.tolist(), strict=True):
            counts = self.by_type.get(question_type(question), Counter())
            row += [counts.get(candidates.sentences.words[option], 0) for option in options]
        return scores

    def best_constant(self, dev: Candidates, vectors: WordVectors) -> str:
        """The frequent answer with the best MRR under S_w2v on the dev set."""
        similarity = Similarity(dev, vectors)
        return max(
            (answer for answer, _ in self.overall.most_common(CONSTANTS_TRIED)),
            key=lambda answer: ranking_metrics(similarity.constant_scores(answer), dev.truth, dev.relevance)[
                "mrr"
            ].mean(),
        )


def question_type(question: str) -> str:
    return " ".join(question.split()[:2])
