"""The published layout (FlipDial, appendix D): every code is a stack of 8 × 8 feature maps.

The sizes in comments are the paper's, which has 64 channels. `layout.py` says what each part takes and gives.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool1d, conv2d, linear, pad

from flipdial.data.shape import Shape
from flipdial.data.vocabulary import PAD
from flipdial.models.layout import Embed
from flipdial.settings import CvaeSettings

SIDE = 8
MOMENTUM = 0.001


def normalised(convolution: nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d | nn.ConvTranspose2d) -> nn.Sequential:
    norm = nn.BatchNorm1d if len(convolution.kernel_size) == 1 else nn.BatchNorm2d
    return nn.Sequential(convolution, norm(convolution.out_channels, momentum=MOMENTUM), nn.ReLU())


def stacked(*codes: Tensor) -> Tensor:
    return torch.cat(codes, dim=1).contiguous(memory_format=torch.channels_last)


def resized(words: Tensor, length: int) -> Tensor:
    """Adaptive average pooling of the last axis, as the matrix product that it is, whose gradient is much faster."""
    if words.shape[-1] == length:
        return words
    return words @ adaptive_avg_pool1d(torch.eye(words.shape[-1], dtype=words.dtype, device=words.device), length)


class ToPoint(nn.Conv2d):
    """A kernel as large as its input is one matrix product, which is several times as fast."""

    def forward(self, maps: Tensor) -> Tensor:
        return linear(maps.flatten(1), self.weight.flatten(1), self.bias)[..., None, None]


class FromPoint(nn.ConvTranspose2d):
    """So is a transposed convolution of a 1 × 1 input."""

    def forward(self, point: Tensor, output_size: list[int] | None = None) -> Tensor:
        assert self.bias is not None
        return torch.tensordot(point.flatten(1), self.weight, dims=1) + self.bias[:, None, None]


class Image(nn.Module):
    def __init__(self, settings: CvaeSettings, shape: Shape) -> None:
        super().__init__()
        cells = settings.channels * SIDE * SIDE
        self.fit = nn.Identity() if shape.features == cells else nn.Linear(shape.features, cells)

    def forward(self, features: Tensor) -> Tensor:
        return torch.unflatten(self.fit(features), 1, (-1, SIDE, SIDE))  # 4096 → 64 × 8 × 8


class Sentences(nn.Module):
    """Sentences are the channels of one picture, and the first kernel spans the whole embedding axis.

    They meet the condition only afterwards, in a merge.
    """

    def __init__(self, settings: CvaeSettings, entries: int, embedding: int, grounded: bool) -> None:
        super().__init__()
        self.words = normalised(nn.Conv1d(entries * embedding, settings.channels, 3, padding=1))
        self.maps = normalised(nn.Conv2d(settings.channels, settings.channels, 3, padding=1))

    def forward(self, sentences: Tensor, embed: Embed, condition: Tensor | None) -> Tensor:
        return self.as_maps(self.words(embed(sentences).mT.flatten(1, 2)))

    def as_maps(self, words: Tensor) -> Tensor:
        return self.maps(resized(words, SIDE * SIDE).unflatten(2, (SIDE, SIDE)))  # 64 × 8 × 8


class History(nn.Module):
    def __init__(self, settings: CvaeSettings, window: int) -> None:
        super().__init__()
        self.window, self.read = window, Sentences(settings, window, settings.embedding, grounded=False)

    def forward(self, entries: Tensor, counts: Tensor, embed: Embed, condition: Tensor) -> Tensor:
        """`read` of each count's window, newest first. The kernel slides over the entries, each embedded once."""
        ends, convolution = counts.tolist(), self.read.words[0]
        assert isinstance(convolution, nn.Conv1d)
        padded = pad(entries, (0, 0, self.window, 0), value=PAD)[:, ends[0] : ends[-1] + self.window]
        kernel = torch.unflatten(convolution.weight, 1, (self.window, -1)).flip(1).transpose(1, 2)
        step = ends[1] - ends[0] if len(ends) > 1 else 1  # the counts are evenly spaced
        words = conv2d(embed(padded).permute(0, 3, 1, 2), kernel, convolution.bias, (step, 1), (0, 1))
        return self.read.as_maps(self.read.words[1:](words.transpose(1, 2).flatten(0, 1)))


class Merge(nn.Module):
    def __init__(self, settings: CvaeSettings, codes: int) -> None:
        super().__init__()
        self.block = normalised(nn.Conv2d(codes * settings.channels, settings.channels, 3, padding=1))

    def forward(self, *codes: Tensor) -> Tensor:
        return self.block(stacked(*codes))  # 64 × 8 × 8


class Latent(nn.Module):
    def __init__(self, settings: CvaeSettings, codes: int) -> None:
        super().__init__()
        wide = 4 * settings.channels
        self.block = normalised(nn.Conv2d(codes * settings.channels, wide, 4, stride=2, padding=1))
        self.mean = ToPoint(wide, settings.latent, SIDE // 2)
        self.log_variance = ToPoint(wide, settings.latent, SIDE // 2)

    def forward(self, *codes: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.block(stacked(*codes))  # 256 × 4 × 4
        return self.mean(hidden).flatten(1), self.log_variance(hidden).flatten(1)  # 512 × 1 × 1


class Decoder(nn.Module):
    def __init__(self, settings: CvaeSettings, entries: int, length: int) -> None:
        super().__init__()
        self.entries, self.length = entries, length
        self.expand = nn.Sequential(
            normalised(FromPoint(settings.latent, 4 * settings.channels, SIDE // 2)),
            normalised(nn.ConvTranspose2d(4 * settings.channels, settings.channels, 4, stride=2, padding=1)),
        )
        self.merge = Merge(settings, 2)
        self.words = normalised(nn.ConvTranspose1d(settings.channels, entries * settings.embedding, 3, padding=1))

    def forward(self, z: Tensor, condition: Tensor) -> Tensor:
        maps = self.merge(self.expand(z[:, :, None, None]), condition)  # 64 × 8 × 8
        volume = self.words(resized(maps.flatten(2), self.length))
        return torch.unflatten(volume, 1, (self.entries, -1)).mT  # M × E × L, permuted to match the input
