"""What diffusers' `set_adapters` repeats for each new strength: a walk of the model, and `set_adapter`."""

import operator
from typing import NamedTuple

from torch import nn

from ..._compat import eager, peft
from ..store.watch import Snapshot

_TRAINING, _REQUIRES_GRAD = map(operator.attrgetter, ("training", "requires_grad"))


class Walked(NamedTuple):
    """What `named_modules()` gave, and every module's children at the time."""

    modules: list[tuple[str, nn.Module]]
    seen: Snapshot

    @staticmethod
    def of(model: nn.Module) -> "Walked":
        walked = Walked(list(type(model).named_modules(model)), Snapshot())
        walked.seen.dicts(*(eager.children_of(module) for _, module in walked.modules))
        return walked


class Switched(NamedTuple):
    """What the last `set_adapter` was given, and the flags that it left on modules and parameters."""

    names: list[str]
    seen: Snapshot

    @staticmethod
    def of(layer: peft.LoraLayer) -> "Switched":
        seen, holders = Snapshot(), [each for name, each in layer.named_children() if name != "base_layer"]
        for module in (layer, *(module for holder in holders for module in holder.modules())):
            seen.value(module, _TRAINING)
            seen.dicts(eager.children_of(module), eager.parameters_of(module))
        for parameter in (parameter for holder in holders for parameter in holder.parameters()):
            seen.value(parameter, _REQUIRES_GRAD)
        return Switched([*layer.active_adapters], seen)

    def holds_for(self, names: object) -> bool:
        return names == self.names and self.seen.holds()
