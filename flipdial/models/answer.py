"""Model A: answers one question at a time, given the image, the caption and the dialogue so far (FlipDial, Eq. 4).

Its decoder never sees the answer, so one decoding of a latent sample scores every candidate.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from flipdial.data.batches import ANSWER, QUESTION, Batch, Corpus
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import Vocabulary
from flipdial.models.base import Sampling, Written
from flipdial.models.cvae import Cvae, Units
from flipdial.models.gaussian import Gaussian
from flipdial.settings import CvaeSettings


class AnswerModel(Cvae):
    protocols = ("lw", "elbo", "w2v", "w2v-recon")

    def __init__(self, settings: CvaeSettings, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors) -> None:
        super().__init__(
            settings, shape, vocabulary, vectors, entries=1, window=settings.history or 2 * shape.rounds - 1
        )

    def fit_statistics(self, train: Corpus) -> None:
        super().fit_statistics(train)
        if self.settings.frequency_bias:
            self.words.start_at_frequencies(train.spoken(ANSWER))

    def cut(self, batch: Batch, starts: Tensor) -> tuple[Tensor, Tensor]:
        return batch.words[:, starts, ANSWER:], self.condition(batch, 2 * starts + 1)

    def decode_states(self, z: Tensor, units: Units, batch: Batch) -> Tensor:
        states = super().decode_states(z, units, batch)
        if self.copy is None:
            return states
        questions = batch.words[units.dialogue, units.round, QUESTION]
        return self.copy(states, questions, self.visible_caption(batch), units.dialogue, self.words)

    def score_last(self, batch: Batch, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        units = self.last_units(batch)
        prior, question = self.prior(units.y), batch.words[:, -1, QUESTION]
        if protocol == "lw":
            noise = sampling.normal(question, (sampling.prior_samples + 1) // 2, self.settings.latent)
            # Mirrored pairs, which take much of the luck out of whether "yes" or "no" draws more samples.
            z = prior.sample(torch.cat([noise, -noise], dim=1)[:, : sampling.prior_samples])
            return self.words.log_likelihood(self.decode_states(z, units, batch)[:, :, 0], options)

        # The ELBO, from one sample whose noise all options share, so that luck favours none of them.
        count = options.shape[1]
        prior = Gaussian(*(part.repeat_interleave(count, dim=0) for part in prior))
        posterior = self.posterior(options.flatten(0, 1)[:, None], units.y.repeat_interleave(count, dim=0), prior)
        z = posterior.sample(sampling.normal(question, 1, self.settings.latent).repeat_interleave(count, dim=0))
        states = self.decode_states(z.view(len(batch), count, -1), units, batch)[:, :, 0]
        return -self.words.cross_entropy(states, options) - posterior.kl(prior).sum(dim=1).view(-1, count)

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        units = self.last_units(batch)
        return self._answer(self.prior(units.y), units, batch, sampling)

    def reconstruct(self, batch: Batch, sampling: Sampling) -> Written:
        units = self.last_units(batch)
        return self._answer(self.posterior(units.x, units.y, self.prior(units.y)), units, batch, sampling)

    def _answer(self, latent: Gaussian, units: Units, batch: Batch, sampling: Sampling) -> Written:
        z = latent.sample(self.writing_noise(batch, ANSWER, sampling))
        states = self.decode_states(z, units, batch)
        words = torch.cat([batch.words[:, -1:, :ANSWER], self.words.most_likely(states)], dim=2)
        return Written(words, lambda truth: pad(self.words.cross_entropy(states, truth[:, :, ANSWER:]), (1, 0)))
