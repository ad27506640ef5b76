"""The compact layout: every code is one vector, and one convolution over words reads every sentence.

It never computes on padding, and reads a dialogue's sentences once for all its rounds.
`layout.py` says what each part takes and gives.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from flipdial.data.batches import Shape
from flipdial.data.vocabulary import PAD
from flipdial.models.layout import Embed, newest_first
from flipdial.models.standardise import Standardise
from flipdial.settings import CvaeSettings


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.GELU())


class Image(nn.Sequential):
    def __init__(self, settings: CvaeSettings, shape: Shape) -> None:
        super().__init__(
            Standardise(shape.features), nn.Dropout(settings.image_dropout), dense(shape.features, settings.channels)
        )


class WordConvolution(nn.Module):
    """A convolution over each word and its two neighbours, pooled by maximum. A blank sentence gives zeros."""

    def __init__(self, embedding: int, channels: int) -> None:
        super().__init__()
        self.kernel = nn.Linear(3 * embedding, channels)

    def forward(self, sentences: Tensor, embed: Embed) -> Tensor:
        """(..., length) → (..., channels)"""
        real = sentences != PAD
        neighbourhoods = pad(sentences, (1, 1), value=PAD).unfold(-1, 3, 1)[real]
        words = self.kernel(embed(neighbourhoods).flatten(1)).float()
        lengths = real.sum(dim=-1).flatten()
        everything = torch.arange(len(words), device=words.device)
        pooled = embedding_bag(everything, words, lengths.cumsum(0) - lengths, mode="max")
        return pooled.relu().unflatten(0, sentences.shape[:-1])


class Sentences(nn.Module):
    def __init__(self, settings: CvaeSettings, entries: int, embedding: int) -> None:
        super().__init__()
        self.read = WordConvolution(embedding, settings.channels)
        self.join = dense(entries * settings.channels, settings.channels)

    def forward(self, sentences: Tensor, embed: Embed) -> Tensor:
        return self.join(self.read(sentences, embed).flatten(1))


class History(nn.Module):
    """The latest entries one by one, and the maximum over all of them, which tells what has been asked."""

    def __init__(self, settings: CvaeSettings, window: int) -> None:
        super().__init__()
        self.window = window
        self.read = WordConvolution(settings.embedding, settings.channels)
        self.join = nn.Sequential(
            nn.Dropout(settings.dropout), dense((window + 1) * settings.channels, settings.channels)
        )

    def forward(self, entries: Tensor, counts: Tensor, embed: Embed) -> Tensor:
        codes = self.read(entries, embed)
        so_far = codes.mT.contiguous().cummax(dim=2).values.mT
        parts = [newest_first(codes, counts, self.window), newest_first(so_far, counts, 1)]
        return self.join(torch.cat(parts, dim=2).flatten(2).flatten(0, 1))


class Merge(nn.Module):
    def __init__(self, settings: CvaeSettings, codes: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.Dropout(settings.dropout), dense(codes * settings.channels, settings.channels))

    def forward(self, *codes: Tensor) -> Tensor:
        return self.mix(torch.cat(codes, dim=1)) + codes[-1]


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
