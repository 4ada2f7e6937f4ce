"""Adapted layers in a prepared model. Outside a call of that model they are PEFT's own."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..._compat import peft
from ..kinds import kind_of
from ..kinds.kind import Reason
from ..kinds.linear import NUMBERS
from ..kinds.rows import RowError, Rows, Unit
from ..subclassing import Mixin, extend, plain_class, restore, state_of
from .mix import Mix, columns, is_weighted, only, repeated
from .routing import Routing, Shared, TracedState
from .switching import Switched


class Settings(NamedTuple):
    """A layer's attributes, but for the values of its scales and for which list names its active adapters."""

    objects: list[object]
    values: list[object]

    @staticmethod
    def of(layer: nn.Module) -> "Settings":
        attributes = vars(layer)
        switches = [
            [*each] if isinstance(each, list) else each for each in map(attributes.get, peft.SWITCHES)
        ]
        scales = attributes.get("scaling")
        numbers = (
            {n: isinstance(s, NUMBERS) or id(s) for n, s in scales.items()}
            if isinstance(scales, dict)
            else {}
        )
        others = {**attributes, **dict.fromkeys(peft.SWITCHES)}
        return Settings([*others.values()], [[*others], switches, numbers])

    def are_like(self, other: "Settings") -> bool:
        return self.values == other.values and all(map(operator.is_, self.objects, other.objects))


class LayerState(TracedState):
    def __init__(self, layer: nn.Module, path: str, shared: Shared) -> None:
        super().__init__(shared)
        self.layer: peft.TunerLayer = layer
        self.path = path
        self.own_reason: Reason | None = None
        self.switches: object = None
        self.resets: dict[str, object] = {}  # watched, like the layer's own dicts
        self.reset()

    def reset(self) -> None:
        """Let go of all that is stored. The next call reads the layer anew."""
        self.kind, self.usual, self.operands = kind_of(self.layer)(self.layer), None, None
        self.settings: Settings | None = None
        self.switched: Switched | None = None
        self.made_of: dict[str, tuple[object, ...]] = {}
        self.slot_of: dict[str, int] = {}  # of the adapters that its kind holds
        self.ready: set[int] = set()  # the slots for which the usual operands hold
        self.resets["last"] = object()


@dataclass(eq=False)
class Refused:
    """The operands of a layer whose tokens could be anyone's."""

    cause: str

    def apply(self, layer: nn.Module, rows: Rows, *args: object, **kwargs: object) -> NoReturn:
        raise RowError(layer, self.cause)


class Untraced:
    """The operands of a layer whose forward Dynamo must not see."""

    @torch.compiler.disable
    def apply(self, layer: nn.Module, rows: Rows, *args: object, **kwargs: object) -> object:
        return plain_class(layer).forward(layer, *args, **kwargs)


def _mixed_by_peft(
    layer: nn.Module, routing: Routing, args: Sequence[Any], kwargs: Mapping[str, object]
) -> Tensor:
    assert routing.for_peft is not None
    mix, (x, *others) = routing.for_peft.by_row(), args
    each = routing.entries_in_each(len(mix), layer, x)
    if routing.unit is not Unit.TOKENS:
        return _by_rows(layer, repeated(mix, each), args, kwargs)
    if routing.layer_kwargs or not peft.works_by_token(layer):
        raise RowError(layer, "it keeps PEFT's own code, which takes no packed sequences")
    tokens = x.shape[: x.dim() - x.is_floating_point()]
    out = _by_rows(layer, mix, (x.reshape(len(mix), 1, *x.shape[len(tokens) :]), *others), kwargs)
    return out.reshape(*tokens, -1)


def _by_rows(layer: nn.Module, mix: Mix, args: Sequence[Any], kwargs: Mapping[str, object]) -> Tensor:
    if isinstance(layer, peft.Wrapper):
        mix = only(mix, peft.adapters_of(layer))  # the others use the original

    def forward(names: list[str]) -> Tensor:
        return peft.mixed_forward(plain_class(layer), layer, args, {**kwargs, "adapter_names": names})

    parts, x = columns(mix), args[0]
    if len(parts) == 1 and not is_weighted(mix):
        return forward(parts[0][0])
    total = base = forward([peft.NO_ADAPTER] * len(mix))
    for names, weights in parts:
        by_row = torch.tensor(weights, device=x.device).view(-1, *[1] * (base.dim() - 1))
        total = total + (forward(names) - base) * by_row
    return total.to(base.dtype)


_mixed_by_peft_outside_graph = torch.compiler.disable(_mixed_by_peft)


def _by_peft(layer: Any, routing: Routing, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
    if isinstance(layer, peft.LoraLayer):
        kwargs = {**routing.layer_kwargs, **kwargs}
    if routing.for_peft is None:
        return layer._plain_class.forward(layer, *args, **kwargs)
    if not args:
        raise TypeError(f"adapter_names: PEFT's {type(layer).__name__} needs its input by position")
    mixed = _mixed_by_peft_outside_graph if routing.for_peft.outside_graph else _mixed_by_peft
    return mixed(layer, routing, args, kwargs)


@torch.compiler.disable
def _scaled_by_peft(layer: Any, routing: Routing, args: Sequence[Any], kwargs: Mapping[str, object]) -> Any:
    """For a layer that turns to PEFT's code in the middle of a call whose scale is in its weights."""
    own = layer.scaling
    vars(layer)["scaling"] = {name: scale * routing.scale for name, scale in own.items()}
    try:
        return _by_peft(layer, routing, args, kwargs)
    finally:
        vars(layer)["scaling"] = own


class _Scales(dict[str, Any]):
    def __init__(self, items: Mapping[str, object], shared: Shared) -> None:
        super().__init__(items)
        self.shared = shared

    def __setitem__(self, name: str, value: object) -> None:
        self.shared.changed()
        super().__setitem__(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.shared.changed()
        super().update(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class _Layer(Mixin):
    """It reports a scale or a switch that changes in the middle of a call."""

    _lora_fused: LayerState

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._lora_fused
        if (routing := state.shared.current()) is not None:
            operands = state.operands
        elif state.shared.has_trained and (routing := state.shared.being_recomputed()) is not None:
            operands = routing.own.get(state, state.usual)
        if routing is None or "adapter_names" in kwargs:
            return self._plain_class.forward(self, *args, **kwargs)
        rows = routing if routing.parts is None else routing.parts.get(state.part, routing)
        if operands is not None and (not routing.all_by_peft or isinstance(operands, (Refused, Untraced))):
            out = operands.apply(self, rows, *args, **kwargs)
            if out is not NotImplemented:
                return out
        by_peft = _by_peft if routing.scale is None else _scaled_by_peft
        return by_peft(self, rows, args, kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "scaling" or name in peft.SWITCHES:
            self._lora_fused.shared.changed()
        self._plain_class.__setattr__(self, name, value)

    def _apply(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        """After `.to()`, nothing of ours may keep the old memory alive."""
        before = [(each.dtype, each.device) for each in self.parameters()]
        self._plain_class._apply(self, *args, **kwargs)
        if before != [(each.dtype, each.device) for each in self.parameters()]:
            self._lora_fused.shared.changed()
            self._lora_fused.reset()
        return self


def _noticed(plain: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(plain)  # diffusers reads the signature of `merge`
    def method(self: _Layer, *args: object, **kwargs: object) -> object:
        self._lora_fused.shared.changed()
        return plain(self, *args, **kwargs)

    return method


def _unless_repeated(plain: Any) -> Callable[..., None]:
    @functools.wraps(plain)
    def set_adapter(self: Any, adapter_names: object, *args: object, **kwargs: object) -> None:
        state = self._lora_fused
        if args or kwargs or torch.compiler.is_compiling() or adapter_names != self.active_adapters:
            plain(self, adapter_names, *args, **kwargs)
        elif state.switched and state.switched.holds_for(adapter_names):
            vars(self)[peft.ACTIVE] = adapter_names
        else:
            plain(self, adapter_names)
            state.switched = Switched.of(self)

    return set_adapter


def _noticed_methods(plain: type[nn.Module]) -> dict[str, object]:
    names = (
        "update_layer",
        "update",
        "delete_adapter",
        *("merge", "unmerge") * (not peft.merges_in_its_forward(plain)),
    )
    methods: dict[str, object] = {
        name: _noticed(getattr(plain, name)) for name in names if hasattr(plain, name)
    }
    if getattr(plain, "set_adapter", None) is peft.TunerLayer.set_adapter:
        methods["set_adapter"] = _unless_repeated(peft.TunerLayer.set_adapter)
    return methods


def adopt(layer: nn.Module, path: str, shared: Shared) -> LayerState:
    if state_of(layer) is None or state_of(layer).shared is not shared:
        peft.check(layer)
        dismiss(layer)
        extend(layer, LayerState(layer, path, shared), _Layer, methods=_noticed_methods)
    state: LayerState = state_of(layer)
    state.path = path
    return state


def notice_scales(state: LayerState) -> None:
    attributes = vars(state.layer)
    if (
        isinstance(state.layer, peft.LoraLayer)
        and getattr(attributes["scaling"], "shared", None) is not state.shared
    ):
        attributes["scaling"] = _Scales(attributes["scaling"], state.shared)


def dismiss(layer: nn.Module) -> None:
    if (state := state_of(layer)) is not None:
        state.reset()
        if isinstance(vars(layer).get("scaling"), _Scales):
            vars(layer)["scaling"] = dict(vars(layer)["scaling"])
        restore(layer)
