"""Which of a PEFT model's adapted layers the rewrites belong to."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lora_fused_patterns.rewrite.rule import Declined, Rewrite

_UNSEEN = "it did not run, ran outside the compiled graphs, or has a form that no rule knows"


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
    why_idle: str | None = None
    is_covered: bool = False


def _adapted_layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Saved copies are left out: alone, one is a plain module with nothing to fuse."""
    if hasattr(type(module), "adapter_layer_names"):
        if "modules_to_save" not in type(module).adapter_layer_names:  # type: ignore[attr-defined]
            yield path, module
        return
    for name, child in module.named_children():
        yield from _adapted_layers(child, f"{path}.{name}" if path else name)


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

    def meet(self, models: Iterable[nn.Module]) -> list[_Layer]:
        met: dict[_Layer, None] = {}
        for path, module in (found for model in models for found in _adapted_layers(model)):
            if (layer := self._of_module.get(module)) is None:
                layer = self._of_module[module] = _Layer(path)
                self._layers.append(layer)
                self._of_weight.update({own: (layer, name) for name, own in module.named_parameters()})
            layer.why_idle = _why_idle(module)
            met[layer] = None
        return list(met)

    def see(
        self, models: Iterable[nn.Module], rewrites: Iterable[Rewrite], inputs: Sequence[str]
    ) -> Callable[[Sequence[Any]], None] | None:
        """Count one graph, whose inputs have these paths.

        After a graph break one graph may serve many layers, and only its arguments tell which. The result is
        then a function to be shown them.
        """
        finder, shared = _Finder(self.meet(models)), set()
        for path in {rewrite.module_path for rewrite in rewrites if rewrite.family != "merge"}:
            own_path, layers = finder.layers_at(path)
            if len(layers) == 1:
                layers[0].is_covered = True
            elif self._layers:
                shared.add(f"{own_path or path}." if path else "")
        witnesses = [
            (position, path.removeprefix(prefix))
            for position, path in enumerate(inputs)
            for prefix in shared
            if path.startswith(prefix)
        ]

        def see_call(args: Sequence[Any]) -> None:
            for position, name in witnesses:
                if isinstance(args[position], Tensor):
                    layer, own_name = self._of_weight.get(args[position], (None, None))
                    if layer is not None and own_name == name:
                        layer.is_covered = True

        return see_call if witnesses else None

    def coverage(self, declined: Iterable[Declined]) -> Coverage | None:
        if not self._layers:
            return None
        finder = _Finder(self._layers)
        reasons = {layer: d.reason for d in declined for layer in finder.layers_at(d.module_path)[1]}
        missed = [
            Missed(layer.path, layer.why_idle or reasons.get(layer, _UNSEEN))
            for layer in self._layers
            if not layer.is_covered
        ]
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
