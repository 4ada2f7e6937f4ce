"""The base GEMM for few tokens, where reading the weight is the whole cost."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...gpu.tiles import pick, sibling_of
from .four_bits import packed_product


@triton.jit
def _tile_of_a_run(
    ends_ptr: tl.tensor, tile: tl.tensor, tokens: tl.tensor, RUNS: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """Its run, its first token and its run's end. Each run starts a new tile, and an empty one has none."""
    run = tl.arange(0, triton.next_power_of_2(RUNS))
    ends = tl.minimum(tl.load(ends_ptr + run, run < RUNS, 0), tokens)
    starts = tl.maximum(tl.load(ends_ptr + run - 1, (run > 0) & (run < RUNS), 0), 0)
    counts = tl.cdiv(tl.maximum(ends - starts, 0), BLOCK_T)
    within = tile - (tl.cumsum(counts, 0) - counts)
    mine = (within >= 0) & (within < counts)
    first = starts + within * BLOCK_T
    return tl.sum(tl.where(mine, run, 0)), tl.sum(tl.where(mine, first, 0)), tl.sum(tl.where(mine, ends, 0))


@triton.jit(do_not_specialize=["tokens", "token_tiles"])
def lora_fused_base_gemm(
    x_ptr: tl.tensor,
    w_ptrs: tl.tuple,
    scales: tl.tuple,
    ends_ptr: tl.tensor,
    delta_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    x_stride_t: tl.tensor,
    x_stride_k: tl.tensor,
    tokens: tl.tensor,
    token_tiles: tl.tensor,
    K: tl.constexpr,
    WIDTHS: tl.constexpr,
    W_STRIDES: tl.constexpr,
    RUNS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUND_BASE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = x @ w.T + delta for all siblings. With OVERLAP the delta is made while the main loop runs.

    With `ends_ptr` each weight is a bank, and with `scales` it has 4 bits.
    """
    sibling, tile = sibling_of(tl.program_id(0) // token_tiles, WIDTHS, len(w_ptrs), BLOCK_N)
    width, w_ptr = pick(WIDTHS, sibling), pick(w_ptrs, sibling)
    first, stop = tl.program_id(0) % token_tiles * BLOCK_T, tokens
    if ends_ptr is not None:
        run, first, stop = _tile_of_a_run(ends_ptr, tl.program_id(0) % token_tiles, tokens, RUNS, BLOCK_T)
        if first == stop:
            return
        w_ptr += run.to(tl.int64) * pick(W_STRIDES[0], sibling)
    n = (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    t = (first + tl.arange(0, BLOCK_T)).to(tl.int64)
    n_mask, t_mask = n < width, t < stop

    # The weight is the left operand: Hopper's matrix unit wants 64 rows there, and few tokens cannot fill it.
    if scales is None:
        k, w_stride_k = tl.arange(0, BLOCK_K).to(tl.int64), pick(W_STRIDES[2], sibling)
        w_tile = w_ptr + n[:, None] * pick(W_STRIDES[1], sibling) + k[None, :] * w_stride_k
        x_tile = x_ptr + t[None, :] * x_stride_t + k[:, None] * x_stride_k
        total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
        for start in range(0, K, BLOCK_K):
            k_mask = (k < K - start) | (K % BLOCK_K == 0)
            w = tl.load(w_tile, n_mask[:, None] & k_mask[None, :], 0.0)
            x = tl.load(x_tile, t_mask[None, :] & k_mask[:, None], 0.0)
            total = tl.dot(w, x, total)
            w_tile += tl.full((), BLOCK_K, tl.int64) * w_stride_k
            x_tile += tl.full((), BLOCK_K, tl.int64) * x_stride_k
    else:
        total = packed_product(
            w_ptr, scales, sibling, n, n_mask, x_ptr + t * x_stride_t, x_stride_k, t_mask, K, BLOCK_K, PACKING
        )

    if ROUND_BASE:
        total = total.to(tl.bfloat16).to(tl.float32)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    offsets = t[None, :] * width + n[:, None]
    mask = t_mask[None, :] & n_mask[:, None]
    total += tl.load(pick(delta_ptrs, sibling) + offsets, mask, 0.0).to(tl.float32)
    tl.store(pick(out_ptrs, sibling) + offsets, total, mask)
