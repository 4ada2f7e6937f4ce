"""The embedding ops as pure JAX functions. Where the others raise on an index, these give NaN."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..xla.routing import for_each_token, pick


def _resolve(
    numbers: Array, slots: Array | None, replaced: Array | None, vocabulary: int, addressed: int
) -> Array:
    """As `reference.resolve`."""
    numbers = numbers.astype(jnp.int32)
    valid = numbers >= 0
    if slots is not None:
        valid &= (numbers < vocabulary) & (slots >= -1) & (slots < addressed // max(vocabulary, 1) - 1)
        numbers += (slots + 1) * vocabulary
    valid &= numbers < addressed
    if replaced is not None and replaced.size:
        valid &= ((replaced >= 0) & (replaced < addressed)).all()
        entry = _last_entries(replaced, addressed).at[numbers].get(mode="clip")
        numbers = jnp.where(entry >= 0, addressed + entry, numbers)
    return jnp.where(valid, numbers, -1)


def _last_entries(replaced: Array, count: int) -> Array:
    """For each of `count` rows, the last entry that replaces it, or -1."""
    return jnp.full(count, -1).at[replaced].max(jnp.arange(len(replaced)), mode="drop")


def lookup(
    tables: Sequence[Array], patches: int, numbers: Array, slots: Array | None, replaced: Array | None,
    divisors: Array | None, dtype: Any,
) -> tuple[Array, Array]:  # fmt: skip
    tables = [lax.collapse(table, 0, -1) if table.ndim > 1 else table[None] for table in tables]
    addressed = sum(map(len, tables[: len(tables) - patches]))
    found = _resolve(numbers, slots, replaced, len(tables[0]), addressed)
    rows, start = jnp.full((len(numbers), tables[0].shape[1]), jnp.nan, dtype), 0
    # XLA fuses the gathers into the choice, so only the result is written.
    for table in tables:
        rows = jnp.where((found >= start)[:, None], pick(table, found - start).astype(dtype), rows)
        start += len(table)
    return rows, found


def sum_rows(grad: Array, keys: Array, divisors: Array | None, count: int, dtype: Any) -> Array:
    rows = grad.astype(jnp.float32)
    if divisors is not None:
        rows /= jnp.maximum(divisors, 1)[:, None]
    return jnp.where((keys >= count).any(), jnp.nan, jax.ops.segment_sum(rows, keys, count)).astype(dtype)


def _linear(x: Array, weight: Array, bias: Array | None, dtype: Any) -> Array:
    out = jnp.matmul(x.astype(dtype), weight.astype(dtype).T, preferred_element_type=jnp.float32)
    return (out if bias is None else out + bias.astype(dtype)).astype(dtype)


def patch_columns(base: Array, x: Array, bias: Array | None, rows: Array, replaced: Array) -> list[Array]:
    """`base` with its `replaced` columns made from `rows`. As in eager, each entry gets their gradient."""
    if not replaced.size:
        return [base]
    count = base.shape[1]
    columns = _linear(x, rows, None if bias is None else pick(bias, replaced), base.dtype)
    is_last = pick(_last_entries(replaced, count), replaced) == jnp.arange(len(replaced))
    kept = jnp.where(is_last, replaced, count + jnp.arange(len(replaced)))
    out = base.at[:, kept].set(columns, mode="drop", unique_indices=True)
    overwritten = jnp.where(is_last, 0, _linear(lax.stop_gradient(x), rows, None, base.dtype))
    out = out.at[:, replaced].add(_only_its_gradient(overwritten), mode="drop")
    return [jnp.where((replaced >= count).any(), jnp.nan, out)]


@jax.custom_jvp
def _only_its_gradient(value: Array) -> Array:
    return jnp.zeros_like(value)


_only_its_gradient.defjvps(lambda tangent, *_: tangent)


def routed_linear(
    x: Array, weights: Sequence[Array], biases: Sequence[Array], slots: Array, dtype: Any
) -> Array:
    by_token = for_each_token(slots, len(x))[:, None]

    def with_head(slot: int, out: Array) -> Array:
        return jnp.where(
            by_token == slot, _linear(x, weights[slot], biases[slot] if biases else None, dtype), out
        )

    out = jnp.zeros((len(x), len(weights[0])), dtype)
    for slot in range(len(weights)):
        out = lax.cond((slots == slot).any(), functools.partial(with_head, slot), lambda out: out, out)
    return out
