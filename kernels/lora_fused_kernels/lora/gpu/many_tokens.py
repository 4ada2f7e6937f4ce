"""Launches for many tokens, in inference and in training. Each class is a plan, and holds no tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...gpu.hardware import ceil_div, dot_precision, power_of_two, suits_tma
from ...library import HALF_DTYPES
from ..factors import Dtypes, Factors, Routing
from ..problem import Projection
from . import tuning
from .gradient_kernels import lora_fused_gradient, lora_fused_sum_gradients
from .operands import filled, flags_of, strides_of
from .tile_kernels import lora_fused_sum_lows, lora_fused_tile_expand, lora_fused_tile_shrink
from .wide_adapter import Columns, Matrices, Packing


def _precision(columns: Columns, dtypes: Dtypes) -> str:
    """Operands that we have rounded to TF32 are as fine as float16."""
    return dot_precision(columns.card, dtypes.out).removesuffix("x3")


def _dropout(factors: Factors) -> tuple[Tensor | None, tuple[int, ...] | None]:
    if factors.seed is None:
        return None, None
    return factors.seed, tuple([round(rate * 2**16) for rate in factors.rates])


def with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


class Lows:
    """What makes rank-sized products of sums, or of parts of sums, each over `span` of a sibling's width."""

    def __init__(
        self, matrices: Matrices, columns: Columns, gates: Sequence[Tensor | None], dtypes: Dtypes, span: int
    ) -> None:
        tokens, present = columns.tokens, filled(gates)
        self._shape, self._dtype = (columns.siblings, tokens, columns.window), dtypes.lows
        self._order_in = columns.order_in
        self.parts = (matrices.tiles(span), tokens, columns.window)
        self._numbers = (
            strides_of(present) if present else None, matrices.ranks, columns.starts,
            tokens // present[0].shape[-2] if present else 1, tokens, columns.row_length, columns.stack,
            columns.slot_count, columns.capacity, columns.window, matrices.widths, span,
        )  # fmt: skip
        self.options = {"HAS_GATE": flags_of(gates), "LOWS_PRECISION": _precision(columns, dtypes)}
        block_r = min(power_of_two(columns.own), 32)
        block_t, self._workers = 512 // block_r, min(ceil_div(columns.own, block_r), 4)
        self._sum = columns.launcher(
            lora_fused_sum_lows, ceil_div(columns.positions, block_t) * columns.siblings * self._workers,
            **self.options, BLOCK_T=block_t, BLOCK_R=block_r,
        )  # fmt: skip

    def arguments(
        self, like: Tensor, parts: Tensor | None, routing: Routing, factors: Factors, ungated: Tensor | None
    ) -> tuple[Any, ...]:
        """The first ones of both kernels, beginning with the new products."""
        lows = like.new_empty(self._shape, dtype=self._dtype)
        routed = (routing.slots, self._order_in(routing), routing.strengths, routing.places, routing.ranges)
        return (lows, ungated, parts, *routed, filled(factors.gates), *self._numbers)

    def add_up(self, arguments: tuple[Any, ...]) -> None:
        self._sum(*arguments, self._workers)


class Shrink:
    """Forward, one input times each A. Backward, each sibling's gradient times its B."""

    def __init__(
        self, inputs: Sequence[Tensor], matrices: Matrices, columns: Columns, factors: Factors,
        dtypes: Dtypes, plan: tuning.TilePlan | None = None,
    ) -> None:  # fmt: skip
        card, given, drops = columns.card, inputs[0].dtype, matrices.is_a and factors.seed is not None
        dtype, terms, precision = dtypes.adapters, 1, dot_precision(card, dtypes.out)
        if dtype == torch.float32 and given in HALF_DTYPES and dtypes.out in HALF_DTYPES and card.tf32:
            # The input is exact in the narrower type, and the matrix is the sum of two terms in it.
            dtype, terms, precision = given if given == torch.bfloat16 else dtype, 2, "tf32"
        joined, self._drops = columns.siblings if matrices.is_a and not drops else 1, drops
        sizes = given.itemsize, dtype.itemsize * terms
        tiles, programs = plan or tuning.plan_shrink(columns, joined, *sizes, drops)
        # Only the device knows a table's ranks, so its programs are not shared out by those.
        workers = 1 if matrices.wide is not None else ceil_div(columns.own * joined, tiles.width)
        token_tiles, widths = ceil_div(columns.positions, tiles.tokens), matrices.widths[::joined]
        most = tuning.MOST_PARTS // (columns.tokens * columns.window * joined)
        wanted = max(1, min(programs // (token_tiles * workers), most))
        span = ceil_div(sum(widths), wanted * tiles.depth) * tiles.depth
        if wanted <= len(widths):
            span = ceil_div(max(widths), tiles.depth) * tiles.depth
        parts = sum(ceil_div(width, span) for width in widths)
        self._has_parts = parts > len(widths)
        self._packing = Packing(matrices, columns, dtype, precision, terms)
        self._lows, self._workers = Lows(matrices, columns, factors.gates, dtypes, span), workers
        self._numbers = (tuple(each.stride(0) for each in inputs), matrices.offsets, matrices.total, parts)
        self._shrink = columns.launcher(
            lora_fused_tile_shrink, token_tiles * parts * workers, **self._lows.options, IS_A=matrices.is_a,
            JOINED=joined, TERMS=terms, PRECISION=precision, BLOCK_T=tiles.tokens, BLOCK_R=tiles.width,
            BLOCK_K=tiles.depth, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def __call__(
        self, inputs: Sequence[Tensor], sources: Sequence[Tensor], routing: Routing, factors: Factors,
        ungated: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        packed, _ = self._packing(sources, routing)
        parts = packed.new_empty(self._lows.parts, dtype=torch.float32) if self._has_parts else None
        arguments = self._lows.arguments(packed, parts, routing, factors, ungated)
        dropout = _dropout(factors) if self._drops else (None, None)
        self._shrink(*arguments, self._workers, tuple(inputs), packed, *dropout, *self._numbers)
        if self._has_parts:
            self._lows.add_up(arguments)
        lows: Tensor = arguments[0]
        return lows


class Base(NamedTuple):
    """What an expand adds to: `inputs` times `weights`, or `addends`; and `biases`."""

    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None] = ()
    addends: Sequence[Tensor] = ()


class Expand:
    """Forward, an output for each sibling, from its B. Backward, x's gradient, from all the As."""

    def __init__(
        self, base: Base, matrices: Matrices, columns: Columns, factors: Factors, dtypes: Dtypes,
        out_dtype: torch.dtype,
    ) -> None:  # fmt: skip
        precision = _precision(columns, dtypes)
        widths = matrices.widths[:1] if matrices.is_a else matrices.widths
        self._shapes, self._out_dtype = [(columns.tokens, width) for width in widths], out_dtype
        self._is_backward, self._drops = matrices.is_a, matrices.is_a and factors.seed is not None
        self._packing = Packing(matrices, columns, dtypes.lows, precision, is_last=True)
        self._order_in, self._gemm = columns.order_in, None
        depth = sum(each.shape[1] for each in base.inputs)
        if self._suits_gemm(base, columns, dtypes) and tuning.gemm_pays(depth, widths, columns):
            from .hopper_gemm import Gemm

            self._gemm = Gemm(widths, matrices.offsets, base.biases, matrices.is_a, columns)
        tiles = tuning.plan_expand(columns, dtypes.lows.itemsize, self._drops)
        across = sum(ceil_div(width, tiles.width) for width in widths)
        self._numbers = (
            matrices.widths, matrices.offsets, matrices.total, columns.tokens, columns.row_length,
            columns.capacity, columns.window, across,
        )  # fmt: skip
        self._expand = columns.launcher(
            lora_fused_tile_expand, ceil_div(columns.positions, tiles.tokens) * across,
            HAS_BIAS=flags_of(base.biases), IS_A=matrices.is_a, PRECISION=precision, BLOCK_T=tiles.tokens,
            BLOCK_N=tiles.width, BLOCK_R=tiles.depth, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    def _suits_gemm(self, base: Base, columns: Columns, dtypes: Dtypes) -> bool:
        if not base.weights or columns.is_sorted or self._drops:
            return False
        if self._is_backward and dtypes.lows == torch.float32:  # TF32 takes no transposed operand
            return False
        operands = (*base.inputs, *base.weights)
        are_alike = self._out_dtype in HALF_DTYPES and all(t.dtype == self._out_dtype for t in operands)
        return are_alike and all(map(suits_tma, operands)) and not any(n % 8 for _, n in self._shapes)

    def __call__(
        self, base: Base, lows: Tensor, sources: Sequence[Tensor], routing: Routing, factors: Factors
    ) -> list[Tensor]:
        packed, broken = self._packing(sources, routing, factors.kept_scales())
        outs = [lows.new_empty(shape, dtype=self._out_dtype) for shape in self._shapes]
        if self._gemm:
            self._gemm(base.inputs, base.weights, base.biases, lows, packed, routing.ranges, outs)
        else:
            self._around_library(base, lows, packed, routing, factors, outs)
        self._packing.restore_nans(outs, broken, routing)
        return outs

    def _around_library(
        self, base: Base, lows: Tensor, packed: Tensor, routing: Routing, factors: Factors, outs: list[Tensor]
    ) -> None:
        """Written first, the delta costs one pass over the output: the GEMM's arithmetic hides reading it."""
        addends = base.addends
        if self._is_backward:
            products = [(outs[0], x, weight) for x, weight in zip(base.inputs, base.weights, strict=False)]
        else:
            products = [(out, base.inputs[0], w.T) for out, w in zip(outs, base.weights, strict=False)]
            if products and self._out_dtype == torch.float16:  # alone, the delta could overflow
                addends, products = [torch.mm(x, weight, out=out) for out, x, weight in products], []
        self._expand(
            tuple(outs), filled(addends, dense=True), filled(base.biases, dense=True), lows, packed,
            self._order_in(routing), routing.ranges, *(_dropout(factors) if self._drops else (None, None)),
            *self._numbers,
        )  # fmt: skip
        for out, x, weight in products:
            out.addmm_(x, weight)


class Gradient:
    """Of one matrix or bank for each sibling. For a narrow B, it may do the backward shrink on the way."""

    def __init__(
        self, inputs: Sequence[Tensor], matrices: Matrices, columns: Columns, factors: Factors,
        dtypes: Dtypes, shrinks: bool = False, plan: tuning.TilePlan | None = None,
    ) -> None:  # fmt: skip
        tokens, room, self._drops = columns.tokens, columns.room, matrices.is_a and factors.seed is not None
        sizes = inputs[0].itemsize, dtypes.lows.itemsize
        tiles, programs = plan or tuning.plan_gradient(columns, matrices.total, *sizes, self._drops, shrinks)
        across, blocks = matrices.tiles(tiles.width), ceil_div(room, tiles.depth)
        # A few slots may own nearly all tokens, but many slots fill the chip by themselves.
        chunks = max(1, programs // (across * blocks * ceil_div(columns.most_used, 8)))
        chunks = max(chunks, tokens // tuning.SORTED_CHUNK if columns.is_sorted else 1)
        chunk = ceil_div(tokens, chunks * tiles.tokens) * tiles.tokens
        pieces = ceil_div(tokens, chunk) + columns.slot_count - 1
        self._parts = (pieces, matrices.total, room) if chunk < tokens else None
        self._lows = Lows(matrices, columns, factors.gates, dtypes, tiles.width) if shrinks else None
        sizes_and_offsets = (matrices.ranks, matrices.widths, matrices.offsets, matrices.total)
        common = (*sizes_and_offsets, tokens, columns.row_length, chunk, room)
        self._first_numbers = (*common, across, blocks)
        self._last_numbers = (
            tuple(each.stride(0) for each in inputs), matrices.strides if shrinks else None,
            columns.slot_count, columns.window,
        )  # fmt: skip
        self._gradient = columns.launcher(
            lora_fused_gradient, pieces * across * blocks, IS_A=matrices.is_a,
            BY_ROW=columns.is_routed and not tuning.has_short_rows(columns),
            SLOTS=max(power_of_two(columns.slot_count), 32), PRECISION=_precision(columns, dtypes),
            BLOCK_T=tiles.tokens, BLOCK_N=tiles.width, BLOCK_R=tiles.depth, num_warps=tiles.warps,
            num_stages=tiles.stages,
        )  # fmt: skip
        self._sum_numbers = (*common, matrices.tiles(32), room // 16)
        self._sum = columns.launcher(
            lora_fused_sum_gradients, columns.slot_count * matrices.tiles(32) * room // 16,
            IS_A=matrices.is_a, BLOCK_N=32, BLOCK_R=16,
        )  # fmt: skip

    def __call__(
        self, inputs: Sequence[Tensor], lows: Tensor, sources: Sequence[Tensor], routing: Routing,
        factors: Factors, outs: Sequence[Tensor], ungated: Tensor | None = None,
    ) -> Tensor | None:  # fmt: skip
        """It fills `outs`, and returns the backward shrink's result if it did that."""
        parts = lows.new_empty(self._parts, dtype=torch.float32) if self._parts else None
        low_parts = lows.new_empty(self._lows.parts, dtype=torch.float32) if self._lows else None
        first = (tuple(outs), factors.kept_scales(), parts, routing.bounds)
        self._gradient(
            *first, *self._first_numbers, tuple(inputs), lows, routing.order, routing.places,
            *(_dropout(factors) if self._drops else (None, None)), self._lows and tuple(sources), low_parts,
            *self._last_numbers,
        )  # fmt: skip
        if self._parts:
            self._sum(*first, *self._sum_numbers)
        if not self._lows:
            return None
        self._lows.add_up(arguments := self._lows.arguments(lows, low_parts, routing, factors, ungated))
        low_grads: Tensor = arguments[0]
        return low_grads


class ManyTokens:
    """A projection that does not train."""

    def __init__(self, p: Projection, columns: Columns) -> None:
        factors, dtypes = Factors(p.scales, p.gates), Dtypes(p.adapter_dtype, p.out_dtype)
        a, b = (Matrices.in_projection(p, is_a) for is_a in (True, False))
        self._columns = columns
        self.shrink = Shrink([p.x], a, columns, factors, dtypes)
        self.expand = Expand(Base([p.x], p.weights, p.biases), b, columns, factors, dtypes, p.out_dtype)

    def __call__(self, p: Projection) -> list[Tensor]:
        a, b, factors = p.tables or p.a, p.tables or p.b, Factors(p.scales, p.gates)
        routing = self._columns.lay_out(a, p.slots, p.strengths)
        lows = self.shrink([p.x], a, routing, factors)
        return self.expand(Base([p.x], p.weights, p.biases, p.addends), lows, b, routing, factors)
