"""Copying each token's row from the one table that holds it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import ceil_div, hardware, power_of_two, table
from ...gpu.launching import launch

_TILE_BYTES = 4096


@triton.jit
def _last_match(
    number: tl.tensor, replaced_ptr: tl.tensor, count: tl.tensor, addressed: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Each number's last entry in `replaced`; -1 if it has none, and `count` if any entry is out of range."""
    last = tl.full((number.shape[0], BLOCK), -1, tl.int32)
    for start in range(0, count, BLOCK):
        entry = start + tl.arange(0, BLOCK)[None, :]
        row = tl.load(replaced_ptr + entry, entry < count, 0).to(tl.int64)
        match = tl.where((row == number[:, None]) & (entry < count), entry, -1)
        last = tl.maximum(last, tl.where((row < 0) | (row >= addressed), count, match))
    return tl.max(last, 1)


# Without debug=True, the assertion compiles to nothing.
@triton.jit(debug=True, do_not_specialize=["tokens", "replaced_count", "addressed", "slot_count"])
def lora_fused_lookup(
    tables: tl.tuple,
    counts: tl.tuple,
    row_strides: tl.tuple,
    column_strides: tl.tuple,
    part_lengths: tl.tuple,
    part_strides: tl.tuple,
    numbers_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    replaced_ptr: tl.tensor,
    out_ptr: tl.tensor,
    found_ptr: tl.tensor,
    tokens: tl.tensor,
    replaced_count: tl.tensor,
    addressed: tl.tensor,
    slot_count: tl.tensor,
    LEADS: tl.constexpr,
    SHARES_LOADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    program = tl.program_id(0).to(tl.int64)
    token = program // column_tiles * BLOCK_T + tl.arange(0, BLOCK_T)
    column = program % column_tiles * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    inside = token < tokens

    number = tl.load(numbers_ptr + token, inside, 0).to(tl.int64)
    valid = number >= 0
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token, inside, -1).to(tl.int64)
        valid &= (number < counts[0]) & (slot >= -1) & (slot < slot_count)
        number += (slot + 1) * counts[0]
    valid &= number < addressed
    if replaced_ptr is not None:
        entry = _last_match(number, replaced_ptr, replaced_count, addressed, BLOCK_R)
        valid &= entry < replaced_count
        number = tl.where(entry >= 0, addressed + entry.to(tl.int64), number)
    tl.store(found_ptr + token, number, inside & (program % column_tiles == 0))

    # Pointers of one type can be chosen among, so there is one load for each dtype and not for each table.
    for kind in tl.static_range(len(LEADS)):
        row_ptr = tables[LEADS[kind]] + tl.zeros_like(number)
        step = tl.full((BLOCK_T,), 1, tl.int64)
        mine = tl.zeros_like(inside)
        row = number
        for i in tl.static_range(len(tables)):
            if (tables[i].dtype == tables[LEADS[kind]].dtype) if SHARES_LOADS else (i == kind):
                here = (row >= 0) & (row < counts[i])
                if part_lengths is None:
                    offset = row * row_strides[i]
                else:
                    offset = row // part_lengths[i] * part_strides[i] + row % part_lengths[i] * row_strides[i]
                row_ptr = tl.where(here, tables[i] + offset, row_ptr) if SHARES_LOADS else tables[i] + offset
                if column_strides is not None:
                    step = tl.where(here, column_strides[i], step)
                mine |= here
            row -= counts[i]
        mask = (mine & valid & inside)[:, None] & (column < WIDTH)
        if column_strides is None:
            values = tl.load(row_ptr[:, None] + column, mask)
        else:
            values = tl.load(row_ptr[:, None] + column * step[:, None], mask)
        tl.store(out_ptr + token[:, None] * WIDTH + column, values, mask)
    # Last, since the loads would wait for its barrier.
    tl.device_assert(
        valid, "lora_fused: a token, or the index of a table or of a replaced row, is out of range"
    )


def lookup(
    tables: Sequence[Tensor],
    counts: Sequence[int],
    addressed: int,
    numbers: Tensor,
    slots: Tensor | None,
    replaced: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    tokens, width = len(numbers), tables[0].shape[-1]
    out, found = numbers.new_empty((tokens, width), dtype=dtype), numbers.new_empty(tokens, dtype=torch.int64)
    slot_count = 0 if slots is None else addressed // counts[0] - 1
    tables, counts = zip(
        *((each, count) for each, count in zip(tables, counts, strict=True) if count), strict=True
    )
    dtypes, shares_loads = [each.dtype for each in tables], hardware(numbers.device).selects_pointers
    leads = sorted(set(map(dtypes.index, dtypes))) if shares_loads else range(len(tables))

    tile = _TILE_BYTES // dtype.itemsize
    block_d = min(power_of_two(width), tile)
    block_t = min(tile // block_d, 128)
    replaced_count = 0 if replaced is None else len(replaced)
    has_parts, is_dense = any(t.dim() == 3 for t in tables), all(t.stride(-1) == 1 for t in tables)
    launch(
        lora_fused_lookup, ceil_div(tokens, block_t) * ceil_div(width, block_d), numbers.device,
        tables, counts, tuple(t.stride(-2) for t in tables),
        None if is_dense else tuple(t.stride(-1) for t in tables),
        tuple(t.shape[-2] for t in tables) if has_parts else None,
        tuple(t.stride(0) for t in tables) if has_parts else None,
        numbers.contiguous(), None if slots is None else slots.contiguous(),
        replaced.contiguous() if replaced is not None and replaced_count else None,
        out, found, tokens, replaced_count, addressed, slot_count,
        LEADS=table(tuple(leads)), SHARES_LOADS=shares_loads, WIDTH=width,
        BLOCK_T=block_t, BLOCK_D=block_d, BLOCK_R=min(max(32, power_of_two(replaced_count)), 2048 // block_t),
        sanitize_overflow=False,
    )  # fmt: skip
    return out, found
