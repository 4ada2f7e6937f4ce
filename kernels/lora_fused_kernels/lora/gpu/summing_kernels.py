"""Adding up the parts that the training kernels leave, in a fixed order."""

import triton
import triton.language as tl

from ...gpu.tiles import pick, sibling_of

_IN_FLIGHT = tl.constexpr(8)  # loads; one after another, their latency would be the whole cost


@triton.jit
def _add_parts(
    total: tl.tensor, tile: tl.tensor, inside: tl.tensor, first: tl.tensor, stop: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    for start in range(first, stop, _IN_FLIGHT):
        for i in tl.static_range(_IN_FLIGHT):
            total += tl.load(tile + tl.cast(start + i, tl.int64) * stride, inside & (start + i < stop), 0.0)
    return total


@triton.jit(do_not_specialize=["row_length", "gate_row_length", "tokens", "times"])
def lora_fused_train_sum_lows(
    parts_ptr: tl.tensor,
    scales: tl.tuple,
    gate_ptrs: tl.tuple,
    slots_ptr: tl.tensor,
    lows_ptr: tl.tensor,
    ungated_ptr: tl.tensor,
    row_length: tl.tensor,
    gate_row_length: tl.tensor,
    tokens: tl.tensor,
    times: tl.tensor,
    STARTS: tl.constexpr,
    RANKS: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    HAS_GATE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """lows[sibling] = scale * gate * the sum of its parts, which begin at its start, `times` over."""
    sibling, r = tl.program_id(0) % len(scales), tl.arange(0, BLOCK_R)[None, :]
    token = (tl.program_id(0) // len(scales) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    offsets, inside, size = token * BLOCK_R + r, token < tokens, tokens.to(tl.int64) * BLOCK_R
    first, stop = pick(STARTS, sibling) * times, pick(STARTS, sibling + 1) * times
    low = _add_parts(tl.zeros((BLOCK_T, BLOCK_R), tl.float32), parts_ptr + offsets, inside, first, stop, size)
    if ungated_ptr is not None:
        tl.store(ungated_ptr + sibling * size + offsets, low, inside)
    used = inside & (r < pick(RANKS, sibling))
    slot = 0
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token // row_length, inside, -1).to(tl.int64)
        used &= slot >= 0  # its matrix is zeros, but its input may hold an infinity
    if gate_ptrs is not None:
        gate_rows = pick(gate_ptrs, sibling) + token // gate_row_length * pick(GATE_STRIDES[1], sibling)
        gate_rows += slot * pick(GATE_STRIDES[0], sibling)
        has_gate = used & (pick(HAS_GATE, sibling) != 0)
        gate = tl.load(gate_rows + r.to(tl.int64) * pick(GATE_STRIDES[2], sibling), has_gate, 1.0)
        low = tl.where(gate == 0, 0.0, low * gate)
    tl.store(lows_ptr + sibling * size + offsets, tl.where(used, low * pick(scales, sibling), 0.0), inside)


@triton.jit(do_not_specialize=["rows", "spans_in_a_row"])
def lora_fused_train_sum_gradients(
    parts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptrs: tl.tuple,
    rows: tl.tensor,
    spans_in_a_row: tl.tensor,
    WIDTHS: tl.constexpr,
    TILES: tl.constexpr,
    STARTS: tl.constexpr,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    """out[slot, column, rank] = the sum of parts[span, its start + column] over the slot's spans."""
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    sibling, tile = sibling_of(tl.program_id(0) % TILES, WIDTHS, len(out_ptrs), BLOCK_N)
    column = (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    r, inside = tl.arange(0, BLOCK_R).to(tl.int64)[None, :], column < pick(WIDTHS, sibling)
    own = parts_ptr + (pick(STARTS, sibling) + column) * BLOCK_R + r
    total, size = tl.zeros((BLOCK_N, BLOCK_R), tl.float32), STARTS[len(out_ptrs)] * BLOCK_R
    for row in range(rows):
        spans = spans_in_a_row
        if slots_ptr is not None:
            spans = tl.where(tl.load(slots_ptr + row) == slot, spans_in_a_row, 0)
        total = _add_parts(total, own, inside, row * spans_in_a_row, row * spans_in_a_row + spans, size)
    out = pick(out_ptrs, sibling) + slot * pick(STRIDES[0], sibling) + column * pick(STRIDES[1], sibling)
    tl.store(out + r * pick(STRIDES[2], sibling), total, inside & (r < pick(RANKS, sibling)))
