"""Three ways to multiply each token by its own adapter's matrix, and to sum each adapter's gradient.

In each, `slots` has an entry for each of some equal rows of tokens, and one outside the bank gives zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ...xla.routing import for_each_token
from .tiles import Tiles


class Form(NamedTuple):
    product: Callable[[Array, Array, Array], Array]  # (x, bank, slots) -> [tokens, out], in float32
    gradient: Callable[[Array, Array, Array, int], Array]  # (grad, x, slots, count) -> [count, out, in]


def _contract(labels: str, left: Array, right: Array) -> Array:
    return jnp.einsum(labels, left, right, preferred_element_type=jnp.float32)


def _by_row(by_token: Array, rows: int) -> Array:
    return by_token.reshape(rows, -1, by_token.shape[1])


def _gathered_product(x: Array, bank: Array, slots: Array) -> Array:
    out = _contract("rti,roi->rto", _by_row(x, len(slots)), bank.at[slots].get(mode="clip"))
    return jnp.where(((slots >= 0) & (slots < len(bank)))[:, None, None], out, 0).reshape(len(x), -1)


def _gathered_gradient(grad: Array, x: Array, slots: Array, count: int) -> Array:
    by_row = _contract("rto,rti->roi", _by_row(grad, len(slots)), _by_row(x, len(slots)))
    return jax.ops.segment_sum(by_row, slots, count)


def _one_hot(slots: Array, tokens: int, count: int) -> Array:
    return for_each_token(slots, tokens)[:, None] == jnp.arange(count)


def _spread(narrow: Array, own: Array) -> Array:
    """[tokens, count, width], with zeros under the other adapters."""
    return jnp.where(own[:, :, None], narrow[:, None], 0)


# A product with those zeros would carry a NaN in the other operand to every adapter's rows.
def _one_hot_product(x: Array, bank: Array, slots: Array) -> Array:
    count, outputs, inputs = bank.shape
    own = _one_hot(slots, len(x), count)
    if outputs <= inputs:
        return jnp.where(own[:, :, None], _contract("ti,loi->tlo", x, bank), 0).sum(1)
    # Laid out before the branch, where XLA fuses it with the steps that made x.
    spread, stacked = _spread(x, own).reshape(len(x), -1), bank.mT.reshape(-1, outputs)
    return jax.lax.cond(
        jnp.isfinite(bank.sum(dtype=jnp.float32)),
        lambda: _contract("ti,io->to", spread, stacked),
        lambda: _grouped_product(x, bank, slots),
    )


def _one_hot_gradient(grad: Array, x: Array, slots: Array, count: int) -> Array:
    if grad.shape[1] > x.shape[1]:
        return _one_hot_gradient(x, grad, slots, count).mT
    return jax.lax.cond(
        jnp.isfinite(x.sum(dtype=jnp.float32)),
        lambda: _contract("tlo,ti->loi", _spread(grad, _one_hot(slots, len(x), count)), x),
        lambda: _grouped_gradient(grad, x, slots, count),
    )


def _tiles(slots: Array, tokens: int, count: int) -> Tiles:
    """Each tile copies a matrix, and each adapter pads one tile. This length balances the two."""
    return Tiles(
        for_each_token(slots, tokens), count, max(4, min(128, 1 << (tokens // count).bit_length() >> 1))
    )


def _grouped_product(x: Array, bank: Array, slots: Array) -> Array:
    tiles = _tiles(slots, len(x), len(bank))
    return tiles.ungroup(_gathered_product(tiles.group(x), bank, tiles.slots))


def _grouped_gradient(grad: Array, x: Array, slots: Array, count: int) -> Array:
    tiles = _tiles(slots, len(x), count)
    return _gathered_gradient(tiles.group(grad), tiles.group(x), tiles.slots, count)


GATHER = Form(_gathered_product, _gathered_gradient)
ONE_HOT = Form(_one_hot_product, _one_hot_gradient)
GROUPED = Form(_grouped_product, _grouped_gradient)
