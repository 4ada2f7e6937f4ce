"""An adapter's two halves for training, and their backward passes. Each reads its wide tensor once.

Tokens fall into equal rows with one slot each, and a program stays within a row, so it serves one adapter.
Sums across programs are left as parts, to be added in a fixed order. Matrices come as [slot, wide, rank].
"""

import triton
import triton.language as tl

from ...gpu.tiles import pick, sibling_of

_ROUNDS = tl.constexpr(7)  # the fewest with which Philox passes BigCrush


@triton.jit
def _span(slots_ptr: tl.tensor, number: tl.tensor, row_length: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Rows are cut into spans of `length` tokens. One span's slot, its first token, and its end."""
    spans = tl.cdiv(row_length, length)
    row, first = number // spans, number % spans * length
    slot = 0 if slots_ptr is None else tl.load(slots_ptr + row)
    return (
        tl.cast(slot, tl.int64),
        row * row_length + first,
        row * row_length + tl.minimum(first + length, row_length),
    )


@triton.jit
def _matrix(
    pointer: tl.tensor,
    sibling: tl.tensor,
    slot: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tl.tensor:
    """[columns, rank] of a sibling's matrix; zeros for no slot."""
    r = tl.arange(0, BLOCK_R)[None, :].to(tl.int64)
    rows = pointer + slot * pick(STRIDES[0], sibling) + column[:, None] * pick(STRIDES[1], sibling)
    inside = (column[:, None] < width) & (r < pick(RANKS, sibling)) & (slot >= 0)
    return tl.load(rows + r * pick(STRIDES[2], sibling), inside, 0.0)


@triton.jit
def _kept(
    seed: tl.tensor,
    sibling: tl.constexpr,
    token: tl.tensor,
    first_column: tl.tensor,
    threshold: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Dropout's mask for a tile, whatever the tiling. One Philox call gives eight columns 16 bits each."""
    group = (first_column // 8 + tl.arange(0, BLOCK_N // 8)[None, :]).to(tl.uint32)
    zero = tl.zeros((token.shape[0], BLOCK_N // 8), tl.uint32)
    a, b, c, d = tl.philox(
        seed, group + zero, token.to(tl.uint32)[:, None] + zero, zero + sibling, zero, _ROUNDS
    )
    words = tl.join(tl.join(a, b), tl.join(c, d))
    return tl.reshape(tl.join(words & 0xFFFF, words >> 16), (token.shape[0], BLOCK_N)) >= threshold


@triton.jit(do_not_specialize=["row_length", "tokens", "splits"])
def lora_fused_train_shrink(
    x_ptr: tl.tensor,
    matrices: tl.tuple,
    slots_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    thresholds: tl.tuple,
    row_length: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """parts[sibling, split, token] = one part of `(x * mask) @ a.T`, for all siblings from one read of x."""
    split, steps = tl.program_id(0) % splits, (WIDTH + BLOCK_N - 1) // BLOCK_N
    slot, first, stop = _span(slots_ptr, tl.program_id(0) // splits, row_length, BLOCK_T)
    token = (first + tl.arange(0, BLOCK_T)).to(tl.int64)
    seed = 0 if seed_ptr is None else tl.load(seed_ptr)
    lows: tl.tuple = ()
    for _ in tl.static_range(len(matrices)):
        lows += (tl.zeros((BLOCK_T, BLOCK_R), tl.float32),)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        column = (step * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
        x = tl.load(
            x_ptr + token[:, None] * WIDTH + column, (token < stop)[:, None] & (column < WIDTH), 0.0
        ).to(DTYPE)
        sums: tl.tuple = ()
        for i in tl.static_range(len(matrices)):
            a = _matrix(matrices[i], i, slot, column, WIDTH, STRIDES, RANKS, BLOCK_R).to(DTYPE)
            own = x
            if seed_ptr is not None:
                own = tl.where(
                    _kept(seed, i, token, step * BLOCK_N, thresholds[i], BLOCK_N), x, tl.zeros_like(x)
                )
            sums += (tl.dot(own, a, lows[i], input_precision=PRECISION),)
        lows = sums
    for i in tl.static_range(len(matrices)):
        rows = parts_ptr + ((i * splits + split).to(tl.int64) * tokens + token) * BLOCK_R
        tl.store(rows[:, None] + tl.arange(0, BLOCK_R), lows[i], (token < stop)[:, None])


@triton.jit(do_not_specialize=["row_length", "tokens", "span"])
def lora_fused_train_shrink_backward(
    x_ptr: tl.tensor,
    matrices: tl.tuple,
    slots_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    thresholds: tl.tuple,
    row_length: tl.tensor,
    low_grad_ptr: tl.tensor,
    x_grad_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """x's gradient over all siblings, and parts[span, sibling] of each A's. Either may be left out."""
    column_tiles: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    number, first_column = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles * BLOCK_N
    slot, first, stop = _span(slots_ptr, number, row_length, span)
    column, r = (first_column + tl.arange(0, BLOCK_N)).to(tl.int64), tl.arange(0, BLOCK_R)
    seed = 0 if seed_ptr is None else tl.load(seed_ptr)
    held: tl.tuple = ()
    grads: tl.tuple = ()
    for i in tl.static_range(len(matrices)):
        held += (_matrix(matrices[i], i, slot, column, WIDTH, STRIDES, RANKS, BLOCK_R).to(DTYPE).T,)
        grads += (tl.zeros((BLOCK_N, BLOCK_R), tl.float32),)
    for start in range(first, stop, BLOCK_T):
        token = (start + tl.arange(0, BLOCK_T)).to(tl.int64)
        offsets, inside = token[:, None] * WIDTH + column, (token < stop)[:, None] & (column < WIDTH)
        if parts_ptr is not None:
            x = tl.load(x_ptr + offsets, inside, 0.0).to(DTYPE)
        x_grad = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
        sums: tl.tuple = ()
        for i in tl.static_range(len(matrices)):
            rows = low_grad_ptr + (token + i * tokens.to(tl.int64)) * BLOCK_R
            low_grad = tl.load(rows[:, None] + r, (token < stop)[:, None], 0.0)
            if seed_ptr is not None:
                kept = _kept(seed, i, token, first_column, thresholds[i], BLOCK_N)
                x_grad += tl.where(kept, tl.dot(low_grad, held[i], input_precision=PRECISION), 0.0)
            else:
                x_grad = tl.dot(low_grad, held[i], x_grad, input_precision=PRECISION)
            if parts_ptr is not None:
                own = x if seed_ptr is None else tl.where(kept, x, tl.zeros_like(x))
                sums += (tl.dot(own.T, low_grad, grads[i], input_precision=PRECISION),)
        if parts_ptr is not None:
            grads = sums
        if x_grad_ptr is not None:
            tl.store(x_grad_ptr + offsets, x_grad, inside)
    if parts_ptr is not None:
        for i in tl.static_range(len(matrices)):
            part = parts_ptr + ((number * len(matrices) + i).to(tl.int64) * WIDTH + column) * BLOCK_R
            tl.store(part[:, None] + r, grads[i], (column < WIDTH)[:, None])


@triton.jit(do_not_specialize=["row_length", "tokens", "span"])
def lora_fused_train_expand(
    lows_ptr: tl.tensor,
    matrices: tl.tuple,
    slots_ptr: tl.tensor,
    row_length: tl.tensor,
    addend_ptrs: tl.tuple,
    bias_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    tokens: tl.tensor,
    span: tl.tensor,
    WIDTHS: tl.constexpr,
    TILES: tl.constexpr,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """out = addend + bias + low @ b.T, for each sibling."""
    slot, first, stop = _span(slots_ptr, tl.program_id(0) // TILES, row_length, span)
    sibling, tile = sibling_of(tl.program_id(0) % TILES, WIDTHS, len(matrices), BLOCK_N)
    width, column = pick(WIDTHS, sibling), (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    b = _matrix(pick(matrices, sibling), sibling, slot, column, width, STRIDES, RANKS, BLOCK_R).to(DTYPE).T
    low_row = lows_ptr + sibling * tokens.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    out_ptr = pick(out_ptrs, sibling)
    for start in range(first, stop, BLOCK_T):
        token = (start + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        offsets, inside = token * width + column, (token < stop) & (column < width)
        total = tl.dot(tl.load(low_row + token * BLOCK_R, token < stop, 0.0), b, input_precision=PRECISION)
        if bias_ptrs is not None:
            has_bias = (column < width) & (pick(HAS_BIAS, sibling) != 0)
            total += tl.load(pick(bias_ptrs, sibling) + column, has_bias, 0.0).to(tl.float32)
        if addend_ptrs is not None:
            total += tl.load(pick(addend_ptrs, sibling) + offsets, inside, 0.0).to(tl.float32)
        tl.store(out_ptr + offsets, total, inside)


@triton.jit(do_not_specialize=["row_length", "tokens", "span"])
def lora_fused_train_expand_backward(
    lows_ptr: tl.tensor,
    matrices: tl.tuple,
    slots_ptr: tl.tensor,
    row_length: tl.tensor,
    grad_ptrs: tl.tuple,
    low_parts_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
    WIDTHS: tl.constexpr,
    TILES: tl.constexpr,
    STARTS: tl.constexpr,
    STRIDES: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """low_parts[column tile] of the lows' gradients, and parts[span] of the Bs'. Either may be left out."""
    number, position = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    slot, first, stop = _span(slots_ptr, number, row_length, span)
    sibling, tile = sibling_of(position, WIDTHS, len(matrices), BLOCK_N)
    width, column = pick(WIDTHS, sibling), (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    b = _matrix(pick(matrices, sibling), sibling, slot, column, width, STRIDES, RANKS, BLOCK_R).to(DTYPE)
    r, grad_ptr = tl.arange(0, BLOCK_R), pick(grad_ptrs, sibling)
    low_row = lows_ptr + sibling * tokens.to(tl.int64) * BLOCK_R + r
    b_grad = tl.zeros((BLOCK_N, BLOCK_R), tl.float32)
    for start in range(first, stop, BLOCK_T):
        token = (start + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        grad = tl.load(grad_ptr + token * width + column, (token < stop) & (column < width), 0.0).to(DTYPE)
        if parts_ptr is not None:
            low = tl.load(low_row + token * BLOCK_R, token < stop, 0.0)
            b_grad = tl.dot(grad.T, low, b_grad, input_precision=PRECISION)
        if low_parts_ptr is not None:
            low_grad = tl.dot(grad, b, input_precision=PRECISION)
            tl.store(
                low_parts_ptr + (position.to(tl.int64) * tokens + token) * BLOCK_R + r, low_grad, token < stop
            )
    if parts_ptr is not None:
        row = number.to(tl.int64) * STARTS[len(matrices)] + pick(STARTS, sibling) + column[:, None]
        tl.store(parts_ptr + row * BLOCK_R + r, b_grad, (column < width)[:, None])
