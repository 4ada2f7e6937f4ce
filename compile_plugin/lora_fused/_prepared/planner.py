"""From a call's mix to its routing: all the host's work that comes before the compiled code."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat import peft
from .._compat.dynamo import mark_static
from .inventory import Inventory
from .mix import Mix, columns, is_weighted, names_in, only
from .overrides import Use
from .routing import ForPeft, Operands, Routing, this_thread
from .state import bookkeeping


def plan(
    inventory: Inventory, mix: Mix | None, needs_grad: bool, outside_graph: bool, gradients_last: bool
) -> Routing:
    """None stands for the active adapters. Gradients that do not last are copied to their parameters."""
    if inventory.was_rebound(_use(inventory, mix, needs_grad)):
        inventory.refresh()
    if mix is not None and inventory.mix_refusal:
        raise ValueError(f"adapter_names: {inventory.mix_refusal}")
    use = _use(inventory, mix, needs_grad)
    adapters = [inventory.adapters[name] for name in use.names]
    rows = [tuple((name, 1.0) for name in inventory.active)] if mix is None else mix
    slot_of = {} if inventory.disabled else inventory.slot_of
    parts = columns(rows)

    slots = [[slot_of.get(name, -1) for name in column] for column, _ in parts]
    routing = Routing(inventory.board, tuple(_upload(each, torch.int64, inventory.device) for each in slots))
    if is_weighted(rows):
        routing.weights = tuple(_upload(weights, torch.float32, inventory.device) for _, weights in parts)
    if mix is not None:
        routing.for_peft = ForPeft(mix, outside_graph)
        if len(parts) > 1 or routing.weights:
            _check_weights(inventory, mix)

    trains = needs_grad and any(weight.requires_grad for each in adapters for weight in each.weights())
    drops_out = any(adapter.drops_out() for adapter in adapters)
    inventory.norms.keep_up(use.names, trains)
    if needs_grad or drops_out:
        used = [slot_of[name] for name in use.names if name in slot_of]
        for layer in inventory.banked:
            routing.own[layer._lora_fused] = _own_operands(
                layer, slot_of, used, trains, drops_out, gradients_last
            )
    for state in inventory.overridden:
        if (operands := state.override.operands(use, trains)) is not None:
            routing.own[state] = operands
        if needs_grad:
            state.freeze_tables()
    if trains:
        inventory.note_addresses(use.names)
    for place, parameter in (pair for adapter in adapters for pair in adapter.copies):
        place.copy_(parameter.detach())
    return routing


def _use(inventory: Inventory, mix: Mix | None, needs_grad: bool) -> Use:
    names = () if inventory.disabled else inventory.active if mix is None else names_in(mix)
    return Use(names, mix is not None, inventory.disabled, needs_grad)


def _upload(values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the step before."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)


def _check_weights(inventory: Inventory, mix: Mix) -> None:
    for name, weight in (part for row in mix for part in row):
        if weight != 1 and name in inventory.norms:
            raise ValueError(f"adapter_names: {name!r} is a DoRA adapter, which cannot be weighted")
    for path, wrapper in inventory.wrappers.items():
        own = only(mix, peft.adapters_of(wrapper))
        if is_weighted(own) or max(map(len, own)) > 1:
            raise ValueError(
                f"adapter_names: adapters that replace {path} cannot be weighted or combined in one row"
            )


def _own_operands(
    layer: Any, slot_of: dict[str, int], used: list[int], trains: bool, drops_out: bool, gradients_last: bool
) -> Operands:
    state = layer._lora_fused
    operands: Operands = state.usual._replace(description="")
    if drops_out:
        own = {
            slot_of[name]: getattr(part, "p", 0.0) * part.training
            for name, part in layer.lora_dropout.items()
            if name in slot_of
        }
        if len(set(own.values())) == 1:
            operands = operands._replace(dropout=max(own.values()))
        else:
            rates = [own.get(slot, 0.0) for slot in range(len(operands.scales))]
            with bookkeeping():
                operands = operands._replace(
                    dropout=state.table("rates", rates, operands.scales.dtype, operands.a.device)
                )
    if trains:
        banks = {role: bank for role, bank in state.banks.items() if bank.tensor is not None}
        links = banks["a"].link([*banks.values()], used, gradients_last)
        operands = operands._replace(**dict(zip(banks, links, strict=True)))
    if operands.norms is not None:  # the backward pass may come after they have changed
        operands = operands._replace(norms=mark_static(operands.norms.clone()))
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
    for state in old.own if old else ():
        state.operands = state.usual
    for state, operands in new.own.items() if new else ():
        state.operands = operands
