"""The ways of having a model write: FlipDial's Table 2, and block generation."""

from dataclasses import replace

from flipdial.data.batches import ANSWER, QUESTION, Batch
from flipdial.models.base import DialogueModel, Sampling, Transcript, round_by_round


def with_true_history(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-qa"""
    return model.converse(batch, (ANSWER,), False, sampling)


def with_own_history(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-qâ"""
    return model.converse(batch, (ANSWER,), True, sampling)


def reconstructing(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """An oracle: the model is shown the answer."""
    return round_by_round(
        batch, (ANSWER,), False, lambda true, t, _: model.reconstruct(true.between(0, t + 1), sampling)
    )


def iteratively(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-q̂â"""
    return model.converse(batch, (QUESTION, ANSWER), True, sampling)


def as_a_block(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    written = model.imagine(batch.blank(batch.rounds), sampling)
    words = written.words * batch.present[..., None, None]
    return Transcript(replace(batch, words=words), words, written.cross_entropy(batch.words))


WRITERS = {
    "w2v": with_true_history,
    "w2v-recon": reconstructing,
    "w2v-true-history": with_true_history,
    "w2v-own-history": with_own_history,
    "two-way-block": as_a_block,
    "two-way-iterative": iteratively,
}
