"""The base GEMM for few tokens, where reading the weight is the whole cost."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...gpu.tiles import pick, sibling_of


@triton.jit(do_not_specialize=["tokens"])
def lora_fused_base_gemm(
    x_ptr: tl.tensor,
    w_ptrs: tl.tuple,
    delta_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    x_stride_t: tl.tensor,
    x_stride_k: tl.tensor,
    tokens: tl.tensor,
    K: tl.constexpr,
    WIDTHS: tl.constexpr,
    W_STRIDES: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROUND_BASE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = x @ w.T + delta for all siblings. With OVERLAP the delta is made while the main loop runs."""
    token_tiles = (tokens + BLOCK_T - 1) // BLOCK_T
    sibling, tile = sibling_of(tl.program_id(0) // token_tiles, WIDTHS, len(w_ptrs), BLOCK_N)
    width = pick(WIDTHS, sibling)
    n = (tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
    t = (tl.program_id(0) % token_tiles * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)
    k = tl.arange(0, BLOCK_K).to(tl.int64)
    n_mask, t_mask = n < width, t < tokens

    # The weight is the left operand: Hopper's matrix unit wants 64 rows there, and few tokens cannot fill it.
    w_stride_k = pick(W_STRIDES[1], sibling)
    w_tile = pick(w_ptrs, sibling) + n[:, None] * pick(W_STRIDES[0], sibling) + k[None, :] * w_stride_k
    x_tile = x_ptr + t[None, :] * x_stride_t + k[:, None] * x_stride_k
    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    for start in range(0, K, BLOCK_K):
        k_mask = (k < K - start) | (K % BLOCK_K == 0)
        w = tl.load(w_tile, n_mask[:, None] & k_mask[None, :], 0.0)
        x = tl.load(x_tile, t_mask[None, :] & k_mask[:, None], 0.0)
        total = tl.dot(w, x, total)
        w_tile += tl.full((), BLOCK_K, tl.int64) * w_stride_k
        x_tile += tl.full((), BLOCK_K, tl.int64) * x_stride_k

    if ROUND_BASE:
        total = total.to(tl.bfloat16).to(tl.float32)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    offsets = t[None, :] * width + n[:, None]
    mask = t_mask[None, :] & n_mask[:, None]
    total += tl.load(pick(delta_ptrs, sibling) + offsets, mask, 0.0).to(tl.float32)
    tl.store(pick(out_ptrs, sibling) + offsets, total, mask)
