"""Launches for training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...embedding.gradient import sum_rows
from ...gpu.hardware import TRITON_DTYPES, block_for, ceil_div, dot_precision, hardware, launch
from . import training_kernels as kernels


class Plan(NamedTuple):
    tokens: int
    width: int
    warps: int
    stages: int
    waves: int  # programs for each processor


# From sweeps on an H200.
PLANS = {
    "shrink": Plan(64, 128, 4, 4, 2),
    "shrink_backward": Plan(64, 128, 4, 3, 2),
    "expand": Plan(64, 128, 4, 2, 8),
    "expand_backward": Plan(64, 256, 4, 4, 1),
}
# The masks take the registers that wider tiles would need.
WITH_DROPOUT = {"shrink": Plan(64, 64, 4, 4, 4), "shrink_backward": Plan(32, 64, 4, 3, 8)}


class _Launch:
    """What the four have in common: the rows, the tiles and the types."""

    def __init__(
        self,
        name: str,
        wide: Tensor,
        slots: Tensor | None,
        block_r: int,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        drops: bool = False,
    ) -> None:
        (self.tokens, width), card, plan = (
            wide.shape,
            hardware(wide.device),
            (WITH_DROPOUT if drops else PLANS)[name],
        )
        self._kernel, self._device = getattr(kernels, f"lora_fused_train_{name}"), wide.device
        self.slots = None if slots is None else slots.contiguous()
        self.rows = 1 if slots is None else len(slots)
        self.row_length, self.programs = self.tokens // self.rows, plan.waves * card.processors
        # Wider numbers and higher ranks need the registers and the shared memory.
        is_tight = max(dtype.itemsize, wide.itemsize) > 2 or block_r > 16 or card.shared_memory < 160 * 1024
        self.block_t = min(plan.tokens, block_for(self.row_length))
        self.block_n = min(64 if is_tight else plan.width, block_for(width))
        self.column_tiles = ceil_div(width, self.block_n)
        self._options = {
            "WIDTH": width, "BLOCK_T": self.block_t, "BLOCK_N": self.block_n, "BLOCK_R": block_r,
            "DTYPE": TRITON_DTYPES[dtype], "PRECISION": dot_precision(card, out_dtype),
            "num_warps": plan.warps, "num_stages": 2 if is_tight else plan.stages,
        }  # fmt: skip

    def spans(self) -> tuple[int, int]:
        """Their length and their number, so that they and the column tiles fill the chip."""
        in_a_row = max(1, self.programs // (self.column_tiles * self.rows))
        length = ceil_div(self.row_length, in_a_row * self.block_t) * self.block_t
        return length, self.rows * ceil_div(self.row_length, length)

    def run(self, programs: int, *arguments: Any) -> None:
        launch(self._kernel, programs, self._device, *arguments, **self._options)

    def add_up(self, parts: Tensor, like: Tensor) -> Tensor:
        """From a part for each span to one for each slot of `like`, or just one."""
        if self.slots is None:
            return parts.sum(0)
        keys = self.slots.repeat_interleave(len(parts) // self.rows)
        by_slot: Tensor = sum_rows(parts.flatten(1), keys, None, len(like), parts.dtype)
        return by_slot.view(len(like), *parts.shape[1:])


def _strides(matrices: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(stride for each in matrices for stride in (0, *each.stride())[-3:])


def _for_lows(dtype: torch.dtype) -> torch.dtype:
    """A scale or a loss scale could take the rank-sized products out of float16's range."""
    return torch.float32 if dtype == torch.float16 else dtype


def _shrink_inputs(
    work: _Launch, x: Tensor, a: Sequence[Tensor], seed: Tensor | None, rates: Sequence[float]
) -> tuple[Any, ...]:
    thresholds = tuple(round(rate * 2**16) for rate in rates)
    ranks = tuple(each.shape[-2] for each in a)
    return (
        x.contiguous(),
        tuple(a),
        _strides([each.mT for each in a]),
        ranks,
        work.slots,
        seed,
        thresholds,
        work.row_length,
    )


def shrink(
    x: Tensor, a: Sequence[Tensor], slots: Tensor | None, seed: Tensor | None, rates: Sequence[float],
    dtype: torch.dtype, out_dtype: torch.dtype, block_r: int,
) -> Tensor:  # fmt: skip
    work = _Launch("shrink", x, slots, block_r, dtype, out_dtype, seed is not None)
    tiles = work.rows * ceil_div(work.row_length, work.block_t)
    splits = max(1, min(work.programs // tiles, work.column_tiles))
    parts = x.new_empty((splits, len(a), work.tokens, block_r), dtype=torch.float32)
    work.run(tiles * splits, *_shrink_inputs(work, x, a, seed, rates), parts, work.tokens, splits)
    return parts.sum(0)


def shrink_backward(
    low_grad: Tensor, x: Tensor, a: Sequence[Tensor], slots: Tensor | None, seed: Tensor | None,
    rates: Sequence[float], dtype: torch.dtype, out_dtype: torch.dtype, x_grad: Tensor | None, trains: bool,
) -> Tensor | None:  # fmt: skip
    """It fills `x_grad`, and returns the As' gradients, transposed: [(slots,) siblings, width, rank]."""
    block_r = low_grad.shape[-1]
    work = _Launch("shrink_backward", x, slots, block_r, _for_lows(dtype), out_dtype, seed is not None)
    length, spans = work.spans()
    parts = low_grad.new_empty((spans, len(a), x.shape[1], block_r)) if trains else None
    inputs = _shrink_inputs(work, x, a, seed, rates)
    work.run(spans * work.column_tiles, *inputs, low_grad.contiguous(), x_grad, parts, work.tokens, length)
    return None if parts is None else work.add_up(parts, a[0])


def _expand_inputs(work: _Launch, low: Tensor, b: Tensor) -> tuple[Any, ...]:
    return low.contiguous(), b, _strides([b]), b.shape[-1], work.slots, work.row_length


def expand(
    low: Tensor,
    b: Tensor,
    slots: Tensor | None,
    addend: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    out: Tensor,
) -> None:
    work = _Launch("expand", out, slots, low.shape[1], _for_lows(dtype), out.dtype)
    length, spans = work.spans()
    extras = (None if each is None else each.contiguous() for each in (addend, bias))
    work.run(spans * work.column_tiles, *_expand_inputs(work, low, b), *extras, out, length)


def expand_backward(
    grad: Tensor, low: Tensor, b: Tensor, slots: Tensor | None, dtype: torch.dtype, trains: bool
) -> tuple[Tensor, Tensor | None]:
    work = _Launch("expand_backward", grad, slots, low.shape[1], _for_lows(dtype), grad.dtype)
    length, spans = work.spans()
    low_parts = low.new_empty((work.column_tiles, *low.shape))
    parts = low.new_empty((spans, grad.shape[1], low.shape[1])) if trains else None
    work.run(
        spans * work.column_tiles,
        *_expand_inputs(work, low, b),
        grad.contiguous(),
        low_parts,
        parts,
        work.tokens,
        length,
    )
    return low_parts.sum(0), None if parts is None else work.add_up(parts, b)
