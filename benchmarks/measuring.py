"""Each measurement has a process of its own, so that its peak memory is its own too."""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import Any

# What was measured, the figure in words, and the peak memory in bytes, or 0.
Line = tuple[str, str, int]


def apart(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    """Its result, and its peak memory: the GPU's if it used one."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_with_peak, function, *arguments).result()


def median_seconds(action: Callable[[], Any], times: int) -> float:
    """After one call that is not counted."""
    seconds = []
    for _ in range(times + 1):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return median(seconds[1:])


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    import torch

    result = function(*arguments)
    return result, torch.cuda.max_memory_allocated() or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
