"""A projection that trains: a shrink and an expand, each with a fused backward.

Only the input and the rank-sized product are saved. Dropout's mask is made again from a seed. The scales and
gates between the two are plain PyTorch, which a compiler fuses and autograd differentiates.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..library import LIBRARY, define_opaque, without_autocast
from .problem import Projection
from .reference import apply_gate, gate_for_each_token

_MOST_RANK = 64  # a tile of each matrix's gradient stays in registers


def suits(p: Projection) -> bool:
    """One adapter or one bank for each sibling, routed by rows of several tokens."""
    if p.per_sibling > 1 or any(bias is not None for bias in p.b_biases):
        return False
    is_by_token = p.slots is not None and statically_known_true(p.slots.shape[0] == p.x.shape[0])
    return not is_by_token and all(statically_known_true(a.shape[-2] <= _MOST_RANK) for a in p.a)


def project(p: Projection) -> list[Tensor]:
    rates, seed = list(p.dropouts or [0.0] * p.siblings), None
    if any(rates):
        seed = torch.randint(2**62, (1,), device=p.x.device)
    block_r = next(
        side for side in (16, 32, _MOST_RANK) if all(statically_known_true(a.shape[-2] <= side) for a in p.a)
    )
    a, b = (
        matrices if p.slots is None or p.banked else [each[None] for each in matrices]
        for matrices in (p.a, p.b)
    )
    lows, outs = shrink(p.x, a, p.slots, seed, rates, p.adapter_dtype, p.out_dtype, block_r), []
    for i, low in enumerate(lows.unbind()):
        if (gate := p.gates[i]) is not None:
            low = apply_gate(
                low, F.pad(gate_for_each_token(gate, p.slots, low.shape[0]), (0, block_r - gate.shape[-1]))
            )
        base = (p.x, p.weights[i], p.biases[i]) if p.weights else (None, None, None)
        addend = p.addends[i] if p.addends else None
        outs.append(
            expand(
                low * (p.scales[i] / (1 - rates[i])),
                b[i],
                p.slots,
                *base,
                addend,
                p.adapter_dtype,
                p.out_dtype,
            )
        )
    return outs


def _kernels() -> Any:
    from .gpu import training

    return training


def _new_lows(x: Tensor, a: Sequence[Tensor], *args: Any) -> Tensor:
    return x.new_empty((len(a), x.shape[0], args[-1]), dtype=torch.float32)


def _shrink(x: Tensor, *args: Any) -> Tensor:
    """[siblings, tokens, block_r]: `(x * mask) @ a.T`, padded with zeros, and not yet scaled for dropout."""
    return _kernels().shrink(x, *args) if x.shape[0] else _new_lows(x, *args)


def _new_shrink_grads(low_grad: Tensor, x: Tensor, a: Sequence[Tensor], *args: Any) -> tuple[Tensor, Tensor]:
    needs_x, needs_a = args[-2:]
    shape = (*a[0].shape[:-2], len(a), x.shape[1], low_grad.shape[2])
    return x.new_empty(x.shape if needs_x else 0), low_grad.new_empty(shape if needs_a else 0)


def _shrink_backward(low_grad: Tensor, x: Tensor, a: Sequence[Tensor], *args: Any) -> tuple[Tensor, Tensor]:
    (x_grad, a_grads), (*rest, needs_x, needs_a) = _new_shrink_grads(low_grad, x, a, *args), args
    if not x.shape[0]:
        return x_grad, a_grads.zero_()
    found = _kernels().shrink_backward(low_grad, x, a, *rest, x_grad if needs_x else None, needs_a)
    return x_grad, found if needs_a else a_grads


_SHRINK = (
    "Tensor x, Tensor[] a, Tensor? slots, Tensor? seed, float[] rates, ScalarType dtype, ScalarType out_dtype"
)
shrink = define_opaque(f"train_shrink({_SHRINK}, int block_r) -> Tensor", _shrink, _new_lows)
shrink_backward = define_opaque(
    f"train_shrink_backward(Tensor low_grad, {_SHRINK}, bool needs_x, bool needs_a) -> (Tensor, Tensor)",
    _shrink_backward,
    _new_shrink_grads,
)


def _save_shrink(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, a, slots, seed, *ctx.settings, _ = inputs
    ctx.save_for_backward(x, slots, seed, *a)


def _differentiate_shrink(ctx: Any, low_grad: Tensor) -> tuple[Any, ...]:
    (x, slots, seed, *a), (needs_x, needs_a) = ctx.saved_tensors, ctx.needs_input_grad[:2]
    x_grad, a_grads = shrink_backward(low_grad, x, a, slots, seed, *ctx.settings, needs_x, any(needs_a))
    own = [
        a_grads[..., i, :, : a[i].shape[-2]].mT.contiguous() if needs else None
        for i, needs in enumerate(needs_a)
    ]
    return x_grad if needs_x else None, own, *[None] * 6


def _new_output(low: Tensor, b: Tensor, *args: Any) -> Tensor:
    return low.new_empty((low.shape[0], b.shape[-2]), dtype=args[-1])


def _expand(
    low: Tensor, b: Tensor, slots: Tensor | None, x: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, addend: Tensor | None, dtype: torch.dtype, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """`linear(x, weight, bias)` or `addend`, plus `low @ b.T`."""
    out = _new_output(low, b, out_dtype)
    if not out.numel():
        return out
    with without_autocast(low.device):
        # Written first, the delta costs one pass over the output. In float16 it could overflow alone.
        if weight is not None and x is not None and out_dtype == torch.float16:
            addend, weight = torch.mm(x, weight.T, out=out), None
        _kernels().expand(low, b, slots, addend, bias, dtype, out)
        return out if weight is None or x is None else out.addmm_(x, weight.T)


def _new_expand_grads(grad: Tensor, low: Tensor, b: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return low.new_empty(low.shape), low.new_empty((*b.shape[:-1], low.shape[1]) if args[-1] else 0)


def _expand_backward(grad: Tensor, low: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    if not grad.numel():
        low_grad, b_grad = _new_expand_grads(grad, low, *args)
        return low_grad.zero_(), b_grad.zero_()
    low_grad, b_grad = _kernels().expand_backward(grad, low, *args)
    return low_grad, low.new_empty(0) if b_grad is None else b_grad


expand = define_opaque(
    "train_expand(Tensor low, Tensor b, Tensor? slots, Tensor? x, Tensor? weight, Tensor? bias, "
    "Tensor? addend, ScalarType dtype, ScalarType out_dtype) -> Tensor",
    _expand,
    _new_output,
)
expand_backward = define_opaque(
    "train_expand_backward(Tensor grad, Tensor low, Tensor b, Tensor? slots, ScalarType dtype, bool needs_b) "
    "-> (Tensor, Tensor)",
    _expand_backward,
    _new_expand_grads,
)


def _save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[-2]
    ctx.save_for_backward(*inputs[:5])


def _differentiate_expand(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    low, b, slots, x, weight = ctx.saved_tensors
    needs_low, needs_b, _, needs_x, needs_weight, needs_bias, needs_addend = ctx.needs_input_grad[:7]
    low_grad = b_grad = None
    if needs_low or needs_b:
        low_grad, b_grad = expand_backward(grad, low, b, slots, ctx.dtype, needs_b)
    with without_autocast(grad.device):
        return (
            low_grad,
            b_grad[..., : b.shape[-1]].contiguous() if needs_b and b_grad is not None else None,
            None,
            grad @ weight if needs_x else None,
            grad.T @ x if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            grad if needs_addend else None,
            None,
            None,
        )


torch.library.register_autograd(shrink, _differentiate_shrink, setup_context=_save_shrink, lib=LIBRARY)
torch.library.register_autograd(expand, _differentiate_expand, setup_context=_save_expand, lib=LIBRARY)
