"""The routing of one call, and how a layer finds it: by its thread, or from the backward pass."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import register_multi_grad_hook

from ..._compat import eager
from ..kinds.kind import Operands
from ..kinds.rows import Rows, Unit
from ..store.slots import Copy, make_copies
from ..store.watch import distrust_contents
from .mix import Mix

# Not on the modules: CUDA graphs expect a tensor found there to keep its address, and would record again.
this_thread = threading.local()
NO_SLOTS = torch.empty(0, dtype=torch.int64, device="cpu")  # of a call that is all PEFT's own code


class ForPeft(NamedTuple):
    """The mix as a layer that keeps PEFT's own forward takes it."""

    mix: Mix
    outside_graph: bool  # tracing it would compile the whole model again for each mix
    owners: Tensor | None = None  # the mix's item for each row, where the two differ

    def by_row(self) -> Mix:
        return self.mix if self.owners is None else [self.mix[i] for i in self.owners.tolist()]


class TracedState:
    """All that compiled code reads of a layer's state, so that a new mix passes its guards."""

    def __init__(self, shared: "Shared") -> None:
        self.shared = shared
        self.part = ""  # of the model, if that may see other rows than the text does
        self.usual: Operands | None = None  # None: PEFT's forward runs
        self.operands: Operands | None = None  # those of the call in progress


@dataclass(eq=False, kw_only=True)
class Routing(Rows):
    shared: "Shared"
    own: dict[TracedState, Operands | None] = field(default_factory=dict)  # where they are not the usual ones
    for_peft: ForPeft | None = None  # None: the active adapters
    layer_kwargs: dict[str, object] = field(default_factory=dict)
    all_by_peft: bool = False
    scale: float | None = None  # of the whole call; the weights have it, and the layers' own scales do not
    stacked: list[Tensor] = field(default_factory=list)  # the weights that a backward pass reads from stacks
    copies: list[Copy] = field(default_factory=list)  # what filled those stacks
    parts: dict[str, "Routing"] | None = None  # for the parts of the model that see other rows

    def spread(self, owners: Tensor, unit: Unit, sequences: tuple[Tensor, ...] = ()) -> "Routing":
        """With a row for each of `owners`, which name this routing's rows."""
        assert self.for_peft is not None
        owners = index = owners.flatten()
        if has_slots := self.slots is not NO_SLOTS:
            uploads = self.slots.is_cuda and owners.is_cpu
            index = (owners.pin_memory() if uploads else owners).to(self.slots.device, non_blocking=uploads)
        return replace(
            self,
            slots=self.slots[index] if has_slots else NO_SLOTS,
            weights=None if self.weights is None else self.weights[index],
            filters=None,
            sequences=sequences,
            unit=unit,
            for_peft=self.for_peft._replace(owners=owners),
        )


class Shared:
    """What a model's layers share."""

    def __init__(self) -> None:
        self.has_trained = False
        self.last_copies: list[Copy] = []
        self._awaiting_backward: weakref.WeakSet[Routing] = weakref.WeakSet()
        self._without_outputs: Routing | None = None  # no node keeps it alive

    def current(self) -> Routing | None:
        routing: Routing | None = getattr(this_thread, "routing", None)
        return routing if routing is not None and routing.shared is self else None

    def changed(self) -> None:
        """The model's own forward, or a hook, may change a scale or a switch."""
        if (routing := self.current()) is not None:
            routing.all_by_peft = True

    def attach(self, routing: Routing, outputs: Sequence[Tensor], first_node: int) -> None:
        """Leave the routing on the call's autograd nodes, for whichever of them recomputes a checkpoint."""
        waiting = [output.grad_fn for output in outputs]
        while waiting:
            node = waiting.pop()
            if node and eager.was_made_since(node, first_node) and self not in node.metadata:  # type: ignore[operator]
                node.metadata[self] = routing  # type: ignore[index]
                waiting += [source for source, _ in node.next_functions]
        self.has_trained, self._without_outputs = True, None if outputs else routing
        if routing.for_peft:
            self._awaiting_backward.add(routing)
        versions = list(map(eager.version_of, routing.stacked))
        register_multi_grad_hook(outputs, lambda _: self._start_backward(routing, versions), mode="any")

    def _start_backward(self, routing: Routing, versions: list[int]) -> None:
        """Autograd saves our stacks, so it cannot see what was done to the weights themselves."""
        distrust_contents()
        if versions != list(map(eager.version_of, routing.stacked)):
            raise RuntimeError(
                "lora_fused: an adapter was changed in place between forward and backward, so one of the "
                "variables needed for gradient computation has been modified by an inplace operation"
            )
        if self.last_copies is not routing.copies:  # a later call may have had other weights swapped in
            with torch.no_grad():
                make_copies(routing.copies)
        if routing.for_peft:
            self._awaiting_backward.add(routing)
            eager.after_this_backward(lambda: self._awaiting_backward.discard(routing))

    @torch.compiler.disable
    def being_recomputed(self) -> Routing | None:
        if (node := eager.running_autograd_node()) is None:
            return None
        routing: Routing | None = node.metadata.get(self)  # type: ignore[attr-defined]
        if routing is None and self._awaiting_backward:
            raise RuntimeError(
                "lora_fused: cannot tell which call's adapter_names this checkpoint recomputes; "
                "use non-reentrant checkpoints, and take the loss from the model's outputs"
            )
        return routing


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
