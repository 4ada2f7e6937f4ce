"""Arithmetic on sizes that may be symbolic. None of it adds a guard."""

import math
from typing import Any

import torch

from ..torch_internals import symbolic

Size = Any  # an int or a sympy expression


def shape_of(tensor: torch.Tensor) -> tuple[Size, ...]:
    return tuple([size if type(size) is int else symbolic(size) for size in tensor.shape])


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is known to be whole."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    ratio = size / divisor
    if not ratio.is_integer:
        return None
    return int(ratio) if ratio.is_number else ratio


def _typical(size: Size) -> int:
    # Dynamo specialises 0 and 1, so strides compare alike for any larger value of a symbol.
    return size if isinstance(size, int) else int(size.subs(dict.fromkeys(size.free_symbols, 720)))


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes longer than 1, outermost first; None if the tensor has gaps or overlaps."""
    shape = [_typical(size) for size in shape_of(tensor)]
    strides = [_typical(symbolic(stride)) for stride in tensor.stride()]
    order = sorted((axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -strides[axis])
    dense = all(strides[axis] == math.prod(shape[a] for a in order[i + 1 :]) for i, axis in enumerate(order))
    return order if dense else None
