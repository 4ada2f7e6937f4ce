"""Calls on fake tensors, remembered: a model's layers repeat, and each real one takes up to milliseconds."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_internals import has_only_a_layout, new_fake, storage_id

# Hashing a symbolic number would add a guard.
_LITERALS = (int, float, str, type(None), torch.dtype, torch.device)


class _Varies(Exception):
    """Literals and layouts do not tell all about it."""


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device


class _Result(NamedTuple):
    layout: _Layout
    view_of: int | None  # which of the call's tensors


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device)


def _describe(item: Any, tensors: list[Tensor]) -> Any:
    """Adds the tensors that it meets to `tensors`."""
    if isinstance(item, _LITERALS):
        return type(item), item
    if isinstance(item, list | tuple):
        return type(item), *[_describe(each, tensors) for each in item]
    if not has_only_a_layout(item):
        raise _Varies
    tensors.append(item)
    return _layout(item)


def _result(out: Any, tensors: list[Tensor]) -> _Result:
    sources = [i for i, tensor in enumerate(tensors) if storage_id(tensor) == storage_id(out)]
    if not has_only_a_layout(out) or len(sources) > 1 or any(out is tensor for tensor in tensors):
        raise _Varies
    if not sources and out.storage_offset():
        raise _Varies
    return _Result(_layout(out), sources[0] if sources else None)


def _call(target: Callable[..., Any] | str, args: Any, kwargs: dict[str, Any]) -> Any:
    return (
        getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
    )


class FakeCalls:
    """For calls under one fake mode."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[_Result] | _Result] = {}

    def run(self, target: Callable[..., Any] | str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A string names a method of the first argument."""
        tensors: list[Tensor] = []
        try:
            key = target, _describe((args, list(kwargs.items())), tensors)
        except _Varies:
            return _call(target, args, kwargs)
        if tensors and (known := self._known.get(key)):
            return (
                [_remake(each, tensors) for each in known]
                if isinstance(known, list)
                else _remake(known, tensors)
            )
        outs = _call(target, args, kwargs)
        with contextlib.suppress(_Varies):
            if not isinstance(outs, list):
                self._known[key] = _result(outs, tensors)
            elif len(set(map(storage_id, outs))) == len(outs):
                self._known[key] = [_result(out, tensors) for out in outs]
        return outs


def _remake(result: _Result, tensors: list[Tensor]) -> Tensor:
    return new_fake(tensors[result.view_of or 0], result.view_of is not None, *result.layout)
