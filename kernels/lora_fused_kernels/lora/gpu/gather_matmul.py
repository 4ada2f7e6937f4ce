"""One matrix for each token, and that product's gradient for the bank."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import TRITON_DTYPES, Hardware, block_for, ceil_div, dot_precision, hardware
from ...gpu.launching import launch, within_limits
from ...gpu.tiles import product_tile, route_tile
from .tuning import gather_tiles


@triton.jit(do_not_specialize=["tokens", "row_length", "slot_count", "workers"])
def lora_fused_gather_matmul(
    x_ptr: tl.tensor,
    bank_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_strides: tl.tuple,
    addend_strides: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    slot_count: tl.tensor,
    workers: tl.tensor,
    offset: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    bank_stride_l: tl.tensor,
    BANK_STRIDE_N: tl.constexpr,
    BANK_STRIDE_K: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles = (width + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0) // column_tiles
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, program // workers, tokens, row_length, slot_count, BLOCK_T
    )
    first_column = tl.program_id(0) % column_tiles * BLOCK_N
    column = (first_column + tl.arange(0, BLOCK_N)).to(tl.int64)
    n = column - offset
    n_mask = (n >= 0) & (n < outputs)
    in_slice = (first_column + BLOCK_N > offset) & (first_column < offset + outputs)
    for item in range(program % workers, groups, workers):
        mine = group == item
        slot = tl.max(tl.where(mine, slots, -1))
        steps = tl.where(in_slice & (slot >= 0), (K + BLOCK_K - 1) // BLOCK_K, 0)
        bank_rows = bank_ptr + slot.to(tl.int64) * bank_stride_l + n * BANK_STRIDE_N
        total = product_tile(
            x_ptr + token * x_strides[0], x_strides[1], mine, bank_rows, BANK_STRIDE_K, n_mask,
            0, steps, K, BLOCK_K, DTYPE, PRECISION,
        )  # fmt: skip
        total = tl.where(n_mask[None, :] & (slot >= 0), total * scale, 0.0)
        mask = mine[:, None] & (column < width)[None, :]
        if addend_ptr is not None:
            addend = addend_ptr + token[:, None] * addend_strides[0] + column[None, :] * addend_strides[1]
            total += tl.load(addend, mask, 0.0).to(tl.float32)
        tl.store(out_ptr + token[:, None] * width + column[None, :], total, mask)


@triton.jit(do_not_specialize=["tokens", "row_length"])
def lora_fused_bank_gradient(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_strides: tl.tuple,
    x_strides: tl.tuple,
    tokens: tl.tensor,
    row_length: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Each program sums one tile of one slot over the tokens in turn, so the bits repeat."""
    n_tiles, k_tiles = (outputs + BLOCK_N - 1) // BLOCK_N, (inputs + BLOCK_K - 1) // BLOCK_K
    program = tl.program_id(0).to(tl.int64)
    slot = program // k_tiles // n_tiles
    n = program // k_tiles % n_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = program % k_tiles * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    total = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in range(0, tokens, BLOCK_T):
        token = start + tl.arange(0, BLOCK_T)
        mine = tl.load(slots_ptr + token // row_length, token < tokens, -1) == slot
        if tl.max(mine.to(tl.int32)) > 0:
            t = token.to(tl.int64)
            grad_tile = grad_ptr + t[None, :] * grad_strides[0] + n * grad_strides[1]
            grad = tl.load(grad_tile, mine[None, :] & (n < outputs), 0.0)
            x = tl.load(
                x_ptr + t[:, None] * x_strides[0] + k * x_strides[1], mine[:, None] & (k < inputs), 0.0
            )
            total = tl.dot(grad.to(DTYPE), x.to(DTYPE), total, input_precision=PRECISION)
    tl.store(out_ptr + (slot * outputs + n) * inputs + k, total, (n < outputs) & (k < inputs))


def gather_matmul(
    x: Tensor,
    bank: Tensor,
    slots: Tensor,
    order: Tensor | None,
    addend: Tensor | None,
    out: Tensor,
    scale: float,
    offset: int,
    dtype: torch.dtype,
) -> None:
    if out.numel() == 0:
        return
    (tokens, width), (count, outputs, depth) = out.shape, bank.shape

    def attempt(card: Hardware) -> None:
        tiles = gather_tiles(tokens, width, depth, max(dtype.itemsize, x.itemsize, bank.itemsize), card)
        units = ceil_div(tokens, tiles.tokens) * ceil_div(width, tiles.width)
        most_groups = min(count + 1, slots.shape[0], tiles.tokens)
        workers = max(1, min(most_groups, 8 * card.processors // units))
        addend_strides = None if addend is None else addend.stride()
        launch(
            lora_fused_gather_matmul, units * workers, x.device,
            x, bank, slots.contiguous(), order, addend, out, x.stride(), addend_strides, float(scale),
            tokens, tokens // slots.shape[0], count, workers, offset, outputs, width, *bank.stride(),
            K=depth, BLOCK_T=tiles.tokens, BLOCK_N=tiles.width, BLOCK_K=tiles.depth,
            DTYPE=TRITON_DTYPES[dtype], PRECISION=dot_precision(card, out.dtype),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    within_limits(hardware(x.device), attempt)


def bank_gradient(grad: Tensor, x: Tensor, slots: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    (tokens, outputs), inputs = grad.shape, x.shape[1]
    out = x.new_empty((count, outputs, inputs), dtype=dtype)
    block_n, block_k = min(64, block_for(outputs)), min(64, block_for(inputs))
    launch(
        lora_fused_bank_gradient, count * ceil_div(outputs, block_n) * ceil_div(inputs, block_k), x.device,
        grad, x, slots.contiguous(), out, grad.stride(), x.stride(),
        tokens, tokens // max(slots.shape[0], 1), outputs, inputs,
        BLOCK_T=64, BLOCK_N=block_n, BLOCK_K=block_k,
        DTYPE=TRITON_DTYPES[torch.promote_types(grad.dtype, x.dtype)],
        PRECISION=dot_precision(hardware(x.device), dtype),
    )  # fmt: skip
    return out
