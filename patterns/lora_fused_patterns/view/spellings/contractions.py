"""Readers for everything that multiplies and sums. All of them give a `Product`."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ..canonical import Add, Op, Product, Reshape, Value
from ..sizes import Size, quotient
from .basics import einsum, trailing
from .registry import Call, all_ints, is_number, is_tensor, reads


@reads("matmul", "mm", "bmm", "mv", "linalg_matmul")
def _matmul(call: Call, input: Value, other: Value) -> Product | None:
    left_rank, right_rank = len(input.shape), len(other.shape)
    rows, columns = ["m"] * (left_rank > 1), ["n"] * (right_rank > 1)
    left = [*trailing(left_rank - 2), *rows, "k"]
    right = [*trailing(right_rank - 2), "k", *columns]
    batch = trailing(max(left_rank, right_rank) - 2)
    return einsum([(input, left), (other, right)], [*batch, *rows, *columns], contracts=True)


@reads("addmm", "baddbmm")
def _addmm(call: Call, input: Value, mat1: Value, mat2: Value, *, beta: Any = 1, alpha: Any = 1) -> Op | None:
    product = _matmul(call, mat1, mat2)
    if product is None or beta != 1 or not is_number(alpha):
        return None
    return Add(input, call.step(replace(product, scale=alpha)))


@reads("linear")
def _linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Op | None:
    batch = trailing(len(input.shape) - 1)
    product = einsum([(input, [*batch, "k"]), (weight, ["n", "k"])], [*batch, "n"], contracts=True)
    return product if product is None or bias is None else Add(call.step(product), bias)


def _labels(term: str, rank: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *trailing(rank - len(before) - len(after) if dots else 0), *after]


@reads("einsum")
def _einsum(call: Call, equation: Any, *values: Any) -> Op | None:
    if len(values) == 1 and isinstance(values[0], Sequence):
        values = tuple(values[0])
    if not isinstance(equation, str) or not all(map(is_tensor, values)):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        letters = Counter(letter for letter in inputs if letter.isalpha())
        output = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    terms = [(v, _labels(term, len(v.shape))) for v, term in zip(values, inputs.split(","), strict=True)]
    result = _labels(output, len(call.result.shape))
    return einsum(terms, result, contracts=any(a not in result for _, labels in terms for a in labels))


@reads("tensordot")
def _tensordot(call: Call, a: Value, b: Value, dims: Any = 2) -> Op | None:
    if type(dims) is int:
        dims = (range(-dims, 0), range(dims))
    if not isinstance(dims, Sequence) or not all(isinstance(d, Sequence) and all_ints(d) for d in dims):
        return None
    left: list[Hashable] = [("a", axis) for axis in range(len(a.shape))]
    right: list[Hashable] = [("b", axis) for axis in range(len(b.shape))]
    for summed, (i, j) in enumerate(zip(*dims, strict=True)):
        left[i] = right[j] = summed
    return einsum([(a, left), (b, right)], [x for x in left + right if isinstance(x, tuple)], contracts=True)


@reads("sum")
def _sum(call: Call, input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Op | None:
    dims = dim if isinstance(dim, Sequence) else [dim]
    if not is_tensor(input) or not input.shape or not dims or not all_ints(dims):
        return None
    if not input.dtype.is_floating_point or not call.result.dtype.is_floating_point:
        return None
    rank = len(input.shape)
    summed = {axis % rank for axis in dims}
    result = [None if axis in summed else axis for axis in range(rank) if keepdim or axis not in summed]
    return einsum([(input, range(rank))], result, contracts=True)


@reads("conv1d", "conv2d", "conv3d")
def _patch_convolution(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Op | None:
    """A convolution whose windows tile the input is a matmul over patches."""
    window = weight.shape[2:]

    def each(setting: Any) -> tuple[Any, ...]:
        values = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
        return values * len(window) if len(values) == 1 else values

    if groups != 1 or len(input.shape) != len(weight.shape) or each(stride) != window:
        return None
    if set(each(padding)) != {0} or set(each(dilation)) != {1}:
        return None
    sizes: dict[Hashable, Size] = {"b": input.shape[0], "c": input.shape[1], "o": weight.shape[0]}
    patches, offsets = [("patch", i) for i in range(len(window))], [("offset", i) for i in range(len(window))]
    for patch, offset, size, length in zip(patches, offsets, input.shape[2:], window, strict=True):
        sizes[patch], sizes[offset] = quotient(size, length), length
    if any(size is None for size in sizes.values()):
        return None
    image = (("b",), ("c",), *zip(patches, offsets, strict=True))
    filters = (("o",), ("c",), *((offset,) for offset in offsets))
    result = (("b",), ("o",), *((patch,) for patch in patches))
    product = Product(((input, image), (weight, filters)), result, sizes, contracts=True)
    if bias is None:
        return product
    return Add(
        call.step(product), call.step(Reshape(bias), (weight.shape[0], *[1] * len(window)), bias.dtype)
    )
