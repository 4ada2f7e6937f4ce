"""Sharding rules for a projection of DTensors: each rank runs the fused op on its own shards."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .problem import Projection

_WHOLE = Replicate()


class _Rule(NamedTuple):
    """For one axis of the mesh. An operand that is whole there gets a partial gradient, unless all are."""

    x: Placement
    weight: Placement
    a: Placement
    b: Placement
    out: Placement


_BY_COLUMN = _Rule(_WHOLE, Shard(0), _WHOLE, Shard(0), Shard(1))
_BY_ROW = _Rule(Shard(1), Shard(1), Shard(1), _WHOLE, Partial())
_BY_TOKEN = _Rule(Shard(0), _WHOLE, _WHOLE, _WHOLE, Shard(0))
_REPLICATED = _Rule(_WHOLE, _WHOLE, _WHOLE, _WHOLE, _WHOLE)


def has_rule(p: Projection) -> bool:
    """Otherwise DTensor shards the decomposition op by op, and draws dropout's masks in its own way."""
    extras = any(each is not None for each in (p.slots, *p.gates, *p.b_biases))
    return not extras and not any(p.dropouts)


def _rule(p: Projection, sibling: int, axis: int) -> _Rule:
    """It follows the largest operand, so that only smaller ones may have to move."""
    first = p.entries(sibling).start
    x, a, b, *weight = (t.placements[axis] for t in (p.x, p.a[first], p.b[first], *p.weights[sibling:][:1]))  # type: ignore[attr-defined]
    if weight[0].is_shard(0) if weight else b.is_shard(0):
        return _BY_COLUMN
    if weight[0].is_shard(1) if weight else a.is_shard(1):
        return _BY_ROW
    return _BY_TOKEN if x.is_shard(0) else _REPLICATED


def project(p: Projection, locally: Callable[[Projection], list[Tensor]]) -> list[Tensor]:
    assert isinstance(p.x, DTensor)
    axes, groups = range(p.x.device_mesh.ndim), dict[tuple[_Rule, ...], list[int]]()
    for sibling in range(p.siblings):
        groups.setdefault(tuple(_rule(p, sibling, axis) for axis in axes), []).append(sibling)
    outs: dict[int, Tensor] = {}
    for rules, siblings in groups.items():
        outs.update(zip(siblings, _project_alike(p, rules, siblings, locally), strict=True))
    return [outs[sibling] for sibling in range(p.siblings)]


def _project_alike(
    p: Projection, rules: Sequence[_Rule], siblings: list[int], locally: Callable[[Projection], list[Tensor]]
) -> list[Tensor]:
    assert isinstance(p.x, DTensor)
    entries = [entry for sibling in siblings for entry in p.entries(sibling)]

    def shard(tensor: Tensor, role: str) -> Tensor:
        assert isinstance(tensor, DTensor)
        wanted = [getattr(rule, role) for rule in rules]
        grads = [
            Partial() if own == _WHOLE and rule != _REPLICATED else own
            for own, rule in zip(wanted, rules, strict=True)
        ]
        return tensor.redistribute(placements=wanted).to_local(grad_placements=grads)

    weights = [shard(p.weights[sibling], "weight") for sibling in siblings if p.weights]
    a, b = ([shard(getattr(p, role)[entry], role) for entry in entries] for role in ("a", "b"))
    local = Projection.of(
        x=shard(p.x, "x"),
        weights=weights,
        biases=[None] * len(siblings),
        a=a,
        b=b,
        scales=[p.scales[entry] for entry in entries],
        adapter_dtype=p.adapter_dtype,
        out_dtype=p.out_dtype,
    )
    outs = []
    for sibling, own in zip(siblings, locally(local), strict=True):
        shape = Size((p.x.shape[0], p.widths[sibling]))
        out: Tensor = DTensor.from_local(
            own, p.x.device_mesh, [rule.out for rule in rules], shape=shape, stride=(shape[1], 1)
        )
        # These count once, however many ranks hold a part of the sum.
        for extra in (p.biases[sibling], *p.addends[sibling:][:1]):
            out = out if extra is None else (out + extra).to(p.out_dtype)
        outs.append(out)
    return outs
