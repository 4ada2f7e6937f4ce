"""Readers for `gather`, `take_along_dim` and `scatter`, whose index has an entry for each element.

Where that index is only broadcast along an axis, they move whole rows, as indexing does.
"""

from dataclasses import replace
from typing import Any

import torch

from lora_fused_kernels.library import INDEX_DTYPES
from lora_fused_kernels.routing import ERROR

from ..canonical import MODULO, Cast, Gather, Iota, Lookup, OneHot, Op, Product, Reshape, Value, is_view
from ..sizes import Size
from .basics import einsum
from .indexing import strict_write
from .registry import Call, is_tensor, reads

_TAKE_ALONG_DIM = MODULO if torch.__version__ >= "2.10" else ERROR


def _step(call: Call, op: Op, source: Value, shape: tuple[Size, ...]) -> Value:
    return call.step(op, shape, None if source.dtype == call.result.dtype else source.dtype)


def _reshaped(call: Call, value: Value, shape: tuple[Size, ...]) -> Value:
    return value if shape == value.shape else _step(call, Reshape(value), value, shape)


def _is_copy(value: Value) -> bool:
    if isinstance(value.op, Cast):
        return value.dtype == torch.int64 and value.op.source.dtype in INDEX_DTYPES
    return isinstance(value.op, Reshape) and value.op.source.shape == value.shape


def _unexpanded(call: Call, value: Value) -> Value:
    """With a size of 1 along each axis on which it only repeats."""
    source = value
    while _is_copy(source) and call.may_skip(source):
        source = source.inputs[0]
    if not isinstance(op := source.op, Product) or not is_view(op) or not call.may_skip(source):
        return value
    own = {label for axis in op.operands[0][1] for label in axis}
    axes = tuple(axis if own.intersection(axis) else () for axis in op.result)
    shape = tuple(size if axis else 1 for size, axis in zip(value.shape, axes, strict=True))
    sizes = {label: op.sizes[label] for label in own.union(*axes)}
    return (
        value if shape == value.shape else _step(call, replace(op, result=axes, sizes=sizes), source, shape)
    )


def _picked(call: Call, whole: Value, dim: Any, index: Value, negative: str) -> Op | None:
    shape = call.result.shape
    if type(dim) is not int or not 0 < len(shape) == len(whole.shape) == len(index.shape):
        return None
    dim, table, index = dim % len(shape), _unexpanded(call, whole), _unexpanded(call, index)
    long = [axis for axis, size in enumerate(table.shape) if size != 1 and axis != dim]
    if table.shape[dim] != whole.shape[dim] or any(table.shape[axis] != shape[axis] for axis in long):
        return None
    rows = [axis for axis in long if index.shape[axis] == 1]  # each entry of the index takes them whole
    batch = [axis for axis in long if axis not in rows]  # each entry of these has a table of its own
    indexed = [axis for axis, size in enumerate(shape) if axis == dim or (size != 1 and axis not in rows)]
    if any(index.shape[axis] != shape[axis] for axis in indexed) or (batch and not rows):
        return None
    count = table.shape[dim]
    is_by_token = batch or (rows and set(shape[:dim]) == {1})  # or there is just one token
    if is_by_token and table.contracts:  # as a product, only the chosen entries need computing
        hot = call.step(OneHot(index, negative), (*index.shape, count))
        labels = ["entry" if axis == dim else axis for axis in range(len(shape))]
        return einsum([(table, labels), (hot, [*range(len(shape)), "entry"])], range(len(shape)), True)

    start, stop = 0 if batch else indexed[0], indexed[-1] + 1
    if any(start <= axis < stop for axis in rows):
        return None
    index, axes = _reshaped(call, index, shape[start:stop]), sorted([dim, *batch])
    table = _reshaped(call, table, (*shape[:start], *(table.shape[axis] for axis in axes), *shape[stop:]))
    if not batch:
        return Gather(table, start, index, negative)
    counters = {a: call.step(Iota(), (shape[a], *[1] * (stop - a - 1)), torch.int64) for a in batch}
    return Lookup(table, tuple(counters.get(axis, index) for axis in axes), negative)


@reads("gather")
def _gather(call: Call, input: Value, dim: Any, index: Value) -> Op | None:
    return _picked(call, input, dim, index, ERROR)


@reads("take_along_dim")
def _take_along_dim(call: Call, input: Value, indices: Value, dim: Any = None) -> Op | None:
    return _picked(call, input, dim, indices, _TAKE_ALONG_DIM)


@reads("scatter")
def _scatter(call: Call, input: Value, dim: Any, index: Value, src: Any, *, adds: bool = False) -> Op | None:
    is_whole = is_tensor(src) and src.shape == index.shape and src.shape[1:] == input.shape[1:]
    if not is_whole or len(src.shape) < 2:
        return None
    index = _unexpanded(call, index)
    if index.shape != (src.shape[0], *[1] * (len(src.shape) - 1)):
        return None
    return strict_write(input, dim, _reshaped(call, index, src.shape[:1]), src, adds)


@reads("scatter_reduce")
def _scatter_reduce(call: Call, input: Value, dim: Any, index: Value, src: Value, reduce: str) -> Op | None:
    return _scatter(call, input, dim, index, src, adds=True) if reduce == "sum" else None


@reads("scatter_add")
def _scatter_add(call: Call, input: Value, dim: Any, index: Value, src: Value) -> Op | None:
    return _scatter(call, input, dim, index, src, adds=True)
