"""Slots in JAX. XLA cannot raise, so an index out of range becomes the slot `count`, which gives NaN."""

import jax.numpy as jnp
from jax import Array

from ..routing import WRAP, lowest_index


def route(ids: Array, keep: Array | None, count: int, negative: str, what: str = "") -> Array:
    ids, lowest = ids.astype(jnp.int32), lowest_index(count, negative)
    slots = jnp.where(ids < 0, ids + count, ids) if negative == WRAP else ids
    used = (slots >= 0) & (slots < count)
    slots = jnp.where(used if keep is None else used & keep, slots, -1)
    return slots if lowest is None else jnp.where((ids < lowest) | (ids >= count), count, slots)


def group_rows(slots: Array) -> Array:
    return jnp.argsort(slots, stable=True)


def for_each_token(by_row: Array, tokens: int) -> Array:
    return jnp.repeat(by_row, tokens // max(len(by_row), 1), axis=0)


def pick(table: Array, index: Array) -> Array:
    """`table[index]`, with zeros for an index outside the table on either side."""
    if not len(table):
        return jnp.zeros((*index.shape, *table.shape[1:]), table.dtype)
    return table.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
