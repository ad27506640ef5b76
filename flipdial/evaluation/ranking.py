"""S_M: every candidate answer scored by a model's likelihood."""

from collections.abc import Callable

import numpy as np
import torch

from flipdial.data.batches import Corpus
from flipdial.data.dialogues import Candidates
from flipdial.models.base import DialogueModel, Sampling

DIALOGUES_AT_ONCE = 16


@torch.no_grad()
def likelihood_scores(
    model: DialogueModel,
    corpus: Corpus,
    candidates: Candidates,
    protocol: str,
    sampling: Sampling,
    advance: Callable[[int], None] = lambda dialogues: None,
) -> np.ndarray:
    """(rows of `candidates`, options). It reads neither the true option nor the ranked round's answer."""
    distinct, identity = np.unique(model.encode(candidates.sentences, model.shape.length), axis=0, return_inverse=True)
    options = identity[candidates.options]
    # Scored in sorted order, and equal sentences once, so that rounding cannot depend on an option's position.
    ordered = np.sort(options, axis=1)
    scores = np.empty(options.shape, dtype=np.float32)
    for dialogues in corpus.in_order(DIALOGUES_AT_ONCE):
        rows = np.flatnonzero((candidates.dialogue >= dialogues[0]) & (candidates.dialogue <= dialogues[-1]))
        if len(rows):
            places = np.stack([candidates.dialogue[rows] - dialogues[0], candidates.round[rows]], axis=1)
            where, ids = (torch.as_tensor(a, device=corpus.device).long() for a in (places, distinct[ordered[rows]]))
            scored = model.score(corpus.batch(dialogues), where, ids, protocol, sampling).cpu().numpy()
            for row, row_scores in zip(rows, scored, strict=True):
                scores[row] = row_scores[np.searchsorted(ordered[row], options[row])]
        advance(len(dialogues))
    return scores
