"""Launches that make the wide adapter (`packing_kernels.py`): each adapter's columns, and the copy."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...gpu.hardware import TRITON_DTYPES, Hardware, block_for, ceil_div, power_of_two
from ...gpu.launching import Launcher
from ..columns import STEP, TILE, new_layout, padded, tiles_of_runs
from ..factors import Routing
from ..problem import Projection
from . import packing_kernels as kernels
from .operands import strides_of

_MOST_TO_SCAN = 256  # with more rows, finding the idle slots would take longer than packing them


class Matrices(NamedTuple):
    """What a plan knows of all siblings' As, or of their Bs."""

    is_a: bool
    widths: tuple[int, ...]
    ranks: tuple[int, ...]  # of each separate matrix or bank; of tables, the largest
    slot_count: int
    strides: tuple[tuple[int, ...], ...] | None  # by slot, by column and by rank
    wide: Any = None  # and `narrow`: the tables' dtypes
    narrow: Any = None

    @staticmethod
    def of(tensors: Sequence[Tensor], is_a: bool, siblings: int) -> "Matrices":
        upright, count = [each.mT if is_a else each for each in tensors], len(tensors) // siblings
        return Matrices(
            is_a,
            widths=tuple(each.shape[-2] for each in upright[::count]),
            ranks=tuple(each.shape[-1] for each in upright),
            slot_count=count * upright[0].shape[:-2].numel(),
            strides=strides_of(upright),
        )

    @staticmethod
    def in_projection(p: Projection, is_a: bool) -> "Matrices":
        if not p.tables:
            return Matrices.of(p.a if is_a else p.b, is_a, p.siblings)
        widths = (p.x.shape[1],) * p.siblings if is_a else p.widths
        return Matrices(is_a, widths, p.ranks, p.slot_count, None, *map(TRITON_DTYPES.get, p.stored_dtypes))

    @property
    def offsets(self) -> tuple[int, ...]:
        """Of the siblings along the wide axis, when packed."""
        return tuple(itertools.accumulate(map(padded, self.widths[:-1]), initial=0))

    @property
    def total(self) -> int:
        return sum(map(padded, self.widths))

    def tiles(self, block_n: int) -> int:
        return sum(ceil_div(width, block_n) for width in self.widths)


class Columns:
    """How many columns the wide adapter has for one kind of call, and how many a token's product stores."""

    def __init__(
        self, matrices: Matrices, tokens: int, slots: Tensor | None, window: int | None, device: torch.device,
        card: Hardware,
    ) -> None:  # fmt: skip
        """Without a `window`, tokens stay in their own order, however many columns that takes."""
        self.tokens, self.device, self.card = tokens, device, card
        self.siblings, self.slot_count = len(matrices.widths), matrices.slot_count
        self.is_routed, self.room = slots is not None, padded(max(matrices.ranks))
        self.starts: tuple[int, ...] | None = None
        self.positions = tokens  # with the gaps that sorted tokens leave in their tiles
        if slots is None:
            count = self.most_used = self.stack = self.slot_count
            widths = [padded(max(matrices.ranks[slot::count])) for slot in range(count)]
            self.starts = tuple(itertools.accumulate(widths, initial=0))
            self.row_length, self.is_sorted, self.is_mixed = tokens, False, False
            self.capacity = self.window = self.own = self.starts[-1]
            return
        self.row_length, self.stack = tokens // len(slots), slots.shape[1:].numel()
        self.most_used = min(self.slot_count, slots.numel())
        self.own = min(self.stack, self.most_used) * self.room  # the most that one token uses
        self.is_mixed = len(slots) > 1 and self.row_length % TILE != 0
        needed = self.most_used * self.room
        self.window = window or (needed if self.is_mixed or self.stack > 1 else self.room)
        self.capacity, self.is_sorted = max(needed, self.window), self.is_mixed and self.window < needed
        if self.is_sorted:
            self.positions = tiles_of_runs(tokens, min(self.slot_count + 2, len(slots))) * TILE
        # With one adapter to a tile, each is put at the window's start.
        self._numbers = (
            matrices.ranks, tokens, self.row_length, self.stack, self.slot_count, self.capacity,
            self.room if self.window < needed and not self.is_mixed else 0,
            slots.numel() if slots.numel() <= max(self.slot_count, _MOST_TO_SCAN) else 0,
        )  # fmt: skip
        block = max(power_of_two(self.slot_count), 32)
        self._lay_out = self.launcher(
            kernels.lora_fused_lay_out, ceil_div(self.positions, TILE), SIBLINGS=self.siblings,
            WIDE=matrices.wide, SLOTS=block, SCAN=max(1024 // block, 1),
        )  # fmt: skip

    def launcher(self, kernel: Any, programs: int, **options: Any) -> Launcher:
        overlap = self.card.dependent_launch
        return Launcher(kernel, programs, self.device, OVERLAP=overlap, launch_pdl=overlap, **options)

    @property
    def meets_others(self) -> bool:
        """Whether a token may be multiplied by columns that it does not use."""
        if not self.is_routed or self.is_sorted:
            return False
        if self.row_length == self.tokens:  # a lone row uses all that is packed
            return self.stack > _MOST_TO_SCAN
        is_one_adapter = not self.is_mixed and self.stack == 1 and self.window == self.room
        return (
            not is_one_adapter or self.room % min(block_for(self.room), STEP) != 0
        )  # the GEMM takes whole steps

    def order_in(self, routing: Routing) -> Tensor | None:
        """That in which tiles take their tokens."""
        return routing.order if self.is_sorted else None

    def fill(self, routing: Routing, sources: Sequence[Tensor]) -> None:
        """Its `places` and `ranges`."""
        bounds = routing.bounds if self.is_sorted else None
        self._lay_out(routing.slots, bounds, routing.places, routing.ranges, tuple(sources), *self._numbers)

    def lay_out(self, sources: Sequence[Tensor], slots: Tensor | None, strengths: Tensor | None) -> Routing:
        """For tokens in their own order."""
        if slots is None:
            return Routing()
        slots, strengths = slots.contiguous(), None if strengths is None else strengths.contiguous()
        layout = new_layout(slots, self.slot_count, ceil_div(self.tokens, TILE))
        self.fill(routing := Routing(slots, *layout, strengths=strengths), sources)
        return routing


class Packing:
    """The copy of one side's matrices. One that `is_last` in the product takes the scales along."""

    def __init__(
        self, matrices: Matrices, columns: Columns, dtype: torch.dtype, precision: str, terms: int = 1,
        is_last: bool = False,
    ) -> None:  # fmt: skip
        total, capacity = matrices.total, columns.capacity
        self._dtype, self._shape = (
            dtype,
            (terms * capacity, total) if matrices.is_a else (terms * total, capacity),
        )
        self._flags = (columns.most_used, total) if is_last and columns.meets_others else None
        block_r = 16 if columns.room == 16 else 32
        block_n = 2048 // block_r
        tiles = matrices.tiles(block_n)
        lanes = min(columns.most_used, ceil_div(16 * columns.card.processors, tiles))
        self._numbers = (
            matrices.strides, matrices.ranks, matrices.widths, matrices.offsets, columns.starts, total,
            capacity, columns.slot_count, lanes,
        )  # fmt: skip
        self._pack = columns.launcher(
            kernels.lora_fused_pack, tiles * lanes, IS_A=matrices.is_a, WIDE=matrices.wide,
            NARROW=matrices.narrow, TERMS=terms, PRECISION=precision, BLOCK_N=block_n, BLOCK_R=block_r,
        )  # fmt: skip
        # With A the siblings' products are summed, so each one's NaNs go to the one output.
        self._outputs_each = columns.siblings if matrices.is_a else 1
        lanes = min(columns.most_used, 32)
        self._restore_numbers = (
            matrices.widths, matrices.offsets, total, columns.tokens, columns.row_length, columns.stack,
            columns.slot_count, lanes,
        )  # fmt: skip
        self._restore = columns.launcher(
            kernels.lora_fused_restore_nans, matrices.tiles(2048) * lanes, BLOCK_N=2048
        )

    def __call__(
        self, sources: Sequence[Tensor], routing: Routing, scales: Sequence[float] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """The copy, and what `restore_nans` needs."""
        packed = sources[0].new_empty(self._shape, dtype=self._dtype)
        broken = packed.new_empty(self._flags, dtype=torch.int8) if self._flags else None
        self._pack(tuple(sources), tuple(scales) or None, routing.places, packed, broken, *self._numbers)
        return packed, broken

    def restore_nans(self, outs: Sequence[Tensor], broken: Tensor | None, routing: Routing) -> None:
        if broken is not None:
            outs = tuple(outs) * self._outputs_each
            self._restore(outs, broken, routing.slots, routing.places, *self._restore_numbers)
