"""Adapted layers in a prepared model. Outside a call of that model they are PEFT's own."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lora_fused_patterns.torch_internals import mark_static

from . import peft_internals
from .bank import Bank
from .mix import columns, is_weighted, repeated
from .routing import ForPeft, Operands, Routing, Switchboard
from .subclassing import Mixin, extend, restore, state_of


class LayerState:
    """The compiled forward reads only `board`, `operands` and `for_peft`, so a new mix passes its guards."""

    def __init__(self, board: Switchboard) -> None:
        self.board = board
        self.banks = {"a": Bank(), "b": Bank(), "bias": Bank()}
        self.usual: Operands | None = None  # None: PEFT's forward runs
        self.operands: Operands | None = None
        self.for_peft: ForPeft | None = None
        self._tables: dict[str, tuple[list[float], Tensor]] = {}
        self._frozen: set[str] = set()

    def table(self, name: str, values: list[float], like: Tensor) -> Tensor:
        """A number for each slot. It is updated in place, since a CUDA graph holds its address."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        held, tensor = self._tables.get(name, (None, None))
        wanted, must_stay = (len(values), dtype, like.device), name in self._frozen and held != values
        if tensor is None or (len(tensor), tensor.dtype, tensor.device) != wanted or must_stay:
            held, tensor = None, mark_static(like.new_empty(len(values), dtype=dtype))
            self._frozen.discard(name)
        if held != values:
            tensor.copy_(torch.tensor(values, dtype=dtype, device="cpu"))
        self._tables[name] = values, tensor
        return tensor

    def freeze_tables(self) -> None:
        """A backward pass may yet read them, so the next change goes into a new tensor."""
        self._frozen.update(self._tables)

    def release(self) -> None:
        for bank in self.banks.values():
            bank.release()
        self.usual = self.operands = None


def gather_matmul(x: Tensor, base: Tensor, operands: Operands, routing: Routing) -> Tensor:
    """base + each row's adapters, in plain PyTorch."""
    rows = routing.slots[0].shape[0]
    if x.numel() == 0:
        return base
    _repeats(x, rows, routing)
    tokens = x.reshape(rows, -1, x.shape[-1]).to(operands.a.dtype)
    total = base
    for i, on_any_device in enumerate(routing.slots):
        slots = on_any_device.to(x.device)
        # Masking the matrices, not the product, keeps a NaN from the other rows' gradients too.
        used = (slots >= 0)[:, None, None]
        a, b = torch.where(used, operands.a[slots], 0), torch.where(used, operands.b[slots], 0)
        scale = operands.scales[slots][:, None, None]
        if routing.weights is not None:
            scale = scale * routing.weights[i].to(x.device)[:, None, None]
        kept = tokens
        if operands.dropout_rates is not None:
            rate = operands.dropout_rates[slots][:, None, None]
            keep = torch.rand_like(tokens, dtype=rate.dtype) >= rate
            kept = (tokens * torch.where(keep, 1 / (1 - rate), 0)).to(tokens.dtype)
        total = total + (kept @ a.mT @ b.mT * scale).reshape(base.shape)
        if operands.bias is not None:
            bias = torch.where(used, operands.bias[slots][:, None], 0) * scale
            total = total + bias.expand(-1, tokens.shape[1], -1).reshape(base.shape)
    return total.to(base.dtype)


def _repeats(x: Tensor, rows: int, routing: Routing) -> int:
    """How many of x's leading entries belong to each row. Patches or an expert's tokens could be anyone's."""
    if rows == 1 or x.shape[0] == rows:
        return x.shape[0] // rows
    for sequence in routing.sequences:
        if x.dim() == 2 and x.shape[0] == rows * sequence.shape[1]:
            return sequence.shape[1]
    raise ValueError(
        f"adapter_names: it has length {rows}, but a layer's input has shape {tuple(x.shape)}; "
        "expected the batch on its first axis"
    )


def _mixed_by_peft(
    layer: Any, for_peft: ForPeft, routing: Routing, x: Tensor, args: Any, kwargs: Any
) -> Tensor:
    mix = repeated(for_peft.mix, _repeats(x, len(for_peft.mix), routing))
    parts = columns(mix)
    if len(parts) == 1 and not is_weighted(mix):
        return peft_internals.mixed_forward(layer, parts[0][0], x, args, kwargs)
    total = base = peft_internals.mixed_forward(
        layer, [peft_internals.NO_ADAPTER] * len(mix), x, args, kwargs
    )
    for names, weights in parts:
        delta = peft_internals.mixed_forward(layer, names, x, args, kwargs) - base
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
            for_peft = (state.for_peft or routing.for_peft) if operands is None else None
        elif state.board.has_trained and (routing := state.board.being_recomputed()) is not None:
            operands = None if routing.outdated else routing.own.get(state, state.usual)
            for_peft = routing.for_wrappers.get(state, routing.for_peft)
        if routing is None or "adapter_names" in kwargs:
            return self._plain_class.forward(self, *args, **kwargs)
        if operands is not None:
            x = args[0] if args else kwargs.pop("x")
            return gather_matmul(x, self.base_layer(x, *args[1:], **kwargs), operands, routing)
        if peft_internals.is_lora(self):
            kwargs = {**routing.layer_kwargs, **kwargs}
        if for_peft is None:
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


class _LinearLayer(_Layer):
    """It tells the switchboard of whatever its banks and scales must follow."""

    merge, unmerge = map(_noticed, ("merge", "unmerge"))

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "scaling":
            value = _Watched(value, self._lora_fused.board)
        if name == "scaling" or name in peft_internals.SWITCHES:
            self._lora_fused.board.changed()
        self._plain_class.__setattr__(self, name, value)

    def _apply(self: Any, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        state = self._lora_fused
        state.board.changed()
        for bank in state.banks.values():
            bank.release_if_changed_by(convert)
        if state.banks["a"].tensor is None:
            state.release()
        return self._plain_class._apply(self, convert, *args, **kwargs)

    def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        self._lora_fused.board.was_opened = True
        self._plain_class._load_from_state_dict(self, *args, **kwargs)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._lora_fused.board.was_opened = True
        self._lora_fused.banks["b"].close_gaps()
        return self._plain_class.state_dict(self, *args, **kwargs)


def _watched_dicts(layer: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each as its owner's attributes and its key there."""
    if peft_internals.is_plain_linear(layer):
        yield vars(layer), "scaling"
        for parts in (layer.lora_A, layer.lora_B, layer.lora_dropout):
            yield vars(parts), "_modules"
        for part in (*layer.lora_A.values(), *layer.lora_B.values()):
            yield vars(part), "_parameters"


def adopt(layer: Any, board: Switchboard) -> None:
    if state_of(layer) is not None and state_of(layer).board is not board:
        dismiss(layer)
    if state_of(layer) is None:
        extend(layer, LayerState(board), _LinearLayer if peft_internals.is_plain_linear(layer) else _Layer)
    for attributes, key in _watched_dicts(layer):
        if getattr(attributes[key], "board", None) is not board:
            attributes[key] = _Watched(attributes[key], board)


def dismiss(layer: Any) -> None:
    if (state := state_of(layer)) is not None:
        state.release()
        for attributes, key in _watched_dicts(layer):
            attributes[key] = dict(attributes[key])
        restore(layer)


def fill_banks(layer: Any, slot_of: Mapping[str, int], count: int, rank: int, tied: Collection[int]) -> None:
    state: LayerState = layer._lora_fused
    inputs, outputs = layer.in_features, layer.out_features
    parts: dict[str, tuple[nn.ModuleDict, str, tuple[int, ...]]] = {
        "a": (layer.lora_A, "weight", (count, rank, inputs)),
        "b": (layer.lora_B, "weight", (count, outputs, rank)),
        "bias": (layer.lora_B, "bias", (count, outputs)),
    }
    for role, (modules, attribute, shape) in parts.items():
        found = ((slot_of[name], getattr(module, attribute)) for name, module in modules.items())
        state.banks[role].fill({slot: p for slot, p in found if p is not None}, shape, tied)
    a, b, bias = (bank.tensor for bank in state.banks.values())
    if a is None or b is None:
        state.release()
        return
    values = [0.0] * count
    for name in layer.lora_A:
        # Hot-swapping fills a tensor in place, which nothing would notice; a number it must assign.
        values[slot_of[name]] = scale = float(layer.scaling[name])
        dict.__setitem__(layer.scaling, name, scale)
    state.usual = state.operands = Operands(a, b, bias, state.table("scales", values, a))
