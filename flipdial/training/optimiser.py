"""The optimiser and its learning rate over time."""

import torch
from torch import nn

from flipdial.settings import TrainSettings

WARMUP, DECAY = 0.03, 0.6


def build_optimiser(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """AdamW, which with no weight decay is the paper's Adam. Biases and gains are never decayed."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=settings.learning_rate, fused=True)


def learning_rate(settings: TrainSettings, step: int, steps: int) -> float:
    """Constant, or a short warm-up, a plateau, and a straight fall to zero."""
    if settings.schedule == "constant":
        return settings.learning_rate
    return settings.learning_rate * min(1.0, (step + 1) / (WARMUP * steps), (steps - step) / (DECAY * steps))
