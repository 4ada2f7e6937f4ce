"""Summing the gradient rows of equal tokens, with no atomics.

The tokens are sorted and cut into equal chunks, so a frequent token is shared among many programs. A run
that ends in the chunk where it starts is written at once. The others leave parts, which a second launch adds.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import ceil_div, power_of_two
from ...gpu.launching import launch

_UNROLL = 8
_PARTS_AT_ONCE = 32
_ZERO_BYTES = 8192


@triton.jit
def _key_at(keys_ptr: tl.tensor, order_ptr: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """The token at a position in the sorted order, and its key; -1 beyond either end."""
    inside = (position >= 0) & (position < tokens)
    token = tl.load(order_ptr + position, inside, 0).to(tl.int64)
    return token, tl.load(keys_ptr + token, inside, -1).to(tl.int64)


@triton.jit(do_not_specialize=["tokens", "chunk_length"])
def lora_fused_sum_runs(
    grad_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    divisors_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_strides: tl.tuple,
    tokens: tl.tensor,
    chunk_length: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """A chunk's part 0 continues an earlier chunk's run, and its part 1 starts a run that goes on."""
    column_tiles: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    chunk = tl.program_id(0) // column_tiles
    column = (tl.program_id(0) % column_tiles * BLOCK_D + tl.arange(0, BLOCK_D)).to(tl.int64)
    first = chunk * chunk_length
    _, key_before = _key_at(keys_ptr, order_ptr, first - 1, tokens)
    total = tl.zeros((BLOCK_D,), parts_ptr.dtype.element_ty)
    for start in range(first, first + chunk_length, UNROLL):
        # The stores below would hold back any load that came after them.
        sorted_tokens: tl.tuple = ()
        rows: tl.tuple = ()
        for j in tl.static_range(UNROLL + 1):
            sorted_tokens += (_key_at(keys_ptr, order_ptr, start + j, tokens),)
        for j in tl.static_range(UNROLL):
            token, key = sorted_tokens[j]
            row = tl.load(
                grad_ptr + token * grad_strides[0] + column * grad_strides[1],
                (column < WIDTH) & (key >= 0),
                0.0,
            )
            if divisors_ptr is not None:
                row = row.to(total.dtype) * (1 / tl.load(divisors_ptr + token, key >= 0, 1).to(total.dtype))
            rows += (row,)
        for j in tl.static_range(UNROLL):
            key, next_key = sorted_tokens[j][1], sorted_tokens[j + 1][1]
            total += rows[j].to(total.dtype)
            if (next_key != key) | (start + j + 1 == first + chunk_length):
                mask = (column < WIDTH) & (key >= 0)
                if (key == key_before) | (key == next_key):
                    part = 2 * chunk.to(tl.int64) + (key != key_before).to(tl.int64)
                    tl.store(parts_ptr + part * WIDTH + column, total, mask)
                else:
                    tl.store(out_ptr + key * WIDTH + column, total, mask)
                total = tl.zeros_like(total)


@triton.jit(do_not_specialize=["tokens", "chunk_length"])
def lora_fused_sum_parts(
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    chunk_length: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """The chunk in which a run starts adds up its parts."""
    column_tiles: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    chunk = (tl.program_id(0) // column_tiles).to(tl.int64)
    column = tl.program_id(0) % column_tiles * BLOCK_D + tl.arange(0, BLOCK_D)
    _, key_before = _key_at(keys_ptr, order_ptr, chunk * chunk_length - 1, tokens)
    _, key = _key_at(keys_ptr, order_ptr, (chunk + 1) * chunk_length - 1, tokens)
    _, next_key = _key_at(keys_ptr, order_ptr, (chunk + 1) * chunk_length, tokens)
    if (key >= 0) & (key == next_key) & (key != key_before):
        totals = tl.zeros((BLOCK_P, BLOCK_D), parts_ptr.dtype.element_ty)
        start = chunk + 1
        while next_key == key:
            later = start + tl.arange(0, BLOCK_P)
            _token, keys = _key_at(keys_ptr, order_ptr, later * chunk_length, tokens)
            mask = (keys == key)[:, None] & (column[None, :] < WIDTH)
            totals += tl.load(parts_ptr + 2 * later[:, None] * WIDTH + column[None, :], mask, 0.0)
            start += BLOCK_P
            _, next_key = _key_at(keys_ptr, order_ptr, start * chunk_length, tokens)
        total = tl.load(parts_ptr + (2 * chunk + 1) * WIDTH + column, column < WIDTH, 0.0) + tl.sum(totals, 0)
        tl.store(out_ptr + key * WIDTH + column, total, column < WIDTH)


@triton.jit
def lora_fused_zero(out_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """torch's own fill gives a program so little to write that launching them takes longer than writing."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + position, 0.0, position < count)


def sum_rows(grad: Tensor, keys: Tensor, order: Tensor, divisors: Tensor | None, out: Tensor) -> None:
    block = _ZERO_BYTES // out.itemsize
    launch(lora_fused_zero, ceil_div(out.numel(), block), out.device, out, out.numel(), block)
    if not grad.numel() or not out.numel():
        return
    tokens, width = grad.shape
    # The two launches' longest loops, over a chunk and over one run's parts, then grow alike.
    chunk_length = _UNROLL * max(4, math.isqrt(tokens // (_UNROLL * _PARTS_AT_ONCE)) // 2)
    chunks, keys = ceil_div(tokens, chunk_length), keys.contiguous()
    parts = grad.new_empty((chunks, 2, width), dtype=torch.promote_types(grad.dtype, torch.float32))
    block_d = min(power_of_two(width), 512)
    launch(
        lora_fused_sum_runs, chunks * ceil_div(width, block_d), grad.device,
        grad, keys, order, None if divisors is None else divisors.contiguous(), parts, out,
        grad.stride(), tokens, chunk_length, WIDTH=width, BLOCK_D=block_d, UNROLL=_UNROLL,
        num_warps=max(1, block_d // 128),
    )  # fmt: skip
    block_d = min(block_d, 256)
    launch(
        lora_fused_sum_parts, (chunks - 1) * ceil_div(width, block_d), grad.device,
        keys, order, parts, out, tokens, chunk_length, WIDTH=width, BLOCK_D=block_d, BLOCK_P=_PARTS_AT_ONCE,
    )  # fmt: skip
