"""From a call's mix to its routing: all the host's work that comes before the compiled code."""

from collections.abc import Callable, Set
from typing import NamedTuple

from torch import Tensor

from ..._compat import eager, peft
from ..kinds.convolution import Convolution
from ..store.slots import Use, make_copies
from ..subclassing import plain_class
from . import stacking
from .inventory import Inventory, bookkeeping
from .layers import Untraced
from .mix import Mix, check_names, is_weighted, names_in, only
from .routing import NO_SLOTS, ForPeft, Routing


class Manner(NamedTuple):
    """How a call will run."""

    tracks_gradients: bool
    may_break: bool = False  # the graph; unknown under the user's own `torch.compile`
    must_not_break: bool = False
    gradients_last: bool = False
    in_plain_torch: bool = False
    all_by_peft: bool = False
    restacks: bool = False  # stacks and weights change all the time, as in diffusion
    trusted: Set[str] = frozenset()  # adapters of the mix that are not looked at for changes


class Scale(NamedTuple):
    """Of all the adapters in one call."""

    value: float
    write: Callable[[], None]  # to each layer, until the call ends; for when the weights cannot carry it


def route(
    inventory: Inventory, mix: Mix | None, manner: Manner, inputs: object, scale: Scale | None
) -> Routing:
    """A mix of None stands for the active adapters."""
    names = () if manner.all_by_peft else None if mix is None else names_in(mix) - manner.trusted
    inventory.keep_up(names)
    inventory.was_called = True
    is_free = manner.restacks and all(state.kind.is_plain_sum for state in inventory.states)
    if scale and (not is_free or manner.all_by_peft or manner.tracks_gradients or inventory.unrouted):
        scale.write()
        return route(inventory, mix, manner, inputs, None)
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
    adapters = [inventory.adapters[name] for name in slot_of]
    use = Use(
        inventory.room, slot_of, mix is not None, inventory.disabled, gradients_last=manner.gradients_last
    )
    use.max_rank = inventory.max_rank or 0
    use.trains = manner.tracks_gradients and any(adapter.trains() for adapter in adapters)
    use.needs_grad = use.trains or (manner.tracks_gradients and _has_other_gradients(inventory, inputs))
    use.drops_out = any(adapter.most("drops_out") for adapter in adapters)
    use.in_plain_torch = manner.in_plain_torch or use.needs_grad or use.drops_out
    _find_operands(inventory, use, routing)

    if scale:
        routing.scale, rows = scale.value, [tuple((n, w * scale.value) for n, w in row) for row in rows]
    device = inventory.device
    is_free = is_free and not use.in_plain_torch and device.type != "xla"
    for_any = inventory.room.adapters if is_free else 0
    routing.slots, routing.weights = stacking.slots_and_weights(rows, slot_of, device, for_any)
    if is_free and Convolution in {type(state.kind) for state in inventory.states}:
        ranks = {name: inventory.adapters[name].most("filters") for name in slot_of}
        routing.filters = stacking.filters(rows, ranks, device)
    return routing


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


def check(inventory: Inventory, mix: Mix) -> None:
    check_names(mix, inventory.adapters)
    if inventory.mix_refusal:
        raise ValueError(f"adapter_names: {inventory.mix_refusal}")
    if max(map(len, mix)) <= 1 and not is_weighted(mix):
        return
    for name in {name for row in mix for name, weight in row if weight != 1}:
        if inventory.adapters[name].most("refuses_weights"):
            raise ValueError(f"adapter_names: {name!r} is a DoRA adapter, which cannot be weighted")
    for state in (state for state in inventory.states if isinstance(state.layer, peft.Wrapper)):
        own = only(mix, state.made_of)
        if is_weighted(own) or max(map(len, own)) > 1:
            raise ValueError(
                f"adapter_names: adapters that replace {state.path} cannot be weighted or combined in one row"
            )
