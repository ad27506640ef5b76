"""The conditional VAE behind A, B and B_AR (FlipDial, sections 3 and 4.1).

A dialogue is cut into units, each with one latent: an answer for A, and a round or the whole block for B.
A prior p(z | y), a posterior q(z | x, y) and a decoder p(x | z, y) share the encoded condition y.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from flipdial.data.batches import ANSWER, Batch
from flipdial.data.shape import Shape
from flipdial.data.vectors import WordVectors
from flipdial.data.vocabulary import PAD, Vocabulary
from flipdial.models import maps, vectors
from flipdial.models.base import DialogueModel, Loss, Sampling
from flipdial.models.copying import Copy
from flipdial.models.gaussian import Gaussian
from flipdial.models.layout import Layout
from flipdial.models.words import TiedWords
from flipdial.settings import CvaeSettings

LAYOUTS: dict[str, Layout] = {"maps": maps, "vectors": vectors}


class Units(NamedTuple):
    """x: (units, entries, length). y: each unit's encoded condition. dialogue, round: (units,), where it starts."""

    x: Tensor
    y: Tensor
    dialogue: Tensor
    round: Tensor


class Cvae(DialogueModel):
    has_latent = True
    settings: CvaeSettings
    caption_vectors: Tensor

    def __init__(
        self,
        settings: CvaeSettings,
        shape: Shape,
        vocabulary: Vocabulary,
        vectors: WordVectors,
        entries: int,
        window: int,
    ) -> None:
        """entries: the sentences in a unit. window: the earlier sentences in its condition, or 0 for no history."""
        super().__init__(settings, shape, vocabulary, vectors)
        layout = LAYOUTS[settings.layout]
        self.words = TiedWords(len(vocabulary), settings.embedding, settings.score_padding)
        fixed = torch.from_numpy(vectors.of_words(vocabulary.words))
        self.register_buffer("caption_vectors", fixed / fixed.std().clamp(min=1e-8), persistent=False)

        self.image = layout.Image(settings, shape) if settings.image else None
        self.caption = layout.Sentences(settings, 1, fixed.shape[1], grounded=False)
        self.image_and_caption = layout.Merge(settings, 1 + settings.image)
        self.history = layout.History(settings, window) if window else None
        self.with_history = layout.Merge(settings, 2) if window else None
        self.prior_network = layout.Latent(settings, 1)
        self.encoder = layout.Sentences(settings, entries, settings.embedding, grounded=True)
        self.posterior_network = layout.Latent(settings, 2)
        self.decoder = layout.Decoder(settings, entries, shape.length)
        self.copy = Copy(settings.embedding) if settings.copy else None

    def compilable(self) -> list[nn.Module]:
        return [self.image_and_caption, self.prior_network, self.posterior_network, self.decoder]

    def condition(self, batch: Batch, counts: Tensor) -> Tensor:
        """y after each count of entries of each dialogue: (dialogues × counts, ...)."""
        codes = [self.caption(self.visible_caption(batch)[:, None], lambda words: self.caption_vectors[words], None)]
        if self.image is not None:
            codes.append(self.image(batch.image))
        scene = self.image_and_caption(*codes)
        y: Tensor = scene.repeat_interleave(len(counts), dim=0)
        if self.history is not None and self.with_history is not None:
            y = self.with_history(y, self.history(batch.words.flatten(1, 2), counts, self.words, scene))
        return y

    def cut(self, batch: Batch, starts: Tensor) -> tuple[Tensor, Tensor]:
        """For the units that start at these rounds: their sentences, (dialogues, units, entries, length), and y."""
        raise NotImplementedError

    def units(self, batch: Batch, starts: range) -> Units:
        rounds = torch.arange(starts.start, starts.stop, starts.step, device=batch.words.device)
        x, y = self.cut(batch, rounds)
        dialogue, unit = batch.present[:, rounds].nonzero(as_tuple=True)
        return Units(x[dialogue, unit], y.index_select(0, dialogue * len(rounds) + unit), dialogue, rounds[unit])

    def all_units(self, batch: Batch) -> Units:
        return self.units(batch, range(batch.rounds))

    def last_units(self, batch: Batch) -> Units:
        return self.units(batch, range(batch.rounds - 1, batch.rounds))

    def prior(self, y: Tensor) -> Gaussian:
        return Gaussian.of(*self.prior_network(y))

    def posterior(self, x: Tensor, y: Tensor, prior: Gaussian) -> Gaussian:
        mean, log_variance = self.posterior_network(self.encoder(x, self.words, y), y)
        if not self.settings.posterior_offset:
            return Gaussian.of(mean, log_variance)
        # A blank unit is no evidence, so its posterior is the prior.
        evidence = (x != PAD).flatten(1).any(dim=1, keepdim=True)
        return Gaussian.of(prior.mean + evidence * mean, prior.log_variance + evidence * log_variance)

    def decode_states(self, z: Tensor, units: Units, batch: Batch) -> Tensor:
        """z: (units, samples, latent). Returns (units, samples, entries, length, embedding)."""
        states = self.decoder(z.flatten(0, 1), units.y.repeat_interleave(z.shape[1], dim=0))
        return torch.unflatten(states, 0, z.shape[:2])

    def writing_noise(self, batch: Batch, slot: int, sampling: Sampling) -> Tensor:
        return self.settings.temperature * sampling.for_writing(batch, slot, 1, self.settings.latent)

    def posterior_input(self, x: Tensor) -> Tensor:
        """What the posterior is shown of x in training."""
        return x

    def forward(self, batch: Batch, progress: float) -> Loss:
        """The negative ELBO (Eq. 3 and 4), with the KL term annealed."""
        units = self.all_units(batch)
        prior = self.prior(units.y)
        posterior = self.posterior(self.posterior_input(units.x), units.y, prior)
        states = self.decode_states(posterior.sample(torch.randn_like(prior.mean)[:, None]), units, batch)
        ce = self.words.total_cross_entropy(states[:, 0], units.x)
        kl = posterior.kl(prior).sum()
        annealing = min(1.0, progress / self.settings.kl_warmup) if self.settings.kl_warmup else 1.0
        return Loss(ce + annealing * self.settings.kl_weight * kl, ce.detach(), kl.detach())

    def latents(self, batch: Batch) -> tuple[Gaussian, Gaussian, Tensor]:
        units = self.all_units(batch)
        prior = self.prior(units.y)
        return prior, self.posterior(units.x, units.y, prior), units.dialogue

    def score(self, batch: Batch, places: Tensor, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        scores = torch.empty(options.shape[:2], device=options.device)
        for round_ in places[:, 1].unique().tolist():
            rows = places[:, 1] == round_
            asked = batch[places[rows, 0]].before(round_, ANSWER)
            scores[rows] = self.score_last(asked, options[rows], protocol, sampling)
        return scores

    def score_last(self, batch: Batch, options: Tensor, protocol: str, sampling: Sampling) -> Tensor:
        """As `score`, for each dialogue's last round, whose answer is blank."""
        raise NotImplementedError
