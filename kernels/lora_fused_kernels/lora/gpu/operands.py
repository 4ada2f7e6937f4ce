"""Several siblings' tensors as kernel arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...gpu.hardware import table


def strides_of(tensors: Sequence[Tensor], axes: int = 3) -> tuple[tuple[int, ...], ...]:
    """For each of the last `axes` axes, every tensor's stride; 0 where a tensor lacks the axis."""
    return tuple(zip(*((0,) * (axes - t.dim()) + t.stride() for t in tensors), strict=True))


def constant_strides_of(tensors: Sequence[Tensor], axes: int = 3) -> tuple[Any, ...] | None:
    return tuple(map(table, strides_of(tensors, axes))) or None


def filled(tensors: Sequence[Tensor | None], dense: bool = False) -> tuple[Tensor, ...] | None:
    """Pointers of one type: an absent tensor borrows a neighbour's, which is never read."""
    for spare in tensors:
        if spare is not None:
            present = [spare if t is None else t for t in tensors]
            return tuple([t.contiguous() for t in present] if dense else present)
    return None


def flags_of(tensors: Sequence[Tensor | None]) -> tuple[Any, ...] | None:
    present = tuple(int(t is not None) for t in tensors)
    return table(present) if any(present) else None
