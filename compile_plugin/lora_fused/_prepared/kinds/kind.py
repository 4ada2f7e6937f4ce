"""What each kind of layer answers: is this layer mine, what do I store, and what do I compute."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from ..._compat import eager, peft
from ..store.slots import Room, Use, Writes
from ..store.watch import Snapshot
from ..subclassing import has_own_forward
from .rows import Rows


class Operands(Protocol):
    """What a layer computes with. Dynamo guards what `apply` reads of it, so it should be little."""

    def apply(self, layer: Any, rows: Rows, *args: Any, **kwargs: Any) -> Any:
        """The layer's output, or `NotImplemented` for an input that PEFT's own code must take."""


class Reason(NamedTuple):
    """Why a layer keeps PEFT's own forward."""

    text: str
    only_in_mixes: bool = False  # without a mix, the pass does as much for that forward as for ours


class Reading(NamedTuple):
    """What one adapter has in one layer."""

    needs: Room = Room()
    parameters: tuple[Tensor, ...] = ()
    drops_out: bool = False
    refuses_weights: bool = False
    filters: int = 0  # its rank, in a convolution


class Kind:
    """An instance belongs to one layer, and stores what that needs of its adapters."""

    # It takes a row's whole stack at once, and a scale or a weight does no more than multiply an adapter.
    is_plain_sum = False

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer
        self.rank = 0  # the largest that it has held

    @property
    def is_steady(self) -> bool:
        """Whether its operands depend on no more than which adapters are stored."""
        return False

    @property
    def copies_scales(self) -> bool:
        """Whether `rescale` outdates its operands."""
        return True

    @property
    def has_stacked(self) -> bool:
        """Whether a graph may depend on its `rank`."""
        return False

    @property
    def family(self) -> str:
        """What the report lists it under."""
        return "embedding" if isinstance(self.layer, peft.Wrapper) else "lora"

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return True

    def adapters(self) -> dict[str, tuple[object, ...]]:
        """By name, the objects that each is made of. If one of them is replaced, the adapter is read anew."""
        return dict.fromkeys(peft.adapters_of(self.layer), ())

    def applied(self) -> list[str]:
        """The adapters that a call without `adapter_names` uses, in order."""
        layer = getattr(self.layer, "token_adapter", self.layer)
        if layer.disable_adapters or getattr(layer, "merged", False):
            return []
        held = self.adapters() if layer.active_adapters else ()
        return [name for name in layer.active_adapters if name in held]

    def check_layer(self, seen: Snapshot) -> Reason | None:
        """Like `check`, it notes in `seen` all that it and the methods after it depend on."""
        layer, base = self.layer, eager.children_of(self.layer).get("base_layer")
        for holder in layer.children():
            seen.dicts(
                *(get(holder) for get in (eager.children_of, eager.parameters_of) if holder is not base)
            )
        return Reason(f"a {type(layer).__name__} layer is of no kind that we route")

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        return Reading()

    def check_room(self, count: int) -> Reason | None:
        return None

    def put(self, slot: int, name: str | None) -> None:
        """Store an adapter that passed `check`, or empty the slot. It should cost next to nothing."""

    def rescale(self, writes: Writes) -> list[str]:
        """For a plain sum: store the scales that are new numbers, and return their adapters."""
        return []

    def operands(self, use: Use) -> Operands | None:
        """None leaves this call to PEFT's own code."""
        return None


def is_whole(weight: Tensor) -> bool:
    is_here = eager.owns_memory(weight) and weight.device.type in ("cpu", "cuda", "xla")
    return is_here and weight.is_floating_point() and weight.numel() > 0


def why_called(*modules: nn.Module) -> str | None:
    """We compute with these modules' weights, and never call them."""
    if any(map(eager.has_hooks, modules)):
        return "has hooks"
    return "has a forward that was replaced" if any(map(has_own_forward, modules)) else None
