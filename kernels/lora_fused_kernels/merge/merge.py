"""`merge`: softmax states combined in one pass. `Merge` gives its meaning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..library import (
    DECOMPOSED,
    JAX,
    LIBRARY,
    TRITON,
    define_composite,
    define_opaque,
    uses_triton,
    without_autocast,
)
from ..xla.ops import define_in_jax
from . import reference
from .problem import Merge

_ARGUMENTS = (
    "Tensor[] values, Tensor[] maxima, float rate, ScalarType dtype, Tensor? indptr, Tensor? owners, "
    "SymInt segments, Tensor[] sums, bool weighs, Tensor? shift, bool normalises, bool drops_infinite"
)
_WIDEST = 8192  # a program holds whole rows


def has_kernel(m: Merge, needs_grad: bool) -> bool:
    """The fused backward is for states that come with their log-sum-exps."""
    return uses_triton(m.values[0].device, m.wide) and not (needs_grad and (m.sums or m.shift is not None))


def implementation(m: Merge, needs_grad: bool) -> str:
    """Inductor already merges two states at memory speed, and can fuse them with their neighbours."""
    if m.values[0].device.type == "xla":
        return JAX
    return TRITON if len(m.values) != 2 and has_kernel(m, needs_grad) else DECOMPOSED


def wants_grad(m: Merge) -> bool:
    operands = (*m.values, *m.maxima, *m.sums, m.shift)
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)


def _fits(m: Merge) -> bool:
    return 0 < m.values[0].shape[-1] <= _WIDEST and all(s.numel() for s in m.maxima) and 0 not in m.rows


def _in_plain_pytorch(m: Merge) -> tuple[Tensor, Tensor]:
    with without_autocast(m.values[0].device):
        return reference.merge(m)


def _merge_kernel(*args: Any) -> tuple[Tensor, Tensor]:
    from .gpu import launches

    m = Merge(*args)
    if not _fits(m):
        return _in_plain_pytorch(m)
    v, s = m.new_outputs()
    launches.merge(m, v, s, None)
    return v, s


def _merge_backward(grad_v: Tensor, grad_s: Tensor, *args: Any) -> list[Tensor]:
    """The gradients of the values, then of the maxima."""
    from .gpu import launches

    m = Merge(*args)
    if _fits(m):
        return launches.merge_backward(m, grad_v, grad_s)
    grads = reference.merge_backward(m, grad_v, grad_s)
    return [grad.to(like).contiguous() for grad, like in zip(grads, _new_gradients(m), strict=True)]


def _new_gradients(m: Merge) -> list[Tensor]:
    return [
        *(v.new_empty(v.shape) for v in m.values),
        *(s.new_empty(s.shape, dtype=m.wide) for s in m.maxima),
    ]


merge_kernel = define_opaque(
    f"merge_kernel({_ARGUMENTS}) -> (Tensor, Tensor)", _merge_kernel, lambda *args: Merge(*args).new_outputs()
)
merge_backward = define_opaque(
    f"merge_backward(Tensor grad_v, Tensor grad_s, {_ARGUMENTS}) -> Tensor[]",
    _merge_backward,
    lambda grad_v, grad_s, *args: _new_gradients(Merge(*args)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    m = Merge(*inputs)
    ctx.settings = m.rate, m.dtype, m.segments, m.drops_infinite
    ctx.save_for_backward(m.indptr, m.owners, *m.values, *m.maxima)


def _halves(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return list(items[: len(items) // 2]), list(items[len(items) // 2 :])


def _backward(ctx: Any, grad_v: Tensor, grad_s: Tensor) -> tuple[Any, ...]:
    (indptr, owners, *states), (rate, dtype, segments, drops) = ctx.saved_tensors, ctx.settings
    m = Merge(*_halves(states), rate, dtype, indptr, owners, segments, drops_infinite=drops)
    # With grad mode on, this gradient is itself being differentiated.
    grads = (
        reference.merge_backward(m, grad_v, grad_s)
        if torch.is_grad_enabled()
        else merge_backward(grad_v, grad_s, *m)
    )
    return *_halves(grads), None, None, None, None, None, [], None, None, None, None


torch.library.register_autograd(merge_kernel, _backward, setup_context=_save, lib=LIBRARY)


_merge_in_jax = define_in_jax(
    "xla_merge", _ARGUMENTS, "merge.xla:merge", lambda *args: Merge(*args).new_outputs()
)


def run(m: Merge, on_kernel: bool) -> tuple[Tensor, Tensor]:
    if m.values[0].device.type == "xla":
        v, s = _merge_in_jax(*m)
        return v, s
    return merge_kernel(*m) if on_kernel else _in_plain_pytorch(m)


def _merge(*args: Any) -> tuple[Tensor, Tensor]:
    m = Merge(*args)
    return run(m, implementation(m, wants_grad(m)) == TRITON)


def _merge_alone(*args: Any) -> tuple[Tensor, Tensor]:
    m = Merge(*args)
    return run(m, has_kernel(m, wants_grad(m)))


merge = define_composite(f"merge({_ARGUMENTS}) -> (Tensor, Tensor)", _merge)
# For callers who may have no compiler to fuse a decomposition.
merge_alone = define_composite(f"merge.alone({_ARGUMENTS}) -> (Tensor, Tensor)", _merge_alone)


def _merge_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None, rate: float
) -> None:
    m = Merge([v, v_other], [s, s_other], rate, v.dtype, drops_infinite=True)
    if has_kernel(m, False) and _fits(m):
        from .gpu import launches

        launches.merge(m, v, s, mask)
        torch.autograd.graph.increment_version([v, s])
        return
    overwrite(m, mask)


def overwrite(m: Merge, mask: Tensor | None) -> None:
    """Merge into the first state, by way of a new one."""
    for old, new in zip((m.values[0], m.maxima[0]), run(m, on_kernel=False), strict=True):
        old.copy_(new if mask is None else torch.where(mask.view(-1, *[1] * (old.dim() - 1)), new, old))


merge_in_place = define_opaque(
    "merge_in_place(Tensor(a!) v, Tensor(b!) s, Tensor v_other, Tensor s_other, Tensor? mask, "
    "float rate) -> ()",
    _merge_in_place,
    lambda *args: None,
)
