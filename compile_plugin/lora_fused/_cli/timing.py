"""Timing a few forms of one model side by side."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

_ROUNDS, _STEPS = 9, 5


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def milliseconds(steps: Sequence[Callable[[], torch.Tensor]]) -> list[float]:
    """Medians over rounds in which the steps take turns, so that noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(_ROUNDS):
        for step, own in zip(steps, samples, strict=True):
            start = time.perf_counter()
            for _ in range(_STEPS):
                result = step()
            result[(0,) * result.dim()].item()  # waits for the GPU
            own.append((time.perf_counter() - start) / _STEPS * 1e3)
    return [statistics.median(own) for own in samples]
