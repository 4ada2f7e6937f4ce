"""Launches for a projection of few tokens, where reading the weights is the whole cost."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import TRITON_DTYPES, Hardware, Tiles, ceil_div, dot_precision, table
from ...gpu.launching import Launcher
from ..problem import Projection
from . import four_bits
from .adapter_kernels import lora_fused_delta, lora_fused_shrink
from .base_kernel import lora_fused_base_gemm
from .operands import constant_strides_of, filled, flags_of
from .tuning import Plan, gemm_programs, most_groups, packed_step, token_tiles


class FewTokens:
    """Runs projections of one kind. It holds no tensor."""

    def __init__(self, p: Projection, plan: Plan, card: Hardware) -> None:
        self._adapters = _Adapters(p, plan, card)
        self._base = plan.gemm and _base_launcher(p, plan.gemm, card)
        self._token_tiles = plan.gemm and token_tiles(p, plan.gemm)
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
            weights = four_bits.operands(p.weights, p.four_bits) if p.codes else (tuple(p.weights), None)
            sizes = (*x.stride(), x.shape[0], self._token_tiles)
            self._base(x, *weights, p.run_ends, tuple(deltas), tuple(outs), *sizes)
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


class _Adapters:
    """The delta kernel, after a shrink if that is launched apart."""

    def __init__(self, p: Projection, plan: Plan, card: Hardware) -> None:
        (tokens, depth), tiles, gates = p.x.shape, plan.adapters, filled(p.gates)
        blocks = ceil_div(max(p.ranks), plan.ranks)
        units = ceil_div(tokens, tiles.tokens) * p.siblings
        workers = max(1, plan.programs // units)
        row_length = 1 if p.slots is None else tokens // p.slots.shape[0]
        self._numbers = (*p.x.stride(), tokens, row_length, p.stack, p.slot_count, workers)
        self._lanes = max(1, min(workers // (most_groups(p) * (plan.splits or 1)), p.stack * blocks))
        self._gate_row_length = tokens // gates[0].shape[-2] if gates else 1
        self._parts = (tokens, p.siblings, p.stack, plan.splits, blocks * plan.ranks) if plan.splits else None
        self._uses_order = tokens > tiles.tokens
        shared = {
            "K": depth,
            "RANKS": table(p.ranks),
            "A_STRIDES": constant_strides_of(p.a),
            "WIDE": p.table_wide and TRITON_DTYPES[p.table_wide],
            "NARROW": p.table_narrow and TRITON_DTYPES[p.table_narrow],
            "SIBLINGS": p.siblings,
            "ONE_BLOCK": p.stack == blocks == 1,
            "ROOM": blocks * plan.ranks,
            "SPLITS": plan.splits,
            "BLOCK_T": tiles.tokens,
            "BLOCK_R": plan.ranks,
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
            B_STRIDES=constant_strides_of(p.b),
            GATE_STRIDES=constant_strides_of(gates) if gates else None,
            HAS_GATE=flags_of(p.gates),
            HAS_BIAS=flags_of(p.biases),
            WIDTHS=table(p.widths),
            BLOCK_N=tiles.width,
            # The scale is applied to the rank-sized product, which could then leave float16's range.
            EXPAND_DTYPE=tl.bfloat16 if p.adapter_dtype == torch.bfloat16 else tl.float32,
            **shared,
        )

    def __call__(self, p: Projection, addends: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
        parts = p.x.new_empty(self._parts, dtype=torch.float32) if self._parts else None
        slots = None if p.slots is None else p.slots.contiguous()
        order = p.order if self._uses_order else None
        inputs = (p.x, tuple(p.tables or p.a), parts, slots, order, *self._numbers)
        if self._parts:
            self._shrink(*inputs, self._lanes)
        self._delta(
            *inputs,
            tuple(p.tables or p.b),
            tuple(p.scales),
            None if p.strengths is None else p.strengths.contiguous(),
            filled(p.gates),
            self._gate_row_length,
            filled(p.biases, dense=True),
            tuple(addends) or None,
            tuple(outs),
        )


def _base_launcher(p: Projection, tiles: Tiles, card: Hardware) -> Launcher:
    return Launcher(
        lora_fused_base_gemm,
        gemm_programs(p, tiles),
        p.x.device,
        K=p.x.shape[1],
        WIDTHS=table(p.widths),
        W_STRIDES=constant_strides_of(p.weights),
        RUNS=None if p.run_ends is None else len(p.run_ends),
        PACKING=four_bits.packing(p.four_bits, packed_step(p), p.x.dtype, card) if p.codes else None,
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
