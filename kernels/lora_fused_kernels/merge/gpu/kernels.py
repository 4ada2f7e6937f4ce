"""A merge and its backward. A program takes a few whole rows, and all of their states.

Each group of tensors comes with a flat tuple of strides, five for each: state, three row axes, column.
Every thread of a row repeats the row's arithmetic, so whatever is known at compile time is passed as such.
States are taken UNROLL at a time, so that all their loads are in flight together.
"""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(3.4028234663852886e38)
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
_EMPTY = tl.constexpr(float("-inf"))


@triton.jit
def _rows(sizes: tl.tuple, IS_FLAT: tl.constexpr, BLOCK_R: tl.constexpr) -> tl.tuple:
    """Which of this program's rows exist, and their three coordinates. Only the last differs among them."""
    tiles = tl.cdiv(sizes[2], BLOCK_R)
    outer = 0 if IS_FLAT else tl.program_id(0) // tiles
    last = (tl.program_id(0) - outer * tiles).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    return last < sizes[2], (tl.cast(outer // sizes[1], tl.int64), tl.cast(outer % sizes[1], tl.int64), last)


@triton.jit
def _segment(indptr_ptr: tl.tensor, segment: tl.tensor, states: tl.tensor) -> tl.tuple:
    """Its first state, and their number."""
    if indptr_ptr is None:
        start, count = tl.zeros_like(segment), states
    else:
        start, stop = (
            tl.load(indptr_ptr + segment).to(tl.int64),
            tl.load(indptr_ptr + segment + 1).to(tl.int64),
        )
        valid = (start >= 0) & (start <= stop) & (stop <= states)
        tl.device_assert(valid, "lora_fused: indptr falls, or leaves the range of the states")
        count = tl.where(valid, stop - start, 0).to(tl.int32)
    return start, count


@triton.jit
def _state(
    order_ptr: tl.tensor, start: tl.tensor, count: tl.tensor, number: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    state = start + number
    if order_ptr is not None:
        state = tl.load(order_ptr + state, number < count, 0).to(tl.int64)
    return inside & (number < count), state


@triton.jit
def _at(tensors: tl.tuple, strides: tl.tuple, j: tl.constexpr, state: tl.tensor, row: tl.tuple) -> tl.tensor:
    i: tl.constexpr = j % len(tensors)
    first = tensors[i] + (
        row[0] * strides[5 * i + 1] + row[1] * strides[5 * i + 2] + row[2] * strides[5 * i + 3]
    )
    return first + state * strides[5 * i]


@triton.jit
def _tile(
    tensors: tl.tuple, strides: tl.tuple, j: tl.constexpr, state: tl.tensor, row: tl.tuple, column: tl.tensor
) -> tl.tensor:
    first = _at(tensors, strides, j, 0, row)[:, None] + column * strides[5 * (j % len(tensors)) + 4]
    return first + state * strides[5 * (j % len(tensors))]


@triton.jit
def _maximum(pointers: tl.tensor, present: tl.tensor, DROPS_INFINITE: tl.constexpr) -> tl.tensor:
    s = tl.load(pointers, present, _EMPTY).to(tl.float32)
    if DROPS_INFINITE:
        s = tl.where(s > _LARGEST, _EMPTY, s)
    return s


@triton.jit
def _weight(s: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Finite bounds keep inf - inf out: -inf then weighs nothing, and +inf everything."""
    bounded = tl.minimum(tl.maximum(top, -_LARGEST, _KEEP_NAN), _LARGEST, _KEEP_NAN)
    return tl.exp2((tl.minimum(s, _LARGEST, _KEEP_NAN) - bounded) * scale)


@triton.jit
def lora_fused_merge(
    values: tl.tuple,
    value_strides: tl.tuple,
    maxima: tl.tuple,
    maximum_strides: tl.tuple,
    sums: tl.tuple,
    sum_strides: tl.tuple,
    by_row: tl.tuple,
    by_row_strides: tl.tuple,
    indptr_ptr: tl.tensor,
    order_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    sizes: tl.tuple,
    states: tl.tensor,
    scale: tl.tensor,
    WEIGHS: tl.constexpr,
    NORMALISES: tl.constexpr,
    IN_PLACE: tl.constexpr,
    DROPS_INFINITE: tl.constexpr,
    IS_FLAT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """`by_row` is the two outputs, and then the shift if there is one."""
    inside, row = _rows(sizes, IS_FLAT, BLOCK_R)
    if keep_ptr is not None:
        inside &= tl.load(keep_ptr + row[0]) != 0
    column = tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    start, count = _segment(indptr_ptr, row[0], states)
    if len(by_row) == 3:
        top = tl.load(_at(by_row, by_row_strides, 2, 0, row), inside, 0.0).to(tl.float32)
    else:
        top = tl.full((BLOCK_R,), _EMPTY, tl.float32)
    total = tl.zeros((BLOCK_R,), tl.float32)
    merged = tl.zeros((BLOCK_R, BLOCK_D), tl.float32)
    for done in range(0, count, UNROLL):
        loaded: tl.tuple = ()
        for j in tl.static_range(UNROLL):
            present, state = _state(order_ptr, start, count, done + j, inside)
            s = _maximum(_at(maxima, maximum_strides, j, state, row), present, DROPS_INFINITE)
            v = tl.load(
                _tile(values, value_strides, j, state, row, column), present[:, None] & (column < WIDTH)
            )
            own = (
                1.0
                if sums is None
                else tl.load(_at(sums, sum_strides, j, state, row), present).to(tl.float32)
            )
            loaded += ((s, v, own),)
        if len(by_row) == 2:
            earlier = top
            for j in tl.static_range(UNROLL):
                top = tl.maximum(top, loaded[j][0])
            if done > 0:
                decay = _weight(earlier, top, scale)
                total, merged = total * decay, merged * decay[:, None]
        for j in tl.static_range(UNROLL):
            s, v, own = loaded[j]
            weight = _weight(s, top, scale)
            share = weight if sums is None else weight * tl.where(s == _EMPTY, 0.0, own)
            total += share
            v = tl.where((s == _EMPTY)[:, None], tl.zeros_like(v), v)
            merged += (share if WEIGHS else weight)[:, None] * v.to(tl.float32)
    if NORMALISES:
        merged *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    if len(by_row) == 2:
        total = tl.where(total == 0, _EMPTY, top + tl.log2(total) / scale)
    if IN_PLACE:
        tl.debug_barrier()  # other warps may still be reading the s that this overwrites
    tl.store(_tile(by_row, by_row_strides, 0, 0, row, column), merged, inside[:, None] & (column < WIDTH))
    tl.store(_at(by_row, by_row_strides, 1, 0, row), total, inside)


@triton.jit
def lora_fused_merge_backward(
    values: tl.tuple,
    value_strides: tl.tuple,
    maxima: tl.tuple,
    maximum_strides: tl.tuple,
    value_grads: tl.tuple,
    value_grad_strides: tl.tuple,
    maximum_grads: tl.tuple,
    maximum_grad_strides: tl.tuple,
    grads: tl.tuple,
    grad_strides: tl.tuple,
    indptr_ptr: tl.tensor,
    order_ptr: tl.tensor,
    sizes: tl.tuple,
    states: tl.tensor,
    scale: tl.tensor,
    rate: tl.tensor,
    DROPS_INFINITE: tl.constexpr,
    IS_FLAT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """The shares are made again from the maxima, since the rounded outputs would cost precision."""
    inside, row = _rows(sizes, IS_FLAT, BLOCK_R)
    column = tl.arange(0, BLOCK_D)[None, :].to(tl.int64)
    start, count = _segment(indptr_ptr, row[0], states)
    grad_v = tl.load(
        _tile(grads, grad_strides, 0, 0, row, column), inside[:, None] & (column < WIDTH), 0.0
    ).to(tl.float32)
    grad_s = tl.load(_at(grads, grad_strides, 1, 0, row), inside, 0.0).to(tl.float32)

    top = tl.full((BLOCK_R,), _EMPTY, tl.float32)
    total = tl.zeros((BLOCK_R,), tl.float32)
    for done in range(0, count, UNROLL):
        for j in tl.static_range(UNROLL):
            present, state = _state(order_ptr, start, count, done + j, inside)
            s = _maximum(_at(maxima, maximum_strides, j, state, row), present, DROPS_INFINITE)
            earlier, top = top, tl.maximum(top, s)
            total = total * _weight(earlier, top, scale) + _weight(s, top, scale)
    inverse = 1 / tl.where(total == 0, 1.0, total)

    # Each state's dot product with the gradient waits in its maximum's gradient until their mean is known.
    mean = tl.zeros((BLOCK_R,), tl.float32)
    for done in range(0, count, UNROLL):
        for j in tl.static_range(UNROLL):
            present, state = _state(order_ptr, start, count, done + j, inside)
            s = _maximum(_at(maxima, maximum_strides, j, state, row), present, DROPS_INFINITE)
            v = tl.load(
                _tile(values, value_strides, j, state, row, column), present[:, None] & (column < WIDTH), 0.0
            )
            share = _weight(s, top, scale) * inverse
            dot = tl.where(s == _EMPTY, 0.0, tl.sum(grad_v * v.to(tl.float32), 1))
            mean += share * dot
            tl.store(
                _tile(value_grads, value_grad_strides, j, state, row, column),
                share[:, None] * grad_v,
                present[:, None] & (column < WIDTH),
            )
            tl.store(_at(maximum_grads, maximum_grad_strides, j, state, row), dot, present)
    tl.debug_barrier()  # another thread may have written it
    for done in range(0, count, UNROLL):
        for j in tl.static_range(UNROLL):
            present, state = _state(order_ptr, start, count, done + j, inside)
            s = _maximum(_at(maxima, maximum_strides, j, state, row), present, DROPS_INFINITE)
            target = _at(maximum_grads, maximum_grad_strides, j, state, row)
            dot = tl.load(target, present, 0.0)
            tl.store(target, _weight(s, top, scale) * inverse * (rate * (dot - mean) + grad_s), present)
