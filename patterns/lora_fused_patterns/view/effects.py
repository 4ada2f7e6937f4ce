"""What a call does besides returning a value. In doubt, it is taken to do more."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import fx

from ..torch_internals import declares_no_writes, example, operator_name
from .wrapped import wrapped_in

_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv", "setitem": "setitem"}
_OTHER_WRITERS = {"ifloordiv", "imod", "ipow", "imatmul", "iand", "ior", "ixor", "ilshift", "irshift"}
_UPDATE_STATISTICS = {"batch_norm", "instance_norm"}
# These change the one fake tensor that earlier nodes share, so its shape no longer tells what they saw.
_RESHAPE_IN_PLACE = {
    "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "resize_", "resize_as_",
    "as_strided_", "set_", "detach_", "requires_grad_",
}  # fmt: skip
_READ_ONLY_METADATA = {
    "size", "stride", "dim", "numel", "sym_size", "sym_stride", "sym_numel", "storage_offset",
    "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones", "new_empty",
}  # fmt: skip
_ASSERTIONS = ("_assert", "_check", "sym_constrain_range")
_INDEX_ARITHMETIC = {
    "add", "sub", "mul", "floordiv", "mod", "remainder", "neg", "abs", "clamp", "clamp_min", "clamp_max",
    "clip", "relu", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "invert",
    "logical_and", "logical_or", "logical_not", "where", "masked_fill", "getitem", "select", "narrow",
    "repeat", "item", "bitwise_not", "max", "amax", "detach", "scatter_reduce", "unbind",
}  # fmt: skip


def name_of(node: fx.Node) -> str | None:
    """The operator's name, the same for its function, method and ATen forms."""
    return _name_of(node.target) if node.op in ("call_method", "call_function") else None


@functools.lru_cache(1024)
def _name_of(target: Any) -> str | None:
    name = target if isinstance(target, str) else operator_name(target)
    if name and name.startswith("__") and name.endswith("__"):
        return name[2:-2]
    is_method = isinstance(target, str | types.MethodDescriptorType)
    return "Tensor.where" if name == "where" and is_method else name


def functional_name(name: str) -> str | None:
    """The out-of-place form of an in-place operator."""
    if name.endswith("_") and name not in ("and_", "or_", "not_", "is_"):
        return name[:-1]
    return _AUGMENTED.get(name)


def _tensors(arguments: object) -> list[fx.Node]:
    if arguments is None:
        return []
    found: list[fx.Node] = []
    fx.node.map_arg(arguments, found.append)  # type: ignore[type-var]
    return [node for node in found if isinstance(example(node), torch.Tensor)]


@functools.cache
def _parameters(function: types.FunctionType) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _asks_in_place(node: fx.Node) -> bool:
    if not isinstance(node.target, types.FunctionType):
        return bool(node.kwargs.get("inplace"))
    arguments = {**dict(zip(_parameters(node.target), node.args, strict=False)), **node.kwargs}
    return bool(arguments.get("inplace")) or arguments.get("max_norm") is not None


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs whose memory the call may change."""
    if not node.op.startswith("call") or (declared := declares_no_writes(node.target)):
        return []
    name = name_of(node)
    if name is None and wrapped_in(node):
        return []
    if name is None or name in _UPDATE_STATISTICS or _asks_in_place(node):
        return _tensors((node.args, node.kwargs))
    if functional_name(name) or name in _OTHER_WRITERS:
        return _tensors(node.args[:1] or node.kwargs)
    if declared is False:
        return _tensors((node.args, node.kwargs))
    return _tensors(node.kwargs.get("out"))


def reshapes_in_place(node: fx.Node) -> bool:
    return name_of(node) in _RESHAPE_IN_PLACE or node.kwargs.get("out") is not None


def reads_only_metadata(node: fx.Node) -> bool:
    name = name_of(node)
    return name in _READ_ONLY_METADATA or (name == "getattr" and node.args[1] == "shape")


def is_barrier(node: fx.Node) -> bool:
    """A call with no value that writes to no tensor is there to change ambient state."""
    if not node.op.startswith("call") or example(node) is not None:
        return False
    name = name_of(node) or ""
    return name != "setitem" and not name.startswith(_ASSERTIONS) and not reads_only_metadata(node)


def is_cheap_and_pure(node: fx.Node) -> bool:
    """Beside the canonical operations: index arithmetic, which may be moved, merged or dropped."""
    return (name_of(node) in _INDEX_ARITHMETIC or reads_only_metadata(node)) and not written(node)
