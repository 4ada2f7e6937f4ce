"""Checking and grouping indices on the device, with no host synchronisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .hardware import ceil_div
from .launching import Launcher, kinds_of, remembered

# Counting is quadratic. Up to here its one launch still costs less than a radix sort's several.
_MOST_ROWS_TO_COUNT = 8192
_ROUTE_BLOCK = 256
_GROUP_BLOCK = 16


# Without debug=True, the assertion compiles to nothing.
@triton.jit(debug=True, do_not_specialize=["ids_stride", "keep_stride", "rows", "count", "lowest"])
def lora_fused_route(
    ids_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ids_stride: tl.tensor,
    keep_stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    lowest: tl.tensor,
    ERROR: tl.constexpr,
    WRAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    ids = tl.load(ids_ptr + row * ids_stride, inside, 0).to(tl.int64)
    if ERROR is not None:
        tl.device_assert(~inside | ((ids >= lowest) & (ids < count)), ERROR)
    if WRAP:
        ids = tl.where(ids < 0, ids + count, ids)
    used = (ids >= 0) & (ids < count)
    if keep_ptr is not None:
        used &= tl.load(keep_ptr + row * keep_stride, inside, 0) != 0
    tl.store(slots_ptr + row, tl.where(used, ids, -1), inside)


@triton.jit(do_not_specialize=["rows"])
def lora_fused_group_rows(
    slots_ptr: tl.tensor, order_ptr: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr, SCAN: tl.constexpr
) -> None:
    """A row's position in the order is the number of rows that sort before it."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots_ptr + row, row < rows, 0)[:, None]
    before = tl.zeros((BLOCK, SCAN), tl.int32)
    for start in range(0, rows, SCAN):
        other_row = (start + tl.arange(0, SCAN))[None, :]
        other = tl.load(slots_ptr + other_row, other_row < rows, 2**31 - 1)
        before += (other < slot + (other_row < row[:, None]).to(tl.int32)).to(tl.int32)
    tl.store(order_ptr + tl.sum(before, 1), row, row < rows)


def route(ids: Tensor, keep: Tensor | None, count: int, lowest: int | None, wrap: bool, what: str) -> Tensor:
    rows, device = ids.shape[0], ids.device
    slots = ids.new_empty(rows, dtype=torch.int32)

    def make() -> Launcher:
        error = None if lowest is None else f"lora_fused: {what} out of range"
        return Launcher(
            lora_fused_route, ceil_div(rows, _ROUTE_BLOCK), device, ERROR=error, WRAP=wrap, BLOCK=_ROUTE_BLOCK
        )

    launcher = remembered((route, kinds_of((ids, keep)), device, count, lowest, wrap, what), make)
    launcher(ids, keep, slots, ids.stride(0), 0 if keep is None else keep.stride(0), rows, count, lowest or 0)
    return slots


def group_rows(slots: Tensor) -> Tensor:
    rows, device = slots.shape[0], slots.device
    if rows > _MOST_ROWS_TO_COUNT:
        return slots.argsort(stable=True).int()
    order = slots.new_empty(rows)

    def make() -> Launcher:
        return Launcher(
            lora_fused_group_rows, ceil_div(rows, _GROUP_BLOCK), device, BLOCK=_GROUP_BLOCK, SCAN=512
        )

    remembered((group_rows, kinds_of((slots,)), device), make)(slots.contiguous(), order, rows)
    return order
