"""Diagonal Gaussians over the last axis."""

from typing import NamedTuple

from torch import Tensor

# Keeps exp() finite early in training; far wider than anything that a trained model uses.
LOG_VARIANCE_LIMIT = 20.0


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    @classmethod
    def of(cls, mean: Tensor, log_variance: Tensor) -> "Gaussian":
        return cls(mean.float(), log_variance.float().clamp(-LOG_VARIANCE_LIMIT, LOG_VARIANCE_LIMIT))

    def sample(self, noise: Tensor) -> Tensor:
        """The reparametrisation trick. noise: (rows, samples, size), for a Gaussian of (rows, size)."""
        return self.mean[:, None] + noise * (0.5 * self.log_variance[:, None]).exp()

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self || other), in nats, for each unit of the last axis."""
        log_ratio = self.log_variance - other.log_variance
        return 0.5 * (log_ratio.exp() + (self.mean - other.mean) ** 2 * (-other.log_variance).exp() - 1 - log_ratio)
