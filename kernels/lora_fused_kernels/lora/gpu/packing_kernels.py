"""For many tokens, the adapters in use are copied side by side, and then count as one wide adapter.

Its rank axis is called its columns. Each adapter takes whole granules of them, the same for all siblings. A
routing is then only the range of columns that each tile of tokens needs, and zeros in the rank-sized product.
Where tokens are sorted by slot, each slot's run of them starts a tile, so a tile has just one adapter.
"""

import triton
import triton.language as tl

from ...gpu.tiles import pick, sibling_of, slot_at, take_turn, token_at
from .. import columns
from .sources import entry_of, matrix_tile, rank_of, scale_of

GRANULE, STEP, TILE, FIELDS = map(tl.constexpr, (columns.GRANULE, columns.STEP, columns.TILE, columns.FIELDS))
# `places` has a row for each slot: its columns from START to END, then zeros up to STOP. The USED fields list
# the slots in use, and that of a last row counts them.
START, END, STOP, USED = map(tl.constexpr, range(4))
# `ranges` has a row for each tile: its columns from LOW to HIGH. Sorted tokens lie from FIRST to PAST.
LOW, HIGH, FIRST, PAST = map(tl.constexpr, range(4))


@triton.jit
def columns_of(places_ptr: tl.tensor, slot: tl.tensor) -> tl.tuple:
    own = places_ptr + slot * FIELDS
    return tl.load(own + START, slot >= 0, 0), tl.load(own + END, slot >= 0, 0)


@triton.jit
def block_of_tokens(
    order_ptr: tl.tensor, ranges_ptr: tl.tensor, block: tl.tensor, tokens: tl.tensor, row_length: tl.tensor,
    capacity: tl.tensor, BLOCK_T: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A part of a tile: its tokens, which of those exist, and its columns."""
    first, past = block * BLOCK_T, tokens
    if ranges_ptr is None:
        low, high = 0, capacity
    else:
        own = ranges_ptr + first // TILE * FIELDS
        low, high = tl.load(own + LOW), tl.load(own + HIGH)
        if order_ptr is not None:
            first, past = tl.load(own + FIRST) + first % TILE, tl.load(own + PAST)
            high = tl.where(first < past, high, low)
        low, high = low // GRANULE * GRANULE, high // GRANULE * GRANULE
    position = first + tl.arange(0, BLOCK_T)
    return token_at(order_ptr, position, position < past, row_length).to(tl.int64), position < past, low, high


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """To the nearest value that a dot takes whole. Left to itself, TF32 cuts the last bits off."""
    if tl.float32 == DTYPE and PRECISION == "tf32":
        bits = (values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), float("nan"))
    return values.to(DTYPE)


@triton.jit
def _tile_in_runs(
    bounds_ptr: tl.tensor, tile: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, slot_count: tl.tensor,
    SLOTS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Its slot, its first position and its run's end. Before and after the slots' runs lie rows with none."""
    slot = tl.arange(0, 2 * SLOTS) - 1
    begin = tl.load(bounds_ptr + slot, (slot >= 0) & (slot <= slot_count), 0) * row_length
    end = tl.load(bounds_ptr + slot + 1, slot < slot_count, 0) * row_length
    end = tl.where(slot == slot_count, tokens, end)
    tiles = tl.cdiv(end - begin, TILE)
    within = tile - (tl.cumsum(tiles) - tiles)
    is_own = (within >= 0) & (within < tiles)
    first, past = tl.sum(tl.where(is_own, begin + within * TILE, 0)), tl.sum(tl.where(is_own, end, 0))
    return tl.max(tl.where(is_own, slot, -1)), first, past


@triton.jit(
    do_not_specialize=["tokens", "row_length", "stack", "slot_count", "capacity", "spacing", "scanned"]
)
def lora_fused_lay_out(
    slots_ptr: tl.tensor, bounds_ptr: tl.tensor, places_ptr: tl.tensor, ranges_ptr: tl.tensor,
    sources: tl.tuple, ranks: tl.tuple, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, capacity: tl.tensor, spacing: tl.tensor, scanned: tl.tensor,
    SIBLINGS: tl.constexpr, WIDE: tl.constexpr, SLOTS: tl.constexpr, SCAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Gives the slots in use their columns, at least `spacing` apart. Each program does so for its own tile.

    In use are the slots that the first `scanned` entries name, or all if that is 0. With `bounds`, tokens are
    sorted, and those slots are in use that have a run.
    """
    take_turn(OVERLAP)
    tile, slot = tl.program_id(0), tl.arange(0, SLOTS)
    existing, rank = tl.where(slot < slot_count, slot, -1), tl.zeros((SLOTS,), tl.int32)
    for sibling in tl.static_range(SIBLINGS):
        entry = entry_of(sibling, existing, len(sources) // SIBLINGS)
        rank = tl.maximum(rank, rank_of(sources, ranks, entry, existing, WIDE))
    own_range = ranges_ptr + tile * FIELDS
    if bounds_ptr is None:
        token = tile * TILE + tl.arange(0, TILE)
        lowest, highest = tl.full((TILE,), SLOTS, tl.int32), tl.full((TILE,), -1, tl.int32)
        for layer in range(stack):
            own = slot_at(slots_ptr, token // row_length * stack + layer, token < tokens, slot_count)
            lowest, highest = tl.minimum(lowest, tl.where(own < 0, SLOTS, own)), tl.maximum(highest, own)
        is_here = (tl.min(lowest) <= slot) & (slot <= tl.max(highest))
        is_named = tl.zeros((SLOTS,), tl.int32) + (scanned == 0).to(tl.int32)
        for first in range(0, scanned, SCAN):
            index = first + tl.arange(0, SCAN)[None, :]
            named = tl.load(slots_ptr + index, index < scanned, -1)
            is_named |= tl.max((named == slot[:, None]).to(tl.int32), 1)
    else:
        own_slot, first, past = _tile_in_runs(bounds_ptr, tile, tokens, row_length, slot_count, SLOTS)
        tl.store(own_range + FIRST, first)
        tl.store(own_range + PAST, past)
        is_here, run = slot == own_slot, bounds_ptr + slot
        is_named = (tl.load(run, existing >= 0, 0) < tl.load(run + 1, existing >= 0, 0)).to(tl.int32)

    is_used = (rank > 0).to(tl.int32) * is_named
    width = tl.cdiv(rank, GRANULE) * GRANULE * is_used
    room = tl.maximum(width, spacing) * is_used
    start = tl.cumsum(room) - room
    is_here &= width > 0
    high = tl.max(tl.where(is_here, start + width, 0))
    tl.store(own_range + LOW, tl.min(tl.where(is_here, start, high)))
    tl.store(own_range + HIGH, high)
    if tile == 0:
        place, count = tl.cumsum(is_used) - 1, tl.sum(is_used)
        # A step of the GEMM may reach past an adapter's end, and must find finite values there.
        limit = tl.where(place == count - 1, capacity, start + room)
        fields, exists = places_ptr + slot * FIELDS, slot < slot_count
        tl.store(fields + START, start, exists)
        tl.store(fields + END, start + width, exists)
        tl.store(fields + STOP, tl.minimum(start + width + STEP - GRANULE, limit), exists)
        tl.store(places_ptr + place * FIELDS + USED, slot, width > 0)
        tl.store(places_ptr + slot_count * FIELDS + USED, count)


@triton.jit(do_not_specialize=["slot_count", "lanes"])
def lora_fused_pack(
    sources: tl.tuple, scales: tl.tuple, places_ptr: tl.tensor, packed_ptr: tl.tensor, broken_ptr: tl.tensor,
    strides: tl.tuple, ranks: tl.tuple, widths: tl.tuple, offsets: tl.tuple, starts: tl.tuple,
    total: tl.tensor, capacity: tl.tensor, slot_count: tl.tensor, lanes: tl.tensor,
    IS_A: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, TERMS: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The siblings' As as [capacity, total], or their Bs as [total, capacity], each sibling at its offset.

    A second term holds what rounding the first lost. With `broken`, what is not finite is packed as zero and
    noted in broken[place, total]: other adapters' rows multiply it by zero, which would give them a NaN.
    """
    take_turn(OVERLAP)
    sibling, tile = sibling_of(tl.program_id(0) // lanes, widths, len(widths), BLOCK_N)
    width, n = pick(widths, sibling), tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    wide = (pick(offsets, sibling) + n).to(tl.int64)
    count = slot_count if places_ptr is None else tl.load(places_ptr + slot_count * FIELDS + USED)
    for place in range(tl.program_id(0) % lanes, count, lanes):
        if places_ptr is None:
            slot = tl.cast(place, tl.int32)
            start, stop = pick(starts, slot), pick(starts, slot + 1)
        else:
            slot = tl.load(places_ptr + place * FIELDS + USED)
            own = places_ptr + slot * FIELDS
            start, stop = tl.load(own + START) // GRANULE * GRANULE, tl.load(own + STOP) // GRANULE * GRANULE
        entry = entry_of(sibling, slot, len(sources) // len(widths))
        rank = rank_of(sources, ranks, entry, slot, WIDE)
        broken = tl.zeros((BLOCK_N, BLOCK_R), tl.int1)
        for block in range(tl.cdiv(stop - start, BLOCK_R)):
            r = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
            values = matrix_tile(
                sources, strides, entry, slot, rank, width, n, r, IS_A, WIDE, NARROW, tl.float32
            )
            if scales is not None:
                values = tl.where(r < rank, values * scale_of(sources, scales, entry, slot, WIDE), 0.0)
            first = rounded(values, packed_ptr.dtype.element_ty, PRECISION)
            if broken_ptr is not None:
                is_finite = tl.abs(first.to(tl.float32)) < float("inf")
                first, broken = tl.where(is_finite, first, tl.zeros_like(first)), broken | ~is_finite
            column, mask = (start + r).to(tl.int64), (n < width) & (r < stop - start)
            target = packed_ptr + (column * total + wide if IS_A else wide * capacity + column)
            tl.store(target, first, mask)
            if TERMS == 2:
                tl.store(target + tl.cast(total, tl.int64) * capacity, values - first.to(tl.float32), mask)
        if broken_ptr is not None:
            flags = tl.max(broken.to(tl.int32), 1, keep_dims=True)
            tl.store(broken_ptr + tl.cast(place, tl.int64) * total + wide, flags, n < width)


@triton.jit(do_not_specialize=["tokens", "row_length", "stack", "slot_count", "lanes"])
def lora_fused_restore_nans(
    out_ptrs: tl.tuple, broken_ptr: tl.tensor, slots_ptr: tl.tensor, places_ptr: tl.tensor, widths: tl.tuple,
    offsets: tl.tuple, total: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, lanes: tl.tensor, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A NaN for each output that should have met a value which packing left out. Mostly there is none."""
    take_turn(OVERLAP)
    sibling, tile = sibling_of(tl.program_id(0) // lanes, widths, len(widths), BLOCK_N)
    width, n = pick(widths, sibling), tile * BLOCK_N + tl.arange(0, BLOCK_N)
    for place in range(tl.program_id(0) % lanes, tl.load(places_ptr + slot_count * FIELDS + USED), lanes):
        broken = tl.load(
            broken_ptr + tl.cast(place, tl.int64) * total + pick(offsets, sibling) + n, n < width, 0
        )
        if tl.max(broken) != 0:
            slot = tl.load(places_ptr + place * FIELDS + USED)
            for index in range(tokens // row_length * stack):
                if tl.load(slots_ptr + index) == slot:
                    for within in range(row_length):
                        token = tl.cast(index // stack * row_length + within, tl.int64)
                        tl.store(pick(out_ptrs, sibling) + token * width + n, float("nan"), broken != 0)
