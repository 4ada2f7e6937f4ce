"""When a CUDA graph of continuous batching may be replayed: while all that it reads lies where it did."""

import dataclasses
from collections.abc import Hashable

import torch
from torch import Tensor

from ..._compat import eager, peft
from ..._compat.batch_step import Step
from ..call.inventory import Inventory, bookkeeping
from ..call.routing import Routing, TracedState
from ..kinds.kind import Operands
from ..store.watch import Snapshot


def _described(value: object) -> Hashable:
    """All that a launch may take from it on the host."""
    if isinstance(value, Tensor):
        place = value.device, eager.storage_address()(value), value.storage_offset()
        return *place, value.shape, value.stride(), value.dtype
    if dataclasses.is_dataclass(value):
        return _described({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, dict | tuple):
        return tuple(map(_described, value.items() if isinstance(value, dict) else value))
    return value


class Graphs:
    """Those of one manager. transformers keeps them, and we drop them. The caller holds the model's lock."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._buffers: dict[Hashable, Tensor] = {}
        self._warm: set[Hashable] = set()
        self._base: tuple[object, Snapshot] | None = None
        self._changes: int | None = None
        self._usual: dict[TracedState, tuple[Operands | None, Hashable]] = {}
        self._operands: list[Hashable] | None = None

    def hold_for_peft(self, step: Step) -> bool:
        """PEFT's own code bakes in every switch, scale and address."""
        self._inventory.keep_up(None)
        before, self._changes = self._changes, self._inventory.changes
        return self._drop_unless(step, self._base_is_in_place() and before in (None, self._changes))

    def variant_for(self, step: Step, routing: Routing, forward: Hashable) -> Hashable:
        """It moves the routing, which is in force, to buffers that the graphs of this variant read."""
        before, self._operands = self._operands, list(map(self._of_layer, self._inventory.states))
        self._drop_unless(step, self._base_is_in_place() and before in (None, self._operands))
        layouts = []
        for part, rows in {"": routing, **(routing.parts or {})}.items():
            layouts.append((part, rows.slots.shape, rows.weights is None))
            rows.slots = self._in_buffer(part, rows.slots)
            rows.weights = None if rows.weights is None else self._in_buffer(part, rows.weights)
        return forward, *layouts

    def is_warm(self, step: Step, variant: Hashable) -> bool:
        return (step.sizes, variant) in self._warm

    def note_warm(self, step: Step, variant: Hashable) -> None:
        self._warm.add((step.sizes, variant))

    def _drop_unless(self, step: Step, holds: bool) -> bool:
        if not holds:
            step.drop_graphs()
            self._warm.clear()
        return holds

    def _of_layer(self, state: TracedState) -> Hashable:
        if state.operands is not state.usual:
            return _described(state.operands)
        if state not in self._usual or self._usual[state][0] is not state.usual:
            self._usual[state] = state.usual, _described(state.usual)
        return self._usual[state][1]

    def _base_is_in_place(self) -> bool:
        modules, before = self._inventory.modules, self._base
        if before is not None and before[0] is modules and before[1].holds():
            return True
        self._base, self._usual = (modules, seen := Snapshot()), {}
        seen.dicts(*filter(None, (eager.parameters_of(peft.base_of(each)) for each in modules.values())))
        seen.addresses(*self._inventory.base_parameters())
        return before is None

    def _in_buffer(self, part: str, values: Tensor) -> Tensor:
        if (key := (part, values.shape, values.dtype)) not in self._buffers:
            with bookkeeping():
                self._buffers[key] = torch.empty_like(values)
        return self._buffers[key].copy_(values)
