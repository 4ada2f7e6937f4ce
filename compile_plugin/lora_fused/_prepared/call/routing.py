"""The routing of one call, and how a layer finds it: by its thread, or from the backward pass."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import eager
from ..kinds.kind import Operands
from ..kinds.rows import Rows
from .mix import Mix

# Not on the modules: CUDA graphs expect a tensor found there to keep its address, and would record again.
this_thread = threading.local()


class ForPeft(NamedTuple):
    """The mix as a layer that keeps PEFT's own forward takes it."""

    mix: Mix
    outside_graph: bool  # tracing it would compile the whole model again for each mix


class Port:
    """All that compiled code reads of a layer's state, so that a new mix passes its guards."""

    def __init__(self, board: "Board") -> None:
        self.board = board
        self.usual: Operands | None = None  # None: PEFT's forward runs
        self.operands: Operands | None = None  # those of the call in progress


@dataclass(eq=False, kw_only=True)
class Routing(Rows):
    board: "Board"
    own: dict[Port, Operands | None] = field(default_factory=dict)  # where they are not the usual ones
    for_peft: ForPeft | None = None  # None: the active adapters
    layer_kwargs: dict[str, object] = field(default_factory=dict)
    all_by_peft: bool = False
    stacked: list[Tensor] = field(default_factory=list)  # the weights that a backward pass reads from stacks


class Board:
    """What a model's layers share."""

    def __init__(self) -> None:
        self.has_trained = False
        self._awaiting_backward: weakref.WeakSet[Routing] = weakref.WeakSet()

    def current(self) -> Routing | None:
        routing: Routing | None = getattr(this_thread, "routing", None)
        return routing if routing is not None and routing.board is self else None

    def changed(self) -> None:
        """The model's own forward, or a hook, may change a scale or a switch."""
        if (routing := self.current()) is not None:
            routing.all_by_peft = True

    def attach(self, routing: Routing, outputs: Iterable[Tensor], first_node: int) -> None:
        """Leave the routing on the call's autograd nodes, for whichever of them recomputes a checkpoint."""
        waiting = [output.grad_fn for output in outputs]
        while waiting:
            node = waiting.pop()
            if node and eager.was_made_since(node, first_node) and self not in node.metadata:  # type: ignore[operator]
                node.metadata[self] = routing  # type: ignore[index]
                waiting += [source for source, _ in node.next_functions]
        self.has_trained = True
        if routing.for_peft:
            self._awaiting_backward.add(routing)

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
    for port in old.own if old else ():
        port.operands = port.usual
    for port, operands in new.own.items() if new else ():
        port.operands = operands
