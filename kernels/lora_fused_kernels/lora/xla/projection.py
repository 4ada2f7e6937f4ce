"""The adapters' part of a `Projection`. The base stays torch_xla's own matmul, which XLA fuses with it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ...xla.routing import for_each_token, pick
from .products import multiply


def _bank(parts: Sequence[Array]) -> Array:
    """Separate adapters, padded to one rank."""
    shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    return jnp.stack(
        [
            jnp.pad(part, [(0, want - own) for want, own in zip(shape, part.shape, strict=True)])
            for part in parts
        ]
    )


def _gated(low: Array, gate: Array, slots: Array | None) -> Array:
    """A zero in the gate also shuts out a NaN."""
    if gate.ndim == 2:
        gate = for_each_token(gate, len(low))
    else:
        assert slots is not None
        rows = for_each_token(jnp.arange(gate.shape[1]), len(low))
        gate = pick(gate.reshape(-1, gate.shape[2]), for_each_token(slots, len(low)) * gate.shape[1] + rows)
    return jnp.where((gate == 0) & ~jnp.isfinite(low), 0, low) * gate


def _unrouted(x: Array, a: Array, b: Array, scale: float, gate: Any, bias: Any, dtype: Any) -> Array:
    def linear(rows: Array, weight: Array) -> Array:
        return jnp.matmul(rows.astype(dtype), weight.astype(dtype).T, preferred_element_type=jnp.float32)

    low = linear(x, a)
    delta = linear(low if gate is None else _gated(low, gate, None), b)
    return (delta if bias is None else delta + bias) * scale


def _routed(x: Array, adapters: Sequence[tuple[Any, ...]], slots: Array, dtype: Any) -> Array:
    (a, *_), (b, *_), scales, gates, biases = columns = list(zip(*adapters, strict=True))
    by_token, gate = for_each_token(slots, len(x)), gates[0]
    if a.ndim == 2:
        a, b = _bank(columns[0]), _bank(columns[1])
        if given := [each for each in gates if each is not None]:
            ones = jnp.ones((len(given[0]), a.shape[1]))
            gate = _bank([ones if each is None else each for each in gates] + [ones])[:-1]
    low = multiply(x, a, slots, dtype)
    delta = multiply(low if gate is None else _gated(low, gate, slots), b, slots, dtype)
    if any(bias is not None for bias in biases):
        table = jnp.stack([jnp.zeros(b.shape[1]) if bias is None else bias for bias in biases])
        delta += pick(jnp.broadcast_to(table, b.shape[:2]), by_token)
    return delta * (scales[0] if len(set(scales)) == 1 else pick(jnp.array(scales), by_token)[:, None])


def deltas(
    x: Array, a: Sequence[Array], b: Sequence[Array], scales: Sequence[float], gates: Sequence[Array | None],
    b_biases: Sequence[Array | None], slots: Array | None, per_sibling: int, dtype: Any,
) -> list[Array]:  # fmt: skip
    """What each sibling's adapters add, in float32."""
    adapters = list(zip(a, b, scales, gates, b_biases, strict=True))
    siblings = [adapters[first : first + per_sibling] for first in range(0, len(a), per_sibling)]
    if slots is None:
        return [sum(_unrouted(x, *each, dtype) for each in own) for own in siblings]
    return [_routed(x, own, slots, dtype) for own in siblings]
