"""bfloat16, where the hardware has it."""

from contextlib import AbstractContextManager

import torch


def lowered(device: torch.device, large: bool = False) -> AbstractContextManager[None]:
    """On a CPU it pays only for a `large` network, such as a pretrained base."""
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = large and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=fast)
