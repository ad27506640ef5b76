"""The parts that a FlipDial network is put together from. `maps` and `vectors` each supply them all."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from flipdial.data.shape import Shape
from flipdial.settings import CvaeSettings

Embed = Callable[[Tensor], Tensor]


class Layout(Protocol):
    """A "code" is whatever the layout passes between its parts: a stack of feature maps, or a vector."""

    def Image(self, settings: CvaeSettings, shape: Shape) -> nn.Module:
        """features (rows, features) → code"""

    def Sentences(self, settings: CvaeSettings, entries: int, embedding: int, grounded: bool) -> nn.Module:
        """sentences (rows, entries, length), embed, a code to read them in the light of if `grounded` → code"""

    def History(self, settings: CvaeSettings, window: int) -> nn.Module:
        """entries (dialogues, entries, length), counts, embed, code → a code of the first `count` entries, for each"""

    def Merge(self, settings: CvaeSettings, codes: int) -> nn.Module:
        """codes → code"""

    def Latent(self, settings: CvaeSettings, codes: int) -> nn.Module:
        """codes → mean and log-variance, each (rows, latent)"""

    def Decoder(self, settings: CvaeSettings, entries: int, length: int) -> nn.Module:
        """z (rows, latent), code → states (rows, entries, length, embedding)"""


def newest_first(entries: Tensor, counts: Tensor, window: int) -> Tensor:
    """For each count, the last `window` of the first `count` entries, and zeros where there are fewer.

    entries: (dialogues, entries, ...). Returns (dialogues, counts, window, ...).
    """
    positions = (counts[:, None] - torch.arange(window, device=counts.device)).clamp(min=0)
    padded = torch.cat([torch.zeros_like(entries[:, :1]), entries], dim=1)
    return padded.index_select(1, positions.flatten()).unflatten(1, positions.shape)
