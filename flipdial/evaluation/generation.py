"""Running a writing protocol over a split, and measuring what was written (FlipDial, Tables 4 to 6)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flipdial.data.batches import ANSWER, QUESTION, Batch, Corpus
from flipdial.data.dialogues import Candidates
from flipdial.data.text import normalise
from flipdial.data.vectors import WordVectors
from flipdial.evaluation.writing import WRITERS, with_true_history
from flipdial.models.base import DialogueModel, Sampling

DIALOGUES_AT_ONCE = 64
ANSWER_SAMPLES = 5


@dataclass(frozen=True)
class Generation:
    """questions, answers: tokenised text for each round of the split. `dialogue` and `round` say which round.
    ce: for each round. kld, dispersion: for each dialogue, and empty for a model with no latent.
    first: the first batch of the dialogues that were written.
    """

    dialogue: np.ndarray
    round: np.ndarray
    questions: list[str]
    answers: list[str]
    ce: np.ndarray
    kld: np.ndarray
    dispersion: np.ndarray
    first: Batch

    def answers_for(self, candidates: Candidates) -> list[str]:
        starts = np.flatnonzero(self.round == 0)
        return [self.answers[index] for index in starts[candidates.dialogue] + candidates.round]


@torch.no_grad()
def generate(
    model: DialogueModel,
    corpus: Corpus,
    protocol: str,
    sampling: Sampling,
    advance: Callable[[int], None] = lambda dialogues: None,
) -> Generation:
    questions: list[str] = []
    answers: list[str] = []
    ce, kld, dispersion = [], [], []
    for rows in corpus.in_order(DIALOGUES_AT_ONCE):
        batch = corpus.batch(rows)
        transcript = WRITERS[protocol](model, batch, sampling)
        if rows[0] == 0:
            first = transcript.dialogue
        questions += map(normalise, model.decode(transcript.output[batch.present][:, QUESTION]))
        answers += map(normalise, model.decode(transcript.output[batch.present][:, ANSWER]))
        ce += transcript.cross_entropy[batch.present].sum(dim=1).tolist()
        if model.has_latent:
            prior, written, owner = model.latents(transcript.dialogue)
            _, true, _ = model.latents(batch)
            kld += _by_dialogue(written.kl(prior), owner)
            dispersion += _by_dialogue(written.kl(true), owner)
        advance(len(rows))
    dialogue, round_ = np.nonzero(np.arange(corpus.rounds.max()) < corpus.rounds[:, None])
    return Generation(dialogue, round_, questions, answers, np.array(ce), np.array(kld), np.array(dispersion), first)


def _by_dialogue(kl: Tensor, owner: Tensor) -> list[float]:
    return list(np.bincount(owner.cpu().numpy(), kl.sum(dim=1).cpu().numpy()))


@torch.no_grad()
def sample_answers(model: DialogueModel, batch: Batch, sampling: Sampling) -> list[tuple[str, ...]]:
    """Several answers to each question of these dialogues, each given the history that they hold."""
    seeds = range(sampling.seed + 1, sampling.seed + 1 + ANSWER_SAMPLES)
    transcripts = (with_true_history(model, batch, replace(sampling, seed=seed)) for seed in seeds)
    return list(zip(*(model.decode(each.output[batch.present][:, ANSWER]) for each in transcripts), strict=True))


def question_relevance(questions: list[str], captions: list[str], vectors: WordVectors) -> np.ndarray:
    """The paper's sim(c, q): the cosine between each question and its caption."""
    return np.asarray((vectors.directions(questions) * vectors.directions(captions)).sum(axis=1), dtype=float)


def repeated(questions: list[str], dialogue: np.ndarray) -> np.ndarray:
    """1 for each question that its dialogue has asked before."""
    first: dict[tuple[int, str], int] = {}
    asked = enumerate(zip(dialogue.tolist(), questions, strict=True))
    return np.array([first.setdefault(question, index) != index for index, question in asked], dtype=float)
