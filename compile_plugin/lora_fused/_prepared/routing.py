"""The routing of one call, and how a layer finds it: by its thread, or from the backward pass."""

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import eager
from .mix import Mix

# Not on the modules: CUDA graphs expect a tensor found there to keep its address, and would record again.
this_thread = threading.local()


class Operands(NamedTuple):
    """What a LoRA layer computes with. Each has a leading slot axis."""

    a: Tensor
    b: Tensor
    bias: Tensor | None
    scales: Tensor
    magnitudes: Tensor | None
    norms: Tensor | None  # with a last row for no slot; negative for a slot without DoRA
    dropout: Tensor | float = 0.0  # one rate for all slots is fused
    description: str = ""  # of the tensors, if they are the layer's usual ones


class SavedWeights(NamedTuple):
    """The copies of a module that adapters saved, the original among them."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    entries: Tensor | None  # which of them each slot uses, and last, no slot; None if there is just one


class TokenRows(NamedTuple):
    """Trainable tokens, by slot. The two tables have a last entry for no slot."""

    rows: Tensor
    tokens: Tensor  # padded with -1
    columns: Tensor  # padded with other tokens, so that a head can write all of them without a clash


SavedLinears = dict[str, SavedWeights]  # of a head with several, by their names in it
AnyOperands = Operands | SavedWeights | SavedLinears | TokenRows


class ForPeft(NamedTuple):
    """The mix as a layer without banks takes it."""

    mix: Mix
    outside_graph: bool  # tracing it would compile the whole model again for each mix


@dataclass(eq=False)
class Routing:
    """With one row, it holds for the whole batch."""

    board: "Switchboard"
    slots: tuple[Tensor, ...]  # each row's first adapter, then its second, ...; -1 is none
    weights: tuple[Tensor, ...] | None = None
    sequences: tuple[Tensor, ...] = ()  # the call's inputs whose tokens a layer may fold into the batch
    # For the layers that differ from their usual operands in this call.
    own: dict[Any, AnyOperands] = field(default_factory=dict)
    for_peft: ForPeft | None = None  # None: the active adapters
    layer_kwargs: dict[str, Any] = field(default_factory=dict)
    outdated: bool = False  # the model's own forward has changed an adapter's scale or state


class Switchboard:
    """What a model's layers share."""

    def __init__(self) -> None:
        self.stale = True
        self.was_opened = False  # by a state dict; PEFT's hot swap takes one, and then rebinds weights
        self.has_trained = False
        self._awaiting_backward: weakref.WeakSet[Routing] = weakref.WeakSet()

    def current(self) -> Routing | None:
        routing: Routing | None = getattr(this_thread, "routing", None)
        return routing if routing is not None and routing.board is self else None

    def changed(self) -> None:
        self.stale = True
        if (routing := self.current()) is not None:
            routing.outdated = True

    def attach(self, routing: Routing, outputs: Iterable[Any], first_node: int) -> None:
        """Leave the routing on the call's autograd nodes, for whichever of them recomputes a checkpoint."""
        waiting: list[Any] = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
        while waiting:
            node = waiting.pop()
            if node and eager.was_made_since(node, first_node) and self not in node.metadata:
                node.metadata[self] = routing
                waiting += [source for source, _ in node.next_functions]
        self.has_trained = True
        if routing.for_peft:
            self._awaiting_backward.add(routing)

    @torch.compiler.disable
    def being_recomputed(self) -> Routing | None:
        node = eager.running_autograd_node()
        if node is not None and self not in node.metadata and self._awaiting_backward:
            raise RuntimeError(
                "lora_fused: cannot tell which call's adapter_names this checkpoint recomputes; "
                "use non-reentrant checkpoints, and take the loss from the model's outputs"
            )
        return None if node is None else node.metadata.get(self)
