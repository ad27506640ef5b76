"""Whether a model really uses its latent, the image and the question. A good score alone does not show it."""

from copy import copy
from dataclasses import replace

import numpy as np
import torch

from flipdial.data.batches import QUESTION, Corpus
from flipdial.data.dialogues import ABSENT, Candidates
from flipdial.evaluation.ranking import DIALOGUES_AT_ONCE, likelihood_scores
from flipdial.models.base import DialogueModel, Sampling

PRIOR_SAMPLES = 4


@torch.no_grad()
def latent_divergences(model: DialogueModel, corpus: Corpus) -> tuple[list[float], int]:
    """Each latent unit's KL, summed over all the latents, and their number."""
    divergences = []
    for rows in corpus.in_order(DIALOGUES_AT_ONCE):
        prior, posterior, _ = model.latents(corpus.batch(rows))
        divergences.append(posterior.kl(prior).cpu())
    kl = torch.cat(divergences)
    return kl.sum(dim=0).tolist(), len(kl)


def shuffle_effects(
    model: DialogueModel, corpus: Corpus, candidates: Candidates, sampling: Sampling
) -> dict[str, np.ndarray]:
    """How far each true answer's log-likelihood falls when the questions, or the images, are dealt out at random."""
    true_answers = replace(
        candidates, options=np.take_along_axis(candidates.options, candidates.truth[:, None], axis=1)
    )
    sampling = replace(sampling, prior_samples=PRIOR_SAMPLES, posterior_samples=1)

    def likelihood(data: Corpus) -> np.ndarray:
        return likelihood_scores(model, data, true_answers, model.protocols[0], sampling)[:, 0]

    random = np.random.default_rng(sampling.seed)
    shuffled = {"questions": copy(corpus)}
    entries = shuffled["questions"].entries = corpus.entries.clone()
    asked = entries[..., QUESTION] != ABSENT
    entries[..., QUESTION][asked] = entries[..., QUESTION][asked][random.permutation(int(asked.sum()))]
    if model.settings.image:
        shuffled["images"] = copy(corpus)
        shuffled["images"].features = corpus.images(random.permutation(len(corpus)))
    intact = likelihood(corpus)
    return {name: intact - likelihood(data) for name, data in shuffled.items()}
