"""Whitening of image features."""

import torch
from torch import Tensor, nn

FITTED_ON = 20_000
# Keeps the weakest components, which are mostly noise, from being blown up: a share of the mean variance.
DAMPING = 0.05


class Whiten(nn.Module):
    """Projects features onto their main components, each scaled to about unit variance.

    An encoder's features are strongly correlated, and all but their few largest components are otherwise slow to learn.
    """

    mean: Tensor
    projection: Tensor

    def __init__(self, features: int, components: int) -> None:
        super().__init__()
        self.size = min(features, components)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("projection", torch.eye(features, self.size))

    def fit(self, features: Tensor) -> None:
        features = features[:: max(1, len(features) // FITTED_ON)]
        self.mean.copy_(features.mean(dim=0))
        rank = min(self.size, len(features))
        _, singular, directions = torch.svd_lowrank(features - self.mean, q=rank, niter=4)
        variance = singular**2 / len(features)
        self.projection.zero_()[:, :rank] = directions / (variance + DAMPING * variance.mean() + 1e-12).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.projection
