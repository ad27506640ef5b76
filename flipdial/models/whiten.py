"""Whitening of image features."""

import torch
from torch import Tensor, nn

FITTED_ON = 20_000


def spread(images: int) -> slice:
    """Enough of the images to fit on."""
    return slice(None, None, -(-images // FITTED_ON))


class Whiten(nn.Module):
    """Projects features onto their main components, each scaled to about unit variance.

    An encoder's features are strongly correlated, and all but their few largest components are otherwise slow to learn.
    damping: keeps the weakest, which are mostly noise, from being blown up. It is a multiple of the mean variance.
    power: below 1, whether a feature is there at all counts for more, and its size for less.
    """

    mean: Tensor
    projection: Tensor

    def __init__(self, features: int, components: int, damping: float = 0.05, power: float = 1.0) -> None:
        super().__init__()
        self.size, self.damping, self.power = min(features, components), damping, power
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("projection", torch.eye(features, self.size))

    def fit(self, features: Tensor) -> None:
        features = self._compressed(features)
        self.mean.copy_(features.mean(dim=0))
        rank = min(self.size, len(features))
        _, singular, directions = torch.svd_lowrank(features - self.mean, q=rank, niter=4)
        variance = singular**2 / len(features)
        self.projection.zero_()[:, :rank] = directions / (variance + self.damping * variance.mean() + 1e-12).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return (self._compressed(features) - self.mean) @ self.projection

    def _compressed(self, features: Tensor) -> Tensor:
        return features if self.power == 1 else (features.abs() ** self.power).copysign(features)
