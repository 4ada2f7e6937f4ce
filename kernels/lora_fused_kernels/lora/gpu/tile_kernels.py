"""The two halves of the wide adapter (`packing_kernels.py`), for tiles of many tokens.

A backward pass uses them too, with A and B exchanged. The rank-sized products are lows[sibling, token,
window], where a column lies at its number modulo the window. Sums across programs are left as parts, added in
a fixed order.
"""

import triton
import triton.language as tl

from ...gpu.tiles import awaited, pick, sibling_of, slot_at, take_turn
from .packing_kernels import GRANULE, STEP, block_of_tokens, columns_of, rounded
from .sources import entry_of, gated

_ROUNDS = tl.constexpr(7)  # the fewest with which Philox passes BigCrush
_IN_FLIGHT = tl.constexpr(8)  # loads; one after another, their latency would be the whole cost
_COUNTS = ["tokens", "row_length", "slot_count"]


@triton.jit
def kept(
    seed: tl.tensor, sibling: tl.tensor, token: tl.tensor, first_column: tl.tensor, threshold: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dropout's mask for a tile, whatever the tiling. One Philox call gives eight columns 16 bits each."""
    group = (first_column // 8 + tl.arange(0, BLOCK_N // 8)[None, :]).to(tl.uint32)
    zero = tl.zeros((token.shape[0], BLOCK_N // 8), tl.uint32)
    counters = group + zero, token.to(tl.uint32)[:, None] + zero, zero + tl.cast(sibling, tl.uint32)
    a, b, c, d = tl.philox(seed, counters[0], counters[1], counters[2], zero, _ROUNDS)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    return tl.reshape(tl.join(words & 0xFFFF, words >> 16), (token.shape[0], BLOCK_N)) >= threshold


@triton.jit
def add_parts(
    total: tl.tensor, tile: tl.tensor, inside: tl.tensor, first: tl.tensor, stop: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    for start in range(first, stop, _IN_FLIGHT):
        for i in tl.static_range(_IN_FLIGHT):
            total += tl.load(tile + tl.cast(start + i, tl.int64) * stride, inside & (start + i < stop), 0.0)
    return total


@triton.jit
def in_window(column: tl.tensor, window: tl.tensor) -> tl.tensor:
    return tl.max_contiguous(tl.multiple_of(column % window, GRANULE), GRANULE)


@triton.jit
def _store_lows(
    low: tl.tensor, sibling: tl.tensor, token: tl.tensor, inside: tl.tensor, column: tl.tensor,
    live: tl.tensor, lows_ptr: tl.tensor, ungated_ptr: tl.tensor, slots_ptr: tl.tensor,
    strengths_ptr: tl.tensor, places_ptr: tl.tensor, gate_ptrs: tl.tuple, gate_strides: tl.tuple,
    ranks: tl.tuple, starts: tl.tuple, gate_row_length: tl.tensor, tokens: tl.tensor, row_length: tl.tensor,
    stack: tl.tensor, slot_count: tl.tensor, window: tl.tensor, SIBLINGS: tl.constexpr,
    HAS_GATE: tl.constexpr, LOWS_PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Zero where a token does not use a column, and weighed and gated where it does."""
    token, inside, at = token[:, None], inside[:, None], in_window(column, window)[None, :]
    column, mask = column[None, :], inside & live[None, :]
    if slots_ptr is not None:
        factor = tl.zeros(low.shape, tl.float32)
        for layer in range(stack):
            index = token // row_length * stack + layer
            own_start, own_end = columns_of(places_ptr, slot_at(slots_ptr, index, inside, slot_count))
            strength = 1.0 if strengths_ptr is None else tl.load(strengths_ptr + index, inside, 0.0)
            factor += tl.where((own_start <= column) & (column < own_end), strength, 0.0)
        low = tl.where(factor == 0, 0.0, low * factor)
    offsets = (tl.cast(sibling, tl.int64) * tokens + token) * window + at
    if ungated_ptr is not None:
        tl.store(ungated_ptr + offsets, low, mask)
    if gate_ptrs is not None:
        if slots_ptr is None:
            slot = tl.zeros_like(column)
            for i in tl.static_range(1, len(starts) - 1):
                slot += (column >= starts[i]).to(tl.int32)
            r = column - pick(starts, slot)
        else:
            slot = slot_at(slots_ptr, token // row_length, inside, slot_count)
            r = column - columns_of(places_ptr, slot)[0]
        entry = entry_of(sibling, slot, len(gate_ptrs) // SIBLINGS)
        used = mask & (slot >= 0) & (r >= 0) & (r < pick(ranks, entry))
        low = gated(low, gate_ptrs, gate_strides, entry, slot, token // gate_row_length, r, used, HAS_GATE)
        low = tl.where(used, low, 0.0)
    tl.store(lows_ptr + offsets, rounded(low, lows_ptr.dtype.element_ty, LOWS_PRECISION), mask)


@triton.jit
def _clear_rest_of_step(
    lows_ptr: tl.tensor, sibling: tl.tensor, token: tl.tensor, inside: tl.tensor, low: tl.tensor,
    high: tl.tensor, tokens: tl.tensor, window: tl.tensor,
) -> None:  # fmt: skip
    """The GEMM reads whole steps."""
    at = tl.multiple_of(low % window + high - low, GRANULE) + tl.arange(0, STEP)[None, :]
    rows = lows_ptr + (tl.cast(sibling, tl.int64) * tokens + token[:, None]) * window
    tl.store(rows + at, 0.0, inside[:, None] & (at < window))


@triton.jit(do_not_specialize=[*_COUNTS, "gate_row_length", "stack", "workers", "parts"])
def lora_fused_tile_shrink(
    lows_ptr: tl.tensor, ungated_ptr: tl.tensor, parts_ptr: tl.tensor, slots_ptr: tl.tensor,
    order_ptr: tl.tensor, strengths_ptr: tl.tensor, places_ptr: tl.tensor, ranges_ptr: tl.tensor,
    gate_ptrs: tl.tuple, gate_strides: tl.tuple, ranks: tl.tuple, starts: tl.tuple,
    gate_row_length: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, capacity: tl.tensor, window: tl.tensor, widths: tl.tuple, span: tl.tensor,
    workers: tl.tensor, input_ptrs: tl.tuple, packed_ptr: tl.tensor, seed_ptr: tl.tensor,
    thresholds: tl.tuple, input_strides: tl.tuple, offsets: tl.tuple, total: tl.tensor, parts: tl.tensor,
    HAS_GATE: tl.constexpr, LOWS_PRECISION: tl.constexpr, IS_A: tl.constexpr, JOINED: tl.constexpr,
    TERMS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """lows[sibling] = (input * mask) @ matrix, or a part of it for each `span` of the input's width.

    JOINED siblings have one input and no mask, and a program serves them all from one read of it.
    """
    take_turn(OVERLAP)
    program = tl.program_id(0)
    worker, part, tile = program % workers, program // workers % parts, program // workers // parts
    own, split = sibling_of(part, widths, len(widths) // JOINED, span)
    token, inside, low, high = block_of_tokens(
        order_ptr, ranges_ptr, tile, tokens, row_length, capacity, BLOCK_T
    )
    rows = pick(input_ptrs, own) + token[:, None] * pick(input_strides, own)
    first, stop = split * span, tl.minimum((split + 1) * span, pick(widths, own))
    seed = 0 if seed_ptr is None else tl.load(seed_ptr)
    for block in range(worker, tl.cdiv((high - low) * JOINED, BLOCK_R), workers):
        lane = low * JOINED + block * BLOCK_R + tl.arange(0, BLOCK_R)
        sibling = own if JOINED == 1 else lane // GRANULE % JOINED
        column = lane if JOINED == 1 else lane // (GRANULE * JOINED) * GRANULE + lane % GRANULE
        live, offset = lane < high * JOINED, tl.cast(pick(offsets, sibling), tl.int64)
        matrix = packed_ptr + (column.to(tl.int64) * total + offset if IS_A else offset * capacity + column)
        product = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
        for step in range(tl.cdiv(stop - first, BLOCK_K)):
            k = first + step * BLOCK_K + tl.arange(0, BLOCK_K)
            x = tl.load(rows + k[None, :], inside[:, None] & (k < stop)[None, :], 0.0)
            if seed_ptr is not None:
                mask = kept(seed, own, token, first + step * BLOCK_K, pick(thresholds, own), BLOCK_K)
                x = tl.where(mask, x, tl.zeros_like(x))
            tile_ptr = matrix[None, :] + (k if IS_A else k.to(tl.int64) * capacity)[:, None]
            for term in tl.static_range(TERMS):
                term_ptr = tile_ptr + tl.cast(total, tl.int64) * capacity * term
                values = tl.load(term_ptr, (k < stop)[:, None] & live[None, :], 0.0)
                product = tl.dot(x.to(values.dtype), values, product, input_precision=PRECISION)
            product = awaited(product, seed_ptr is not None or x.dtype != packed_ptr.dtype.element_ty)
        if JOINED > 1:
            sibling = sibling[None, :]
        if parts_ptr is None:
            _store_lows(
                product, sibling, token, inside, column, live, lows_ptr, ungated_ptr, slots_ptr,
                strengths_ptr, places_ptr, gate_ptrs, gate_strides, ranks, starts, gate_row_length, tokens,
                row_length, stack, slot_count, window, len(widths), HAS_GATE, LOWS_PRECISION,
            )  # fmt: skip
        else:
            number = (part + (sibling - own) * parts).to(tl.int64)
            target = (
                parts_ptr + (number * tokens + token[:, None]) * window + in_window(column, window)[None, :]
            )
            tl.store(target, product, inside[:, None] & live[None, :])
    if parts_ptr is None and ranges_ptr is not None and order_ptr is None:
        for i in tl.static_range(JOINED):
            _clear_rest_of_step(lows_ptr, own + i, token, inside & (worker == 0), low, high, tokens, window)


@triton.jit(do_not_specialize=[*_COUNTS, "gate_row_length", "stack", "workers"])
def lora_fused_sum_lows(
    lows_ptr: tl.tensor, ungated_ptr: tl.tensor, parts_ptr: tl.tensor, slots_ptr: tl.tensor,
    order_ptr: tl.tensor, strengths_ptr: tl.tensor, places_ptr: tl.tensor, ranges_ptr: tl.tensor,
    gate_ptrs: tl.tuple, gate_strides: tl.tuple, ranks: tl.tuple, starts: tl.tuple,
    gate_row_length: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, capacity: tl.tensor, window: tl.tensor, widths: tl.tuple, span: tl.tensor,
    workers: tl.tensor, HAS_GATE: tl.constexpr, LOWS_PRECISION: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """From parts[part, token, window], of which each sibling in turn has one for each `span` of its width."""
    take_turn(OVERLAP)
    program, siblings = tl.program_id(0), len(widths)
    worker, sibling, tile = program % workers, program // workers % siblings, program // workers // siblings
    token, inside, low, high = block_of_tokens(
        order_ptr, ranges_ptr, tile, tokens, row_length, capacity, BLOCK_T
    )
    first = 0
    for i in tl.static_range(len(widths) - 1):
        first += tl.where(i < sibling, tl.cdiv(widths[i], span), 0)
    for block in range(worker, tl.cdiv(high - low, BLOCK_R), workers):
        column = low + block * BLOCK_R + tl.arange(0, BLOCK_R)
        product = add_parts(
            tl.zeros((BLOCK_T, BLOCK_R), tl.float32),
            parts_ptr + token[:, None] * window + in_window(column, window)[None, :],
            inside[:, None] & (column < high)[None, :],
            first, first + tl.cdiv(pick(widths, sibling), span), tokens.to(tl.int64) * window,
        )  # fmt: skip
        _store_lows(
            product, sibling, token, inside, column, column < high, lows_ptr, ungated_ptr, slots_ptr,
            strengths_ptr, places_ptr, gate_ptrs, gate_strides, ranks, starts, gate_row_length,
            tokens, row_length, stack, slot_count, window, len(widths), HAS_GATE, LOWS_PRECISION,
        )  # fmt: skip
    if ranges_ptr is not None and order_ptr is None:
        _clear_rest_of_step(lows_ptr, sibling, token, inside & (worker == 0), low, high, tokens, window)


@triton.jit(do_not_specialize=["tokens", "row_length", "tiles"])
def lora_fused_tile_expand(
    out_ptrs: tl.tuple, addend_ptrs: tl.tuple, bias_ptrs: tl.tuple, lows_ptr: tl.tensor,
    packed_ptr: tl.tensor, order_ptr: tl.tensor, ranges_ptr: tl.tensor, seed_ptr: tl.tensor,
    thresholds: tl.tuple, widths: tl.tuple, offsets: tl.tuple, total: tl.tensor, tokens: tl.tensor,
    row_length: tl.tensor, capacity: tl.tensor, window: tl.tensor, tiles: tl.tensor,
    HAS_BIAS: tl.constexpr, IS_A: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = addend + bias + (low @ matrix) * mask. Each B has an output of its own, and the As share one."""
    take_turn(OVERLAP)
    own, across = sibling_of(tl.program_id(0) % tiles, widths, len(out_ptrs), BLOCK_N)
    token, inside, low, high = block_of_tokens(
        order_ptr, ranges_ptr, tl.program_id(0) // tiles, tokens, row_length, capacity, BLOCK_T
    )
    width, n = pick(widths, own), across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    targets, mask = token[:, None] * width + n, inside[:, None] & (n < width)
    out = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    for i in tl.static_range(len(widths) // len(out_ptrs)):
        rows = lows_ptr + (tl.cast(own + i, tl.int64) * tokens + token[:, None]) * window
        wide = (pick(offsets, own + i) + n).to(tl.int64)
        product = out if seed_ptr is None else tl.zeros_like(out)
        for block in range(tl.cdiv(high - low, BLOCK_R)):
            column = low + block * BLOCK_R + tl.arange(0, BLOCK_R)
            live, across_rank = column < high, column[:, None].to(tl.int64)
            lows = tl.load(rows + in_window(column, window)[None, :], inside[:, None] & live[None, :], 0.0)
            matrix = packed_ptr + (across_rank * total + wide if IS_A else wide * capacity + across_rank)
            values = tl.load(matrix, live[:, None] & (n < width), 0.0)
            product = tl.dot(lows, values, product, input_precision=PRECISION)
        if seed_ptr is None:
            out = product
        else:
            is_kept = kept(tl.load(seed_ptr), i, token, across * BLOCK_N, thresholds[i], BLOCK_N)
            out += tl.where(is_kept, product, 0.0)
    if bias_ptrs is not None:
        out += tl.load(pick(bias_ptrs, own) + n, (n < width) & (pick(HAS_BIAS, own) != 0), 0.0).to(tl.float32)
    if addend_ptrs is not None:
        out += tl.load(pick(addend_ptrs, own) + targets, mask, 0.0).to(tl.float32)
    tl.store(pick(out_ptrs, own) + targets, out, mask)
