"""A linear layer whose weight is chosen for each row of the batch."""

import contextvars
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import (
    TRITON_DTYPES,
    Hardware,
    Tiles,
    block_for,
    ceil_div,
    dot_precision,
    fit,
    hardware,
    suits_tma,
)
from ...gpu.launching import launch, within_limits
from ...gpu.tiles import pick, product_tile, route_tile, slot_at
from ...library import HALF_DTYPES

# So many tiles of tokens pass over the weight together, and share its reads in the L2 cache.
_TILES_TOGETHER = 8
_LONG = Tiles(128, 256, 64, 8, 3)
_LONG_BYTES = 180 * 1024  # of shared memory


@triton.jit(do_not_specialize=["tokens", "row_length", "workers", "together"])
def lora_fused_routed_linear(
    x_ptr: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_strides: tl.tuple,
    tokens: tl.tensor,
    row_length: tl.tensor,
    workers: tl.tensor,
    together: tl.tensor,
    W_STRIDE_N: tl.constexpr,
    W_STRIDE_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    unit = tl.program_id(0) // workers
    tile = unit // (together * column_tiles) * together + unit % together
    column = (unit // together % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, tile, tokens, row_length, len(weights), BLOCK_T
    )
    for item in range(tl.program_id(0) % workers, groups, workers):
        mine = group == item
        slot = tl.max(tl.where(mine, slots, -1))
        total = product_tile(
            x_ptr + token * x_strides[0], x_strides[1], mine,
            pick(weights, slot) + column * W_STRIDE_N, W_STRIDE_K, column < N,
            0, (K + BLOCK_K - 1) // BLOCK_K, K, BLOCK_K, DTYPE, PRECISION,
        )  # fmt: skip
        if biases is not None:
            total += tl.load(pick(biases, slot) + column, column < N, 0.0).to(tl.float32)[None, :]
        tl.store(out_ptr + token[:, None] * N + column[None, :], total, mine[:, None] & (column < N)[None, :])


@triton.jit(do_not_specialize=["rows", "row_length"])
def lora_fused_linear_by_row(
    x_ptr: tl.tensor, weights: tl.tuple, biases: tl.tuple, slots_ptr: tl.tensor, out_ptr: tl.tensor,
    x_stride: tl.tensor, w_stride: tl.tensor, rows: tl.tensor, row_length: tl.tensor, N: tl.constexpr,
    K: tl.constexpr, TOGETHER: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """For long rows. A program takes a share of each row's tiles, and loads one while it stores another."""
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    down, first, programs = tl.cdiv(row_length, BLOCK_T), tl.program_id(0), tl.num_programs(0)
    for row in range(rows):
        slot, token = slot_at(slots_ptr, row, True, len(weights)), tl.cast(row, tl.int64) * row_length
        x = tl.make_tensor_descriptor(
            x_ptr + token * x_stride, [row_length, K], [x_stride, 1], [BLOCK_T, BLOCK_K]
        )
        weight = tl.make_tensor_descriptor(pick(weights, slot), [N, K], [w_stride, 1], [BLOCK_N, BLOCK_K])
        out = tl.make_tensor_descriptor(out_ptr + token * N, [row_length, N], [N, 1], [BLOCK_T, BLOCK_N // 2])
        for unit in tl.range(first, down * across, programs, flatten=True):
            top, within = unit // (TOGETHER * across) * TOGETHER, unit % (TOGETHER * across)
            height = tl.minimum(down - top, TOGETHER)
            t, n = (top + within % height) * BLOCK_T, within // height * BLOCK_N
            total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
            for k in range(0, K, BLOCK_K):
                total = tl.dot(x.load([t, k]), weight.load([n, k]).T, total)
            if biases is not None:
                column = n + tl.arange(0, BLOCK_N)[None, :]
                total += tl.load(pick(biases, slot) + column, column < N, 0.0).to(tl.float32)
            halves = tl.split(tl.permute(tl.reshape(total, (BLOCK_T, 2, BLOCK_N // 2)), (0, 2, 1)))
            for half in tl.static_range(2):
                out.store([t, n + half * (BLOCK_N // 2)], halves[half].to(out_ptr.dtype.element_ty))
        first = (first + programs - down * across % programs) % programs  # the idle ones start the next row


def _has_long_rows(x: Tensor, weights: Sequence[Tensor], rows: int, out: Tensor, card: Hardware) -> bool:
    """Each row reads its whole weight, which only so many tokens hide."""
    length, tensors = len(x) // rows, (x, out, *weights)
    is_long = length >= 4 * _LONG.tokens and -length % _LONG.tokens <= length // 8
    fills_the_card = len(x) * out.shape[1] >= 2 * card.processors * _LONG.tokens * _LONG.width
    has_tma = card.dependent_launch and card.shared_memory >= _LONG_BYTES
    are_alike = out.dtype in HALF_DTYPES and all(each.dtype == out.dtype for each in tensors)
    return has_tma and is_long and fills_the_card and are_alike and all(map(suits_tma, tensors))


def _by_row(
    x: Tensor, weights: Sequence[Tensor], biases: tuple[Tensor, ...] | None, slots: Tensor, out: Tensor,
    card: Hardware,
) -> None:  # fmt: skip
    triton.set_allocator(lambda size, *_: x.new_empty(size, dtype=torch.int8))  # for its descriptors
    launch(
        lora_fused_linear_by_row, card.processors, x.device, x, tuple(weights), biases, slots, out,
        x.stride(0), weights[0].stride(0), len(slots), len(x) // len(slots), N=out.shape[1], K=x.shape[1],
        TOGETHER=2 * _TILES_TOGETHER, BLOCK_T=_LONG.tokens, BLOCK_N=_LONG.width, BLOCK_K=_LONG.depth,
        num_warps=_LONG.warps, num_stages=_LONG.stages,
    )  # fmt: skip


def routed_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    slots: Tensor,
    order: Tensor | None,
    out: Tensor,
) -> None:
    (tokens, depth), width = x.shape, out.shape[1]
    itemsize = max(x.itemsize, weights[0].itemsize)
    best = Tiles(min(block_for(tokens), 64), 64, 128, 4, 4)
    if tokens > 256 and itemsize == 2:
        best = _LONG
    best = best._replace(width=min(best.width, block_for(width)), depth=min(best.depth, block_for(depth)))

    dense_biases, slots = tuple(bias.contiguous() for bias in biases) or None, slots.contiguous()

    def attempt(card: Hardware) -> None:
        if _has_long_rows(x, weights, len(slots), out, card):  # in a context of its own, with our allocator
            contextvars.copy_context().run(_by_row, x, weights, dense_biases, slots, out, card)
            return
        tiles = fit(best, (best.tokens + best.width) * itemsize, card.shared_memory)
        token_tiles = ceil_div(tokens, tiles.tokens)
        together = min(token_tiles, _TILES_TOGETHER)
        units = ceil_div(token_tiles, together) * together * ceil_div(width, tiles.width)
        workers = max(1, min(len(weights), len(slots), 8 * card.processors // units))
        launch(
            lora_fused_routed_linear, units * workers, x.device,
            x, tuple(weights), dense_biases, slots, order, out,
            x.stride(), tokens, tokens // len(slots), workers, together, *weights[0].stride(),
            N=width, K=depth, BLOCK_T=tiles.tokens, BLOCK_N=tiles.width, BLOCK_K=tiles.depth,
            DTYPE=TRITON_DTYPES[out.dtype], PRECISION=dot_precision(card, out.dtype),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    within_limits(hardware(x.device), attempt)
