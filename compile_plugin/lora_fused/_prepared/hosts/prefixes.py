"""Which requests may share a cached prefix: those with the same mix of the same weights."""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple
from weakref import ref

from torch import Tensor

from ..._compat import peft
from ..call.inventory import Inventory
from ..call.mix import Row
from ..store.watch import Snapshot, keeping_flags

_MOST_REMEMBERED = 2**16


class _Version(NamedTuple):
    number: int
    settings: ref[Snapshot]  # the inventory's, which is another once a module or an address is
    rescalings: int
    weights: Snapshot


class Prefixes:
    """Gives each first token a stand-in, which is another for each mix and after each change of weights."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._versions: dict[str, _Version] = {}
        self._stand_ins: dict[Hashable, int] = {}
        self._unused = itertools.count(-2, -1)

    @contextlib.contextmanager
    def reading(self, names: Collection[str]) -> Iterator[None]:
        """Around our own use of these adapters, which could pass for a write. The caller holds the lock."""
        self._versions = {
            name: version
            for name, version in self._versions.items()
            if name in self._inventory.adapters and (name not in names or version.weights.is_unwritten())
        }
        # Only storing an adapter takes its address. Forgiving the others would hide another thread's writes.
        to_be_stored = self._inventory.just_read & {*names}
        with keeping_flags():
            yield
        for name in self._versions.keys() & to_be_stored:
            self._versions[name].weights.forgive_reads()

    def for_active_adapters(self, token: int) -> int:
        layers = (vars(state.layer) for state in self._inventory.states)
        return self._stand_in(token, frozenset(str([*map(layer.get, peft.SWITCHES)]) for layer in layers))

    def for_row(self, token: int, row: Row, ignores_disabling: bool) -> int:
        inventory, names = self._inventory, [name for name, _ in row]
        for name in self._versions.keys() & names:
            if not self._versions[name].weights.holds():
                del self._versions[name]
        with self.reading(names):
            inventory.keep_up(names)
            is_off = inventory.disabled and not ignores_disabling
            return self._stand_in(token, row, is_off, *map(self._version, names))

    def _version(self, name: str) -> int:
        adapter = self._inventory.adapters.get(name)
        if adapter is None or any(name in state.made_of for state in self._inventory.unrouted):
            return next(self._unused)  # we do not know all of its weights
        settings, old = adapter.watch.whole(), self._versions.get(name)
        if old is None or old.settings() is not settings or old.rescalings != adapter.rescalings:
            weights = Snapshot()
            self._versions[name] = _Version(next(self._unused), ref(settings), adapter.rescalings, weights)
            for state, reading in adapter.readings.items():
                scale = vars(state.layer).get("scaling", {}).get(name)
                weights.contents(state.layer, *reading.parameters, *[scale] * isinstance(scale, Tensor))
        return self._versions[name].number

    def _stand_in(self, *key: Hashable) -> int:
        if len(self._stand_ins) >= _MOST_REMEMBERED:
            self._stand_ins.clear()
        if key not in self._stand_ins:
            self._stand_ins[key] = next(self._unused)
        return self._stand_ins[key]
