"""Whether a model really uses its latent, the image and the question. A good score alone does not show it."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flipdial.data.batches import QUESTION, Corpus
from flipdial.data.dialogues import ABSENT, Candidates
from flipdial.evaluation.metrics import mean_and_interval, ranked
from flipdial.evaluation.ranking import DIALOGUES_AT_ONCE, likelihood_scores
from flipdial.models.base import DialogueModel, Sampling

DIALOGUES = 150
PRIOR_SAMPLES = 4
COLLAPSED_BELOW = 0.5  # nats a round
ACTIVE_ABOVE = 0.01  # nats a unit


@torch.no_grad()
def latent_use(model: DialogueModel, corpus: Corpus) -> dict[str, Any]:
    divergences = []
    for rows in corpus.in_order(DIALOGUES_AT_ONCE):
        prior, posterior, _ = model.latents(corpus.batch(rows))
        divergences.append(posterior.kl(prior).cpu())
    kl = torch.cat(divergences)
    per_round = float(kl.sum() / corpus.rounds.sum())
    active = int((kl.mean(dim=0) > ACTIVE_ABOVE).sum())
    return {"kl": per_round, "active": active, "units": kl.shape[1], "collapsed": per_round < COLLAPSED_BELOW}


def shuffle_effects(
    model: DialogueModel, corpus: Corpus, candidates: Candidates, sampling: Sampling
) -> dict[str, dict[str, Any]]:
    """How much MRR falls when the questions, or the images, are dealt out at random, with the paired interval."""
    candidates = candidates.select(np.isin(candidates.dialogue, np.unique(candidates.dialogue)[:DIALOGUES]))
    sampling = replace(sampling, prior_samples=PRIOR_SAMPLES, posterior_samples=1)

    def reciprocal_ranks(data: Corpus) -> np.ndarray:
        return ranked(likelihood_scores(model, data, candidates, model.protocols[0], sampling), candidates)["mrr"][0]

    random = np.random.default_rng(sampling.seed)
    shuffled = {"questions": copy(corpus)}
    entries = shuffled["questions"].entries = corpus.entries.clone()
    asked = entries[..., QUESTION] != ABSENT
    entries[..., QUESTION][asked] = entries[..., QUESTION][asked][random.permutation(int(asked.sum()))]
    if model.settings.image:
        shuffled["images"] = copy(corpus)
        shuffled["images"].features = corpus.features[random.permutation(len(corpus))]

    intact, effects = reciprocal_ranks(corpus), {}
    for name, data in shuffled.items():
        fall, interval = mean_and_interval(intact - reciprocal_ranks(data), candidates.dialogue)
        effects[name] = {"fall": fall, "interval": interval, "ignored": interval[0] <= 0}
    return effects
