"""The compact layout: every code is one vector, and one convolution over words reads every sentence.

It never computes on padding, and reads a dialogue's sentences once for all its rounds.
`layout.py` says what each part takes and gives.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from flipdial.data.shape import Shape
from flipdial.data.vocabulary import PAD
from flipdial.models.layout import Embed, newest_first
from flipdial.models.whiten import Whiten
from flipdial.settings import CvaeSettings


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.GELU())


class Image(nn.Sequential):
    def __init__(self, settings: CvaeSettings, shape: Shape) -> None:
        whiten = Whiten(shape.features, settings.image_components)
        super().__init__(whiten, nn.Dropout(settings.image_dropout), nn.Linear(whiten.size, settings.channels))


class WordConvolution(nn.Module):
    """A convolution over each word and its two neighbours, pooled by maximum. A blank sentence gives zeros.

    If it is `grounded`, each word is also multiplied with its row's condition, which tells whether the image
    shows what the word names. Learnt any later in the network, that match takes many times the data.
    """

    def __init__(self, embedding: int, channels: int, grounded: bool) -> None:
        super().__init__()
        self.kernel = nn.Linear(3 * embedding, channels)
        self.shown = nn.Linear(channels, embedding) if grounded else None
        self.match = nn.Linear(embedding, channels, bias=False) if grounded else None

    def forward(self, sentences: Tensor, embed: Embed, condition: Tensor | None) -> Tensor:
        """(rows, entries, length) → (rows, entries, channels)"""
        row, entry, position = (sentences != PAD).nonzero(as_tuple=True)
        neighbourhoods = embed(pad(sentences, (1, 1), value=PAD).unfold(-1, 3, 1)[row, entry, position])
        words = self.kernel(neighbourhoods.flatten(1))
        if self.shown is not None and self.match is not None:
            words = words + self.match(neighbourhoods[:, 1] * self.shown(condition).index_select(0, row))
        sentence = (row * sentences.shape[1] + entry)[:, None].expand_as(words)
        pooled = words.new_zeros(sentences.shape[:2].numel(), words.shape[1])
        return pooled.scatter_reduce(0, sentence, words, "amax").unflatten(0, sentences.shape[:2])


class Sentences(nn.Module):
    def __init__(self, settings: CvaeSettings, entries: int, embedding: int, grounded: bool) -> None:
        super().__init__()
        self.read = WordConvolution(embedding, settings.channels, grounded)
        self.join = dense(entries * settings.channels, settings.channels)

    def forward(self, sentences: Tensor, embed: Embed, condition: Tensor | None) -> Tensor:
        return self.join(self.read(sentences, embed, condition).flatten(1))


class History(nn.Module):
    """The latest entries one by one, and the maximum over all of them, which tells what has been asked."""

    def __init__(self, settings: CvaeSettings, window: int) -> None:
        super().__init__()
        self.window = window
        self.read = WordConvolution(settings.embedding, settings.channels, grounded=True)
        self.join = nn.Sequential(
            nn.Dropout(settings.dropout), dense((window + 1) * settings.channels, settings.channels)
        )

    def forward(self, entries: Tensor, counts: Tensor, embed: Embed, condition: Tensor) -> Tensor:
        codes = self.read(entries, embed, condition)
        so_far = codes.mT.contiguous().cummax(dim=2).values.mT
        parts = [newest_first(codes, counts, self.window), newest_first(so_far, counts, 1)]
        return self.join(torch.cat(parts, dim=2).flatten(2).flatten(0, 1))


class Merge(nn.Module):
    """Two codes are also multiplied, so that a question can pick out what it asks about the image."""

    def __init__(self, settings: CvaeSettings, codes: int) -> None:
        super().__init__()
        width = settings.channels
        self.gate = nn.Linear(width, width) if codes == 2 else None
        self.mix = nn.Sequential(nn.Dropout(settings.dropout), dense(codes * width, width))

    def forward(self, *codes: Tensor) -> Tensor:
        *others, last = codes
        gated = [] if self.gate is None else [others[0] * (1 + self.gate(last))]
        return self.mix(torch.cat([*gated, last], dim=1)) + last


class Latent(nn.Module):
    def __init__(self, settings: CvaeSettings, codes: int) -> None:
        super().__init__()
        self.hidden = dense(codes * settings.channels, settings.channels)
        self.parameters_of_z = nn.Linear(settings.channels, 2 * settings.latent)

    def forward(self, *codes: Tensor) -> tuple[Tensor, ...]:
        return torch.chunk(self.parameters_of_z(self.hidden(torch.cat(codes, dim=1))), 2, dim=1)


class Decoder(nn.Module):
    def __init__(self, settings: CvaeSettings, entries: int, length: int) -> None:
        super().__init__()
        self.volume = (entries, length, settings.embedding)
        self.expand = dense(settings.latent, settings.channels)
        self.merge = Merge(settings, 2)
        self.refine = Merge(settings, 1)
        self.words = nn.Linear(settings.channels, entries * length * settings.embedding)

    def forward(self, z: Tensor, condition: Tensor) -> Tensor:
        return torch.unflatten(self.words(self.refine(self.merge(condition, self.expand(z)))), 1, self.volume)
