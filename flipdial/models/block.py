"""Models B and B_AR: write questions and answers alike, a block of dialogue at a time (FlipDial, Eq. 3).

As published, the block is the whole dialogue, with one latent. With `share_rounds`, each round is a block: all
rounds use the same weights, and each has its own latent, whose prior reads the rounds before it.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flipdial.data.batches import ANSWER, QUESTION, Batch, Corpus
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.models.base import OTHER_NOISE, Sampling, Written
from flipdial.models.cvae import Cvae, Units
from flipdial.models.maps import normalised
from flipdial.settings import BlockSettings


class MaskedLayers(nn.Module):
    """The autoregressive module: masked convolutions along the block's words, laid end to end.

    As published (`width` 0), each layer replaces its input. Otherwise the layers are narrow, dilated and residual.
    """

    KERNEL = 3

    def __init__(self, embedding: int, layers: int, width: int) -> None:
        super().__init__()
        self.narrow = nn.Linear(embedding, width) if width else None
        self.widen = nn.Linear(width, embedding) if width else None
        channels = width or embedding
        self.layers = nn.ModuleList(
            nn.Sequential(
                # Padding on the left alone is the mask: a position reads itself and earlier ones.
                nn.ConstantPad1d(((self.KERNEL - 1) * dilation, 0), 0.0),
                normalised(nn.Conv1d(channels, channels, self.KERNEL, dilation=dilation)),
            )
            for dilation in (2 ** (layer % 4) if width else 1 for layer in range(layers))
        )

    def forward(self, states: Tensor) -> Tensor:
        """(blocks, words, embedding) → the same"""
        if self.narrow is None or self.widen is None:
            return nn.Sequential(*self.layers)(states.mT).mT
        hidden = self.narrow(states).mT.contiguous()
        for layer in self.layers:
            hidden = hidden + layer(hidden) / len(self.layers) ** 0.5
        return states + self.widen(hidden.mT)


class BlockModel(Cvae):
    protocols = ("likelihood", "w2v-true-history", "w2v-own-history", "two-way-block", "two-way-iterative")
    settings: BlockSettings

    def __init__(self, settings: BlockSettings, shape: Shape, vocabulary: Vocabulary, vectors: WordVectors) -> None:
        span = 1 if settings.share_rounds else shape.rounds
        window = (settings.history or 2 * shape.rounds) if settings.share_rounds else 0
        super().__init__(settings, shape, vocabulary, vectors, entries=2 * span, window=window)
        self.span = span
        layers = settings.masked_layers
        self.masked = MaskedLayers(settings.embedding, layers, settings.masked_width) if layers else None

    def fit_statistics(self, train: Corpus) -> None:
        super().fit_statistics(train)
        if self.settings.frequency_bias:
            self.words.start_at_frequencies(train.spoken())

    def cut(self, batch: Batch, starts: Tensor) -> tuple[Tensor, Tensor]:
        words = pad(batch.words, (0, 0, 0, 0, 0, self.span - 1), value=PAD)  # future entries are padding (Table 2)
        x = words[:, starts[:, None] + torch.arange(self.span, device=starts.device)]
        return x.flatten(2, 3), self.condition(batch, 2 * starts)

    def all_units(self, batch: Batch) -> Units:
        return self.units(batch, range(0, batch.rounds, self.span))

    def last_units(self, batch: Batch) -> Units:
        first = max(0, batch.rounds - self.span)
        return self.units(batch, range(first, first + 1))

    def posterior_input(self, x: Tensor) -> Tensor:
        """Some answers are blanked, as the answer being predicted is when the model is used iteratively."""
        blanked = torch.rand(x.shape[:2], device=x.device) < self.settings.blank_answers
        blanked[:, QUESTION::2] = False
        return x.masked_fill(blanked[..., None], PAD)

    def decode_states(self, z: Tensor, units: Units, batch: Batch) -> Tensor:
        states = super().decode_states(z, units, batch)
        if self.masked is not None:
            states = self.masked(states.flatten(0, 1).flatten(1, 2)).reshape(states.shape)
        if self.copy is None:
            return states

        # Each answer copies from its round's question: the given one, or where that is blank, the one just decoded.
        of_questions, of_answers = states.unflatten(2, (-1, 2)).unbind(dim=3)
        questions = units.x[:, None, QUESTION::2].expand(of_questions.shape[:-1]).clone()
        if (blank := questions[..., 0] == PAD).any():
            questions[blank] = self.words.most_likely(of_questions.detach()[blank])
        dialogue = units.dialogue.repeat_interleave(blank[0].numel())
        copied = self.copy(
            of_answers.flatten(0, 2), questions.flatten(0, 2), self.visible_caption(batch), dialogue, self.words
        )
        return torch.stack([of_questions, copied.view_as(of_answers)], dim=3).flatten(2, 3)

    def _last_round(self, batch: Batch, noise: Tensor) -> Tensor:
        """Encode the padded block and decode its last round: (dialogues, samples, 2, length, embedding)."""
        units = self.last_units(batch)
        posterior = self.posterior(units.x, units.y, self.prior(units.y))
        entry = 2 * (min(batch.rounds, self.span) - 1)
        return self.decode_states(posterior.sample(noise), units, batch)[:, :, entry : entry + 2]

    def score_last(self, batch: Batch, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        """Approximate: the prior does not see the question, so z comes from the posterior of the d-qa block."""
        noise = sampling.normal(batch.words[:, -1, QUESTION], sampling.posterior_samples, self.settings.latent)
        return self.words.log_likelihood(self._last_round(batch, noise)[:, :, ANSWER], options)

    def write(self, batch: Batch, slot: int, sampling: Sampling) -> Written:
        return self._written(self._last_round(batch, self.writing_noise(batch, slot, sampling)))

    def imagine(self, batch: Batch, sampling: Sampling) -> Written:
        words, blocks = batch.words.clone(), []
        for first in range(0, batch.rounds, self.span):
            so_far = replace(batch, words=words).between(0, first + 1)
            units = self.units(so_far, range(first, first + 1))
            z = self.prior(units.y).sample(self.writing_noise(so_far, OTHER_NOISE, sampling))
            blocks.append(self.decode_states(z, units, batch)[:, 0].unflatten(1, (-1, 2))[:, : batch.rounds - first])
            words[:, first : first + self.span] = self.words.most_likely(blocks[-1])
        return Written(words, lambda truth: self.words.cross_entropy(torch.cat(blocks, dim=1), truth))

    def _written(self, states: Tensor) -> Written:
        return Written(self.words.most_likely(states), lambda truth: self.words.cross_entropy(states, truth))
