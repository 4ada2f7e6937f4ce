"""Each reader takes a call's arguments as torch does, and returns None for a use that it does not know."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..canonical import Op, Value
from ..sizes import Size


class Call(Protocol):
    """The call that is being read."""

    result: Value

    def step(self, op: Op, shape: Sequence[Size] | None = None, dtype: torch.dtype | None = None) -> Value:
        """A value inside the call, by default shaped like its result."""

    def may_skip(self, value: Value) -> bool:
        """Whether the call could read a view's or a copy's source in its stead."""


Reader = Callable[..., Op | None]
_READERS: dict[str, Reader] = {}


def reads(*names: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        _READERS.update(dict.fromkeys(names, reader))
        return reader

    return register


@functools.cache
def _takes(reader: Reader, positional: int, named: tuple[str, ...]) -> bool:
    try:
        inspect.signature(reader).bind(*range(positional), **dict.fromkeys(named))
    except TypeError:
        return False
    return True


def is_known(name: str) -> bool:
    return name in _READERS


def read(name: str, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Op | None:
    if not is_known(name) or "out" in kwargs or not _takes(_READERS[name], 1 + len(args), tuple(kwargs)):
        return None
    return _READERS[name](call, *args, **kwargs)


def is_number(item: object) -> bool:
    return isinstance(item, int | float)


def is_tensor(item: object) -> bool:
    return isinstance(item, Value) and item.is_tensor


def all_ints(items: Sequence[Any]) -> bool:
    return all(type(item) is int for item in items)
