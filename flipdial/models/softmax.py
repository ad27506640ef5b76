"""Projection to the vocabulary, a few rows at a time, so that no batch × words × vocabulary tensor is ever held."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# Logits held at once: what stays in a CPU's cache, and what keeps a GPU busy.
CPU_LOGITS, GPU_LOGITS = 2**20, 2**27
FEWEST_WORDS = 256


def chunks(states: Tensor, vocabulary: int) -> Iterator[slice]:
    """Slices of the first axis of states, (words, embedding)."""
    step = max(FEWEST_WORDS, (CPU_LOGITS if states.is_cpu else GPU_LOGITS) // vocabulary)
    return (slice(start, start + step) for start in range(0, max(1, len(states)), step))


def log_probabilities(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """log p of each target. states: (rows, ..., embedding). targets and the result: (rows, ..., targets)."""
    flat, wanted = states.flatten(end_dim=-2), targets.flatten(end_dim=-2)
    parts = [
        linear(flat[rows], weight, bias).float().log_softmax(dim=1).gather(1, wanted[rows])
        for rows in chunks(flat, len(weight))
    ]
    return torch.cat(parts).view(targets.shape)


def total_cross_entropy(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of targets, (words,), under states, (words, embedding)."""
    if not torch.is_grad_enabled():
        return -log_probabilities(states, weight, bias, targets[:, None]).sum()
    total: Tensor = _TotalCrossEntropy.apply(states, weight, bias, targets)
    return total


class _TotalCrossEntropy(torch.autograd.Function):
    """Works out the gradients in the forward pass, while each chunk's logits are still at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        total = weight.new_zeros((), dtype=torch.float32)
        gradients = of_states, of_weight, of_bias = [torch.zeros_like(part) for part in (states, weight, bias)]
        for rows in chunks(states, len(weight)):
            target = targets[rows, None]
            logs = linear(states[rows], weight, bias).float().log_softmax(dim=1)
            total -= logs.gather(1, target).sum()
            error = logs.exp_().scatter_add_(1, target, logs.new_full(target.shape, -1))
            of_states[rows] = error @ weight
            of_weight += error.T @ states[rows]
            of_bias += error.sum(dim=0)
        ctx.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (*(gradient * upstream[0] for gradient in ctx.saved_tensors), None)
