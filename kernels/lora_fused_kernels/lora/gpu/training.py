"""Launches for training. A step is soon bound by the host, so each kind of call is planned only once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...gpu.hardware import (
    TRITON_DTYPES,
    Hardware,
    Tiles,
    block_for,
    ceil_div,
    dot_precision,
    fit,
    hardware,
    table,
)
from ...gpu.launching import Launcher, kinds_of, run_planned
from ..problem import Factors, Gradients, Needs
from . import training_kernels as kernels
from .operands import filled, flags_of, strides_of
from .summing_kernels import lora_fused_train_sum_gradients, lora_fused_train_sum_lows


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


def _fitted(plan: Plan, block_r: int, matrices: int, itemsize: int, card: Hardware) -> Plan:
    """For a program that holds tiles of so many matrices."""
    if itemsize > 2 or block_r > 16 or card.shared_memory < 160 * 1024:  # registers are short too
        plan = plan._replace(width=min(plan.width, 64), stages=2)
    tiles = Tiles(plan.tokens, block_r, plan.width, plan.warps, plan.stages)
    tiles = fit(tiles, (plan.tokens + matrices * block_r) * itemsize, card.shared_memory)
    # The rank-sized products are held for all of a tile's tokens, however narrow it is.
    tokens = plan.tokens if tiles.depth == plan.width else min(plan.tokens, tiles.depth)
    return plan._replace(tokens=tokens, width=tiles.depth, stages=tiles.stages)


def _starts(sizes: Sequence[int]) -> tuple[Any, ...]:
    return table((0, *itertools.accumulate(sizes)))


class _Tiling:
    """How one of the four kernels covers the tokens, and the columns of [(slot,) wide, rank] matrices."""

    def __init__(
        self, name: str, matrices: Sequence[Tensor], card: Hardware, lows: Tensor, slots: Tensor | None,
        dtype: torch.dtype, wide: torch.dtype, precision: str, drops: bool = False,
    ) -> None:  # fmt: skip
        plan = (WITH_DROPOUT if drops else PLANS)[name]
        self._kernel, self.device = getattr(kernels, f"lora_fused_train_{name}"), lows.device
        _, self.tokens, self.block_r = lows.shape
        self.widths = tuple(each.shape[-2] for each in matrices)
        self.ranks = table(tuple(each.shape[-1] for each in matrices))
        self.rows = 1 if slots is None else len(slots)
        self.row_length, self.programs = self.tokens // self.rows, plan.waves * card.processors
        is_shrink = name.startswith("shrink")  # its siblings share their columns
        plan = plan._replace(
            tokens=min(plan.tokens, block_for(self.row_length)),
            width=min(plan.width, block_for(max(self.widths))),
        )
        itemsize = max(dtype.itemsize, wide.itemsize)
        plan = _fitted(plan, self.block_r, len(matrices) if is_shrink else 1, itemsize, card)
        self.block_t, block_n = plan.tokens, plan.width
        self.own_tiles = [ceil_div(width, block_n) for width in self.widths]
        self.tiles = self.own_tiles[0] if is_shrink else sum(self.own_tiles)
        # Rows are cut into spans, so that they and the column tiles fill the chip.
        wanted = max(1, self.programs // (self.tiles * self.rows))
        self.span = ceil_div(self.row_length, wanted * self.block_t) * self.block_t
        self.spans = self.rows * ceil_div(self.row_length, self.span)
        columns = (
            {"WIDTH": self.widths[0]} if is_shrink else {"WIDTHS": table(self.widths), "TILES": self.tiles}
        )
        self._options = {
            **columns, "STRIDES": strides_of(matrices), "RANKS": self.ranks,
            "BLOCK_T": self.block_t, "BLOCK_N": block_n, "BLOCK_R": self.block_r,
            "DTYPE": TRITON_DTYPES[dtype], "PRECISION": precision,
            "num_warps": plan.warps, "num_stages": plan.stages,
        }  # fmt: skip

    def launcher(self, programs: int | None = None, **options: Any) -> Launcher:
        return Launcher(
            self._kernel, programs or self.spans * self.tiles, self.device, **self._options, **options
        )


class _LowSums:
    """From parts to scaled and gated rank-sized products. A sibling has its count of parts, `times` over."""

    def __init__(self, tiling: _Tiling, factors: Factors, counts: Sequence[int], times: int = 1) -> None:
        gates, block_t, tokens = filled(factors.gates), 512 // tiling.block_r, tiling.tokens
        self.parts = (sum(counts) * times, tokens, tiling.block_r)
        self._numbers = (tiling.row_length, tokens // gates[0].shape[-2] if gates else 1, tokens, times)
        self._launcher = Launcher(
            lora_fused_train_sum_lows, ceil_div(tokens, block_t) * len(counts), tiling.device,
            STARTS=_starts(counts), RANKS=tiling.ranks, GATE_STRIDES=strides_of(gates) if gates else None,
            HAS_GATE=flags_of(factors.gates), BLOCK_T=block_t, BLOCK_R=tiling.block_r,
        )  # fmt: skip

    def __call__(
        self, parts: Tensor, factors: Factors, slots: Tensor | None, lows: Tensor, ungated: Tensor | None
    ) -> None:
        self._launcher(
            parts, factors.kept_scales(), filled(factors.gates), slots, lows, ungated, *self._numbers
        )


class _GradientSums:
    """From a part for each span to gradients like these, which are [(slot,) wide, rank]."""

    def __init__(self, tiling: _Tiling, like: Sequence[Tensor]) -> None:
        block_n = 1024 // tiling.block_r
        tiles = sum(ceil_div(width, block_n) for width in tiling.widths)
        self.parts = (tiling.spans, sum(tiling.widths), tiling.block_r)
        self._numbers = (tiling.rows, tiling.spans // tiling.rows)
        self._launcher = Launcher(
            lora_fused_train_sum_gradients, tiles * like[0].shape[:-2].numel(), tiling.device,
            WIDTHS=table(tiling.widths), TILES=tiles, STARTS=_starts(tiling.widths), STRIDES=strides_of(like),
            RANKS=tiling.ranks, BLOCK_N=block_n, BLOCK_R=tiling.block_r,
        )  # fmt: skip

    def __call__(self, parts: Tensor, slots: Tensor | None, grads: Sequence[Tensor]) -> None:
        self._launcher(parts, slots, tuple(grads), *self._numbers)


def _turned(matrices: Sequence[Tensor]) -> list[Tensor]:
    return [each.mT for each in matrices]


def _thresholds(factors: Factors) -> tuple[int, ...]:
    return tuple([round(rate * 2**16) for rate in factors.rates])


def shrink(
    x: Tensor, a: Sequence[Tensor], slots: Tensor | None, factors: Factors, dtype: torch.dtype,
    out_dtype: torch.dtype, lows: Tensor, ungated: Tensor | None = None,
) -> None:  # fmt: skip
    """It fills `lows`, and `ungated` with the bare products."""
    card = hardware(x.device)
    precision, drops = dot_precision(card, out_dtype), factors.seed is not None

    def plan(card: Hardware) -> tuple[_Tiling, int, Launcher, _LowSums]:
        tiling = _Tiling("shrink", _turned(a), card, lows, slots, dtype, x.dtype, precision, drops)
        token_tiles = tiling.rows * ceil_div(tiling.row_length, tiling.block_t)
        splits = max(1, min(tiling.programs // token_tiles, tiling.tiles))
        return (
            tiling,
            splits,
            tiling.launcher(token_tiles * splits),
            _LowSums(tiling, factors, [1] * len(a), splits),
        )

    def run(planned: tuple[_Tiling, int, Launcher, _LowSums]) -> None:
        tiling, splits, launcher, sums = planned
        parts = x.new_empty(sums.parts, dtype=torch.float32)
        inputs = (x.contiguous(), tuple(a), slots, factors.seed, _thresholds(factors), tiling.row_length)
        launcher(*inputs, parts, tiling.tokens, splits)
        sums(parts, factors, slots, lows, ungated)

    kinds = kinds_of((x, slots, lows, ungated, factors.seed, *a, *factors.gates))
    run_planned((shrink, kinds, x.device, dtype, precision, *factors.rates), card, plan, run)


def expand(
    lows: Tensor, b: Sequence[Tensor], slots: Tensor | None, addends: Sequence[Tensor],
    biases: Sequence[Tensor | None], outs: Sequence[Tensor],
) -> None:  # fmt: skip
    out_dtype, card = outs[0].dtype, hardware(lows.device)
    precision = dot_precision(card, out_dtype)

    def plan(card: Hardware) -> tuple[_Tiling, Launcher]:
        tiling = _Tiling("expand", b, card, lows, slots, lows.dtype, out_dtype, precision)
        return tiling, tiling.launcher(HAS_BIAS=flags_of(biases))

    def run(planned: tuple[_Tiling, Launcher]) -> None:
        tiling, launcher = planned
        extras = filled(addends, dense=True), filled(biases, dense=True)
        launcher(lows, tuple(b), slots, tiling.row_length, *extras, tuple(outs), tiling.tokens, tiling.span)

    kinds = kinds_of((lows, slots, *b, *biases, *addends))
    run_planned((expand, kinds, lows.device, out_dtype, precision), card, plan, run)


class _Backward:
    def __init__(
        self, lows: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], slots: Tensor | None,
        factors: Factors, out_dtype: torch.dtype, precision: str, found: Gradients, card: Hardware,
    ) -> None:  # fmt: skip
        common, drops = (card, lows, slots, lows.dtype), factors.seed is not None
        self.up = up = _Tiling("expand_backward", b, *common, out_dtype, precision)
        self.down = down = _Tiling("shrink_backward", _turned(a), *common, x.dtype, precision, drops)
        self.through_b, self.through_a = up.launcher(STARTS=_starts(up.widths)), down.launcher()
        self.low_sums = _LowSums(up, factors, up.own_tiles)
        self.a_sums = _GradientSums(down, _turned(found.a)) if found.a else None
        self.b_sums = _GradientSums(up, found.b) if found.b else None


def backward(
    grads: Sequence[Tensor], lows: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor],
    slots: Tensor | None, factors: Factors, needs: Needs, found: Gradients,
) -> None:  # fmt: skip
    out_dtype, card = grads[0].dtype, hardware(x.device)
    precision = dot_precision(card, out_dtype)
    kinds = kinds_of((lows, x, slots, factors.seed, *grads, *a, *b, *factors.gates))
    run_planned(
        (backward, kinds, x.device, precision, needs, *factors.rates),
        card,
        lambda card: _Backward(lows, x, a, b, slots, factors, out_dtype, precision, found, card),
        lambda work: _run_backward(work, grads, lows, x, a, b, slots, factors, needs, found),
    )


def _run_backward(
    work: _Backward, grads: Sequence[Tensor], lows: Tensor, x: Tensor, a: Sequence[Tensor],
    b: Sequence[Tensor], slots: Tensor | None, factors: Factors, needs: Needs, found: Gradients,
) -> None:  # fmt: skip
    up, down = work.up, work.down

    def room_for(sums: _LowSums | _GradientSums | None) -> Any:
        return None if sums is None else x.new_empty(sums.parts, dtype=torch.float32)

    goes_on = needs.x or needs.a
    low_parts, b_parts = room_for(work.low_sums if goes_on or needs.gates else None), room_for(work.b_sums)
    work.through_b(lows, tuple(b), slots, up.row_length, tuple(grads), low_parts, b_parts, up.tokens, up.span)
    if work.b_sums:
        work.b_sums(b_parts, slots, found.b)
    if low_parts is not None:
        work.low_sums(low_parts, factors, slots, low_grads := lows.new_empty(lows.shape), found.ungated)
    if goes_on:
        inputs = (x.contiguous(), tuple(a), slots, factors.seed, _thresholds(factors), down.row_length)
        work.through_a(*inputs, low_grads, found.x, a_parts := room_for(work.a_sums), down.tokens, down.span)
        if work.a_sums:
            work.a_sums(a_parts, slots, found.a)
