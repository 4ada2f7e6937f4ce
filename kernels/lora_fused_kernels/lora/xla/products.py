"""`gather_matmul` and `bank_gradient`, in the form that suits their shapes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ...xla.routing import for_each_token
from ...xla.setup import wants_pallas
from .forms import GATHER, GROUPED, ONE_HOT, Form

# A one-hot product multiplies by every adapter, which is cheap while their ranks add up to no more than this.
_MOST_RANKS_FOR_ONE_HOT = 128
# Rows this long repay a copy of their matrix, and need no sorting.
_LONG_ROW = 16


def choose(tokens: int, rows: int, count: int, outputs: int, inputs: int) -> Form:
    if rows == 1:
        return GATHER
    if wants_pallas():
        from .pallas import PALLAS

        return PALLAS
    if rows <= count or tokens >= rows * _LONG_ROW:
        return GATHER
    return ONE_HOT if count * min(outputs, inputs) <= _MOST_RANKS_FOR_ONE_HOT else GROUPED


def _product(x: Array, bank: Array, slots: Array) -> Array:
    count, outputs, inputs = bank.shape
    is_stray = for_each_token(slots, len(x))[:, None] >= count
    if not x.size or not bank.size:
        return jnp.where(is_stray, jnp.nan, jnp.zeros((len(x), outputs), jnp.float32))
    product = choose(len(x), len(slots), *bank.shape).product
    if outputs > inputs:  # the NaN goes in on the narrow side, which saves a pass over the wide one
        return product(jnp.where(is_stray, jnp.nan, x), bank, jnp.minimum(slots, count - 1))
    return jnp.where(is_stray, jnp.nan, product(x, bank, slots))


def bank_gradient(grad: Array, x: Array, slots: Array, count: int, dtype: Any) -> Array:
    shape, common = (count, grad.shape[1], x.shape[1]), jnp.promote_types(grad.dtype, x.dtype)
    if 0 in (len(x), *shape):
        return jnp.zeros(shape, dtype)
    form = choose(len(x), len(slots), *shape)
    return form.gradient(grad.astype(common), x.astype(common), slots, count).astype(dtype)


# JAX's own derivative would multiply other adapters' NaNs by zero, and has none for a Pallas kernel.
@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def multiply(x: Array, bank: Array, slots: Array, dtype: Any) -> Array:
    """[tokens, out] in float32, from operands rounded to `dtype`."""
    return _product(x.astype(dtype), bank.astype(dtype), slots)


def _multiply_backward(dtype: Any, saved: tuple[Array, ...], grad: Array) -> tuple[Array | None, ...]:
    (x, bank, slots), grad = saved, grad.astype(dtype)
    x_grad = multiply(grad, bank.mT, slots, dtype).astype(x.dtype)
    return x_grad, bank_gradient(grad, x.astype(dtype), slots, len(bank), bank.dtype), None


multiply.defvjp(lambda *args: (multiply(*args), args[:3]), _multiply_backward)


def gather_matmul(
    x: Array, bank: Array, slots: Array, order: Array | None, addend: Array | None, scale: float, offset: int,
    width: int, dtype: Any, out_dtype: Any,
) -> Array:  # fmt: skip
    out = multiply(x, bank, slots, dtype) * scale
    out = jnp.pad(out, ((0, 0), (offset, width - offset - out.shape[1])))
    return (out if addend is None else out + addend).astype(out_dtype)
