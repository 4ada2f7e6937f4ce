"""Work that only moves bytes, timed beside a copy of as many."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lora_fused._cli.timing import relative_error

from .results import COPY, EAGER, INDUCTOR, OURS, TUNED_INDUCTOR, Inductors
from .timing import captured, replay_ms
from .workers import Variant

OP = "lora_fused, the op"
Function = Callable[..., Any]


def turns_for(moved: int) -> int:
    """Steps take turns over this many inputs, so that none is still in the L2 cache."""
    return min(32, max(2, 400_000_000 // moved))


def spelled(function: Function, inductors: Inductors) -> dict[str, Function]:
    """One plain function, as each compiler runs it."""
    compiled = functools.partial(torch.compile, function, dynamic=False)
    steps = {
        OURS: compiled(backend="lora_fused", options={"strict": True}),
        EAGER: function,
    }
    if inductors.plain:
        steps[INDUCTOR] = compiled()
    if inductors.tuned:
        steps[TUNED_INDUCTOR] = compiled(options={"coordinate_descent_tuning": True})
    return steps


def _replayed(
    workload: str, name: str, step: Function, inputs: Sequence[Any], facts: dict[str, float]
) -> Variant:
    replay = captured(
        lambda: [step(*each) for each in inputs]
    )  # the list keeps each output in memory of its own
    return Variant(
        workload, name, lambda keep=(inputs, step): {"ms": replay_ms(replay, 5) / len(inputs)}, facts
    )


def variants(
    workload: str,
    moved: int,
    inputs: Sequence[tuple[Any, ...]],
    steps: dict[str, Function],
    want: Sequence[Tensor],
) -> list[Variant]:
    """`moved` counts the bytes read and written. `want` is the result for the first inputs."""
    sources = [(torch.randn(moved // 8, device="cuda"),) for _ in inputs]
    # An element-wise kernel is the quicker copy for small tensors, and the copy engine for some large ones.
    copies = [_replayed(workload, COPY, copy, sources, {}) for copy in (torch.clone, torch.neg)]
    found = [Variant(workload, COPY, lambda: {"ms": min(each.sample()["ms"] for each in copies)})]
    for name, step in steps.items():
        got = step(*inputs[0])
        pairs = zip([got] if isinstance(got, Tensor) else got, want, strict=True)
        error = max(relative_error(mine, theirs) for mine, theirs in pairs)
        if not error < 2e-2:
            raise AssertionError(f"{workload}: {name} is wrong, by {error}")
        del got, pairs
        found.append(_replayed(workload, name, step, inputs, {"error": error}))
    return found
