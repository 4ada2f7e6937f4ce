"""Tokens sorted by adapter into tiles that each have one adapter. All shapes are the same for any mix."""

import jax.numpy as jnp
from jax import Array

from ...xla.routing import pick


class Tiles:
    """The first `used` tiles hold tokens. The others repeat the last slot, so they fetch nothing new."""

    def __init__(self, by_token: Array, count: int, length: int) -> None:
        tokens = len(by_token)
        most = (tokens + min(count, tokens) * (length - 1)) // length
        keys = jnp.where((by_token >= 0) & (by_token < count), by_token, count)
        self.sizes = jnp.zeros(count, jnp.int32).at[keys].add(1, mode="drop")
        padded = -(-self.sizes // length) * length
        ends, gaps = jnp.cumsum(padded), padded - self.sizes
        ordered, order = jnp.sort(keys), jnp.argsort(keys, stable=True)
        positions = jnp.arange(tokens) + pick(jnp.cumsum(gaps) - gaps, ordered)
        positions = jnp.where(ordered < count, positions, most * length)

        self.used = ends[-1] // length
        starts = jnp.minimum(jnp.arange(most), self.used - 1) * length
        self.slots = jnp.searchsorted(ends, starts, side="right", method="compare_all").astype(jnp.int32)
        self._tokens = jnp.full(most * length, tokens).at[positions].set(order, mode="drop")
        self._positions = jnp.zeros(tokens, jnp.int32).at[order].set(positions, unique_indices=True)

    def group(self, by_token: Array) -> Array:
        return pick(by_token, self._tokens)

    def ungroup(self, by_place: Array) -> Array:
        return pick(by_place, self._positions)
