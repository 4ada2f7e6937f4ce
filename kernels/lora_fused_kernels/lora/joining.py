"""A sibling's separate adapters as one matrix or one bank, in plain PyTorch, so that gradients find them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .problem import Projection


def joined(p: Projection) -> Projection:
    """Adapters that all rows use lie side by side along the rank. Those that rows choose become a bank."""
    if p.banked or (p.slots is None and p.per_sibling == 1):
        return p
    siblings = [p.entries(sibling) for sibling in range(p.siblings)]
    # Unlike scales go into the gates.
    are_alike = all(len({p.scales[entry] for entry in own}) == 1 for own in siblings)
    gates = [gate for gate in p.gates if gate is not None]

    def gate_of(entry: int) -> Tensor:
        gate, shape = p.gates[entry], (gates[0].shape[0] if gates else 1, len(p.a[entry]))
        gate = p.x.new_ones(shape, dtype=torch.float32) if gate is None else gate
        return gate if are_alike else gate * p.scales[entry]

    def join(matrix: Callable[[int], Tensor], rank_axis: int) -> list[Tensor]:
        parts = [list(map(matrix, own)) for own in siblings]
        return [torch.cat(own, rank_axis) if p.slots is None else _bank(own, rank_axis) for own in parts]

    return p._replace(
        a=join(p.a.__getitem__, 0),
        b=join(p.b.__getitem__, 1),
        scales=[p.scales[own.start] if are_alike else 1.0 for own in siblings],
        gates=join(gate_of, 1) if gates or not are_alike else [None] * p.siblings,
        b_biases=[None] * p.siblings,
        dropouts=p.dropouts[:: p.per_sibling],
    )


def _bank(matrices: list[Tensor], rank_axis: int) -> Tensor:
    if len(matrices) == 1:
        return matrices[0][None]
    rank = max(each.shape[rank_axis] for each in matrices)
    before = (0, 0) * (1 - rank_axis)
    return torch.stack([F.pad(each, (*before, 0, rank - each.shape[rank_axis])) for each in matrices])


def layer_of(p: Projection, layer: int) -> Projection:
    """With only that one of each sibling's adapters."""
    names = ("a", "b", "scales", "gates", "b_biases", "dropouts")
    return p._replace(**{name: getattr(p, name)[layer :: p.per_sibling] for name in names})
