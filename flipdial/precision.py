"""bfloat16, where the hardware has it."""

from contextlib import AbstractContextManager

import torch

LARGE = 10_000_000  # weights: the paper's networks have more, and those of the `small` preset fewer


def lowered(device: torch.device, weights: int = 0) -> AbstractContextManager[None]:
    """On a CPU it is for a network with many `weights`, where it nearly halves the time."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = weights >= LARGE and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)
