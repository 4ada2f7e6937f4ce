"""The gradients of A and B: for each slot, a wide tensor's rows times the rank-sized products of its tokens.

In their `order`, a slot's rows are the run from `bounds[slot]` to `bounds[slot + 1]`. A program reads only
its own slot's tokens, so a NaN stays there. Runs are cut at each multiple of `chunk` tokens into pieces, and
the piece of a slot in a chunk is numbered by the sum of the two.
"""

import triton
import triton.language as tl

from ...gpu.tiles import awaited, pick, sibling_of, take_turn, token_at
from .packing_kernels import GRANULE, columns_of, rounded
from .sources import strided_tile
from .tile_kernels import add_parts, in_window, kept

_COUNTS = ["tokens", "row_length", "chunk", "tiles", "blocks"]


@triton.jit
def _run_of(bounds_ptr: tl.tensor, slot: tl.tensor, tokens: tl.tensor, row_length: tl.tensor) -> tl.tuple:
    if bounds_ptr is None:
        begin, end = 0, tokens
    else:
        begin, end = tl.load(bounds_ptr + slot) * row_length, tl.load(bounds_ptr + slot + 1) * row_length
    return begin, end


@triton.jit
def _store_gradient(
    total: tl.tensor, out_ptrs: tl.tuple, scales: tl.tuple, ranks: tl.tuple, sibling: tl.tensor,
    slot: tl.tensor, width: tl.tensor, n: tl.tensor, r: tl.tensor, IS_A: tl.constexpr,
) -> None:  # fmt: skip
    rank, n = pick(ranks, sibling), n.to(tl.int64)
    matrix = pick(out_ptrs, sibling) + tl.cast(slot, tl.int64) * width * rank
    offsets = r.to(tl.int64) * width + n if IS_A else n * rank + r
    tl.store(matrix + offsets, total * pick(scales, sibling), (n < width) & (r < rank))


@triton.jit(do_not_specialize=[*_COUNTS, "slot_count"])
def lora_fused_gradient(
    out_ptrs: tl.tuple, scales: tl.tuple, parts_ptr: tl.tensor, bounds_ptr: tl.tensor, ranks: tl.tuple,
    widths: tl.tuple, offsets: tl.tuple, total: tl.tensor, tokens: tl.tensor, row_length: tl.tensor,
    chunk: tl.tensor, room: tl.tensor, tiles: tl.tensor, blocks: tl.tensor, input_ptrs: tl.tuple,
    lows_ptr: tl.tensor, order_ptr: tl.tensor, places_ptr: tl.tensor, seed_ptr: tl.tensor,
    thresholds: tl.tuple, matrices: tl.tuple, low_parts_ptr: tl.tensor, input_strides: tl.tuple,
    strides: tl.tuple, slot_count: tl.tensor, window: tl.tensor,
    IS_A: tl.constexpr, BY_ROW: tl.constexpr, SLOTS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out[slot] = scale * (input * mask).T @ low; or parts[piece, total, room] of it.

    With `matrices`, the same read of the input gives a part of `input @ matrix` for each tile of its width.
    """
    take_turn(OVERLAP)
    program = tl.program_id(0)
    block, tile, piece = program % blocks, program // blocks % tiles, program // blocks // tiles
    sibling, across = sibling_of(tile, widths, len(widths), BLOCK_N)
    slot = piece
    if parts_ptr is not None:
        slot = tl.zeros_like(piece)
        if bounds_ptr is not None:
            each = tl.arange(0, SLOTS)
            first_piece = tl.load(bounds_ptr + each, each < slot_count, 0) * row_length // chunk + each
            slot = tl.max(tl.where((each < slot_count) & (first_piece <= piece), each, 0))
    begin, end = _run_of(bounds_ptr, slot, tokens, row_length)
    if parts_ptr is not None:
        begin, end = tl.maximum(begin, (piece - slot) * chunk), tl.minimum(end, (piece - slot + 1) * chunk)
    width, n = pick(widths, sibling), across * BLOCK_N + tl.arange(0, BLOCK_N)
    r = block * BLOCK_R + tl.arange(0, BLOCK_R)
    start = 0 if places_ptr is None else columns_of(places_ptr, slot)[0] // GRANULE * GRANULE
    at = in_window(start + r, window)[None, :]
    dtype: tl.constexpr = lows_ptr.dtype.element_ty
    is_cast: tl.constexpr = dtype != input_ptrs[0].dtype.element_ty or dtype == tl.float32
    is_computed: tl.constexpr = is_cast or seed_ptr is not None
    if matrices is not None:
        exists = (n < width)[:, None] & (r < pick(ranks, sibling))[None, :]
        held = strided_tile(matrices, strides, sibling, slot, n[:, None], r[None, :], exists)
        held = rounded(held.to(tl.float32), dtype, PRECISION)
    seed = 0 if seed_ptr is None else tl.load(seed_ptr)
    product = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    length = row_length if BY_ROW else tokens  # a look-up for each token would halve the loads in flight
    for row in range(begin // length, tl.cdiv(end, length)):
        shift = (tl.load(order_ptr + row) - row) * length if BY_ROW else 0
        stop = tl.minimum(end, (row + 1) * length)
        for first in range(tl.maximum(begin, row * length), stop, BLOCK_T):
            position = first + tl.arange(0, BLOCK_T)
            inside = position < stop
            token = position + shift if BY_ROW else token_at(order_ptr, position, inside, row_length)
            token = token.to(tl.int64)
            rows = pick(input_ptrs, sibling) + token[:, None] * pick(input_strides, sibling)
            x = tl.load(rows + n[None, :], inside[:, None] & (n < width)[None, :], 0.0)
            x = rounded(x, dtype, PRECISION) if x.dtype == tl.float32 else x.to(dtype)
            if seed_ptr is not None:
                mask = kept(seed, sibling, token, across * BLOCK_N, pick(thresholds, sibling), BLOCK_N)
                x = tl.where(mask, x, tl.zeros_like(x))
            has_low = inside[:, None] & (r < room)[None, :]
            low = tl.load(
                lows_ptr + (tl.cast(sibling, tl.int64) * tokens + token[:, None]) * window + at, has_low, 0.0
            )
            product = awaited(tl.dot(x.T, low, product, input_precision=PRECISION), is_computed)
            if matrices is not None:
                target = low_parts_ptr + (tile.to(tl.int64) * tokens + token[:, None]) * window + at
                tl.store(target, tl.dot(x, held, input_precision=PRECISION), has_low)
    if parts_ptr is None:
        _store_gradient(product, out_ptrs, scales, ranks, sibling, slot, width, n[:, None], r[None, :], IS_A)
    else:
        part = parts_ptr + (piece.to(tl.int64) * total + pick(offsets, sibling) + n[:, None]) * room
        tl.store(part + r[None, :], product, (n < width)[:, None] & (r < room)[None, :] & (begin < end))


@triton.jit(do_not_specialize=_COUNTS)
def lora_fused_sum_gradients(
    out_ptrs: tl.tuple, scales: tl.tuple, parts_ptr: tl.tensor, bounds_ptr: tl.tensor, ranks: tl.tuple,
    widths: tl.tuple, offsets: tl.tuple, total: tl.tensor, tokens: tl.tensor, row_length: tl.tensor,
    chunk: tl.tensor, room: tl.tensor, tiles: tl.tensor, blocks: tl.tensor,
    IS_A: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up each slot's pieces, in a fixed order."""
    take_turn(OVERLAP)
    program = tl.program_id(0)
    block, tile, slot = program % blocks, program // blocks % tiles, program // blocks // tiles
    sibling, across = sibling_of(tile, widths, len(widths), BLOCK_N)
    width, n = pick(widths, sibling), across * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    r = block * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    begin, end = _run_of(bounds_ptr, slot, tokens, row_length)
    first = begin // chunk + slot
    product = add_parts(
        tl.zeros((BLOCK_N, BLOCK_R), tl.float32),
        parts_ptr + (pick(offsets, sibling) + n).to(tl.int64) * room + r, (n < width) & (r < room),
        first, tl.where(begin < end, tl.cdiv(end, chunk) + slot, first), tl.cast(total, tl.int64) * room,
    )  # fmt: skip
    _store_gradient(product, out_ptrs, scales, ranks, sibling, slot, width, n, r, IS_A)
