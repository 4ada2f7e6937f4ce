"""A multi-LoRA shrink and expand on an XLA device, in float32, with a random adapter for each token."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import lora_fused

from .results import OURS
from .workers import Job, Variant

TOKENS, WIDTH, RANK = 256, 1024, 16
STEPS, TURNS = 5, 12


def gathered(x: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    return torch.einsum("tr,tor->to", torch.einsum("ti,tri->tr", x, a[ids]), b[ids])


def one_hot(x: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """vLLM's method on a TPU, with the products in their cheapest order."""
    own = (ids[:, None] == torch.arange(len(a), device=ids.device)).to(x.dtype)[:, :, None]
    low = torch.einsum("ti,lri->tlr", x, a) * own
    return torch.einsum("tlr,lor->to", low, b)


def _compare(adapters: int) -> list[Variant]:
    from torch_xla.debug import metrics

    torch.manual_seed(0)
    floats = [
        torch.randn(shape) for shape in ((TOKENS, WIDTH), (adapters, RANK, WIDTH), (adapters, WIDTH, RANK))
    ]
    ids = torch.randint(adapters, (TOKENS,))
    want = gathered(*(each.double() for each in floats), ids)
    inputs = [each.to("xla") for each in (*floats, ids)]

    def variant(name: str, function: Callable[..., Tensor], backend: str) -> Variant:
        fast = torch.compile(function, backend=backend)
        with lora_fused.capture() as report:
            error = float((fast(*inputs).cpu() - want).norm() / want.norm())
        if error > 1e-2 or bool(report.rewrites) != (name == OURS):
            raise AssertionError(f"{name}: error {error:.1e} with {len(report.rewrites)} rewrites")

        def step_ms() -> float:
            start = time.perf_counter()
            fast(*inputs).cpu()  # only a read waits for the device
            return (time.perf_counter() - start) * 1e3

        def sample() -> dict[str, float]:
            metrics.clear_all()
            median = statistics.median(step_ms() for _ in range(STEPS))
            if fell_back := metrics.executed_fallback_ops():
                raise AssertionError(f"{name}: {fell_back} ran outside XLA")
            return {"ms": median}

        return Variant(f"XLA, {adapters} adapters", name, sample, {"error": error}, TURNS)

    return [
        variant(OURS, gathered, "lora_fused"),
        variant("openxla, unrewritten", gathered, "openxla"),
        variant("openxla, one-hot", one_hot, "openxla"),
    ]


def jobs() -> list[Job]:
    return [functools.partial(_compare, adapters) for adapters in (4, 16, 64)]
