"""Seeing changes that nothing announces: to modules, to where tensors lie, and to what they hold.

A call looks at thousands of objects, and pays mostly for the memory that it touches. So each probe is a
function in C that is mapped over a list, and one with a gate is asked only after that gate's count has moved.
A `Watch` asks most of them only after the memory that they read has changed.
"""

import contextlib
import contextvars
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._compat import dynamo, eager, memory, xla
from ..._compat.memory import Probe
from ..._context import set_to

Key = TypeVar("Key", bound=Hashable)
Gate = Callable[[], int] | None

# Whoever finds a storage written flags it anew, and notes that here for its other watchers.
_writes: weakref.WeakKeyDictionary[object, dict[str, int]] = weakref.WeakKeyDictionary()
_serial, _last_write = itertools.count(1), 0
_keeps_flags = contextvars.ContextVar("keeps_flags", default=False)


def _note_write(writes: dict[str, int]) -> None:
    global _last_write
    writes["last"] = _last_write = next(_serial)


def distrust_contents() -> None:
    """On a GPU, a fused optimiser leaves no trace in what it writes. So each backward pass calls this."""
    for writes in list(_writes.values()):
        _note_write(writes)


def _writes_noted() -> int:
    return _last_write


def _hooks_made() -> int:
    return RemovableHandle.next_id


def _never_the_same(_: object) -> int:
    return next(_serial)


def keeping_flags() -> contextlib.AbstractContextManager[None]:
    """`data_ptr` is the quickest probe, but it passes for a write, and flagging again is slow."""
    return set_to(_keeps_flags, True)


def _probed(probe: Probe, items: list[Any]) -> tuple[Hashable, ...]:
    if probe is Tensor.data_ptr and _keeps_flags.get() and not any(map(Tensor.storage_offset, items)):
        probe = eager.storage_address()
    # Copying the list fetches the objects from memory side by side. The probes would wait for each in turn.
    return tuple(map(probe, items.copy()))


class Snapshot:
    """Objects, and what probing each one gave."""

    def __init__(self, parts: Iterable["Snapshot"] = ()) -> None:
        self._items: dict[tuple[Probe, Gate], list[Any]] = defaultdict(list)
        self._seen: dict[tuple[Probe, Gate], list[Hashable]] = defaultdict(list)
        self._digests: dict[tuple[Probe, Gate], int] = {}
        self._counts: dict[Gate, int] = {}  # when it was last found to hold
        for part in parts:
            self.include(part)

    def include(self, other: "Snapshot") -> None:
        for key, items in other._items.items():
            self._items[key] += items
            self._seen[key] += other._seen[key]

    def words(self) -> memory.Words:
        objects: dict[memory.Path, list[Any]] = defaultdict(list)
        for (probe, _), items in self._items.items():
            for path in memory.paths().get(probe, ()):
                objects[path] += items
        return memory.Words(objects)

    def holds(self, but_for: Collection[Probe] = ()) -> bool:
        self._digests = self._digests or {key: hash(tuple(seen)) for key, seen in self._seen.items()}
        counts: dict[Gate, int] = {gate: gate() for gate in (_hooks_made, _writes_noted)}
        for (probe, gate), items in self._items.items():
            is_needed = probe not in but_for and (gate is None or counts[gate] != self._counts.get(gate))
            if is_needed and hash(_probed(probe, items)) != self._digests[probe, gate]:
                return False
        self._counts = counts
        return True

    def _note(self, item: object, *probes: Probe, gate: Gate = None) -> None:
        for probe in probes:
            self._items[probe, gate].append(item)
            self._seen[probe, gate].append(probe(item))

    def dicts(self, *dicts: dict[Any, Any], gate: Gate = None) -> None:
        for each in dicts:
            self._note(each, dynamo.dict_version() if each else len, gate=gate)

    def value(self, owner: object, probe: Probe) -> None:
        self._note(owner, probe)

    def lists(self, *lists: object) -> None:
        for each in lists:
            self._note(each, *[tuple] * isinstance(each, list))

    def hooks(self, *modules: nn.Module) -> None:
        """Which kinds they have."""
        for module in modules:
            self._note(module, eager.kinds_of_hooks, gate=None if eager.has_hooks(module) else _hooks_made)

    def modules(self, *modules: nn.Module) -> None:
        """Their classes, their attributes, their hooks and which parameters they have."""
        self.hooks(*modules)
        self.dicts(*filter(None, map(eager.parameters_of, modules)))
        for module, attributes in zip(modules, map(vars, modules), strict=True):
            self._note(module, type)
            if type(module) in (nn.Linear, nn.Identity) and "forward" not in attributes:
                self._note(attributes, len)  # only a new attribute changes what these compute
            else:
                self.dicts(attributes)

    def addresses(self, *tensors: Tensor | None) -> None:
        """Where they lie, which assigning to `.data` changes."""
        for tensor in tensors:
            if tensor is not None and eager.owns_memory(tensor):
                is_lazy = tensor.device.type == "xla"
                self._note(tensor, xla.stamp_of if is_lazy else Tensor.data_ptr)

    def sizes(self, *tensors: Tensor) -> None:
        """A slice may lie where its whole did."""
        for tensor in tensors:
            self._note(tensor, Tensor.numel)

    def contents(self, owner: nn.Module, *tensors: Tensor) -> None:
        """Where they lie and what they hold. If a write might not show, they count as changed."""
        for tensor in tensors:
            self._note(tensor, *[eager.version_of] * (not tensor.is_inference()))
            if tensor.device.type == "xla":
                self.addresses(tensor)
            elif eager.is_under_fsdp(
                owner
            ):  # it resizes storages, which torch fails at once they are flagged
                self._note(tensor, _never_the_same)
            elif eager.owns_memory(tensor):
                writes = _writes.setdefault(storage := tensor.untyped_storage(), {})
                self._note(tensor, *[Tensor.storage_offset] * (tensor.nbytes < storage.nbytes()))
                if not eager.is_unwritten()(tensor):
                    _note_write(writes)
                if not eager.mark_unwritten(tensor) or (tensor.is_leaf and tensor.grad is not None):
                    self._note(tensor, _never_the_same)
                else:
                    self._note(tensor, eager.is_unwritten(), eager.storage_address())
                    self.dicts(writes, gate=_writes_noted)

    def is_unwritten(self) -> bool:
        """That part of `holds` which `forgive_reads` would hide."""
        is_unwritten = eager.is_unwritten()
        return all(map(is_unwritten, self._items.get((is_unwritten, None), ())))

    def forgive_reads(self) -> None:
        """Handing an address to a kernel counts as a write, so this follows each call."""
        is_unwritten = eager.is_unwritten()
        for tensor in itertools.filterfalse(is_unwritten, self._items.get((is_unwritten, None), ())):
            eager.mark_unwritten(tensor)


class Watch(Generic[Key]):
    """A snapshot for each key, all checked at once."""

    def __init__(self) -> None:
        self._snapshots: dict[Key, Snapshot] = {}
        self._in_words = memory.paths()  # found now, since a call may be under `jit.trace`
        self._joined: Snapshot | None = None
        self._words: memory.Words | None = None  # from when the joined one was last found to hold
        self._has_held = False  # until it has, its words may not be worth finding

    def __setitem__(self, key: Key, snapshot: Snapshot) -> None:
        self._snapshots[key], self._joined = snapshot, None

    def drop(self, key: Key) -> None:
        self._snapshots.pop(key, None)
        self._joined = None

    def whole(self) -> Snapshot:
        if self._joined is None:
            self._joined, self._words, self._has_held = Snapshot(self._snapshots.values()), None, False
        return self._joined

    def changed(self) -> list[Key]:
        whole = self.whole()
        if self._words and self._words.are_unchanged() and whole.holds(but_for=self._in_words):
            return []
        words = whole.words() if self._has_held else None  # before the probes, for other threads' sake
        self._has_held = whole.holds()
        self._words = words if self._has_held else None
        return [] if self._has_held else [key for key, own in self._snapshots.items() if not own.holds()]
