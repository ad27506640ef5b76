"""Training the games' small networks, which take seconds and so need no checkpoints or workers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from flipdial.aqm.results import Progress
from flipdial.errors import UserError
from flipdial.settings import TrainSettings
from flipdial.training.loop import epoch_batches
from flipdial.training.optimiser import schedule


def fit_network(
    network: nn.Module, loss: Callable[[np.ndarray], Tensor], examples: int, settings: TrainSettings, progress: Progress
) -> None:
    """loss: of the examples at these rows."""
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    network.train()
    for epoch in range(settings.epochs):
        batches = epoch_batches(examples, settings.batch_size, settings.seed, epoch)
        for step, rows in enumerate(batches, epoch * len(batches)):
            schedule(optimiser, settings, step, settings.epochs * len(batches))
            optimiser.zero_grad()
            (value := loss(rows)).backward()
            nn.utils.clip_grad_norm_(network.parameters(), settings.clip)
            optimiser.step()
        if not value.isfinite():
            raise UserError(f"the loss is not a number by epoch {epoch + 1}")
        progress(epoch + 1, settings.epochs)
    network.eval()
