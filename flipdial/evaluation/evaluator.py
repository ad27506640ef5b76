"""The evaluate stage: one model under every protocol that it supports, with checks and examples."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.features import load_features
from flipdial.data.vectors import WordVectors
from flipdial.evaluation.checks import latent_use, shuffle_effects
from flipdial.evaluation.generation import Generation, generate, question_relevance, repeated, sample_answers
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.metrics import ranked
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.ranking import likelihood_scores
from flipdial.evaluation.results import EVALUATION, RECIPROCAL_RANKS
from flipdial.evaluation.similarity import Similarity
from flipdial.files import write_json
from flipdial.models.base import Sampling
from flipdial.models.saved import best_device, load_model

EXAMPLES = 4

Measured = dict[str, tuple[np.ndarray, np.ndarray]]


class Evaluator:
    """`progress` is told the work done and the work in all."""

    def __init__(
        self, job: EvaluationJob, model: Path, features: Path | None, progress: Callable[[int, int], None]
    ) -> None:
        self.job, self.progress, self.done = job, progress, 0
        self.model = load_model(model, best_device())
        self.split = Dialogues.load(job.tokens, job.settings.split)
        self.corpus = self.model.corpus(self.split, load_features(features, self.split.image_ids))
        self.candidates = Candidates.load(job.candidates, job.settings.split)
        self.vectors = WordVectors.load(job.vectors)
        self.similarity = Similarity(self.candidates, self.vectors)
        self.sampling = Sampling.of(job.settings)
        self.examples: dict[str, list[Any]] = {}

    def run(self) -> None:
        model, rows = self.model, []
        for name in model.protocols:
            measured = self._ranking(name) if PROTOCOLS[name].family == "likelihood" else self._writing(name)
            rows.append(
                self.job.row(name, self.candidates, measured) | ({"oracle": True} if PROTOCOLS[name].oracle else {})
            )
            if name == model.protocols[0]:
                np.save(self.job.out / RECIPROCAL_RANKS, measured["mrr"][0])
        evaluation = {
            "rows": rows,
            "latent": latent_use(model, self.corpus) if model.has_latent else None,
            "shuffled": shuffle_effects(model, self.corpus, self.candidates, self.sampling),
            "examples": self.examples,
        }
        write_json(self.job.out / EVALUATION, evaluation)

    def _advance(self, dialogues: int) -> None:
        self.done += dialogues
        self.progress(self.done, len(self.split) * (len(self.model.protocols) + 1))  # one more for the checks

    def _ranking(self, protocol: str) -> Measured:
        scores = likelihood_scores(self.model, self.corpus, self.candidates, protocol, self.sampling, self._advance)
        return ranked(scores, self.candidates)

    def _writing(self, protocol: str) -> Measured:
        written = generate(self.model, self.corpus, protocol, self.sampling, self._advance)
        measured: Measured = {}
        if two_way := PROTOCOLS[protocol].family == "two-way":
            self.examples[protocol] = _first_dialogues(
                written, list(zip(written.questions, written.answers, strict=True))
            )
        else:
            measured |= ranked(self.similarity.scores(written.answers_for(self.candidates)), self.candidates)
        measured["ce"] = written.ce, written.dialogue
        if self.model.has_latent:
            measured["kld"] = written.kld, np.arange(len(self.split))
            measured["dispersion"] = written.dispersion, np.arange(len(self.split))
        if two_way or "two-way-block" in self.model.protocols:  # a block model rewrites the questions it is given
            captions = self.split.words_of(self.split.captions[written.dialogue])
            measured["question_relevance"] = (
                question_relevance(written.questions, captions, self.vectors),
                written.dialogue,
            )
        if two_way:
            measured |= self._questions(written)
        if two_way or "answers" not in self.examples:
            batch = written.first if two_way else self.corpus.batch(np.arange(len(written.first)))
            samples = sample_answers(self.model, batch, self.sampling)
            distinct = np.array([len(set(answers)) / len(answers) for answers in samples])
            measured["distinct_answers"] = distinct, written.dialogue[: len(samples)]
            if not two_way:
                self.examples["answers"] = _first_dialogues(written, samples)
        return measured

    def _questions(self, written: Generation) -> Measured:
        measured = {"repeated_questions": (repeated(written.questions, written.dialogue), written.dialogue)}
        if train := Dialogues.load_if_present(self.job.tokens, "train"):
            known = set(train.words_of(train.questions))
            measured["copied_questions"] = np.array([q in known for q in written.questions], float), written.dialogue
        return measured


def _first_dialogues(written: Generation, by_round: list[Any]) -> list[list[Any]]:
    """The split's first dialogues, and not its best: examples are not picked."""
    shown = range(min(EXAMPLES, len(written.first)))
    return [[by_round[index] for index in np.flatnonzero(written.dialogue == dialogue)] for dialogue in shown]
