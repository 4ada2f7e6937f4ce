"""From a `Merge` to its kernels' arguments and tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...gpu.hardware import ceil_div, hardware, launch, power_of_two
from ..problem import MAX_ROW_AXES, Merge
from .grouping import group_by_owner
from .kernels import lora_fused_merge, lora_fused_merge_backward


class Plan(NamedTuple):
    tile_bytes: int  # of one state's values
    warps: int
    unroll: int


def plan_merge(m: Merge) -> Plan:
    states, size = len(m.values[0]), math.prod(m.rows) * m.values[0].shape[-1] * m.values[0].itemsize
    if m.is_ragged:
        return Plan(2048, 4, 4)
    if not m.is_stacked:
        return Plan(4096 if len(m.values) == 2 else 2048, 4, len(m.values))
    if size < 2048 * 4 * hardware(m.values[0].device).processors:  # too few rows to keep the memory busy
        return Plan(1024, 2, min(power_of_two(states), 16))
    return Plan(2048, 4, min(power_of_two(states), 8))


def _strides(m: Merge, tensor: Tensor, by_state: bool, has_width: bool) -> list[int]:
    """State, three row axes, column."""
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    state = strides.pop(0) if by_state and m.is_stacked else 0
    column = strides.pop() if has_width else 0
    rows = [0] * (by_state and m.is_ragged) + strides
    return [state, *rows, *[0] * (MAX_ROW_AXES - len(rows)), column]


def _by_state(m: Merge, tensors: Sequence[Tensor], has_width: bool) -> tuple[Any, Any]:
    strides = tuple(stride for tensor in tensors for stride in _strides(m, tensor, True, has_width))
    return tuple(tensors) or None, strides or None


def _by_row(m: Merge, wide: Tensor, *narrow: Tensor) -> tuple[Any, Any]:
    strides = [_strides(m, wide, False, True), *(_strides(m, tensor, False, False) for tensor in narrow)]
    return (wide, *narrow), tuple(stride for each in strides for stride in each)


def _segments(m: Merge) -> tuple[Tensor | None, Tensor | None]:
    if m.owners is not None:
        return group_by_owner(m.owners, m.segments)
    return None if m.indptr is None else m.indptr.contiguous(), None


def _launch(
    kernel: Any, m: Merge, plan: Plan, pointers: Sequence[Any], *numbers: float, **switches: bool
) -> None:
    first = m.values[0]
    block_d = power_of_two(first.shape[-1])
    block_r = max(1, min(plan.tile_bytes // first.itemsize // block_d, 32 * plan.warps))
    launch(
        kernel, ceil_div(math.prod(m.rows), block_r), first.device,
        *_by_state(m, m.values, True), *_by_state(m, m.maxima, False), *pointers,
        (*m.rows, *[1] * (MAX_ROW_AXES - len(m.rows))), len(first) if m.is_stacked else len(m.values),
        m.rate / math.log(2), *numbers, **switches,
        WIDTH=first.shape[-1], BLOCK_R=block_r, BLOCK_D=block_d, UNROLL=plan.unroll,
        num_warps=max(plan.warps, block_d // 512), num_stages=1,
        debug=m.indptr is not None, sanitize_overflow=False,  # only debug keeps an assertion
    )  # fmt: skip


def merge(m: Merge, v: Tensor, s: Tensor, keep: Tensor | None) -> None:
    """Into `v` and `s`, for the entries of the first axis that `keep` allows."""
    by_row = _by_row(m, v, s, *([] if m.shift is None else [m.shift]))
    pointers = (
        *_by_state(m, m.sums, False),
        *by_row,
        *_segments(m),
        None if keep is None else keep.contiguous(),
    )
    _launch(
        lora_fused_merge,
        m,
        plan_merge(m),
        pointers,
        WEIGHS=m.weighs,
        NORMALISES=m.normalises,
        IN_PLACE=v is m.values[0],
    )


def merge_backward(m: Merge, grad_v: Tensor, grad_s: Tensor) -> list[Tensor]:
    new = torch.empty if m.indptr is None else torch.zeros  # `indptr` may leave states out
    values = [new(v.shape, dtype=v.dtype, device=v.device) for v in m.values]
    maxima = [new(s.shape, dtype=m.wide, device=s.device) for s in m.maxima]
    pointers = (
        *_by_state(m, values, True),
        *_by_state(m, maxima, False),
        *_by_row(m, grad_v, grad_s),
        *_segments(m),
    )
    plan = plan_merge(m)
    _launch(
        lora_fused_merge_backward,
        m,
        plan._replace(unroll=1) if m.is_stacked else plan,
        pointers,
        float(m.rate),
    )
    return [*values, *maxima]
