"""The ways of having a model write: FlipDial's Table 2, and block generation."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from flipdial.data.batches import ANSWER, QUESTION, Batch
from flipdial.models.base import DialogueModel, Sampling, Written


class Transcript(NamedTuple):
    """dialogue: the questions that were given or written, and the answers that were written.
    output: what the model put out for each round, with its reconstruction of a question that it was given.
    cross_entropy: (dialogues, rounds, 2), of the true sentences under that output.
    """

    dialogue: Batch
    output: Tensor
    cross_entropy: Tensor


def _round_by_round(
    batch: Batch, slots: tuple[int, ...], write: Callable[[Batch, Batch, int, int], Written]
) -> Transcript:
    """Fill `slots` of every round. `write` is given the true dialogues, the model's own, the round and the slot."""
    own = replace(batch, words=batch.words.clone())
    output, cross_entropy = batch.words.clone(), torch.zeros(batch.words.shape[:3], device=batch.words.device)
    for round_ in range(batch.rounds):
        going = batch.present[:, round_]
        for slot in slots:
            written = write(batch[going], own[going], round_, slot)
            own.words[going, round_, slot] = written.words[:, 0, slot]
            kept = slice(None) if slot == slots[0] else slice(slot, None)
            output[going, round_, kept] = written.words[:, 0, kept]
            cross_entropy[going, round_, kept] = written.cross_entropy(batch.words[going, round_, None])[:, 0, kept]
    return Transcript(own, output, cross_entropy)


def with_true_history(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-qa"""
    return _round_by_round(batch, (ANSWER,), lambda true, _, t, slot: model.write(true.before(t, slot), slot, sampling))


def with_own_history(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-qâ"""
    return _round_by_round(batch, (ANSWER,), lambda _, own, t, slot: model.write(own.before(t, slot), slot, sampling))


def reconstructing(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """An oracle: the model is shown the answer."""
    return _round_by_round(
        batch, (ANSWER,), lambda true, _, t, slot: model.reconstruct(true.between(0, t + 1), sampling)
    )


def iteratively(model: DialogueModel, batch: Batch, sampling: Sampling) -> Transcript:
    """d-q̂â"""
    both = (QUESTION, ANSWER)
    return _round_by_round(batch, both, lambda _, own, t, slot: model.write(own.before(t, slot), slot, sampling))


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
