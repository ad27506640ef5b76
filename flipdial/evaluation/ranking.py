"""S_M: every candidate answer scored by a model's likelihood."""

from collections.abc import Callable

import numpy as np
import torch

from flipdial.data.batches import Corpus
from flipdial.data.candidates import build_candidates
from flipdial.data.dialogues import Candidates
from flipdial.evaluation.metrics import ranking_metrics
from flipdial.models.base import DialogueModel, Sampling

DIALOGUES_AT_ONCE = 16
CALIBRATION_ROUNDS = 300
CALIBRATION_WEIGHTS = np.linspace(0, 0.6, 7)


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
    if protocol == "calibrated":
        return calibrated(
            model, candidates, likelihood_scores(model, corpus, candidates, "likelihood", sampling, advance)
        )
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


def calibrated(model: DialogueModel, candidates: Candidates, likelihood: np.ndarray) -> np.ndarray:
    """Likelihoods, less a share of how common each answer is in itself."""
    return np.asarray(likelihood - model.calibration.weight.item() * _commonness(model, candidates))


def fit_calibration(model: DialogueModel, dev: Corpus) -> None:
    """Choose the weight with the best MRR on dev.

    The candidates are dev's own answers: among training answers, the bigram model would give the true one away.
    """
    enough = np.arange(len(dev))[: 1 + np.searchsorted(dev.rounds.cumsum(), CALIBRATION_ROUNDS)]
    candidates = build_candidates(dev.dialogues.select(enough), dev.dialogues, seed=0)
    likelihood, common = (
        likelihood_scores(model, dev, candidates, "likelihood", Sampling()),
        _commonness(model, candidates),
    )

    def mrr(weight: float) -> float:
        return float(
            ranking_metrics(likelihood - weight * common, candidates.truth, candidates.relevance)["mrr"].mean()
        )

    model.calibration.weight.fill_(max(CALIBRATION_WEIGHTS, key=mrr))


def _commonness(model: DialogueModel, candidates: Candidates) -> np.ndarray:
    ids = torch.as_tensor(model.encode(candidates.sentences, model.shape.length), device=model.device)
    return np.asarray(model.calibration(ids.long()).cpu().numpy()[candidates.options])
