"""`modules_to_save`: each adapter has a copy of a whole embedding, linear layer or head.

A copy is as large as the original, so it stays where it is, and the graph takes a tensor for each slot.
A slot without a copy gets the original, and never reads it.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_fused_kernels.embedding.heads import routed_linear
from lora_fused_kernels.embedding.lookup import MAX_TABLES

from ..._compat import eager, peft
from ..._compat.dynamo import mark_static
from ..store.slots import Use
from ..store.stacks import Numbers
from ..store.watch import Snapshot
from ..subclassing import plain_class
from .kind import Kind, Operands, Reading, Reason
from .linear import autocast_dtype
from .plain_modules import scaled_like, why_not_plain
from .rows import Rows

Weights = dict[str, Tensor]  # one copy's, by their names in it


@dataclass(eq=False, slots=True)
class SavedOperands:
    copies: tuple[Weights, ...]  # the original is among them
    entries: Tensor | None  # which of them each slot uses, and last, no slot; None if there is just one

    def apply(self, layer: peft.SavedModuleWrapper, rows: Rows, *args: Any, **kwargs: Any) -> Any:
        original = layer.original_module
        if not isinstance(original, (nn.Linear, nn.Embedding, nn.Sequential)):
            return type(original).forward(_Head(self, layer, rows), *args, **kwargs)
        (x,) = (*args, *kwargs.values())
        if not isinstance(original, nn.Sequential):
            return (self.linear if isinstance(original, nn.Linear) else self._embedding)(layer, rows, "", x)
        for name in eager.children_of(original):
            x = getattr(_Head(self, layer, rows), name)(x)
        return x

    def _entries(self, rows: Rows) -> Tensor:
        """Which copy each row uses. At most one of a row's adapters has any but the original."""
        assert self.entries is not None
        first, *others = (self.entries[slots] for slots, _ in rows.columns(self.entries.device))
        for entries in others:
            first = torch.where(entries != self.entries[-1], entries, first)
        return first

    def _embedding(self, layer: peft.SavedModuleWrapper, rows: Rows, _: str, x: Tensor) -> Tensor:
        padding = layer.original_module.padding_idx
        out = F.embedding(x, self.copies[0]["weight"], padding)
        if self.entries is not None and x.numel():
            entries = self._entries(rows)[:, None].expand_as(rows.split(layer, x)).reshape(*x.shape, 1)
            for entry, copy in enumerate(self.copies[1:], 1):
                out = torch.where(entries == entry, F.embedding(x, copy["weight"], padding), out)
        return scaled_like(layer.original_module, out)

    def linear(self, layer: peft.SavedModuleWrapper, rows: Rows, prefix: str, x: Tensor) -> Tensor:
        """Plain PyTorch cannot choose a weight by a tensor without reading them all, so this calls the op."""
        weights = [copy[prefix + "weight"] for copy in self.copies]
        biases = [copy[prefix + "bias"] for copy in self.copies if prefix + "bias" in copy]
        if self.entries is None or x.numel() == 0:
            return F.linear(x, weights[0], biases[0] if biases else None)
        dtype = autocast_dtype(weights[0].dtype, x.device)
        tokens = rows.split(layer, x).flatten(0, 1).to(dtype)
        out: Tensor = routed_linear(tokens, weights, biases, self._entries(rows), dtype)
        return out.view(*x.shape[:-1], out.shape[1])


class _Head:
    """What a head's forward gets as `self`: the original, with routed linear layers."""

    def __init__(self, operands: SavedOperands, layer: peft.SavedModuleWrapper, rows: Rows) -> None:
        self._operands, self._layer, self._rows = operands, layer, rows

    def __getattr__(self, name: str) -> Any:
        if f"{name}.weight" in self._operands.copies[0]:
            return functools.partial(self._operands.linear, self._layer, self._rows, f"{name}.")
        return getattr(self._layer.original_module, name)


def _aliases(module: nn.Module) -> Weights:
    return {name: mark_static(parameter.detach()) for name, parameter in module.named_parameters()}


def _traits(module: nn.Module) -> object:
    tensors = [(p.shape, p.stride(), p.dtype, p.device) for p in module.parameters()]
    scale = torch.as_tensor(getattr(module, "embed_scale", 1)).tolist()
    drops = [part.p * part.training for part in module.modules() if isinstance(part, nn.Dropout)]
    return type(module), tensors, getattr(module, "padding_idx", None), scale, drops


class SavedModule(Kind):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._original: Snapshot | None = None  # the same one for as long as the original is unchanged
        self._reason: Reason | None = None
        self._copies: dict[int, tuple[str, Weights]] = {}
        self._originals: dict[int, Weights] = {}  # Dynamo would take one alias in two slots for one input
        self._entries = Numbers(), Numbers()

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return plain_class(layer) is peft.SavedModuleWrapper

    def check_layer(self, seen: Snapshot) -> Reason | None:
        if self._original is None or not self._original.holds():
            self._original, self._originals = Snapshot(), {}
            self._original.dicts(eager.children_of(self.layer))
            self._reason = why_not_plain(self.layer.original_module, self._original)
        seen.include(self._original)
        seen.dicts(eager.children_of(self.layer.modules_to_save))
        return self._reason

    def adapters(self) -> dict[str, tuple[object, ...]]:
        return {name: (copy, self._original) for name, copy in self.layer.modules_to_save.items()}

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        copy = self.layer.modules_to_save[name]
        if reason := why_not_plain(copy, seen):
            return reason
        if _traits(copy) != _traits(self.layer.original_module):
            return Reason("a saved copy differs from the original in its kind, shape, dtype or device", True)
        return Reading(parameters=tuple(copy.parameters()))

    def check_room(self, count: int) -> Reason | None:
        most = MAX_TABLES - 1
        return (
            Reason(f"saved modules are routed among at most {most} adapters", True) if count > most else None
        )

    def put(self, slot: int, name: str | None) -> None:
        self._copies.pop(slot, None)
        if name is not None:
            self._copies[slot] = name, _aliases(self.layer.modules_to_save[name])

    def _weights(self, slot: int) -> Weights:
        """The original's for -1, and for a slot without a copy."""
        if slot not in self._copies and slot not in self._originals:
            self._originals[slot] = _aliases(self.layer.original_module)
        return self._copies[slot][1] if slot in self._copies else self._originals[slot]

    def _trained(self, slot: int) -> Weights | None:
        """With its parameters in place of the aliases, if any of them trains."""
        module = (
            self.layer.modules_to_save[self._copies[slot][0]] if slot >= 0 else self.layer.original_module
        )
        trained: Weights = {name: each for name, each in module.named_parameters() if each.requires_grad}
        return {**self._weights(slot), **trained} if trained else None

    def operands(self, use: Use) -> Operands | None:
        if use.is_mixed:
            used = [-1, *self._copies.keys() & use.slot_of.values()]
        else:
            applied = peft.applied_copy(self.layer)
            used = [next((slot for slot, (name, _) in self._copies.items() if name == applied), -1)]
        if use.is_mixed and self.layer.disable_adapters != use.disabled:
            return None
        trained = {slot: own for slot in used if use.needs_grad and (own := self._trained(slot))}
        if not use.is_mixed:
            return SavedOperands((trained.get(used[0]) or self._weights(used[0]),), None)
        # With those that train in front, only their number decides which graph serves. On XLA each input
        # needs memory of its own, so there the graph takes no stand-ins.
        device = self._weights(-1)[next(iter(self._weights(-1)))].device
        others = sorted(self._copies) if device.type == "xla" else range(use.room.adapters)
        order = list(dict.fromkeys([*trained, -1, *others]))
        entry_of = {slot: entry for entry, slot in enumerate(order) if slot < 0 or slot in self._copies}
        entries = [entry_of.get(slot, entry_of[-1]) for slot in (*range(use.room.adapters), -1)]
        table = self._entries[bool(trained)].take(entries, torch.int32, device, use)
        return SavedOperands(tuple([trained.get(slot) or self._weights(slot) for slot in order]), table)
