"""Device functions that the matmul kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """For a kernel that is launched before the last one ends: wait for that, and let the next be launched."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def awaited(total: tl.tensor, IN_REGISTERS: tl.constexpr) -> tl.tensor:
    """For a loop's sum of dots whose left operand was computed, not just loaded.

    On Hopper, Triton lets the next turn overwrite that operand while a dot still reads it (its bug 9433).
    Using the sum makes each turn wait.
    """
    return total + 0.0 if IN_REGISTERS else total


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    """`values[index]` for a run-time index. Equal constants fold away, and alignment is kept."""
    chosen = values[0]
    for i in tl.static_range(1, len(values)):
        chosen = tl.where(index == i, values[i], chosen)
    return chosen


@triton.jit
def token_at(
    order_ptr: tl.tensor, position: tl.tensor, inside: tl.tensor, row_length: tl.tensor
) -> tl.tensor:
    """The token at each position, when the rows are taken in this order."""
    if order_ptr is not None:
        row = tl.load(order_ptr + position // row_length, inside, 0).to(tl.int32)
        position = row * row_length + position % row_length
    return position


@triton.jit
def slot_at(slots_ptr: tl.tensor, index: tl.tensor, inside: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    """-1 for whatever is out of range."""
    slot = tl.load(slots_ptr + index, inside, -1)
    return tl.where((slot >= 0) & (slot < slot_count), slot, -1).to(tl.int32)


@triton.jit
def route_tile(
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tile: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    slot_count: tl.tensor,
    BLOCK_T: tl.constexpr,
    stack: tl.tensor = 1,
) -> tl.tuple:
    """A tile's tokens, their first slots, their groups and the number of groups.

    A group is the tile's tokens that share their slots, -1 included. Padding is in no group. Work is dealt
    out by group, so it follows the adapters in use and not the bank's size.
    """
    lane = tl.arange(0, BLOCK_T)
    inside = tile * BLOCK_T + lane < tokens
    token = token_at(order_ptr, tile * BLOCK_T + lane, inside, row_length)
    if slots_ptr is None:
        slot = tl.zeros((BLOCK_T,), tl.int32)
        group = slot
        groups = 1
    else:
        slot = slot_at(slots_ptr, token // row_length * stack, inside, slot_count)
        alike = slot[None, :] == slot[:, None]
        for layer in range(1, stack):
            other = slot_at(slots_ptr, token // row_length * stack + layer, inside, slot_count)
            alike &= other[None, :] == other[:, None]
        leader = tl.min(tl.where(alike, lane[None, :], BLOCK_T), 1)
        leads = inside & (leader == lane)
        group = tl.sum((leads[None, :] & (lane[None, :] < leader[:, None])).to(tl.int32), 1)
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
def sibling_of(tile: tl.tensor, widths: tl.tuple, SIBLINGS: tl.constexpr, block_n: tl.tensor) -> tl.tuple:
    """The siblings' column tiles are numbered in one run. One's sibling, and its number within that."""
    sibling = 0
    for i in tl.static_range(SIBLINGS - 1):
        tiles = (pick(widths, i) + block_n - 1) // block_n
        past = (sibling == i) & (tile >= tiles)
        tile = tl.where(past, tile - tiles, tile)
        sibling += past.to(tl.int32)
    return sibling, tile
