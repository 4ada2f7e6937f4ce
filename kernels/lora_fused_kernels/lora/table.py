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


_keys = itertools.count(1)
_by_key: weakref.WeakValueDictionary[int, Matrices] = weakref.WeakValueDictionary()


class Table:
    """It keeps the memory alive that it points to. Its owner must `put` again whatever has moved."""

    def __init__(self, count: int, format: Format, device: torch.device) -> None:
        self.format = format
        self.tensor = torch.zeros(count, FIELDS, dtype=torch.int64, device=device)
        self._held: dict[int, Matrices] = {}

    def takes(self, a: Tensor, b: Tensor) -> bool:
        is_dense = all(t.is_contiguous() and t.data_ptr() % ALIGNMENT == 0 for t in (a, b))
        return is_dense and a.dtype == b.dtype and a.dtype in self.format[1:]

    def put(self, slot: int, a: Tensor, b: Tensor, scale: float) -> None:
        old, rank = self._held.get(slot), len(a)
        form = NARROW * (a.dtype != self.format.wide) + RAGGED * bool(rank * b.itemsize % ALIGNMENT)
        (bits,) = struct.unpack("q", struct.pack("d", scale))
        row = [a.data_ptr(), b.data_ptr(), rank, form, bits, old.row[KEY] if old else next(_keys)]
        if old is None or old.row != row:
            self.tensor[slot].copy_(torch.tensor(row, device="cpu"), non_blocking=True)
            self._held[slot] = _by_key[row[KEY]] = Matrices(a.detach(), b.detach(), row)

    def clear(self, slot: int) -> None:
        if self._held.pop(slot, None):
            self.tensor[slot].zero_()

    def scale(self, slot: int) -> Tensor:
        """A view, for a scale that lives in a tensor to be copied to."""
        return self.tensor.view(torch.float64)[slot, SCALE]


def read(table: Tensor, slots: list[int]) -> list[tuple[Tensor, Tensor, float] | None]:
    """These slots' A, B and scale, for code that runs on the host."""
    rows, scales = table.tolist(), table.view(torch.float64)[:, SCALE].tolist()
    found = ((_by_key[key] if (key := rows[slot][KEY]) else None, scales[slot]) for slot in slots)
    return [(held.a, held.b, scale) if held else None for held, scale in found]
