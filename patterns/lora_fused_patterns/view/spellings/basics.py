"""Readers for views, casts, element-wise arithmetic and constants."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from lora_fused_kernels.library import INDEX_DTYPES
from lora_fused_kernels.lora.table import Format

from ..canonical import (
    Add,
    AddAdapters,
    Cast,
    Dropout,
    Equals,
    Function,
    Integers,
    Iota,
    LocalAxes,
    Op,
    Product,
    Reshape,
    Value,
    Where,
    Zeros,
)
from ..sizes import Size, quotient
from .registry import Call, all_ints, is_number, is_tensor, reads


def einsum(
    terms: Sequence[tuple[Value, Sequence[Hashable]]],
    result: Sequence[Hashable],
    contracts: bool = False,
    scale: float = 1.0,
) -> Product | None:
    """A product with one label for each axis. Axes of size 1 broadcast."""
    sizes: dict[Hashable, Size] = {}
    labelled: list[tuple[Value, LocalAxes]] = []
    for value, labels in terms:
        if len(labels) != len(value.shape) or len(set(labels)) != len(labels):
            return None
        axes = list(zip(labels, value.shape, strict=True))
        sizes.update((label, size) for label, size in axes if size != 1)
        labelled.append((value, tuple((label,) if size != 1 else () for label, size in axes)))
    result_axes = tuple((label,) if label in sizes else () for label in result)
    return Product(tuple(labelled), result_axes, sizes, contracts, scale)


def trailing(rank: int) -> list[Hashable]:
    """Labels that line up under broadcasting."""
    return list(range(-rank, 0))


# Views and casts


@reads("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel")
@reads("squeeze", "unsqueeze", "contiguous", "clone", "alias")
def _reshape(call: Call, input: Value, *args: Any, **kwargs: Any) -> Op | None:
    return Reshape(input) if input.dtype == call.result.dtype else None  # view(dtype) reinterprets bits


@reads("dropout")
def _dropout(call: Call, input: Value, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Op | None:
    if training is False or (is_number(p) and p == 0):
        return Reshape(input)
    return Dropout(input, p) if training is True and is_number(p) and p < 1 else None


@reads("to", "_to_copy", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool")
def _cast(call: Call, input: Value, *args: Any, **kwargs: Any) -> Op | None:
    if not is_tensor(input):
        return None
    if isinstance(input.op, Integers) and call.result.dtype == torch.int64:
        return input.op  # a constant is made again on whichever device needs it
    if input.device != call.result.device:
        return None
    return Reshape(input) if input.dtype == call.result.dtype else Cast(input)


@reads("permute")
def permute(call: Call, input: Value, *axes: Any, dims: Any = None) -> Op | None:
    order = dims or (axes[0] if axes and isinstance(axes[0], Sequence) else axes)
    rank = len(input.shape)
    return einsum([(input, range(rank))], [axis % rank for axis in order]) if all_ints(order) else None


@reads("transpose", "swapaxes", "swapdims")
def _transpose(call: Call, input: Value, dim0: Any, dim1: Any) -> Op | None:
    order = list(range(len(input.shape)))
    if not order or not all_ints((dim0, dim1)):
        return None
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(call, input, order)


@reads("movedim", "moveaxis")
def _movedim(call: Call, input: Value, source: Any, destination: Any) -> Op | None:
    order = list(range(len(input.shape)))
    if not order or not all_ints((source, destination)):
        return None
    order.insert(destination % len(input.shape), order.pop(source))
    return permute(call, input, order)


# torch 2.14 traces `.T` and `.mT` as these ATen operators, and earlier releases as `getattr`.
@reads("t", "numpy_T")
def _reverse_axes(call: Call, input: Value) -> Op | None:
    return permute(call, input, range(len(input.shape))[::-1])


@reads("mT")
def _transpose_matrices(call: Call, input: Value) -> Op | None:
    return _transpose(call, input, -1, -2)


@reads("getattr")
def _attribute(call: Call, input: Any, name: str) -> Op | None:
    if name == "mT":
        return _transpose_matrices(call, input)
    return _reverse_axes(call, input) if name == "T" else None


@reads("expand", "expand_as", "broadcast_to")
def _expand(call: Call, input: Value, *args: Any, **kwargs: Any) -> Op | None:
    labels, shape = trailing(len(call.result.shape)), call.result.shape
    source = tuple(
        (a,) if n != 1 else () for a, n in zip(trailing(len(input.shape)), input.shape, strict=True)
    )
    return Product(((input, source),), tuple((a,) for a in labels), dict(zip(labels, shape, strict=True)))


@reads("repeat", "tile")
def _tile(call: Call, input: Value, *args: Any, **kwargs: Any) -> Op | None:
    pairs = zip(input.shape[::-1], call.result.shape[::-1], strict=False)
    return _expand(call, input) if all(size in (1, result) for size, result in pairs) else None


@reads("repeat_interleave")
def _repeat(
    call: Call, input: Value, repeats: Any = None, dim: Any = None, *, output_size: Any = None
) -> Op | None:
    rank = len(input.shape)
    if repeats is None or is_tensor(repeats) or not rank or not (type(dim) is int or rank == 1):
        return None
    axis = (dim or 0) % rank
    if (count := quotient(call.result.shape[axis], input.shape[axis])) is None:
        return None
    source = tuple((a,) for a in range(rank))
    result = tuple((a, "repeat") if a == axis else (a,) for a in range(rank))
    return Product(((input, source),), result, {**dict(enumerate(input.shape)), "repeat": count})


# Element-wise arithmetic


@reads("mul", "multiply")
def multiply(call: Call, input: Any, other: Any) -> Op | None:
    if not call.result.dtype.is_floating_point:
        return None
    scale, terms = 1.0, []
    for item in (input, other):
        if isinstance(item, Value):
            terms.append((item, trailing(len(item.shape))))
        elif is_number(item):
            scale *= item
        else:
            return None
    if len(terms) == 1 and terms[0][0].dtype != call.result.dtype:
        terms = [(call.step(Cast(terms[0][0])), terms[0][1])]
    return einsum(terms, trailing(len(call.result.shape)), scale=scale)


@reads("div", "divide", "truediv", "true_divide")
def _divide(call: Call, input: Any, other: Any, *, rounding_mode: Any = None) -> Op | None:
    if rounding_mode is not None:
        return _floor_divide(call, input, other)
    if is_tensor(other) and (is_tensor(input) or is_number(input)):
        return Function("divide", (input, other))
    return multiply(call, input, 1 / other) if is_number(other) and other != 0 else None


@reads("neg")
def _negate(call: Call, input: Value) -> Op | None:
    return multiply(call, input, -1)


@reads("add")
def add(call: Call, input: Any, other: Any, *, alpha: Any = 1) -> Op | None:
    if not is_number(alpha) or not call.result.dtype.is_floating_point:
        return None
    if is_tensor(input) and is_tensor(other):
        return Add(input, other, alpha)
    if is_number(input) and is_tensor(other):
        # Python's sum() starts from 0.
        return Function("offset", (other, alpha, input)) if input else multiply(call, other, alpha)
    return Function("offset", (input, 1, alpha * other)) if is_tensor(input) and is_number(other) else None


@reads("sub", "subtract")
def _subtract(call: Call, input: Any, other: Any, *, alpha: Any = 1) -> Op | None:
    return add(call, input, other, alpha=-alpha) if is_number(alpha) else None


@reads("where")
def where(call: Call, condition: Value, input: Any, other: Any) -> Op | None:
    sides: list[Value | None] = []
    for side in (input, other):
        if (is_number(side) and side == 0) or (is_tensor(side) and isinstance(side.op, Zeros)):
            sides.append(None)
        elif is_tensor(side):
            sides.append(side)
        else:
            return None
    return Where(condition, *sides) if condition.dtype == torch.bool and any(sides) else None


@reads("Tensor.where")
def _where_method(call: Call, input: Value, condition: Value, other: Any) -> Op | None:
    return where(call, condition, input, other)


@reads("masked_fill")
def _masked_fill(call: Call, input: Value, mask: Value, value: Any) -> Op | None:
    return where(call, mask, value, input)


@reads("eq")
def _equals(call: Call, input: Any, other: Any) -> Op | None:
    left, right = (input, other) if is_tensor(input) else (other, input)
    if not is_tensor(left) or left.dtype not in INDEX_DTYPES:
        return None
    if (type(right) is int and abs(right) < 2**31) or (is_tensor(right) and right.dtype in INDEX_DTYPES):
        return Equals(left, right)
    return None


# Constants


@reads("zeros", "zeros_like", "new_zeros")
def _zeros(call: Call, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Op | None:
    return None if requires_grad else Zeros()


@reads("tensor", "as_tensor")
def _literal(call: Call, data: Any, **kwargs: Any) -> Op | None:
    if is_number(data) and data == 0:
        return _zeros(call, **kwargs)
    listed = isinstance(data, Sequence) and all_ints(data) and call.result.dtype in INDEX_DTYPES
    return Integers(tuple(data)) if listed else None


@reads("arange")
def _arange(call: Call, *bounds: Any, dtype: Any = None, device: Any = None) -> Op | None:
    from_zero = len(bounds) == 1 or (len(bounds) == 2 and bounds[0] == 0)
    return Iota() if from_zero and call.result.dtype in INDEX_DTYPES else None


@reads("floordiv", "floor_divide")
def _floor_divide(call: Call, input: Any, other: Any) -> Op | None:
    counts = is_tensor(input) and isinstance(input.op, Iota) and type(other) is int and other > 0
    return Iota(input.op.run * other) if counts else None


@reads("lora_fused.add_adapters")
def _add_adapters(
    call: Call, total: Value, x: Value, table: Value, slots: Value, weights: Value | None, dtype: torch.dtype,
    *format: Any,
) -> Op | None:  # fmt: skip
    return AddAdapters(total, x, table, slots, weights, dtype, Format(*format))
