"""Readers for exponentials, logarithms, quotients and what is built of them."""

import math
from collections.abc import Sequence
from typing import Any

from ..canonical import Add, AlongAxis, Function, Op, Value
from .basics import add, multiply
from .registry import Call, is_number, is_tensor, reads

_UNARY = {
    "exp": "exp", "exp2": "exp2", "special_exp2": "exp2", "expm1": "expm1", "tanh": "tanh",
    "sigmoid": "sigmoid", "special_expit": "sigmoid", "logsigmoid": "logsigmoid", "log_sigmoid": "logsigmoid",
    "log": "log", "log2": "log2", "log1p": "log1p", "abs": "abs",
}  # fmt: skip


def _read_unary(name: str, meaning: str) -> None:
    @reads(name)
    def read(call: Call, input: Any) -> Op | None:
        return Function(meaning, (input,)) if is_tensor(input) and input.dtype.is_floating_point else None


for _name, _meaning in _UNARY.items():
    _read_unary(_name, _meaning)


@reads("reciprocal")
def _reciprocal(call: Call, input: Value) -> Op | None:
    return Function("divide", (1, input))


@reads("pow")
def _power(call: Call, input: Any, exponent: Any) -> Op | None:
    if is_number(input) and input > 1 and is_tensor(exponent):
        scaled = multiply(call, exponent, math.log(input))
        return Function("exp", (call.step(scaled),)) if scaled else None
    return _reciprocal(call, input) if is_tensor(input) and is_number(exponent) and exponent == -1 else None


@reads("softplus")
def _softplus(call: Call, input: Value) -> Op | None:
    return Function("logaddexp", (0, input))  # past its threshold of 20, the two agree to 2e-9


@reads("logaddexp")
def _logaddexp(call: Call, input: Value, other: Value) -> Op | None:
    return Function("logaddexp", (input, other))


@reads("logaddexp2")
def _logaddexp2(call: Call, input: Value, other: Value) -> Op | None:
    return Function("logaddexp2", (input, other))


@reads("maximum", "max")
def _maximum(call: Call, input: Any, other: Any) -> Op | None:
    return _of_two_floats("maximum", input, other)


@reads("minimum", "min")
def _minimum(call: Call, input: Any, other: Any) -> Op | None:
    return _of_two_floats("minimum", input, other)


def _of_two_floats(name: str, *both: Any) -> Op | None:
    return (
        Function(name, both)
        if all(is_tensor(each) and each.dtype.is_floating_point for each in both)
        else None
    )


@reads("lerp")
def _lerp(call: Call, input: Value, end: Value, weight: Any) -> Op | None:
    return Function("lerp", (input, end, weight)) if is_tensor(weight) else None


@reads("addcmul")
def _addcmul(call: Call, input: Value, tensor1: Value, tensor2: Value, *, value: Any = 1) -> Op | None:
    product = multiply(call, tensor1, tensor2)
    is_full = all(
        n in (a, b) for n, a, b in zip(call.result.shape, tensor1.shape, tensor2.shape, strict=False)
    )
    is_full &= len(call.result.shape) == len(tensor1.shape) == len(tensor2.shape)
    return Add(input, call.step(product), value) if product and is_full and is_number(value) else None


@reads("rsub")
def _subtract_from(call: Call, input: Any, other: Any) -> Op | None:
    return add(call, other, input, alpha=-1)


def _along(name: str, input: Value, dim: Any) -> Op | None:
    if isinstance(dim, Sequence) and len(dim) == 1:
        dim = dim[0]
    return AlongAxis(name, input, dim % len(input.shape)) if type(dim) is int and input.shape else None


@reads("softmax", "special_softmax")
def _softmax(call: Call, input: Value, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> Op | None:
    return _along("softmax", input, dim) if call.result.dtype.itemsize >= input.dtype.itemsize else None


@reads("log_softmax")
def _log_softmax(
    call: Call, input: Value, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None
) -> Op | None:
    return _along("log_softmax", input, dim) if call.result.dtype.itemsize >= input.dtype.itemsize else None


@reads("logsumexp", "special_logsumexp")
def _logsumexp(call: Call, input: Value, dim: Any, keepdim: Any = False) -> Op | None:
    return _along("logsumexp", input, dim)
