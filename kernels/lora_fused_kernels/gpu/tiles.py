"""Device functions that the matmul kernels share."""

import triton
import triton.language as tl


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`values[index]` for a run-time index. Equal constants fold away, and alignment is kept."""
    chosen = values[0]
    for i in tl.static_range(1, len(values)):
        chosen = tl.where(index == i, values[i], chosen)
    return chosen


@triton.jit
def route_tile(
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    slot_count: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> tl.tuple:
    """A tile's tokens, their slots, their groups and the number of groups.

    A group is the tile's tokens that share a slot, -1 included. Padding is in no group. Work is dealt out
    by group, so it follows the adapters in use and not the bank's size.
    """
    lane = tl.arange(0, BLOCK_T)
    token = tile * BLOCK_T + lane
    inside = token < tokens
    if slots_ptr is None:
        slot = tl.zeros((BLOCK_T,), tl.int32)
        group = slot
        groups = 1
    else:
        row = token // row_length
        if order_ptr is not None:
            row = tl.load(order_ptr + row, mask=inside, other=0).to(tl.int32)
            token = row * row_length + token % row_length
        slot = tl.load(slots_ptr + row, mask=inside, other=-1)
        slot = tl.where((slot >= 0) & (slot < slot_count), slot, -1).to(tl.int32)
        repeats = (slot[None, :] == slot[:, None]) & (lane[None, :] < lane[:, None])
        leads = inside & (tl.sum(repeats.to(tl.int32), 1) == 0)
        group = tl.sum((leads[None, :] & (slot[None, :] < slot[:, None])).to(tl.int32), 1)
        groups = tl.sum(leads.to(tl.int32))
    return token.to(tl.int64), slot, tl.where(inside, group, -1), groups


@triton.jit
def product_tile(
    x_rows: tl.tensor,
    x_stride_k: tl.tensor,
    x_mask: tl.tensor,
    w_rows: tl.tensor,
    w_stride_k: tl.tensor,
    w_mask: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`x @ w.T` in float32 over the K-blocks from `start` to `stop`, given a pointer to each row."""
    total = tl.zeros((x_rows.shape[0], w_rows.shape[0]), tl.float32)
    for step in range(start, stop):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K)).to(tl.int64)
        k_mask = (k < K) | (K % BLOCK_K == 0)
        x = tl.load(x_rows[:, None] + k[None, :] * x_stride_k, x_mask[:, None] & k_mask[None, :], 0.0)
        w = tl.load(w_rows[None, :] + k[:, None] * w_stride_k, w_mask[None, :] & k_mask[:, None], 0.0)
        total = tl.dot(x.to(DTYPE), w.to(DTYPE), total, input_precision=PRECISION)
    return total


@triton.jit
def sibling_of(
    tile: tl.tensor, WIDTHS: tl.constexpr, SIBLINGS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The siblings' column tiles are numbered in one run. One's sibling, and its number within that."""
    sibling = 0
    for i in tl.static_range(SIBLINGS - 1):
        tiles = (pick(WIDTHS, i) + BLOCK_N - 1) // BLOCK_N
        past = (sibling == i) & (tile >= tiles)
        tile = tl.where(past, tile - tiles, tile)
        sibling += past.to(tl.int32)
    return sibling, tile
