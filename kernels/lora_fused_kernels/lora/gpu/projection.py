"""Launches for the fused projection."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import (
    TRITON_DTYPES,
    Hardware,
    block_for,
    ceil_div,
    dot_precision,
    hardware,
    launch,
    table,
)
from ..problem import Projection
from .adapter_kernels import lora_fused_delta, lora_fused_shrink
from .base_kernel import lora_fused_base_gemm
from .tuning import Plan, Tiles, plan_projection


def project(p: Projection, plan: Plan | None = None, card: Hardware | None = None) -> list[Tensor]:
    outs = p.new_outputs()
    if p.x.shape[0] == 0:
        return outs
    card = card or hardware(p.x.device)
    plan = plan or plan_projection(p, card)
    # A delta alone could overflow float16 where its sum with the base does not.
    fragile = p.out_dtype == torch.float16
    if not p.weights:
        _launch_adapters(p, plan, card, [addend.contiguous() for addend in p.addends], outs)
    elif plan.gemm:
        deltas = p.new_outputs(torch.float32) if fragile else outs
        _launch_adapters(p, plan, card, (), deltas)
        _launch_base(p, plan.gemm, card, deltas, outs)
    elif fragile:
        for weight, out in zip(p.weights, outs, strict=True):
            torch.mm(p.x, weight.T, out=out)
        _launch_adapters(p, plan, card, outs, outs)
    else:
        # Written first, the delta costs one pass over the output: the GEMM's arithmetic hides reading it.
        _launch_adapters(p, plan, card, (), outs)
        for weight, out in zip(p.weights, outs, strict=True):
            out.addmm_(p.x, weight.T)
    return outs


def build(p: Projection, device: torch.device) -> None:
    """Compile and load the kernels that `p`, given in meta tensors, will launch on `device`."""
    with torch.cuda.device(device):
        project(p, card=hardware(device))


def _strides(tensors: Sequence[Tensor], axes: int) -> tuple[Any, ...]:
    """For each of the last `axes` axes, every tensor's stride; 0 where a tensor lacks the axis."""
    return tuple(map(table, zip(*((0,) * (axes - t.dim()) + t.stride() for t in tensors), strict=True)))


def _filled(tensors: Sequence[Tensor | None]) -> tuple[tuple[Tensor, ...] | None, tuple[Any, ...] | None]:
    """Pointers of one type and flags: an absent tensor borrows a neighbour's pointer, which is never read."""
    spare = next((t for t in tensors if t is not None), None)
    if spare is None:
        return None, None
    return tuple(spare if t is None else t for t in tensors), table(
        tuple(int(t is not None) for t in tensors)
    )


def _vectors(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if t is None else t.contiguous() for t in tensors]


def _launch_adapters(
    p: Projection, plan: Plan, card: Hardware, addends: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    x, tiles, siblings = p.x, plan.adapters, p.siblings
    tokens, depth = x.shape
    ranks = tuple(a.shape[-2] for a in p.a)
    stack = p.per_sibling if p.slots is None else 1
    block_r = block_for(max(ranks))
    units = ceil_div(tokens, tiles.tokens) * siblings
    workers = max(1, plan.programs // units)
    parts = None
    if plan.splits:
        parts = x.new_empty((tokens, siblings, stack, plan.splits, block_r), dtype=torch.float32)
    row_length = 1 if p.slots is None else tokens // p.slots.shape[0]
    slots = None if p.slots is None else p.slots.contiguous()
    order = p.order if tokens > tiles.tokens else None
    inputs = (x, tuple(p.a), parts, slots, order, *x.stride(), tokens, row_length, p.slot_count, workers)
    shared = {
        "K": depth,
        "RANKS": table(ranks),
        "A_STRIDES": _strides(p.a, 3),
        "SIBLINGS": siblings,
        "STACK": stack,
        "SPLITS": plan.splits,
        "BLOCK_T": tiles.tokens,
        "BLOCK_R": block_r,
        "BLOCK_K": tiles.depth,
        "DTYPE": TRITON_DTYPES[p.adapter_dtype],
        "PRECISION": dot_precision(card, p.out_dtype),
        "OVERLAP": card.dependent_launch,
        "launch_pdl": card.dependent_launch,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }
    if plan.splits:
        launch(lora_fused_shrink, units * workers, x.device, *inputs, **shared)
    gates, has_gate = _filled(p.gates)
    b_biases, has_b_bias = _filled(_vectors(p.b_biases))
    biases, has_bias = _filled(_vectors(p.biases))
    launch(
        lora_fused_delta,
        units * workers,
        x.device,
        *inputs,
        tuple(p.b),
        tuple(p.scales),
        gates,
        tokens // gates[0].shape[-2] if gates else 1,
        b_biases,
        biases,
        tuple(addends) or None,
        tuple(outs),
        B_STRIDES=_strides(p.b, 3),
        GATE_STRIDES=_strides(gates, 3) if gates else None,
        HAS_GATE=has_gate,
        HAS_B_BIAS=has_b_bias,
        HAS_BIAS=has_bias,
        WIDTHS=table(p.widths),
        BLOCK_N=tiles.width,
        # The scale is applied to the rank-sized product, which could then leave float16's range.
        EXPAND_DTYPE=tl.bfloat16 if p.adapter_dtype == torch.bfloat16 else tl.float32,
        **shared,
    )


def _launch_base(
    p: Projection, tiles: Tiles, card: Hardware, deltas: Sequence[Tensor], outs: Sequence[Tensor]
) -> None:
    tokens, depth = p.x.shape
    widths = p.widths
    launch(
        lora_fused_base_gemm,
        ceil_div(tokens, tiles.tokens) * sum(ceil_div(width, tiles.width) for width in widths),
        p.x.device,
        p.x,
        tuple(p.weights),
        tuple(deltas),
        tuple(outs),
        *p.x.stride(),
        tokens,
        K=depth,
        WIDTHS=table(widths),
        W_STRIDES=_strides(p.weights, 2),
        BLOCK_T=tiles.tokens,
        BLOCK_N=tiles.width,
        BLOCK_K=tiles.depth,
        # Eager then rounds the delta as we do, so rounding the base too mostly gives its very bits.
        ROUND_BASE=p.adapter_dtype == p.out_dtype == torch.bfloat16,
        OVERLAP=card.dependent_launch,
        launch_pdl=card.dependent_launch,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )
