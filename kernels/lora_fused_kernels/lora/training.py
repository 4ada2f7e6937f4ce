"""A projection that trains: a shrink, an expand and one fused backward for all siblings.

Only the input and the rank-sized product are saved. Dropout's mask is made again from a seed. The forward
pass is two ops, so that a checkpoint's recomputation can leave out an expand whose output it does not need.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..library import define_opaque, without_autocast
from .problem import Factors, Gradients, Needs, Projection
from .reference import gate_for_each_token

_MOST_RANK = 64  # a tile of each matrix's gradient stays in registers


def suits(p: Projection) -> bool:
    """One adapter or one bank for each sibling, routed by rows of several tokens."""
    if p.per_sibling > 1 or any(bias is not None for bias in p.b_biases):
        return False
    is_by_token = p.slots is not None and statically_known_true(p.slots.shape[0] == p.x.shape[0])
    return not is_by_token and all(statically_known_true(a.shape[-2] <= _MOST_RANK) for a in p.a)


def project(p: Projection) -> list[Tensor]:
    if p.slots is not None:
        p = p._replace(slots=p.slots.contiguous())
        if not p.banked:
            p = p._replace(a=[each[None] for each in p.a], b=[each[None] for each in p.b])
    if torch.is_grad_enabled() and any(gate is not None and gate.requires_grad for gate in p.gates):
        # Autograd then sums a gate's gradient over the tokens that share it.
        by_token = functools.partial(gate_for_each_token, slots=p.slots, tokens=p.x.shape[0])
        p = p._replace(gates=[None if gate is None else by_token(gate) for gate in p.gates])
    operands = (p.x, *p.weights, *p.biases, *p.addends, *p.a, *p.b, *p.gates)
    return list(_Training.apply(p, *operands))


def _cut(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    rest = iter(items)
    return [list(itertools.islice(rest, count)) for count in counts]


class _Training(torch.autograd.Function):
    """Compilers trace through it. A formula registered on the ops would add a Python layer to each call."""

    @staticmethod
    def forward(ctx: Any, p: Projection, *_: Tensor | None) -> tuple[Tensor, ...]:
        rates = list(p.dropouts or [0.0] * p.siblings)
        seed = torch.randint(2**62, (1,), device=p.x.device) if any(rates) else None
        fitting = (
            n for n in (16, 32, _MOST_RANK) if all(statically_known_true(a.shape[-2] <= n) for a in p.a)
        )
        gates_train = any(ctx.needs_input_grad[-p.siblings :])
        factors, dtypes = Factors(p.scales, p.gates, rates, seed), (p.adapter_dtype, p.out_dtype)
        lows, *ungated = shrink(p.x, p.a, p.slots, *factors, *dtypes, next(fitting), gates_train)
        ctx.scales, ctx.rates, ctx.weights, ctx.addends = p.scales, rates, len(p.weights), len(p.addends)
        ctx.save_for_backward(p.x, p.slots, seed, lows, *p.weights, *p.a, *p.b, *p.gates, *ungated)
        base = (p.x if p.weights else None, p.weights, p.biases, p.addends)
        return tuple(expand(lows, p.b, p.slots, *base, p.out_dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, slots, seed, lows, *saved), n = ctx.saved_tensors, len(grads)
        weights, a, b, gates, ungated = _cut(saved, ctx.weights, n, n, n, 1)
        (for_x,), for_weights, for_biases, for_addends, for_a, for_b, for_gates = _cut(
            ctx.needs_input_grad[1:], 1, ctx.weights, n, ctx.addends, n, n, n
        )
        needs, factors = (
            Needs(for_x, any(for_a), any(for_b), any(for_gates)),
            Factors(ctx.scales, gates, ctx.rates, seed),
        )
        found = (
            fused_backward(list(grads), lows, x, weights, a, b, slots, *factors, list(needs))
            if any(needs)
            else []
        )
        x_grad, a_grads, b_grads, low_grads = _cut(found, needs.x, n * needs.a, n * needs.b, needs.gates)

        def gate_grad(i: int) -> Tensor:
            low, low_grad = (each[0][i, :, : gates[i].shape[1]] for each in (ungated, low_grads))
            low = torch.where((gates[i] == 0) & ~low.isfinite(), 0, low)
            return low * low_grad * factors.kept_scales()[i]

        formulas = (
            ([for_x], x_grad.__getitem__),
            (for_weights, lambda i: grads[i].T @ x),
            (for_biases, lambda i: grads[i].sum(0)),
            (for_addends, grads.__getitem__),
            (for_a, a_grads.__getitem__),
            (for_b, b_grads.__getitem__),
            (for_gates, gate_grad),
        )
        with without_autocast(x.device):
            return None, *(
                make(i) if own else None for flags, make in formulas for i, own in enumerate(flags)
            )


@functools.cache
def _kernels() -> Any:
    from .gpu import training

    return training


def _new_lows(x: Tensor, a: Sequence[Tensor], *args: Any) -> list[Tensor]:
    dtype, _, block_r, keeps_ungated = args[-4:]
    # A scale or a loss scale could take the rank-sized products out of float16's range.
    dtypes = [torch.float32 if dtype == torch.float16 else dtype] + [torch.float32] * keeps_ungated
    return [x.new_empty((len(a), x.shape[0], block_r), dtype=each) for each in dtypes]


def _shrink(x: Tensor, a: Sequence[Tensor], slots: Tensor | None, *args: Any) -> list[Tensor]:
    """[siblings, tokens, block_r]: `(x * mask) @ a.T`, scaled, gated and padded; if asked, also bare."""
    lows = _new_lows(x, a, *args)
    if x.shape[0]:
        _kernels().shrink(x, a, slots, Factors(*args[:4]), *args[4:6], *lows)
    return lows


def _new_outputs(lows: Tensor, b: Sequence[Tensor], *args: Any) -> list[Tensor]:
    return [lows.new_empty((lows.shape[1], each.shape[-2]), dtype=args[-1]) for each in b]


def _expand(
    lows: Tensor, b: Sequence[Tensor], slots: Tensor | None, x: Tensor, weights: Sequence[Tensor],
    biases: Sequence[Tensor | None], addends: Sequence[Tensor], out_dtype: torch.dtype,
) -> list[Tensor]:  # fmt: skip
    """`linear(x, weight, bias)` or `addend`, plus `low @ b.T`."""
    outs = _new_outputs(lows, b, out_dtype)
    if not lows.shape[1]:
        return outs
    with without_autocast(lows.device):
        # Written first, the delta costs one pass over the output. In float16 it could overflow alone.
        if weights and out_dtype == torch.float16:
            addends = [torch.mm(x, weight.T, out=out) for weight, out in zip(weights, outs, strict=True)]
            weights = []
        _kernels().expand(lows, b, slots, addends, biases, outs)
        for weight, out in zip(weights, outs, strict=False):
            out.addmm_(x, weight.T)
    return outs


def _new_gradients(
    lows: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], needs: Needs
) -> Gradients:
    return Gradients(
        x.new_empty(x.shape) if needs.x else None,
        [each.new_empty(each.shape) for each in a] if needs.a else [],
        [each.new_empty(each.shape) for each in b] if needs.b else [],
        lows.new_empty(lows.shape, dtype=torch.float32) if needs.gates else None,
    )


def _backward(
    grads: Sequence[Tensor], lows: Tensor, x: Tensor, weights: Sequence[Tensor], a: Sequence[Tensor],
    b: Sequence[Tensor], slots: Tensor | None, *args: Any,
) -> list[Tensor]:  # fmt: skip
    needs, grads = Needs(*args[-1]), [grad.contiguous() for grad in grads]
    found = _new_gradients(lows, x, a, b, needs)
    if not x.shape[0]:
        return [each.zero_() for each in found.flat()]
    _kernels().backward(grads, lows, x, a, b, slots, Factors(*args[:-1]), needs, found)
    if found.x is not None:
        with without_autocast(x.device):
            for grad, weight in zip(grads, weights, strict=False):
                found.x.addmm_(grad, weight)
    return found.flat()


_FACTORS = "float[] scales, Tensor?[] gates, float[] rates, Tensor? seed"
shrink = define_opaque(
    f"train_shrink(Tensor x, Tensor[] a, Tensor? slots, {_FACTORS}, ScalarType dtype, ScalarType out_dtype, "
    "int block_r, bool keeps_ungated) -> Tensor[]",
    _shrink,
    _new_lows,
)
expand = define_opaque(
    "train_expand(Tensor lows, Tensor[] b, Tensor? slots, Tensor? x, Tensor[] weights, Tensor?[] biases, "
    "Tensor[] addends, ScalarType out_dtype) -> Tensor[]",
    _expand,
    _new_outputs,
)
fused_backward = define_opaque(
    "train_backward(Tensor[] grads, Tensor lows, Tensor x, Tensor[] weights, Tensor[] a, Tensor[] b, "
    f"Tensor? slots, {_FACTORS}, bool[] needs) -> Tensor[]",
    _backward,
    lambda _, lows, x, weights, a, b, *args: _new_gradients(lows, x, a, b, Needs(*args[-1])).flat(),
)
