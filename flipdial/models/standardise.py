"""Centring and scaling of image features."""

import torch
from torch import Tensor, nn


class Standardise(nn.Module):
    """Unit-length features differ very little from image to image, which makes them slow to learn from."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))

    def fit(self, features: Tensor) -> None:
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        # Adding the mean deviation keeps features that are almost always zero from being blown up.
        self.scale.copy_(deviation + deviation.mean() + 1e-8)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale
