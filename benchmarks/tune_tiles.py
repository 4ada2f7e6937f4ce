"""Sweep the tiles of the shrink and the gradient for many tokens, and print the best beside the shipped ones.

Run `python -m benchmarks.tune_tiles`. Findings go into the kernels' `tuning.py`.
"""

import itertools
import multiprocessing
from collections.abc import Iterator
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from lora_fused._cli.timing import relative_error
from lora_fused_kernels.gpu.hardware import Tiles, hardware
from lora_fused_kernels.lora.factors import Dtypes, Factors, Routing
from lora_fused_kernels.lora.gpu.many_tokens import Gradient, Shrink
from lora_fused_kernels.lora.gpu.tuning import TilePlan
from lora_fused_kernels.lora.gpu.wide_adapter import Columns, Matrices

from .layer import GROUPS, random_group
from .timing import Step, device_ms

DEVICE, TOKENS, RANKS = "cuda", 4096, (16, 64, 128)
DTYPES = Dtypes(torch.bfloat16, torch.bfloat16)
PIPELINES = [(4, 3), (4, 5), (8, 4)]  # warps and stages


class Case(NamedTuple):
    kernel: str
    group: str
    rank: int


def _plans(case: Case, processors: int) -> Iterator[TilePlan | None]:
    yield None
    for tokens, wide, pipeline, waves in itertools.product((64, 128), (64, 128), PIPELINES, (1, 2, 4)):
        sides = (case.rank, wide) if case.kernel == "shrink" else (wide, case.rank)
        yield TilePlan(Tiles(tokens, *sides, *pipeline), waves * processors)


def _steps(case: Case) -> dict[TilePlan | None, Step]:
    """Of the plans that fit the card. Each has run once, and gave the shipped plan's result."""
    depth, widths = GROUPS[case.group]
    x = torch.randn(TOKENS, depth, device=DEVICE).to(DTYPES.out)
    a = [bank[0] for bank in random_group(x, widths, 1, torch.float32, case.rank).a]
    matrices, card = Matrices.of(a, True, len(a)), hardware(x.device)
    columns, factors = Columns(matrices, TOKENS, None, None, x.device, card), Factors([1.0] * len(a), ())
    lows = torch.randn(len(a), TOKENS, case.rank, device=DEVICE).to(DTYPES.lows)
    inputs, outs = [x] * len(a), [torch.empty_like(each) for each in a]

    def planned(plan: TilePlan | None) -> Step:
        if case.kernel == "shrink":
            shrink = Shrink([x], matrices, columns, factors, DTYPES, plan)
            return lambda: shrink([x], a, Routing(), factors)
        gradient = Gradient(inputs, matrices, columns, factors, DTYPES, plan=plan)
        return lambda: gradient(inputs, lows, a, Routing(), factors, outs) or outs[-1]

    steps, want = {}, planned(None)().clone()
    for plan in _plans(case, card.processors):
        step = planned(plan)
        try:
            assert relative_error(step(), want) < 1e-2, plan
        except OutOfResources:
            continue
        steps[plan] = step
    return steps


def _compile(case: Case) -> None:
    _steps(case)


def main() -> None:
    cases = [Case(*each) for each in itertools.product(("shrink", "gradient"), GROUPS, RANKS)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(_compile, cases, chunksize=1)
    for case in cases:
        us = {plan: device_ms(step, 8) * 1e3 for plan, step in _steps(case).items()}
        best = min(us, key=us.__getitem__)
        print(*case, f"shipped {us[None]:.1f} us, best {us[best]:.1f} us:", best)


if __name__ == "__main__":
    main()
