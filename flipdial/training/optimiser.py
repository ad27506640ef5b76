"""The optimisers and their learning rates over time."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from flipdial.models.base import DialogueModel
from flipdial.settings import TrainSettings

WARMUP, DECAY = 0.03, 0.6


class Muon(torch.optim.Optimizer):
    """Momentum, made orthogonal before each step (Jordan et al., 2024).

    torch's own Muon always works in bfloat16, which is far too slow on CPUs without it.
    """

    MOMENTUM, ITERATIONS, COEFFICIENTS = 0.9, 5, (3.4445, -4.775, 2.0315)

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        alike: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = {}
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - self.MOMENTUM), self.MOMENTUM)
            wide = direction.T if matrix.shape[0] > matrix.shape[1] else direction
            alike.setdefault(tuple(wide.shape), []).append((matrix, wide))
        for pairs in alike.values():
            for (matrix, _), update in zip(
                pairs, self._orthogonal(torch.stack([wide for _, wide in pairs])), strict=True
            ):
                tallness = max(1, matrix.shape[0] / matrix.shape[1])
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update.T if tallness > 1 else update, alpha=group["lr"] * tallness**0.5)

    def _orthogonal(self, wide: Tensor) -> Tensor:
        """wide: (matrices, rows, columns), of one shape so that they take one batched product."""
        a, b, c = self.COEFFICIENTS
        wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
        for _ in range(self.ITERATIONS):
            gram = wide @ wide.mT
            wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
        return wide


def build_optimisers(model: DialogueModel, settings: TrainSettings) -> list[torch.optim.Optimizer]:
    """AdamW, which with no weight decay is the paper's Adam, and Muon for the matrices that a model offers it."""
    hidden, pretrained = model.hidden_matrices() if settings.muon_rate else [], set(model.pretrained_parameters())
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter not in set(hidden):
            rate = settings.pretrained_rate if parameter in pretrained else settings.learning_rate
            groups.setdefault((rate, settings.weight_decay * (parameter.ndim > 1)), []).append(parameter)
    adam = torch.optim.AdamW(
        [{"params": p, "lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()], fused=True
    )
    return [adam, Muon(hidden, settings.muon_rate, settings.weight_decay)] if hidden else [adam]


def schedule(optimiser: torch.optim.Optimizer, settings: TrainSettings, step: int, steps: int) -> None:
    """Set this step's rates: constant, or a short warm-up, a plateau, and a straight fall to zero."""
    factor = min(1.0, (step + 1) / (WARMUP * steps), (steps - step) / (DECAY * steps))
    for group in optimiser.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * (1.0 if settings.schedule == "constant" else factor)
