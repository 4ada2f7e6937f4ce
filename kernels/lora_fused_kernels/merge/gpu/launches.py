"""From a `Merge` to its kernels' arguments and tiles."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import ceil_div, hardware, power_of_two
from ...gpu.launching import launch
from ..problem import MAX_ROW_AXES, Merge
from .grouping import group_by_owner
from .kernels import lora_fused_merge, lora_fused_merge_backward


class Plan(NamedTuple):
    tile_bytes: int  # of one state's values
    warps: int
    unroll: int


def plan_merge(m: Merge) -> Plan:
    """From sweeps on an H200."""
    first = m.values[0]
    if m.is_ragged:
        return Plan(4096, 4, 2)  # a longer unroll wastes more on the segments' ends than it hides
    states = len(first) if m.is_stacked else len(m.values)
    size = math.prod(m.rows) * first.shape[-1] * first.itemsize
    if m.is_stacked and size < 8192 * hardware(first.device).processors:
        return Plan(256, 1, min(power_of_two(states), 16))  # few rows: more warps, and all loads at once
    return Plan(2048, 4, min(power_of_two(states), 4) if m.is_stacked else states)


_ZERO = tl.constexpr(0)


class _Group(NamedTuple):
    """Tensors that the kernel takes as one tuple. The first `wide` of them have a width."""

    tensors: Sequence[Tensor]
    by_state: bool
    wide: int


def _strides(m: Merge, tensor: Tensor, by_state: bool, has_width: bool) -> list[int]:
    """State, each row axis, column."""
    strides = list(tensor.stride())
    state = strides.pop(0) if by_state and m.is_stacked else 0
    return [state, *[0] * (by_state and m.is_ragged), *strides, *[0] * (not has_width)]


def _row_axes(m: Merge, strides: list[list[int]], first_apart: bool) -> list[tuple[int, int | None]]:
    """Three sizes, each with its index in the strides. Axes that all tensors run through evenly are one."""
    axes: list[tuple[int, int | None]] = []
    for position, size in list(enumerate(m.rows, 1))[first_apart:]:
        if size == 1:
            continue
        if axes and all(each[axes[-1][1]] == size * each[position] for each in strides):  # type: ignore[index]
            size *= axes.pop()[0]
        axes.append((size, position))
    first = [(m.rows[0], 1)] * first_apart
    return [*first, *[(1, None)] * (MAX_ROW_AXES - len(first) - len(axes)), *axes]


def _segments(m: Merge) -> tuple[Tensor | None, Tensor | None]:
    if m.owners is not None:
        return group_by_owner(m.owners, m.segments)
    return None if m.indptr is None else m.indptr.contiguous(), None


def _launch(
    kernel: Any,
    m: Merge,
    plan: Plan,
    groups: Sequence[_Group],
    pointers: Sequence[Any],
    *numbers: float,
    **switches: bool,
) -> None:
    """`pointers` are indexed by the first row axis, if at all."""
    groups, first = [_Group(m.values, True, len(m.values)), _Group(m.maxima, True, 0), *groups], m.values[0]
    strides = [[_strides(m, t, g.by_state, i < g.wide) for i, t in enumerate(g.tensors)] for g in groups]
    first_apart = any(pointer is not None for pointer in pointers)
    sizes, positions = zip(*_row_axes(m, [own for each in strides for own in each], first_apart), strict=True)
    arguments: list[Any] = []
    for group, each in zip(groups, strides, strict=True):
        flat = tuple(
            (position is not None and own[position]) or _ZERO
            for own in each
            for position in (0, *positions, -1)
        )
        arguments += tuple(group.tensors) or None, flat or None

    block_d = power_of_two(first.shape[-1])
    block_r = max(
        1, min(plan.tile_bytes // first.itemsize // block_d, power_of_two(sizes[2]), 32 * plan.warps)
    )
    warps = min(max(1, block_r * block_d * first.itemsize * plan.warps // plan.tile_bytes), 16)
    launch(
        kernel, sizes[0] * sizes[1] * ceil_div(sizes[2], block_r), first.device,
        *arguments, *pointers, sizes, len(first) if m.is_stacked else tl.constexpr(len(m.values)),
        m.rate / math.log(2), *numbers, **switches,
        DROPS_INFINITE=m.drops_infinite,
        IS_FLAT=sizes[:2] == (1, 1), WIDTH=first.shape[-1], BLOCK_R=block_r, BLOCK_D=block_d,
        UNROLL=plan.unroll, num_warps=warps, num_stages=1,
        debug=m.indptr is not None, sanitize_overflow=False,  # only debug keeps an assertion
    )  # fmt: skip


def merge(m: Merge, v: Tensor, s: Tensor, keep: Tensor | None) -> None:
    """Into `v` and `s`, for the entries of the first axis that `keep` allows."""
    groups = _Group(m.sums, True, 0), _Group([v, s, *([] if m.shift is None else [m.shift])], False, 1)
    pointers = *_segments(m), None if keep is None else keep.contiguous()
    switches = {"WEIGHS": m.weighs, "NORMALISES": m.normalises, "IN_PLACE": v is m.values[0]}
    _launch(lora_fused_merge, m, plan_merge(m), groups, pointers, **switches)


def merge_backward(m: Merge, grad_v: Tensor, grad_s: Tensor) -> list[Tensor]:
    new = torch.empty if m.indptr is None else torch.zeros  # `indptr` may leave states out
    values = [new(v.shape, dtype=v.dtype, device=v.device) for v in m.values]
    maxima = [new(s.shape, dtype=m.wide, device=s.device) for s in m.maxima]
    groups = _Group(values, True, len(values)), _Group(maxima, True, 0), _Group([grad_v, grad_s], False, 1)
    plan = plan_merge(m)._replace(unroll=len(m.values))
    # Threads that hold copies of one sum would each fuse another product into it, and store different bits.
    _launch(lora_fused_merge_backward, m, plan, groups, _segments(m), float(m.rate), enable_fp_fusion=False)
    return [*values, *maxima]
