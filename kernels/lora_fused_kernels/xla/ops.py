"""Ops whose gradient JAX derives from their own JAX function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..library import call_on_xla, define_opaque


def _tensors(args: Sequence[Any]) -> Iterator[Tensor]:
    for each in args:
        if isinstance(each, list | tuple):
            yield from _tensors(each)
        elif isinstance(each, Tensor):
            yield each


def _replaced(args: Any, old: Callable[[Any], bool], new: Iterator[Any]) -> Any:
    return fx.node.map_aggregate(args, lambda leaf: next(new) if old(leaf) else leaf)


class _Differentiated(torch.autograd.Function):
    """`register_autograd` would lose the tensors of a list that also holds None."""

    @staticmethod
    def forward(ctx: Any, ops: tuple[Any, Any], args: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        holes = iter([Tensor] * len(tensors))
        ctx.op, ctx.args = ops[1], _replaced(args, lambda leaf: isinstance(leaf, Tensor), holes)
        ctx.save_for_backward(*tensors)
        return tuple(ops[0](*args))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        args = _replaced(ctx.args, lambda leaf: leaf is Tensor, iter(ctx.saved_tensors))
        needs = ctx.needs_input_grad[2:]
        found = iter(ctx.op(grads, needs, *args))
        return None, None, *(next(found) if need else None for need in needs)


def define_in_jax(
    name: str, arguments: str, function: str, fake: Callable[..., Sequence[Tensor]]
) -> Callable[..., tuple[Tensor, ...]]:
    """The op `name` and its backward. `function` takes the op's arguments, and returns floating arrays."""

    def fake_backward(grads: Any, needs: Sequence[bool], *args: Any) -> list[Tensor]:
        return [t.new_empty(t.shape) for t, need in zip(_tensors(args), needs, strict=True) if need]

    ops = (
        define_opaque(
            f"{name}({arguments}) -> Tensor[]",
            lambda *args: list(call_on_xla(function, args)),
            lambda *args: list(fake(*args)),
        ),
        define_opaque(
            f"{name}_backward(Tensor[] grads, bool[] needs, {arguments}) -> Tensor[]",
            lambda grads, needs, *args: list(call_on_xla(function, args, grads, needs)),
            fake_backward,
        ),
    )
    return lambda *args: _Differentiated.apply(ops, args, *_tensors(args))
