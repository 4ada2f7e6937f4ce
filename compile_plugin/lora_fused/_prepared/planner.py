"""From a call's mix to its routing: all the host's work that comes before the compiled code."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from . import peft_internals
from .inventory import Inventory, bookkeeping
from .mix import Mix, columns, is_weighted, names_in
from .routing import ForPeft, Operands, Routing, this_thread


def plan(inventory: Inventory, mix: Mix | None, needs_grad: bool, outside_graph: bool) -> Routing:
    """None stands for the active adapters."""
    if inventory.was_rebound(_names_in_use(inventory, mix), thoroughly=needs_grad):
        inventory.refresh()
    if mix is not None and inventory.mix_refusal:
        raise ValueError(f"adapter_names: {inventory.mix_refusal}")
    names = _names_in_use(inventory, mix)
    adapters = [inventory.adapters[name] for name in names]
    rows = [tuple((name, 1.0) for name in inventory.active)] if mix is None else mix
    slot_of = {} if inventory.disabled else inventory.slot_of
    parts = columns(rows)

    slots = [[slot_of.get(name, -1) for name in column] for column, _ in parts]
    routing = Routing(inventory.board, tuple(_upload(each, torch.int64, inventory.device) for each in slots))
    if is_weighted(rows):
        routing.weights = tuple(_upload(weights, torch.float32, inventory.device) for _, weights in parts)
    if mix is not None:
        routing.for_peft = ForPeft(mix, outside_graph)
        for path, wrapper in inventory.wrappers.items():
            routing.for_wrappers[wrapper._lora_fused] = ForPeft(
                _for_wrapper(wrapper, path, mix), outside_graph
            )

    trains = needs_grad and any(weight.requires_grad for each in adapters for weight in each.weights())
    drops_out = any(adapter.drops_out() for adapter in adapters)
    if needs_grad or drops_out:
        used = [slot_of[name] for name in names if name in slot_of]
        for layer in inventory.banked:
            routing.own[layer._lora_fused] = _own_operands(layer, slot_of, used, trains, drops_out)
    if trains:
        inventory.note_addresses(names)
    for place, parameter in (pair for adapter in adapters for pair in adapter.copies):
        place.copy_(parameter.detach())
    return routing


def _names_in_use(inventory: Inventory, mix: Mix | None) -> Collection[str]:
    if inventory.disabled:
        return ()
    return inventory.active if mix is None else names_in(mix)


def _upload(values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the step before."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)


def _for_wrapper(wrapper: Any, path: str, mix: Mix) -> Mix:
    """An adapter that saved no copy of the module uses the original."""
    owners = set(peft_internals.adapters_of(wrapper))
    own = [tuple(part for part in row if part[0] in owners) for row in mix]
    if is_weighted(own) or max(map(len, own)) > 1:
        raise ValueError(
            f"adapter_names: adapters that replace {path} cannot be weighted or combined in one row"
        )
    return own


def _own_operands(
    layer: Any, slot_of: dict[str, int], used: list[int], trains: bool, drops_out: bool
) -> Operands:
    state = layer._lora_fused
    operands: Operands = state.usual
    if drops_out:
        rates = [0.0] * len(operands.scales)
        for name, dropout in layer.lora_dropout.items():
            if name in slot_of and dropout.training:
                rates[slot_of[name]] = getattr(dropout, "p", 0.0)
        with bookkeeping():
            operands = operands._replace(dropout_rates=state.table("rates", rates, operands.a))
    if trains:
        operands = operands._replace(**{role: bank.linked(used) for role, bank in state.banks.items()})
    state.freeze_tables()
    return operands


@contextlib.contextmanager
def in_force(routing: Routing) -> Iterator[None]:
    """The caller holds the model's lock, so the layers' own state can carry the routing too."""
    outer = getattr(this_thread, "routing", None)
    _switch(outer, routing)
    this_thread.routing = routing
    try:
        yield
    finally:
        this_thread.routing = outer
        _switch(routing, outer)


def _switch(old: Routing | None, new: Routing | None) -> None:
    for state in (*old.own, *old.for_wrappers) if old else ():
        state.operands, state.for_peft = state.usual, None
    for state, operands in new.own.items() if new else ():
        state.operands = operands
    for state, for_peft in new.for_wrappers.items() if new else ():
        state.for_peft = for_peft
