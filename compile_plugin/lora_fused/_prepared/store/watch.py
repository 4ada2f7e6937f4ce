"""Seeing changes that nothing announces: to modules, to where tensors lie, and to what they hold.

A call looks at thousands of objects, so each probe is a function in C that is mapped over a list, and
only a hash of its answers is compared.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._compat import dynamo, eager, xla

Key = TypeVar("Key", bound=Hashable)
Probe = Callable[[Any], Hashable]

# Whoever finds a storage written flags it anew, and notes that here for its other watchers.
_writes: weakref.WeakKeyDictionary[object, dict[str, object]] = weakref.WeakKeyDictionary()


def distrust_contents() -> None:
    """On a GPU, a fused optimiser leaves no trace in what it writes. So each backward pass calls this."""
    for writes in list(_writes.values()):
        writes["last"] = object()


_has_hooks: Probe = bool  # asked only after some hook was registered, on whatever module
_serial = itertools.count()


def _never_the_same(_: object) -> int:
    return next(_serial)


class Snapshot:
    """Objects, and what probing each one gave."""

    def __init__(self, parts: Iterable["Snapshot"] = ()) -> None:
        self._items: dict[Probe, list[Any]] = defaultdict(list)
        self._seen: dict[Probe, list[Hashable]] = defaultdict(list)
        self._digests: dict[Probe, int] = {}
        self._hooks_made = -1  # when the empty dicts of hooks were last found empty
        for part in parts:
            self.include(part)

    def include(self, other: "Snapshot") -> None:
        for probe, items in other._items.items():
            self._items[probe] += items
            self._seen[probe] += other._seen[probe]

    def holds(self) -> bool:
        self._digests = self._digests or {probe: hash(tuple(seen)) for probe, seen in self._seen.items()}
        hooks_made = RemovableHandle.next_id
        for probe, items in self._items.items():
            is_needed = probe is not _has_hooks or hooks_made != self._hooks_made
            if is_needed and hash(tuple(map(probe, items))) != self._digests[probe]:
                return False
        self._hooks_made = hooks_made
        return True

    def _note(self, item: object, *probes: Probe) -> None:
        for probe in probes:
            self._items[probe].append(item)
            self._seen[probe].append(probe(item))

    def dicts(self, *dicts: dict[Any, Any]) -> None:
        for each in dicts:
            self._note(each, dynamo.dict_version())

    def lists(self, *lists: object) -> None:
        for each in lists:
            self._note(each, *[tuple] * isinstance(each, list))

    def hooks(self, *modules: nn.Module) -> None:
        for hooks in (each for module in modules for each in eager.hooks_of(module)):
            self._note(hooks, dynamo.dict_version() if hooks else _has_hooks)

    def modules(self, *modules: nn.Module) -> None:
        """Their attributes, their hooks and which parameters they have."""
        self.hooks(*modules)
        self.dicts(*map(vars, modules), *filter(None, map(eager.parameters_of, modules)))

    def places(self, *tensors: Tensor | None) -> None:
        """Where they lie, which assigning to `.data` changes."""
        for tensor in tensors:
            if tensor is not None and eager.owns_memory(tensor):
                is_lazy = tensor.device.type == "xla"
                self._note(tensor, xla.stamp_of if is_lazy else Tensor.data_ptr)

    def sizes(self, *tensors: Tensor) -> None:
        """A slice may lie where its whole did."""
        for tensor in tensors:
            self._note(tensor, Tensor.numel)

    def contents(self, *tensors: Tensor) -> None:
        """Where they lie and what they hold. If a write might not show, they count as changed."""
        for tensor in tensors:
            self._note(tensor, *[eager.version_of] * (not tensor.is_inference()))
            if tensor.device.type == "xla":
                self.places(tensor)
            elif eager.owns_memory(tensor):
                writes = _writes.setdefault(tensor.untyped_storage(), {})
                if not eager.is_unwritten()(tensor):
                    writes["last"] = object()
                if not eager.mark_unwritten(tensor) or (tensor.is_leaf and tensor.grad is not None):
                    self._note(tensor, _never_the_same)
                else:
                    self._note(tensor, eager.is_unwritten(), eager.storage_address())
                    self.dicts(writes)

    def forgive_reads(self) -> None:
        """Handing an address to a kernel counts as a write, so this follows each call."""
        is_unwritten = eager.is_unwritten()
        for tensor in itertools.filterfalse(is_unwritten, self._items.get(is_unwritten, ())):
            eager.mark_unwritten(tensor)


class Watch(Generic[Key]):
    """A snapshot for each key, all checked at once."""

    def __init__(self) -> None:
        self._snapshots: dict[Key, Snapshot] = {}
        self._joined: Snapshot | None = None

    def __setitem__(self, key: Key, snapshot: Snapshot) -> None:
        self._snapshots[key], self._joined = snapshot, None

    def drop(self, key: Key) -> None:
        self._snapshots.pop(key, None)
        self._joined = None

    def whole(self) -> Snapshot:
        self._joined = self._joined or Snapshot(self._snapshots.values())
        return self._joined

    def changed(self) -> list[Key]:
        if self.whole().holds():
            return []
        return [key for key, snapshot in self._snapshots.items() if not snapshot.holds()]
