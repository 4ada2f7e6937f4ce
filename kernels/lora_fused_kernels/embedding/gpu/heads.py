"""A linear layer whose weight is chosen for each row of the batch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import TRITON_DTYPES, Hardware, Tiles, block_for, ceil_div, dot_precision, fit, hardware
from ...gpu.launching import launch, within_limits
from ...gpu.tiles import pick, product_tile, route_tile

# So many tiles of tokens pass over the weight together, and share its reads in the L2 cache.
_TILES_TOGETHER = 8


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
        best = Tiles(128, 256, 64, 8, 3)
    best = best._replace(width=min(best.width, block_for(width)), depth=min(best.depth, block_for(depth)))

    def attempt(card: Hardware) -> None:
        tiles = fit(best, (best.tokens + best.width) * itemsize, card.shared_memory)
        token_tiles = ceil_div(tokens, tiles.tokens)
        together = min(token_tiles, _TILES_TOGETHER)
        units = ceil_div(token_tiles, together) * together * ceil_div(width, tiles.width)
        workers = max(1, min(len(weights), len(slots), 8 * card.processors // units))
        launch(
            lora_fused_routed_linear, units * workers, x.device,
            x, tuple(weights), tuple(b.contiguous() for b in biases) or None, slots.contiguous(), order, out,
            x.stride(), tokens, tokens // len(slots), workers, together, *weights[0].stride(),
            N=width, K=depth, BLOCK_T=tiles.tokens, BLOCK_N=tiles.width, BLOCK_K=tiles.depth,
            DTYPE=TRITON_DTYPES[out.dtype], PRECISION=dot_precision(card, out.dtype),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    within_limits(hardware(x.device), attempt)
