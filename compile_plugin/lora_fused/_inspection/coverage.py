"""Which of a PEFT model's adapted layers the rewrites belong to."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lora_fused_patterns.rewrite.rule import Declined, Rewrite

from .._compat import dynamo, frames
from .._diagnosis import why_hidden
from .interruptions import Interruption

_OUTSIDE = "it lies outside the modules that were compiled"
_DISABLED = "it runs outside the compiled graphs, under torch.compiler.disable"
_AT_THE_LIMIT = "it is in no graph, and Dynamo had reached its recompile limit"
_PARTLY_DISABLED = "it is in no graph, and torch.compiler.disable keeps part of the call out of them"
_UNUSED = "the calls that were compiled used none of its adapters"
_NOT_RUN = "it did not run in the calls that were compiled"


@dataclass(frozen=True)
class Missed:
    module_path: str
    reason: str


@dataclass(frozen=True)
class Coverage:
    layers: int
    covered: int
    missed: list[Missed]


@dataclass(eq=False)
class _Layer:
    path: str
    family: str
    kind: type
    why_idle: str | None = None
    why_hidden: str | None = None  # a known limit of Dynamo or of PEFT
    why_eager: str | None = None
    why_left: str | None = None  # known once a graph has read its weights
    is_covered: bool = False
    outer: "_Layer | None" = None  # the wrapper of another parameter of its module, which it computes too

    def cover(self) -> None:
        self.is_covered = True
        if self.outer is not None:
            self.outer.cover()

    def was_traced(self, weight_name: str, disable: Collection[str]) -> None:
        if self.family in disable:
            self.why_left = f"the option `disable` turns the {self.family} family off"
        elif "base_layer" in weight_name.split("."):
            self.why_left = self.why_left or _UNUSED
        else:
            self.why_left = f"no rule knows the form of {self.kind.__module__}.{self.kind.__name__}"

    def why_cut(self, interruptions: Sequence[Interruption]) -> str | None:
        file = f"{getattr(inspect.getmodule(self.kind), '__file__', None)}:"
        inside = (each for each in interruptions if each.source_line.startswith(file))
        breaks = (each.reason for each in inside if not each.kind.startswith("recompile"))
        return next((f"Dynamo breaks the graph inside it: {reason}" for reason in breaks), None)


def _adapted_layers(module: nn.Module, path: str = "", *above: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each with the modules from itself up. A saved copy alone has nothing to fuse, and is left out."""
    children = dict(module.named_children())
    if hasattr(type(module), "adapter_layer_names"):
        if "modules_to_save" not in type(module).adapter_layer_names:  # type: ignore[attr-defined]
            yield path, (module, *above)
        children = {name: child for name, child in children.items() if name == "base_layer"}
    for name, child in children.items():
        yield from _adapted_layers(child, f"{path}.{name}" if path else name, module, *above)


def _why_eager(upwards: Sequence[nn.Module], is_compiled_in_parts: bool) -> str | None:
    nearest = next((mark for module in upwards if (mark := dynamo.is_compiled(module)) is not None), None)
    return _DISABLED if nearest is False else _OUTSIDE if nearest is None and is_compiled_in_parts else None


def _why_in_no_graph(interruptions: Sequence[Interruption]) -> str:
    """Dynamo compiles whatever a function that it gave up on calls, but for these two cases."""
    if any(each.kind == "recompile limit" for each in interruptions):
        return _AT_THE_LIMIT
    is_disabled = any("torch.compiler.disable" in each.reason for each in interruptions)
    return _PARTLY_DISABLED if is_disabled else _NOT_RUN


def _running_module() -> nn.Module | None:
    owners = (frame.f_locals.get("self") for frame in frames.callers())
    return next((each for each in owners if isinstance(each, nn.Module)), None)


def _why_idle(layer: Any) -> str | None:
    layer = getattr(layer, "token_adapter", layer)
    if getattr(layer, "merged", False):
        return "its adapters are merged into the base"
    if layer.disable_adapters:
        return "its adapters are disabled"
    holders = (getattr(layer, name, ()) for name in layer.adapter_layer_names)
    has_active = any(adapter in holder for holder in holders for adapter in layer.active_adapters)
    return None if has_active else "none of its adapters is active"


class Tally:
    """It holds no module and no weight."""

    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._of_module: weakref.WeakKeyDictionary[nn.Module, _Layer] = weakref.WeakKeyDictionary()
        self._of_weight: Any = WeakTensorKeyDictionary()  # -> the layer, and the weight's name in it
        self._weight_names: set[str] = set()

    def meet(self, models: Iterable[nn.Module]) -> list[_Layer]:
        met: dict[_Layer, None] = {}
        for model in models:
            is_compiled_in_parts = any(map(dynamo.is_compiled, model.modules()))
            for path, upwards in _adapted_layers(model):
                layer = self._of_module.get(upwards[0]) or self._add(path, upwards[0])
                layer.why_idle = _why_idle(upwards[0])
                layer.why_hidden = next((found[0] for found in map(why_hidden, upwards) if found), None)
                layer.why_eager = _why_eager(upwards, is_compiled_in_parts)
                if upwards[1:] and all(hasattr(each, "parameter_name") for each in upwards[:2]):
                    layer.outer = self._of_module.get(upwards[1])
                met[layer] = None
        return list(met)

    def _add(self, path: str, module: nn.Module) -> _Layer:
        is_table = any(isinstance(each, nn.Embedding) for each in module.modules())
        layer = self._of_module[module] = _Layer(path, "embedding" if is_table else "lora", type(module))
        self._layers.append(layer)
        self._of_weight.update({own: (layer, name) for name, own in module.named_parameters()})
        self._weight_names.update(name for name, _ in module.named_parameters())
        return layer

    def see(
        self,
        models: Iterable[nn.Module],
        rewrites: Iterable[Rewrite],
        inputs: Sequence[str],
        disable: Collection[str],
    ) -> Callable[[Sequence[Any]], None] | None:
        """Count one graph, whose inputs have these paths.

        After a graph break one graph may serve many layers, and only its arguments tell which. The result is
        then a function to be shown them.
        """
        finder, shared = _Finder(self.meet(models)), set()
        for path in {rewrite.module_path for rewrite in rewrites if rewrite.family != "merge"}:
            own_path, layers = finder.layers_at(path)
            if len(layers) == 1:
                layers[0].cover()
            elif self._layers:
                shared.add(f"{own_path or path}." if path else "")
        witnesses = [
            (position, path.removeprefix(prefix))
            for position, path in enumerate(inputs)
            for prefix in shared
            if path.startswith(prefix)
        ]

        unplaced = []
        for position, path in enumerate(inputs):
            if not self._weight_names.isdisjoint(_endings(path)):
                own_path, layers = finder.layers_at(path)
                if len(layers) == 1:
                    layers[0].was_traced(path.removeprefix(own_path), disable)
                else:
                    unplaced.append(position)

        def see_call(args: Sequence[Any]) -> None:
            for weight in (args[position] for position in unplaced):
                if isinstance(weight, Tensor) and weight in self._of_weight:
                    owner, name = self._of_weight[weight]
                    owner.was_traced(name, disable)
            for position, name in witnesses:
                if isinstance(args[position], Tensor):
                    layer, own_name = self._of_weight.get(args[position], (None, None))
                    if layer is not None and own_name == name:
                        layer.cover()
            # A prepared layer's graph reads none of its parameters, but runs inside its call.
            if "" in shared and (module := _running_module()) is not None and module in self._of_module:
                self._of_module[module].cover()

        return see_call if shared or unplaced else None

    def coverage(
        self, declined: Iterable[Declined], interruptions: Sequence[Interruption]
    ) -> Coverage | None:
        if not self._layers:
            return None
        finder = _Finder(self._layers)
        reasons = {layer: d.reason for d in declined for layer in finder.layers_at(d.module_path)[1]}
        otherwise = _why_in_no_graph(interruptions)
        fused_kinds = {layer.kind for layer in self._layers if layer.is_covered}

        def cause(layer: _Layer) -> str:
            if known := layer.why_idle or reasons.get(layer) or layer.why_hidden:
                return known
            if layer.why_left:
                return layer.why_cut(interruptions) or layer.why_left
            return (
                layer.why_eager
                or (layer.kind not in fused_kinds and layer.why_cut(interruptions))
                or otherwise
            )

        missed = [Missed(layer.path, cause(layer)) for layer in self._layers if not layer.is_covered]
        return Coverage(len(self._layers), len(self._layers) - len(missed), missed)


class _Finder:
    """A graph's paths start at the traced function, which may lie above or below the model."""

    def __init__(self, layers: Iterable[_Layer]) -> None:
        self._by_ending: dict[str, list[_Layer]] = defaultdict(list)
        self._by_path: dict[str, list[_Layer]] = defaultdict(list)
        for layer in layers:
            self._by_path[layer.path].append(layer)
            for ending in _endings(layer.path):
                self._by_ending[ending].append(layer)

    def layers_at(self, path: str) -> tuple[str, list[_Layer]]:
        """The layers that a path may name or lie inside, and the part of it that names them."""
        while path:
            above = (self._by_path[ending] for ending in _endings(path) if ending in self._by_path)
            if layers := self._by_ending.get(path) or next(above, None):
                return path, layers
            path = path.rpartition(".")[0]
        return "", []


def _endings(path: str) -> list[str]:
    steps = path.split(".")
    return [".".join(steps[first:]) for first in range(len(steps))]
