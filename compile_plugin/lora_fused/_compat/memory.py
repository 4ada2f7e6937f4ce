"""Where CPython and torch keep what our probes return, so that thousands can be compared in one pass.

A probe waits for each object to come from memory in turn, while NumPy's gather fetches many at once. No
offset is assumed: each is found in a sample, and a probe whose field is not found has no paths.
"""

import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import dynamo, eager

Path = tuple[int, ...]  # in words: from an object to a pointer, from its target to the next, and so on
Probe = Callable[[Any], Hashable]

_WORD = 8
_TENSOR_WORDS, _STORAGE_WORDS, _COUNTER_WORDS = 22, 6, 3  # the least that their C++ objects have


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _head(sample: object) -> list[int]:
    return _words(id(sample), type(sample).__basicsize__ // _WORD)


def _changed(before: list[int], after: list[int]) -> list[int]:
    return [i for i, (old, new) in enumerate(zip(before, after, strict=True)) if old != new]


def _paths_in_dicts() -> dict[Probe, list[Path]]:
    sample = dict.fromkeys(range(37))
    before, owner = _head(sample), type("Owner", (), {"value": None})()
    owner.value = 0
    old = _head(attributes := vars(owner))
    owner.value = sample[0] = 1
    # From Python 3.13 on, setting an attribute leaves its dict's version alone.
    versions = [i for i in _changed(before, _head(sample)) if i and i in _changed(old, _head(attributes))]
    found: dict[Probe, list[Path]] = {type: [(before.index(id(dict)),)], len: [(before.index(len(sample)),)]}
    return found | ({dynamo.dict_version(): [(i,) for i in versions]} if versions else {})


def _paths_in_tensors() -> dict[Probe, list[Path]]:
    # A tensor has room for five sizes and strides, and those that it does not use hold whatever lay there.
    sample = torch.zeros(3000, device="cpu")[29:2339].view(2, 3, 5, 7, 11)
    storage, aliases = sample.untyped_storage(), (sample.detach(), sample.data, sample.view(torch.int32))
    fields, same, recounted, retyped = (_words(each._cdata, _TENSOR_WORDS) for each in (sample, *aliases))
    own = _head(sample).index(sample._cdata)
    held, before = (own, fields.index(storage._cdata)), _words(storage._cdata, _STORAGE_WORDS)
    address = (*held, before.index(storage.data_ptr()))
    offset, count = fields.index(int(sample.storage_offset())), fields.index(sample.numel())
    # Only the version counter is shared with `detach()` and not with `.data`.
    (counter,) = (i for i in _changed(fields, recounted) if fields[i] == same[i] and held[1] < i < offset)
    (dtype,) = (i for i in _changed(fields, retyped) if i > count)
    versions = _words(fields[counter], _COUNTER_WORDS)
    sample.add_(1)
    (version,) = _changed(versions, _words(fields[counter], _COUNTER_WORDS))
    eager.mark_unwritten(sample)
    eager.mark_unwritten(other := torch.zeros(1, device="cpu"))
    flagged, alike = (_words(each.untyped_storage()._cdata, _STORAGE_WORDS) for each in (sample, other))
    (deleter,) = (i for i in _changed(before, flagged) if flagged[i] == alike[i] and i > 1)  # past the counts
    return {
        Tensor.data_ptr: [address, (own, offset), (own, count), (own, dtype)],
        Tensor.numel: [(own, count)],
        eager.storage_address(): [address],
        eager.is_unwritten(): [(*held, deleter)],
        eager.version_of: [(own, counter, version)],
    }


@functools.cache
def paths() -> dict[Probe, list[Path]]:
    """For each probe, the words that decide its result."""
    found: dict[Probe, list[Path]] = {}
    for search in (_paths_in_dicts, _paths_in_tensors):
        try:
            with torch.inference_mode(False), eager.without_modes():
                found |= search()
        except ValueError:  # a field is missing, or there are two like it
            continue
    return found


@functools.cache
def _memory() -> NDArray[np.int64]:
    """All of it but the first word, since no buffer may start at 0."""
    whole: Any = (ctypes.c_int64 * 2**54).from_address(_WORD)
    return np.frombuffer(whole, np.int64)


class Words:
    """What lies along some paths from objects that the caller keeps alive."""

    def __init__(self, objects: Mapping[Path, Sequence[object]]) -> None:
        found: list[list[NDArray[np.int64]]] = [[] for _ in range(max(map(len, objects), default=0))]
        for path, own in objects.items():
            pointers = np.fromiter(map(id, own), np.int64, len(own))
            for depth, offset in enumerate(path):
                found[depth].append(places := pointers[pointers != 0] // _WORD + (offset - 1))
                pointers = _memory().take(places)
        by_depth = (np.unique(np.concatenate(own)) for own in found)
        self._levels = [(places, _memory().take(places).tobytes()) for places in by_depth]

    def are_unchanged(self) -> bool:
        """A level is read only if the pointers to it are as they were, so never after it was freed."""
        return all(_memory().take(places).tobytes() == seen for places, seen in self._levels)
