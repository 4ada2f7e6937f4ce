"""A layer's adapters where they lie, as a table that the kernels read."""

import torch
from torch import Tensor

from lora_fused_kernels.lora.table import Format, Table, aligned_like

from ..._compat.dynamo import mark_static
from .slots import Copy, Use, Writes


class Addresses:
    def __init__(self, experts: int = 1) -> None:
        """An adapter takes a row of the table for each expert."""
        self._experts = experts
        self._table: Table | None = None
        self._adapters: dict[int, tuple[Tensor, Tensor, Tensor | float]] = {}
        self._copies: dict[int, list[Copy]] = {}  # for each slot whose row is up to date

    def __contains__(self, slot: int) -> bool:
        return slot in self._adapters

    def put(self, slot: int, adapter: tuple[Tensor, Tensor, Tensor | float] | None) -> None:
        """A, B and the scale. The row is written when a call first uses it."""
        self._copies.pop(slot, None)
        if adapter is not None:
            self._adapters[slot] = adapter
        elif self._adapters.pop(slot, None) and self._table:
            self._table.clear(slot * self._experts, self._experts)

    def rescale(self, slot: int, scale: float, writes: Writes) -> None:
        """From one number to another, without experts. The caller makes the writes before all else."""
        if slot in self._adapters:
            self._adapters[slot] = (*self._adapters[slot][:2], scale)
        if self._table and slot in self._copies:
            writes.append((self._table.rescale(slot, scale), scale))

    def take(self, format: Format, device: torch.device, use: Use) -> Tensor:
        """It stays at one address, which CUDA graphs hold, for as long as its format does."""
        table, count = self._table, use.room.adapters * self._experts
        if table is None or (table.format, len(table.tensor), table.tensor.device) != (format, count, device):
            self._table, self._copies = (table := Table(count, format, device)), {}
            mark_static(table.tensor)
        for slot in self._adapters.keys() & use.slot_of.values():
            if slot not in self._copies:
                self._copies[slot] = _write(table, slot * self._experts, *self._adapters[slot])
            use.copies += self._copies[slot]
        return table.tensor


def _write(table: Table, slot: int, a: Tensor, b: Tensor, scale: Tensor | float) -> list[Copy]:
    """Returns what each call must copy: a scale in a tensor, and matrices that no kernel is built for."""
    copies = []
    if not table.takes(a, b):
        copies = [Copy(aligned_like(each, table.format.wide), each) for each in (a, b)]
        a, b = (each.target for each in copies)
    if isinstance(scale, Tensor):
        experts = a.shape[:-2]
        copies.append(Copy(table.scales(slot, experts.numel()).view((*experts, *scale.shape)), scale))
    table.put(slot, a, b, 0.0 if isinstance(scale, Tensor) else scale)
    return copies
