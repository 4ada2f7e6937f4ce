"""`gather_matmul`: each token times its own adapter's matrix. A lone shrink or expand is one of these."""

from typing import Any

import torch
from torch import Tensor

from ..library import LIBRARY, define_opaque, uses_triton, without_autocast
from . import cpu


def _gather_matmul(
    x: Tensor,
    bank: Tensor,
    slots: Tensor,
    order: Tensor | None,
    addend: Tensor | None,
    scale: float,
    offset: int,
    width: int,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
) -> Tensor:
    """[tokens, width]: `addend` or zeros, plus `scale * bank[slot] @ x` in the columns from `offset` on.

    Tokens fall into `len(slots)` equal rows, and -1 selects nothing. The product is taken in `dtype`.
    """
    out = x.new_empty((x.shape[0], width), dtype=out_dtype)
    if uses_triton(x.device, x.dtype, bank.dtype, dtype, out_dtype):
        from .gpu import gather_matmul as gpu

        gpu.gather_matmul(x, bank, slots, order, addend, out, scale, offset, dtype)
        return out
    if addend is None:
        out.zero_()
    else:
        out.copy_(addend)
    with without_autocast(x.device):
        cpu.gather_matmul(x, bank, slots, out[:, offset : offset + bank.shape[1]], scale, dtype)
    return out


def _bank_gradient(grad: Tensor, x: Tensor, slots: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """[count, out, in]: for each slot, `grad.T @ x` over the slot's tokens."""
    if uses_triton(x.device, grad.dtype, x.dtype, dtype):
        from .gpu import gather_matmul as gpu

        return gpu.bank_gradient(grad, x, slots, count, dtype)
    with without_autocast(x.device):
        return cpu.bank_gradient(grad, x, slots, count, dtype)


gather_matmul = define_opaque(
    "gather_matmul(Tensor x, Tensor bank, Tensor slots, Tensor? order, Tensor? addend, float scale, "
    "SymInt offset, SymInt width, ScalarType dtype, ScalarType out_dtype) -> Tensor",
    _gather_matmul,
    lambda x, *args: x.new_empty((x.shape[0], args[-3]), dtype=args[-1]),
    "lora.xla.products:gather_matmul",
)
bank_gradient = define_opaque(
    "bank_gradient(Tensor grad, Tensor x, Tensor slots, SymInt count, ScalarType dtype) -> Tensor",
    _bank_gradient,
    lambda grad, x, slots, count, dtype: x.new_empty((count, grad.shape[1], x.shape[1]), dtype=dtype),
    "lora.xla.products:bank_gradient",
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, bank, slots, order, _, ctx.scale, ctx.offset, _, ctx.dtype, _ = inputs
    ctx.save_for_backward(x, bank, slots, order)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, bank, slots, order = ctx.saved_tensors
    count, outputs, inputs = bank.shape
    columns = grad[:, ctx.offset : ctx.offset + outputs]
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        grads[0] = gather_matmul(
            columns, bank.mT, slots, order, None, ctx.scale, 0, inputs, ctx.dtype, x.dtype
        )
    if ctx.needs_input_grad[1]:
        wide = torch.promote_types(bank.dtype, torch.float32)
        grads[1] = (bank_gradient(columns, x, slots, count, wide) * ctx.scale).to(bank.dtype)
    if ctx.needs_input_grad[4]:
        grads[4] = grad
    return tuple(grads)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _second_backward(ctx: Any, bank: Tensor) -> tuple[Tensor | None, ...]:
    grad, x, slots = ctx.saved_tensors
    return (
        gather_matmul(x, bank, slots, None, None, 1.0, 0, grad.shape[1], bank.dtype, grad.dtype),
        gather_matmul(grad, bank.mT, slots, None, None, 1.0, 0, x.shape[1], bank.dtype, x.dtype),
        None,
        None,
        None,
    )


torch.library.register_autograd(gather_matmul, _backward, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd(bank_gradient, _second_backward, setup_context=_save_operands, lib=LIBRARY)
