"""Adapted layers in a prepared model. Outside a call of that model they are PEFT's own."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import peft
from . import forwards
from .dora import norms_table
from .guards import described, guard_description
from .mix import columns, is_weighted, only, repeated
from .routing import ForPeft, Operands, Routing, SavedLinears, SavedWeights, Switchboard, TokenRows
from .state import LayerState
from .subclassing import Mixin, extend, restore, state_of


def _mixed_by_peft(
    layer: Any, for_peft: ForPeft, routing: Routing, x: Tensor, args: Any, kwargs: Any
) -> Tensor:
    mix = repeated(for_peft.mix, forwards.entries_in_a_row(x, len(for_peft.mix), routing))
    if peft.is_wrapper(layer):
        mix = only(mix, peft.adapters_of(layer))  # the others use the original
    parts = columns(mix)
    if len(parts) == 1 and not is_weighted(mix):
        return peft.mixed_forward(layer, parts[0][0], x, args, kwargs)
    total = base = peft.mixed_forward(layer, [peft.NO_ADAPTER] * len(mix), x, args, kwargs)
    for names, weights in parts:
        delta = peft.mixed_forward(layer, names, x, args, kwargs) - base
        total = total + delta * torch.tensor(weights, device=x.device).view(-1, *[1] * (base.dim() - 1))
    return total.to(base.dtype)


_mixed_by_peft_outside_graph = torch.compiler.disable(_mixed_by_peft)


def _noticed(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._lora_fused.board.changed()
        return getattr(self._plain_class, name)(self, *args, **kwargs)

    return method


class _Layer(Mixin):
    _lora_fused: LayerState
    update_layer, update, delete_adapter = map(_noticed, ("update_layer", "update", "delete_adapter"))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._lora_fused
        routing = state.board.current()
        if routing is not None:
            operands = None if routing.outdated else state.operands
        elif state.board.has_trained and (routing := state.board.being_recomputed()) is not None:
            operands = None if routing.outdated else routing.own.get(state, state.usual)
        if routing is None or "adapter_names" in kwargs:
            return self._plain_class.forward(self, *args, **kwargs)
        if operands is not None:
            return self._routed(operands, routing, *args, **kwargs)
        if peft.is_lora(self):
            kwargs = {**routing.layer_kwargs, **kwargs}
        if (for_peft := routing.for_peft) is None:
            return self._plain_class.forward(self, *args, **kwargs)
        if not args:
            raise TypeError(f"adapter_names: PEFT's {type(self).__name__} needs its input by position")
        mixed = _mixed_by_peft_outside_graph if for_peft.outside_graph else _mixed_by_peft
        return mixed(self, for_peft, routing, args[0], args[1:], kwargs)


class _Watched(dict[str, Any]):
    """A layer's scales, its adapters or their parameters, which PEFT, torch and their users write to."""

    def __init__(self, items: Mapping[str, Any], board: Switchboard) -> None:
        super().__init__(items)
        self.board = board

    def __setitem__(self, name: str, value: Any) -> None:
        self.board.changed()
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.board.changed()
        super().__delitem__(name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self.board.changed()
        super().update(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Holder(_Layer):
    """Its weights may lie in banks, so it tells the switchboard when they move."""

    def _apply(self: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        state = self._lora_fused
        state.board.changed()
        state.override = None
        if any(bank.is_changed_by(convert) for bank in state.banks.values()):
            state.release()
        return self._plain_class._apply(self, convert, *args, **kwargs)

    def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        self._lora_fused.board.was_opened = True
        self._plain_class._load_from_state_dict(self, *args, **kwargs)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._lora_fused.board.was_opened = True
        for bank in self._lora_fused.banks.values():
            bank.close_gaps()
        return self._plain_class.state_dict(self, *args, **kwargs)


class _Lora(_Holder):
    """It tells the switchboard of whatever its scales and switches must follow."""

    merge, unmerge = map(_noticed, ("merge", "unmerge"))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "scaling":
            value = _Watched(value, self._lora_fused.board)
        if name == "scaling" or name in peft.SWITCHES:
            self._lora_fused.board.changed()
        self._plain_class.__setattr__(self, name, value)


class _LinearLora(_Lora):
    def _routed(
        self: Any, operands: Operands, routing: Routing, x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        guard_description(operands)
        return forwards.linear_lora(self, x, self.base_layer(x, *args, **kwargs), operands, routing)


class _EmbeddingLora(_Lora):
    def _routed(
        self: Any, operands: Operands, routing: Routing, x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        return forwards.embedding_lora(self, x, self.base_layer(x, *args, **kwargs), operands, routing)


class _Override(_Holder):
    def _routed(
        self: Any,
        operands: SavedWeights | SavedLinears | TokenRows,
        routing: Routing,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        original = self.original_module
        if isinstance(operands, dict):
            return forwards.saved_head(original, operands, routing, args, kwargs)
        (x,) = (*args, *kwargs.values())
        if isinstance(operands, TokenRows):
            trained = (
                forwards.trained_embedding if isinstance(original, nn.Embedding) else forwards.trained_linear
            )
            return trained(original, x, operands, routing)
        if isinstance(original, nn.Embedding):
            return forwards.saved_embedding(original, x, operands, routing)
        return forwards.saved_linear(x, operands, routing)


def _mixin_for(layer: Any) -> type:
    if peft.is_plain_linear(layer):
        return _LinearLora
    if peft.is_plain_embedding(layer):
        return _EmbeddingLora
    return _Override if peft.is_wrapper(layer) else _Layer


def adopt(layer: Any, board: Switchboard) -> None:
    if state_of(layer) is not None and state_of(layer).board is not board:
        dismiss(layer)
    if state_of(layer) is None:
        extend(layer, LayerState(board), _mixin_for(layer))
    for attributes, key in peft.written_dicts(layer):
        if getattr(attributes[key], "board", None) is not board:
            attributes[key] = _Watched(attributes[key], board)


def dismiss(layer: Any) -> None:
    if (state := state_of(layer)) is not None:
        state.release()
        for attributes, key in peft.written_dicts(layer):
            attributes[key] = dict(attributes[key])
        restore(layer)


def fill_banks(layer: Any, slot_of: Mapping[str, int], count: int, rank: int, tied: Collection[int]) -> None:
    state: LayerState = layer._lora_fused
    inputs, outputs = layer.in_features, layer.out_features
    shapes = {
        "a": (count, rank, inputs),
        "b": (count, outputs, rank),
        "bias": (count, outputs),
        "magnitudes": (count, outputs),
    }
    parts = {slot_of[name]: peft.lora_parts(layer, name) for name in peft.lora_names(layer)}
    held = [own[0] for own in parts.values()] + [bank.tensor for bank in state.banks.values()]
    device = next((each.device for each in held if each is not None), torch.device("cpu"))
    for i, (role, shape) in enumerate(shapes.items()):
        state.bank(role, device).fill(
            {slot: own[i] for slot, own in parts.items() if own[i] is not None}, shape, tied
        )
    a, b, bias, magnitudes = (state.banks[role].tensor for role in shapes)
    if a is None or b is None:
        state.release()
        return
    values = [0.0] * count
    for name in peft.lora_names(layer):
        # Hot-swapping fills a tensor in place, which nothing would notice; a number it must assign.
        values[slot_of[name]] = scale = float(layer.scaling[name])
        dict.__setitem__(layer.scaling, name, scale)
    scales = state.table("scales", values, torch.promote_types(a.dtype, torch.float32), a.device)
    state.norms = None if magnitudes is None else norms_table(state.norms, magnitudes)
    state.usual = state.operands = described(Operands(a, b, bias, scales, magnitudes, state.norms))
