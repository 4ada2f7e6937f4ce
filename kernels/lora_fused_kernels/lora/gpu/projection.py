"""Launches for the fused projection."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import (
    TRITON_DTYPES,
    Hardware,
    Launcher,
    block_for,
    ceil_div,
    dot_precision,
    hardware,
    kinds_of,
    table,
)
from ..problem import Projection
from .adapter_kernels import lora_fused_delta, lora_fused_shrink
from .base_kernel import lora_fused_base_gemm
from .tuning import Plan, Tiles, plan_projection

_MOST_REMEMBERED = 4096  # each token count is a kind of its own
_remembered: dict[Hashable, "Launches"] = {}


def project(p: Projection) -> list[Tensor]:
    if p.x.shape[0] == 0:
        return p.new_outputs()
    card = hardware(p.x.device)
    tensors = (p.x, *p.weights, *p.biases, *p.addends, *p.a, *p.b, *p.gates, *p.b_biases, p.slots, p.order)
    counts = len(p.weights), len(p.biases), len(p.a)
    kind = (
        kinds_of(tensors),
        counts,
        p.x.device,
        p.adapter_dtype,
        p.out_dtype,
        dot_precision(card, p.out_dtype),
    )
    if (launches := _remembered.get(kind)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        launches = _remembered[kind] = Launches(p, plan_projection(p, card), card)
    return launches(p)


def build(p: Projection, device: torch.device) -> None:
    """Compile and load the kernels that `p`, given in meta tensors, will launch on `device`."""
    card = hardware(device)
    with torch.cuda.device(device):
        Launches(p, plan_projection(p, card), card)(p)


class Launches:
    """Runs projections of one kind. It holds no tensor."""

    def __init__(self, p: Projection, plan: Plan, card: Hardware) -> None:
        self._adapters = _Adapters(p, plan, card)
        self._base = plan.gemm and _base_launcher(p, plan.gemm, card)
        self._shapes = [(p.x.shape[0], width) for width in p.widths]

    def __call__(self, p: Projection) -> list[Tensor]:
        x = p.x
        outs = [x.new_empty(shape, dtype=p.out_dtype) for shape in self._shapes]
        # A delta alone could overflow float16 where its sum with the base does not.
        fragile = p.out_dtype == torch.float16
        if not p.weights:
            self._adapters(p, [addend.contiguous() for addend in p.addends], outs)
        elif self._base:
            deltas = p.new_outputs(torch.float32) if fragile else outs
            self._adapters(p, (), deltas)
            self._base(x, tuple(p.weights), tuple(deltas), tuple(outs), *x.stride(), x.shape[0])
        elif fragile:
            for weight, out in zip(p.weights, outs, strict=True):
                torch.mm(x, weight.T, out=out)
            self._adapters(p, outs, outs)
        else:
            # Written first, the delta costs one pass over the output: the GEMM's arithmetic hides reading it.
            self._adapters(p, (), outs)
            for weight, out in zip(p.weights, outs, strict=True):
                out.addmm_(x, weight.T)
        return outs


def _strides(tensors: Sequence[Tensor], axes: int) -> tuple[Any, ...]:
    """For each of the last `axes` axes, every tensor's stride; 0 where a tensor lacks the axis."""
    return tuple(map(table, zip(*((0,) * (axes - t.dim()) + t.stride() for t in tensors), strict=True)))


def _filled(tensors: Sequence[Tensor | None], dense: bool = False) -> tuple[Tensor, ...] | None:
    """Pointers of one type: an absent tensor borrows a neighbour's, which is never read."""
    for spare in tensors:
        if spare is not None:
            filled = (spare if t is None else t for t in tensors)
            return tuple(t.contiguous() if dense else t for t in filled)
    return None


def _flags(tensors: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    present = tuple(int(t is not None) for t in tensors)
    return table(present) if any(present) else None


class _Adapters:
    """The delta kernel, after a shrink if that is launched apart."""

    def __init__(self, p: Projection, plan: Plan, card: Hardware) -> None:
        (tokens, depth), tiles, gates = p.x.shape, plan.adapters, _filled(p.gates)
        ranks = tuple(a.shape[-2] for a in p.a)
        stack, block_r = p.per_sibling if p.slots is None else 1, block_for(max(ranks))
        units = ceil_div(tokens, tiles.tokens) * p.siblings
        workers = max(1, plan.programs // units)
        row_length = 1 if p.slots is None else tokens // p.slots.shape[0]
        self._numbers = (*p.x.stride(), tokens, row_length, p.slot_count, workers)
        self._gate_row_length = tokens // gates[0].shape[-2] if gates else 1
        self._parts = (tokens, p.siblings, stack, plan.splits, block_r) if plan.splits else None
        self._uses_order = tokens > tiles.tokens
        shared = {
            "K": depth,
            "RANKS": table(ranks),
            "A_STRIDES": _strides(p.a, 3),
            "SIBLINGS": p.siblings,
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
        self._shrink = Launcher(lora_fused_shrink, units * workers, p.x.device, **shared)
        self._delta = Launcher(
            lora_fused_delta,
            units * workers,
            p.x.device,
            B_STRIDES=_strides(p.b, 3),
            GATE_STRIDES=_strides(gates, 3) if gates else None,
            HAS_GATE=_flags(p.gates),
            HAS_B_BIAS=_flags(p.b_biases),
            HAS_BIAS=_flags(p.biases),
            WIDTHS=table(p.widths),
            BLOCK_N=tiles.width,
            # The scale is applied to the rank-sized product, which could then leave float16's range.
            EXPAND_DTYPE=tl.bfloat16 if p.adapter_dtype == torch.bfloat16 else tl.float32,
            **shared,
        )

    def __call__(self, p: Projection, addends: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        parts = p.x.new_empty(self._parts, dtype=torch.float32) if self._parts else None
        slots = None if p.slots is None else p.slots.contiguous()
        inputs = (p.x, tuple(p.a), parts, slots, p.order if self._uses_order else None, *self._numbers)
        if self._parts:
            self._shrink(*inputs)
        self._delta(
            *inputs,
            tuple(p.b),
            tuple(p.scales),
            _filled(p.gates),
            self._gate_row_length,
            _filled(p.b_biases, dense=True),
            _filled(p.biases, dense=True),
            tuple(addends) or None,
            tuple(outs),
        )


def _base_launcher(p: Projection, tiles: Tiles, card: Hardware) -> Launcher:
    tokens, depth = p.x.shape
    return Launcher(
        lora_fused_base_gemm,
        ceil_div(tokens, tiles.tokens) * sum(ceil_div(width, tiles.width) for width in p.widths),
        p.x.device,
        K=depth,
        WIDTHS=table(p.widths),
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
