"""A merge as a pure JAX function. Where the others raise on an owner or an `indptr`, this gives NaN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..xla.routing import pick
from .problem import Merge

_LARGEST = jnp.finfo(jnp.float32).max


def _owners(m: Any, states: int) -> tuple[Array, Array]:
    """Each state's segment, or -1 outside them all; and whether the indices are malformed."""
    if m.indptr is None:
        return m.owners, ((m.owners < 0) | (m.owners >= m.segments)).any()
    owners = jnp.searchsorted(m.indptr, jnp.arange(states), side="right") - 1
    malformed = (m.indptr[0] < 0) | (m.indptr[-1] > states) | (jnp.diff(m.indptr) < 0).any()
    return jnp.where(owners < m.segments, owners, -1), malformed


def merge(*args: Any) -> tuple[Array, Array]:
    """All states lie on a first axis here. XLA fuses away the stack of separate ones."""
    m: Any = Merge(*args)
    values, maxima, sums = (
        (each[0] if m.is_stacked else jnp.stack(each)).astype(jnp.float32) if each else None
        for each in (m.values, m.maxima, m.sums)
    )
    malformed: Any = False
    assert maxima is not None
    if m.drops_infinite:
        maxima = jnp.where(maxima == jnp.inf, -jnp.inf, maxima)
    if m.is_ragged:
        owners, malformed = _owners(m, len(maxima))
        maxima = jnp.where(lax.expand_dims(owners < 0, range(1, maxima.ndim)), -jnp.inf, maxima)
        largest = functools.partial(jax.ops.segment_max, segment_ids=owners, num_segments=m.segments)
        total_of = functools.partial(jax.ops.segment_sum, segment_ids=owners, num_segments=m.segments)
    else:
        largest = functools.partial(jnp.max, axis=0, initial=-jnp.inf)
        total_of = functools.partial(jnp.sum, axis=0)

    def by_state(by_row: Array) -> Array:
        return pick(by_row, owners) if m.is_ragged else by_row

    top = largest(lax.stop_gradient(maxima)) if m.shift is None else m.shift.astype(jnp.float32)
    # Finite bounds keep inf - inf out: +inf then weighs everything.
    empty, below = maxima == -jnp.inf, jnp.minimum(maxima, _LARGEST) - by_state(top.clip(-_LARGEST, _LARGEST))
    weights = jnp.where(empty, 0, jnp.exp(jnp.where(empty, 0, below) * m.rate))
    shares = weights if sums is None else weights * jnp.where(empty, 0, sums)
    total = total_of(shares)
    divisor = jnp.where(total == 0, 1, total)
    factors = (shares if m.weighs else weights) * (by_state(1 / divisor) if m.normalises else 1)
    v = total_of(jnp.where(empty[..., None], 0, values) * factors[..., None])
    s = total if m.shift is not None else jnp.where(total == 0, -jnp.inf, top + jnp.log(divisor) / m.rate)
    return jnp.where(malformed, jnp.nan, v).astype(m.dtype), jnp.where(malformed, jnp.nan, s)
