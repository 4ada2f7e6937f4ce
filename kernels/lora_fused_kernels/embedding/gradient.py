"""A look-up's gradient, and what makes it equal eager's for padding, frequencies and repeated rows."""

from typing import Any

import torch
from torch import Tensor

from ..library import LIBRARY, define_composite, define_opaque, uses_triton
from ..routing import group_rows
from . import reference


def _sum_rows(grad: Tensor, keys: Tensor, divisors: Tensor | None, count: int, dtype: torch.dtype) -> Tensor:
    """[count, width]: row k is the sum of `grad / divisors` over the tokens whose key is k. -1 is no row."""
    out = grad.new_empty((count, grad.shape[1]), dtype=dtype)
    if uses_triton(grad.device):
        from .gpu import gradient as gpu

        gpu.sum_rows(grad, keys, group_rows(keys), divisors, out)
    else:
        reference.sum_rows(grad, keys, divisors, out)
    return out


sum_rows = define_opaque(
    "sum_rows(Tensor grad, Tensor keys, Tensor? divisors, SymInt count, ScalarType dtype) -> Tensor",
    _sum_rows,
    lambda grad, keys, divisors, count, dtype: grad.new_empty((count, grad.shape[1]), dtype=dtype),
    "embedding.xla:sum_rows",
)


def _save_keys(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _second_backward(ctx: Any, table: Tensor) -> tuple[Tensor | None, ...]:
    keys, divisors = ctx.saved_tensors
    rows = table[keys] if divisors is None else table[keys] / divisors.clamp(min=1)[:, None]
    return torch.where(keys[:, None] >= 0, rows, 0), None, None, None, None


torch.library.register_autograd(sum_rows, _second_backward, setup_context=_save_keys, lib=LIBRARY)


def _gradient_divisors(tokens: Tensor, count: int, padding_idx: int, by_frequency: bool) -> Tensor:
    divisors = torch.ones_like(tokens, dtype=torch.int32)
    if by_frequency:
        inside = tokens.clamp(0, count)  # the look-up itself refuses a token out of range
        divisors = divisors.new_zeros(count + 1).index_add(0, inside.flatten(), divisors.flatten())[inside]
    return divisors if padding_idx < 0 else torch.where(tokens == padding_idx, 0, divisors)


gradient_divisors = define_composite(
    "gradient_divisors(Tensor tokens, SymInt count, int padding_idx, bool by_frequency) -> Tensor",
    _gradient_divisors,
)


def last_writers(replaced: Tensor, count: int) -> Tensor:
    """For each entry, the last one that replaces the same row."""
    rows, entries = (
        replaced.long().clamp(0, count - 1),
        torch.arange(replaced.shape[0], device=replaced.device),
    )
    return entries.new_zeros(count).scatter_reduce(0, rows, entries, "amax")[rows]


# When a row is replaced twice, eager gives the overwritten entry the gradient of the one that stays.
share_gradient = define_opaque(
    "share_gradient(Tensor rows, Tensor replaced, SymInt count) -> Tensor",
    lambda rows, replaced, count: rows.clone(memory_format=torch.contiguous_format),
    lambda rows, replaced, count: rows.new_empty(rows.shape),
)


def _save_replaced(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[2]
    ctx.save_for_backward(inputs[1])


def _share(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad[last_writers(ctx.saved_tensors[0], ctx.count)], None, None


torch.library.register_autograd(share_gradient, _share, setup_context=_save_replaced, lib=LIBRARY)
