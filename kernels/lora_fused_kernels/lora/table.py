"""One layer's adapters by address, so that kernels read each one's matrices where they lie."""

import itertools
import struct
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The int64 fields of a slot's row. The scale is a float64's bits, and an empty slot is all zeros.
A, B, RANK, FORM, SCALE, KEY = range(FIELDS := 6)
# The bits of a form. Kernels have a loop for each, since a load's width is fixed when they are built.
RAGGED = 1  # B's rows do not start on ALIGNMENT
NARROW = 2
ALIGNMENT = 16  # bytes


class Format(NamedTuple):
    """What a kernel is built for: any adapter up to this rank, in either of two dtypes, which may be one."""

    rank: int
    wide: torch.dtype
    narrow: torch.dtype


@dataclass(eq=False)
class Matrices:
    a: Tensor
    b: Tensor
    row: list[int]
    scale: Tensor | None = None  # a view of that field in the table


_keys = itertools.count(1)
_by_key: weakref.WeakValueDictionary[int, Matrices] = weakref.WeakValueDictionary()


class Table:
    """It keeps the memory alive that it points to. Its owner must `put` again whatever has moved.

    Matrices with a leading axis, as those of experts, fill as many slots.
    """

    def __init__(self, count: int, format: Format, device: torch.device) -> None:
        self.format = format
        self.tensor = torch.zeros(count, FIELDS, dtype=torch.int64, device=device)
        self._held: dict[int, Matrices] = {}

    def takes(self, a: Tensor, b: Tensor) -> bool:
        is_dense = all(t.is_contiguous() and t.data_ptr() % ALIGNMENT == 0 for t in (*_each(a), *_each(b)))
        return is_dense and a.dtype == b.dtype and a.dtype in self.format[1:]

    def put(self, slot: int, a: Tensor, b: Tensor, scale: float) -> None:
        rank, rows, is_changed = a.shape[-2], [], False
        form = NARROW * (a.dtype != self.format.wide) + RAGGED * bool(rank * b.itemsize % ALIGNMENT)
        bits = _bits(scale)
        for own, (own_a, own_b) in enumerate(zip(_each(a), _each(b), strict=True), slot):
            old = self._held.get(own)
            row = [own_a.data_ptr(), own_b.data_ptr(), rank, form, bits, old.row[KEY] if old else next(_keys)]
            if old is None or old.row != row:
                self._held[own] = _by_key[row[KEY]] = Matrices(own_a.detach(), own_b.detach(), row)
                is_changed = True
            rows.append(row)
        if is_changed:
            self.tensor[slot : slot + len(rows)].copy_(torch.tensor(rows, device="cpu"), non_blocking=True)

    def clear(self, slot: int, count: int) -> None:
        if [self._held.pop(own) for own in range(slot, slot + count) if own in self._held]:
            self.tensor[slot : slot + count].zero_()

    def rescale(self, slot: int, scale: float) -> Tensor:
        """A view, to which the caller must write this scale. Many tables can so share one upload."""
        held = self._held[slot]
        held.row[SCALE] = _bits(scale)
        if held.scale is None:
            held.scale = self.scales(slot, 1)[0]
        return held.scale

    def scales(self, slot: int, count: int) -> Tensor:
        """A view, for a scale that lives in a tensor to be copied to."""
        return self.tensor.view(torch.float64)[slot : slot + count, SCALE]


def _bits(scale: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", scale))[0]
    return bits


def _each(matrices: Tensor) -> tuple[Tensor, ...]:
    return matrices.unbind() if matrices.dim() == 3 else (matrices,)


def aligned_like(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Empty, and laid out as a table takes them."""
    size = matrices.shape[-2:].numel()
    room = matrices.new_empty((*matrices.shape[:-2], size + -size % ALIGNMENT), dtype=dtype)
    return room[..., :size].view(matrices.shape)


def read(table: Tensor, slots: list[int]) -> list[tuple[Tensor, Tensor, float] | None]:
    """These slots' A, B and scale, for code that runs on the host."""
    rows = table.tolist()
    return [_read_row(rows[slot]) if rows[slot][KEY] else None for slot in slots]


def _read_row(row: list[int]) -> tuple[Tensor, Tensor, float]:
    held = _by_key[row[KEY]]
    return held.a, held.b, struct.unpack("d", struct.pack("q", row[SCALE]))[0]
