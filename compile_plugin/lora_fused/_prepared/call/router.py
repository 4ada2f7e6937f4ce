"""From a call's mix to its routing: all the host's work that comes before the compiled code."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import eager, peft
from ..store.slots import Use, make_copies
from ..subclassing import plain_class
from .inventory import Inventory, bookkeeping
from .layers import Untraced
from .mix import Mix, check_names, columns, is_weighted, names_in, only
from .routing import NO_SLOTS, ForPeft, Routing


class Manner(NamedTuple):
    """How a call will run."""

    tracks_gradients: bool
    may_break: bool = False  # the graph; unknown under the user's own `torch.compile`
    must_not_break: bool = False
    gradients_last: bool = False
    in_plain_torch: bool = False
    all_by_peft: bool = False


def route(inventory: Inventory, mix: Mix | None, manner: Manner, inputs: object) -> Routing:
    """A mix of None stands for the active adapters."""
    inventory.keep_up(() if manner.all_by_peft else None if mix is None else names_in(mix))
    inventory.was_called = True
    routing = Routing(NO_SLOTS, shared=inventory.shared, all_by_peft=manner.all_by_peft)
    if mix is not None:
        check(inventory, mix)
        routing.for_peft = ForPeft(mix, manner.may_break)
    for state in inventory.unrouted:
        if peft.rewrites_weights(plain_class(state.layer)) and not manner.must_not_break:
            routing.own[state] = Untraced()
    if manner.all_by_peft:
        return routing

    rows = [tuple((name, 1.0) for name in inventory.active)] if mix is None else mix
    slot_of = {} if inventory.disabled else {name: inventory.slot_of[name] for name in sorted(names_in(rows))}
    routing.slots, routing.weights = _as_tensors(rows, slot_of, inventory.device)

    adapters = [inventory.adapters[name] for name in slot_of]
    use = Use(
        inventory.room, slot_of, mix is not None, inventory.disabled, gradients_last=manner.gradients_last
    )
    use.trains = manner.tracks_gradients and any(adapter.trains() for adapter in adapters)
    use.needs_grad = use.trains or (manner.tracks_gradients and _has_other_gradients(inventory, inputs))
    use.drops_out = any(adapter.has("drops_out") for adapter in adapters)
    use.in_plain_torch = manner.in_plain_torch or use.needs_grad or use.drops_out
    _find_operands(inventory, use, routing)
    return routing


def _as_tensors(rows: Mix, slot_of: Mapping[str, int], device: torch.device) -> tuple[Tensor, Tensor | None]:
    def upload(by_column: Sequence[Sequence[float]], dtype: torch.dtype) -> Tensor:
        return _upload(
            by_column[0] if len(by_column) == 1 else [*zip(*by_column, strict=True)], dtype, device
        )

    parts = columns(rows)
    slots = upload([[slot_of.get(name, -1) for name in names] for names, _ in parts], torch.int64)
    return slots, upload([weights for _, weights in parts], torch.float32) if is_weighted(rows) else None


def _has_other_gradients(inventory: Inventory, inputs: object) -> bool:
    """In training mode a hook may ask for them, as transformers' checkpoints do."""
    if inventory.modules[""].training or any(isinstance(m, peft.Wrapper) for m in inventory.modules.values()):
        return True
    tensors = (*eager.leaves(inputs), *inventory.base_parameters())
    return any(isinstance(each, Tensor) and each.requires_grad for each in tensors)


def _find_operands(inventory: Inventory, use: Use, routing: Routing) -> None:
    slots = {-1, *use.slot_of.values()}
    waiting = [state for state in inventory.states if use.in_plain_torch or not slots <= state.ready]
    if not waiting:
        return
    with bookkeeping():
        for state in (state for state in waiting if state not in inventory.unrouted):
            copies, operands = len(use.copies), state.kind.operands(use)
            if state.kind.is_steady and not use.in_plain_torch and copies == len(use.copies):
                state.usual = state.operands = operands
                state.ready |= slots
            else:
                routing.own[state] = operands
        make_copies(use.copies)
    routing.copies = inventory.shared.last_copies = use.copies
    routing.stacked = [weight for weight in use.stacked if not weight.is_inference()]


def _upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the step before."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)


def check(inventory: Inventory, mix: Mix) -> None:
    check_names(mix, inventory.adapters)
    if inventory.mix_refusal:
        raise ValueError(f"adapter_names: {inventory.mix_refusal}")
    if max(map(len, mix)) <= 1 and not is_weighted(mix):
        return
    for name in {name for row in mix for name, weight in row if weight != 1}:
        if inventory.adapters[name].has("refuses_weights"):
            raise ValueError(f"adapter_names: {name!r} is a DoRA adapter, which cannot be weighted")
    for state in (state for state in inventory.states if isinstance(state.layer, peft.Wrapper)):
        own = only(mix, state.made_of)
        if is_weighted(own) or max(map(len, own)) > 1:
            raise ValueError(
                f"adapter_names: adapters that replace {state.path} cannot be weighted or combined in one row"
            )
