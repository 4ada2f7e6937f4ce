"""Output layers whose weight is overridden: in a few rows, or as a whole for each row of the batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import LIBRARY, define_composite, define_opaque, uses_triton, without_autocast
from ..lora.reference import for_each_token
from ..routing import group_rows, worth_grouping
from ..xla.ops import define_in_jax
from . import reference
from .gradient import last_writers

_patch_columns = define_in_jax(
    "xla_patch_columns",
    "Tensor base, Tensor x, Tensor? bias, Tensor rows, Tensor replaced",
    "embedding.xla:patch_columns",
    lambda base, *args: [base.new_empty(base.shape)],
)


def _patched_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, replaced: Tensor, distinct: bool
) -> Tensor:
    """`linear(x, weight.index_copy(0, replaced, rows), bias)`, with no copy of the weight.

    `replaced` is in range. Unless it is known to be `distinct`, the last entry for a row counts.
    """
    with without_autocast(x.device):
        if x.device.type == "xla":
            return _patch_columns(F.linear(x, weight, bias), x, bias, rows, replaced)[0]
        replaced = replaced.long()
        columns = F.linear(x, rows, None if bias is None else bias[replaced])
        if not distinct:
            last = last_writers(replaced, weight.shape[0])
            is_last = last == torch.arange(last.shape[0], device=last.device)
            columns = torch.where(is_last, columns, columns.detach()[:, last])
        return F.linear(x, weight, bias).index_copy(1, replaced, columns)


patched_linear = define_composite(
    "patched_linear(Tensor x, Tensor weight, Tensor? bias, Tensor rows, Tensor replaced, bool distinct) "
    "-> Tensor",
    _patched_linear,
)


def _routed_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], slots: Tensor, dtype: torch.dtype
) -> Tensor:
    """`linear(x, weights[slot], biases[slot])` in `dtype`. A weight that no row uses is not read.

    Tokens fall into `len(slots)` equal rows. The weights are alike in shape, strides and dtype.
    """
    out = x.new_empty((x.shape[0], weights[0].shape[0]), dtype=dtype)
    if not out.numel():
        return out
    if uses_triton(x.device, x.dtype, weights[0].dtype, dtype):
        from .gpu import heads as gpu

        order = group_rows(slots) if worth_grouping(len(slots), len(x) // len(slots)) else None
        gpu.routed_linear(x, weights, biases, slots, order, out)
    else:
        with without_autocast(x.device):
            reference.routed_linear(x, weights, biases, slots, out)
    return out


routed_linear = define_opaque(
    "routed_linear(Tensor x, Tensor[] weights, Tensor[] biases, Tensor slots, ScalarType dtype) -> Tensor",
    _routed_linear,
    lambda x, weights, biases, slots, dtype: x.new_empty((x.shape[0], weights[0].shape[0]), dtype=dtype),
    "embedding.xla:routed_linear",
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _, slots, _ = inputs
    ctx.save_for_backward(x, slots, *weights)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, slots, *weights = ctx.saved_tensors
    needs_x, needs_weights, needs_biases = ctx.needs_input_grad[:3]
    by_token = for_each_token(slots, x.shape[0])[:, None]

    def own(rows: Tensor, slot: int) -> Tensor:
        return torch.where(by_token == slot, rows, 0).to(grad.dtype)

    return (
        routed_linear(grad, [weight.t() for weight in weights], [], slots, grad.dtype) if needs_x else None,
        [own(grad, slot).t() @ own(x, slot) if needs else None for slot, needs in enumerate(needs_weights)],
        [own(grad, slot).sum(0) if needs else None for slot, needs in enumerate(needs_biases)],
        None,
        None,
    )


torch.library.register_autograd(routed_linear, _backward, setup_context=_save, lib=LIBRARY)
