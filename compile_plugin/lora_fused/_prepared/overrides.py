"""Layers that an adapter replaces, whole or in some rows: `modules_to_save` and trainable tokens."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import peft
from .._compat.dynamo import mark_static
from .._compat.eager import has_forward_hooks, stamp_of
from .bank import Bank
from .routing import SavedLinears, SavedWeights, TokenRows
from .state import LayerState, bookkeeping


class Use(NamedTuple):
    """What one call asks of the layers."""

    names: Collection[str]  # the adapters that its slots name
    is_mixed: bool
    disabled: bool
    needs_grad: bool


def _aliases(module: Any) -> list[Tensor]:
    return [mark_static(parameter.detach()) for parameter in peft.own_parameters(module)]


def _saved(copies: list[list[Tensor]], entries: Tensor | None) -> SavedWeights:
    weights, *biases = zip(*copies, strict=True)
    return SavedWeights(weights, biases[0] if biases else (), entries)


class SavedCopies:
    """A copy is as large as the table, so it stays where it is and a free slot costs no memory.

    The graph takes a tensor for each slot. A slot without a copy gets the original, and never reads it.
    On XLA each input needs memory of its own, so there the graph takes only the copies.
    """

    def __init__(self, wrapper: Any, slot_of: Mapping[str, int], count: int, part: str = "") -> None:
        self._wrapper, self._state, self._slot_of, self._count = wrapper, wrapper._lora_fused, slot_of, count
        self._part, self._copies = part, {None: wrapper.original_module, **wrapper.modules_to_save}
        self._modules = {name: copy.get_submodule(part) for name, copy in self._copies.items()}
        self._held = {name: _aliases(module) for name, module in self._modules.items()}
        owner_of = {slot: name for name, slot in slot_of.items() if name in self._modules}
        self._in_slots: list[tuple[str | None, list[Tensor]]] = [(None, self._held[None])]
        for slot in range(count):
            name = owner_of.get(slot)
            if name or self._held[None][0].device.type != "xla":
                self._in_slots.append((name, self._held[name] if name else _aliases(self._modules[None])))
        self._frozen = self._listed(self._in_slots, "entries")
        self._alone = {name: _saved([held], None) for name, held in self._held.items()}

    def _listed(self, copies: list[tuple[str | None, list[Tensor]]], table: str) -> SavedWeights:
        names = [name for name, _ in copies]
        entries = [names.index(None)] * (self._count + 1)
        for entry, name in enumerate(names):
            if name is not None:
                entries[self._slot_of[name]] = entry
        with bookkeeping():
            by_slot = self._state.table(
                f"{table} of {self._part}", entries, torch.int32, copies[0][1][0].device
            )
        return _saved([tensors for _, tensors in copies], by_slot)

    def _used(self, use: Use) -> list[str | None]:
        if use.is_mixed:
            return [None, *(name for name in use.names if name in self._modules)]
        return [peft.applied_copy(self._wrapper)]

    def was_rebound(self, use: Use) -> bool:
        """Or was given a hook, which we would skip."""
        used = self._used(use)
        if any(has_forward_hooks(copies[name]) for name in used for copies in (self._copies, self._modules)):
            return True
        return self._wrapper.original_module.get_submodule(self._part) is not self._modules[None] or any(
            parameter is None or alias is None or stamp_of(parameter) != stamp_of(alias)
            for name in used
            for parameter, alias in itertools.zip_longest(
                peft.own_parameters(self._modules[name]), self._held[name]
            )
        )

    def operands(self, use: Use, trains_banks: bool) -> SavedWeights | None:
        """None if the call's slots do not tell what PEFT would use."""
        names, trained = self._used(use), {}
        for name in names if use.needs_grad else ():
            pairs = list(zip(peft.own_parameters(self._modules[name]), self._held[name], strict=True))
            if any(parameter.requires_grad for parameter, _ in pairs):
                trained[name] = [
                    parameter if parameter.requires_grad else alias for parameter, alias in pairs
                ]
        if not use.is_mixed:
            return _saved([trained[names[0]]], None) if trained else self._alone[names[0]]
        if self._wrapper.disable_adapters != use.disabled or any(n not in self._slot_of for n in names[1:]):
            return None
        if not trained:
            return self._frozen
        # With those that train in front, only their number decides which graph serves.
        others = [
            copy for copy in self._in_slots if copy[1] is not self._held[copy[0]] or copy[0] not in trained
        ]
        return self._listed([*trained.items(), *others], "trained entries")


class SavedHead:
    """A module of several linear layers, such as RoBERTa's classifier. Each is routed on its own."""

    def __init__(self, wrapper: Any, slot_of: Mapping[str, int], count: int) -> None:
        parts = (
            name for name, part in wrapper.original_module.named_children() if isinstance(part, nn.Linear)
        )
        self._parts = {name: SavedCopies(wrapper, slot_of, count, name) for name in parts}

    def was_rebound(self, use: Use) -> bool:
        return any(part.was_rebound(use) for part in self._parts.values())

    def operands(self, use: Use, trains_banks: bool) -> SavedLinears | None:
        found = {name: own for name, part in self._parts.items() if (own := part.operands(use, trains_banks))}
        return found or None


class TrainedTokens:
    """The rows lie in a bank, which a tied head shares with its embedding."""

    def __init__(
        self, wrapper: Any, slot_of: Mapping[str, int], shape: tuple[int, int], tied: Collection[int]
    ) -> None:
        self._wrapper, self._slot_of = wrapper, slot_of
        state: LayerState = wrapper._lora_fused
        self._rows = peft.token_rows(wrapper)
        self._bank: Bank = state.banks["rows"]
        (count, room), width = shape, wrapper.original_module.weight.shape[1]
        self._bank.fill(
            {slot_of[n]: p for n, p in self._rows.items() if n in slot_of}, (count, room, width), tied
        )
        self._skipped = wrapper.token_adapter, wrapper.original_module
        self._frozen = None
        if (rows := self._bank.tensor) is None:
            return
        own = {slot_of[name]: peft.tokens_of(wrapper, name) for name in self._rows if name in slot_of}
        listed = [own.get(slot, []) for slot in range(count + 1)]
        tokens = [each + [-1] * (room - len(each)) for each in listed]
        columns = [(each + sorted(set(range(room)) - set(each)))[:room] for each in listed]
        tables = (
            state.table(name, values, torch.int64, rows.device)
            for name, values in (("tokens", tokens), ("columns", columns))
        )
        self._frozen = TokenRows(rows, *tables)

    def was_rebound(self, use: Use) -> bool:
        """The inventory watches all banks' parameters, so only a hook can be new."""
        return any(map(has_forward_hooks, self._skipped))

    def operands(self, use: Use, trains_banks: bool) -> TokenRows | None:
        """None if the call's slots do not tell what PEFT would use."""
        routed = [name for name in use.names if name in self._rows]
        applied = peft.applied_tokens(self._wrapper, routed if use.is_mixed else None)
        is_single = use.is_mixed or len(routed) <= 1
        if use.is_mixed and use.disabled and not self._wrapper.disable_adapters:
            return None
        if (
            self._frozen is None
            or applied != routed
            or not is_single
            or any(n not in self._slot_of for n in routed)
        ):
            return None
        if not trains_banks:
            return self._frozen
        (rows,) = self._bank.link([self._bank], [self._slot_of[name] for name in routed])
        return self._frozen._replace(rows=rows)
