"""Measuring one model on some of a split's dialogues: every protocol that it supports, the checks, and examples."""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from flipdial.data.batches import Corpus
from flipdial.data.dialogues import Candidates, Dialogues
from flipdial.data.features import load_features
from flipdial.data.vectors import WordVectors
from flipdial.evaluation.checks import latent_divergences, shuffle_effects
from flipdial.evaluation.generation import Generation, generate, question_relevance, repeated, sample_answers
from flipdial.evaluation.job import EvaluationJob
from flipdial.evaluation.metrics import Measured, ranked
from flipdial.evaluation.parts import Part, listed
from flipdial.evaluation.protocols import PROTOCOLS
from flipdial.evaluation.ranking import calibrated, likelihood_scores
from flipdial.evaluation.similarity import Similarity
from flipdial.models.base import Sampling
from flipdial.models.saved import best_device, load_model

EXAMPLES = 4
SHUFFLED_DIALOGUES = 150


class Evaluator:
    def __init__(self, job: EvaluationJob, model: Path, features: Path | None) -> None:
        self.job, self.model, self.sampling = job, load_model(model, best_device()), Sampling.of(job.settings)
        self.split = Dialogues.load(job.tokens, job.settings.split)
        self.features = load_features(features, self.split.image_ids)
        self.candidates = Candidates.load(job.candidates, job.settings.split)
        self.vectors = WordVectors.load(job.vectors)
        self.protocols = [
            name for name in self.model.protocols if job.settings.writing or PROTOCOLS[name].family == "likelihood"
        ]

    def measure(self, dialogues: range, advance: Callable[[float], None] = lambda done: None) -> Part:
        """`advance` is told each step's share of the work, in dialogues. The first part also gives the examples."""
        rows, first = np.array(dialogues), dialogues.start
        corpus = self.model.corpus(self.split.select(rows), self.features[rows])
        candidates = self.candidates.of_dialogues(dialogues)
        scores: dict[str, np.ndarray] = {}
        measured: dict[str, Measured] = {}
        examples: dict[str, list[Any]] = {}
        similarity = cache(lambda: Similarity(candidates, self.vectors))

        def step(count: int) -> None:
            advance(count / (len(self.protocols) - ("calibrated" in self.protocols)))

        for name in self.protocols:
            family, measured[name] = PROTOCOLS[name].family, {}
            if family != "likelihood":
                written = generate(self.model, corpus, name, self.sampling, step)
                measured[name] = self._writing(written, corpus, family == "two-way")
                if first == 0:
                    measured[name] |= self._sampled(name, written, corpus, examples)
            if family == "two-way" or not len(candidates):
                continue
            if family == "w2v":
                scores[name] = similarity().scores(written.answers_for(candidates))
            elif name == "calibrated":
                scores[name] = calibrated(self.model, candidates, scores["likelihood"])
            else:
                scores[name] = likelihood_scores(self.model, corpus, candidates, name, self.sampling, step)
            measured[name] = ranked(scores[name], candidates) | measured[name]

        checked = first < SHUFFLED_DIALOGUES and len(candidates)
        falls = shuffle_effects(self.model, corpus, candidates, self.sampling) if checked else {}
        kl, latents = latent_divergences(self.model, corpus) if self.model.has_latent else ([], 0)
        return Part(
            protocols={name: listed(values, first) for name, values in measured.items()},
            shuffled=listed({what: (fall, candidates.dialogue) for what, fall in falls.items()}, first),
            rounds=int(corpus.rounds.sum()),
            kl=kl,
            latents=latents,
            examples={"answers": []} | examples,
        )

    def _writing(self, written: Generation, corpus: Corpus, two_way: bool) -> Measured:
        split, measured = corpus.dialogues, {"ce": (written.ce, written.dialogue)}
        if self.model.has_latent:
            measured["kld"] = written.kld, np.arange(len(split))
            measured["dispersion"] = written.dispersion, np.arange(len(split))
        if two_way or "two-way-block" in self.model.protocols:  # a block model rewrites the questions it is given
            relevance = question_relevance(
                written.questions, split.words_of(split.captions[written.dialogue]), self.vectors
            )
            measured["question_relevance"] = relevance, written.dialogue
        if two_way:
            measured["repeated_questions"] = repeated(written.questions, written.dialogue), written.dialogue
            if known := self._training_questions:
                measured["copied_questions"] = (
                    np.array([q in known for q in written.questions], float),
                    written.dialogue,
                )
        return measured

    def _sampled(self, protocol: str, written: Generation, corpus: Corpus, examples: dict[str, list[Any]]) -> Measured:
        """How much sampled answers differ, for each two-way protocol and the first other one. Fills in `examples`."""
        two_way = PROTOCOLS[protocol].family == "two-way"
        if not two_way and "answers" in examples:
            return {}
        batch = written.first if two_way else corpus.batch(np.arange(len(written.first)))
        samples = sample_answers(self.model, batch, self.sampling)
        shown = list(zip(written.questions, written.answers, strict=True)) if two_way else samples
        # The split's first dialogues, and not its best: examples are not picked.
        examples[protocol if two_way else "answers"] = [
            [shown[index] for index in np.flatnonzero(written.dialogue == dialogue)]
            for dialogue in range(min(EXAMPLES, len(batch)))
        ]
        distinct = np.array([len(set(answers)) / len(answers) for answers in samples])
        return {"distinct_answers": (distinct, written.dialogue[: len(samples)])}

    @cached_property
    def _training_questions(self) -> set[str]:
        train = Dialogues.load_if_present(self.job.tokens, "train")
        return set(train.words_of(train.questions)) if train else set()
