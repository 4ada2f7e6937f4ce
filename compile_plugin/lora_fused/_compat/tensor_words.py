"""Whether any of many tensors has changed, read straight from the memory of torch's own structures.

Asked one by one, each tensor costs several waits for memory. A gather has all those waits overlap. Where the
words lie is found by trial, and a release or a platform on which the trial fails gets no sweep.
"""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import eager

Words = NDArray[np.int64]

_WORD = 8  # bytes
# So many words lie inside each structure in any release, and hold the fields that we look for.
_IN_OBJECT, _IN_TENSOR, _IN_STORAGE, _IN_COUNTER = 4, 8, 6, 3
_serial = itertools.count()


class _Layout(NamedTuple):
    """Which word of its structure each field is."""

    tensor: int  # of the Python object
    storage: int  # of the tensor
    counter: int
    data: int  # of the storage
    deleter: int  # which tells that it is copy-on-write
    version: int  # of the counter


@functools.cache
def _memory() -> Words:
    """The whole address space from its second word on. Only `take` from it, and never print it."""
    everything = (ctypes.c_int64 * 2**45).from_address(_WORD)
    return np.frombuffer(memoryview(everything).toreadonly(), np.int64)


def _index(addresses: Words, field: int) -> Words:
    return addresses // _WORD + (field - 1)


def _words(address: int, count: int) -> list[int]:
    return [*(ctypes.c_int64 * count).from_address(address)]


def _find_layout() -> _Layout:
    """It follows no word before that is known to be a pointer. A ValueError says that one was not found."""
    one, other = (torch.zeros(4, device="cpu") for _ in range(2))
    tensors = one, one.detach(), one.data, other  # of these, only the first two share a counter
    fields = list(zip(*(_words(each._cdata, _IN_TENSOR) for each in tensors), strict=True))
    (counter,) = (i for i, (a, b, c, d) in enumerate(fields) if a == b and len({a, c, d}) == 3)
    storage = one.untyped_storage()._cdata
    data = _words(storage, _IN_STORAGE).index(one.data_ptr())
    for _ in range(7):
        one.add_(1)
    version = [word & 0xFFFFFFFF for word in _words(fields[counter][0], _IN_COUNTER)].index(7)
    eager.mark_unwritten(one), eager.mark_unwritten(other)
    flagged = [_words(each.untyped_storage()._cdata, _IN_STORAGE) for each in (one, other)]
    one.data.add_(1)
    states = zip(*flagged, _words(storage, _IN_STORAGE), strict=True)
    (deleter,) = (i for i, (a, b, written) in enumerate(states) if a == b != written and i > data)
    tensor = _words(id(one), _IN_OBJECT).index(one._cdata)
    return _Layout(tensor, [own for own, *_ in fields].index(storage), counter, data, deleter, version)


@functools.cache
def _layout() -> _Layout | None:
    if ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return None
    try:
        with torch.inference_mode(False):
            return _find_layout()
    except (AttributeError, ValueError):
        return None


class Sweep:
    """Watches dense tensors' versions, their storages' addresses and their copy-on-write flags."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tuple(tensors)  # kept alive, since their memory is read
        self._levels: list[tuple[Words, Words]] = []
        self._count = next(_serial)

    def count(self) -> int:
        """A number that stays the same only while all of those do."""
        # A level is read only after the pointers to it, in the level before, were found unchanged.
        if not self._levels or not all(np.array_equal(_memory().take(at), seen) for at, seen in self._levels):
            self._count, self._levels = next(_serial), self._read()
        return self._count

    def _read(self) -> list[tuple[Words, Words]]:
        if (layout := _layout()) is None:
            return []
        plan = [
            [[layout.tensor]],
            [[layout.storage, layout.counter]],
            [[layout.data, layout.deleter], [layout.version]],
        ]
        levels, pointers = [], np.array([*map(id, self._tensors)], np.int64)
        for fields in plan:
            # After `swap_tensors`, one may have no storage or no counter.
            if pointers.min() <= 0 or pointers.max() >= _memory().nbytes:
                return []
            owners = zip(np.split(pointers, len(fields)), fields, strict=True)
            at = np.concatenate([_index(addresses, field) for addresses, own in owners for field in own])
            levels.append((at, pointers := _memory().take(at)))
        return levels
