"""A model's adapters, their slots and their banks, kept in step with what PEFT does to the model."""

import itertools
import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import peft
from .._compat.eager import owns_memory, stamp_of
from . import layers
from .bank import Bank
from .dora import Norms
from .eligibility import why_too_many, why_unrouted
from .overrides import SavedCopies, SavedHead, TrainedTokens, Use
from .routing import Switchboard
from .stacked_bank import StackedBank
from .state import LayerState, bookkeeping
from .subclassing import state_of


@dataclass
class Adapter:
    """One adapter's parts across the banks, listed so that a call can check them quickly."""

    holders: list[tuple[dict[str, Any], str]] = field(default_factory=list)  # where each is kept, and its key
    addresses: list[int] | None = None
    on_xla: bool = False  # its banks are copies there, so a write to any weight must be seen
    dropouts: list[nn.Module] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def weights(self) -> Iterator[Tensor]:
        return itertools.starmap(operator.getitem, self.holders)

    def current_addresses(self, first: int = 0) -> list[int] | None:
        try:
            return [stamp_of(holder[key]) for holder, key in self.holders[first:]]
        except (KeyError, RuntimeError):  # parametrised, or wrapped by torch.func
            return None

    def was_rebound(self, thoroughly: bool) -> bool:
        """Reading every address costs a fifth of a decode step. The last tells of a loop over them all."""
        first = 0 if thoroughly or self.on_xla else -1
        return self.addresses is None or self.addresses[first:] != self.current_addresses(first)

    def drops_out(self) -> bool:
        return any(map(operator.attrgetter("training"), self.dropouts))


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.board = Switchboard()
        self.count = self.rank = self.tokens = 0  # reserved
        self.slot_of: dict[str, int] = {}
        self.norms = Norms()
        self.adapters: dict[str, Adapter] = {}
        self.layers: dict[str, Any] = {}
        self.banked: list[Any] = []
        self.wrappers: dict[str, Any] = {}
        self.overridden: list[LayerState] = []  # the wrappers that we route
        self.unrouted: dict[str, str] = {}  # the reason, by the layer's path
        self.active: list[str] = []
        self.disabled = False
        self.mix_refusal: str | None = None
        self.device = torch.device("cpu")
        self._model = model
        self._configs: list[tuple[dict[str, Any], list[str]]] = []

    def keep_up(self) -> None:
        # An adapter that only targets new layers touches none of ours.
        if self.board.stale or any(list(config) != names for config, names in self._configs):
            self.refresh()

    def was_rebound(self, use: Use) -> bool:
        if any(state.override.was_rebound(use) for state in self.overridden):
            return True
        names, thoroughly = use.names, use.needs_grad
        if self.board.was_opened:
            names, thoroughly, self.board.was_opened = self.adapters, True, False
            self.norms.forget()
        return any(self.adapters[name].was_rebound(thoroughly) for name in names)

    def reserve(self, count: int | None, rank: int | None) -> None:
        """Room for so many adapters of such a rank. None keeps the room, or takes what is loaded."""
        found = [m for _, m in peft.outer_modules(self._model) if peft.is_lora(m)]
        loaded, widest = _needs([layer for layer in found if why_unrouted(layer) is None])
        if count is not None and count < len(loaded):
            raise ValueError(f"max_adapters: expected at least the {len(loaded)} loaded, got {count}")
        if rank is not None and rank < widest:
            raise ValueError(f"max_rank: expected at least the largest loaded rank, {widest}, got {rank}")
        self.count, self.rank = count or max(self.count, len(loaded)), rank or max(self.rank, widest)
        self.slot_of = {name: slot for name, slot in self.slot_of.items() if slot < self.count}
        for bank in self._banks():
            bank.take_back()
        self.norms.forget()
        self.refresh(quietly=True)

    def _banks(self) -> set[Bank]:
        states = (*(layer._lora_fused for layer in self.banked), *self.overridden)
        return {bank for state in states for bank in state.banks.values()}

    def release(self) -> None:
        with bookkeeping():
            self._dismiss(self.layers.values())
        self.layers, self.banked, self.overridden = {}, [], []

    def _dismiss(self, gone: Collection[Any]) -> None:
        for layer in gone:
            if getattr(state_of(layer), "board", None) is self.board:
                layers.dismiss(layer)

    @bookkeeping()
    def refresh(self, quietly: bool = False) -> None:
        modules = dict(peft.outer_modules(self._model))
        configs = [vars(m)["peft_config"] for m in modules.values() if "peft_config" in vars(m)]
        paths = {module: path for path, module in modules.items() if peft.is_adapted(module)}
        known = set(self.layers.values())
        self._dismiss(known - paths.keys())
        self.layers = {path: layer for layer, path in paths.items()}
        for layer in paths:
            layers.adopt(layer, self.board)
        self.wrappers = {path: m for path, m in self.layers.items() if peft.is_wrapper(m)}
        reasons = {layer: why_unrouted(layer) for layer in paths}
        self.banked = [layer for layer in paths if peft.is_lora(layer) and not reasons[layer]]
        growth = self._assign_slots()
        reasons = {layer: reason or why_too_many(layer, self.count) for layer, reason in reasons.items()}
        routed = [layer for layer, reason in reasons.items() if reason is None]
        self.unrouted = {paths[layer]: reason for layer, reason in reasons.items() if reason}
        for path in self.unrouted:
            self.layers[path]._lora_fused.release()

        if added := sum(layer not in known for layer in routed):
            growth.append(f"{added} more layers")
        tied = self._tied(list(modules.values()))
        for layer in self.banked:
            layers.fill_banks(layer, self.slot_of, self.count, self.rank, tied)
        growth += self._fill_overrides([layer for layer in routed if peft.is_wrapper(layer)], tied)
        self._read_switches(paths)
        self._list_adapters()
        self.norms.relist(self.banked, self.slot_of)
        self._configs = [(config, list(config)) for config in configs]
        self.board.stale = False
        if growth and not quietly:
            warnings.warn(
                f"lora_fused: the adapter banks grew to {' and '.join(growth)}, so the model compiles once "
                "more. Reserve room with max_adapters and max_rank, and load an adapter for each target "
                "module before the first call.",
                stacklevel=2,
            )

    def _assign_slots(self) -> list[str]:
        """Returns what had to grow."""
        names, widest = _needs(self.banked)
        growth = []
        if len(names) > self.count:
            self.count = max(len(names), 2 * self.count)
            growth.append(f"{self.count} adapters")
        if widest > self.rank:
            self.rank = widest
            growth.append(f"rank {self.rank}")
        kept = {name: slot for name, slot in self.slot_of.items() if name in names}
        free = iter(sorted(set(range(self.count)) - set(kept.values())))
        self.slot_of = {name: kept[name] if name in kept else next(free) for name in names}
        return growth

    def _fill_overrides(self, wrappers: list[Any], tied: set[int]) -> list[str]:
        """Returns what had to grow."""
        trained = {w: peft.token_rows(w) for w in wrappers if peft.has_trained_tokens(w)}
        most = max((len(rows) for own in trained.values() for rows in own.values()), default=0)
        growth = [f"{most} trainable tokens"] * (most > self.tokens)
        self.tokens = max(self.tokens, most)
        banks: dict[int, Any] = {}
        for wrapper in wrappers:
            state = wrapper._lora_fused
            if wrapper in trained:
                own = state.bank("rows", wrapper.original_module.weight.device)
                state.banks["rows"] = banks.setdefault(id(trained[wrapper]), own)
                state.override = TrainedTokens(wrapper, self.slot_of, (self.count, self.tokens), tied)
            else:
                kind = (
                    SavedCopies
                    if isinstance(wrapper.original_module, nn.Linear | nn.Embedding)
                    else SavedHead
                )
                state.override = kind(wrapper, self.slot_of, self.count)
        self.overridden = [wrapper._lora_fused for wrapper in wrappers]
        return growth

    def _tied(self, modules: list[nn.Module]) -> set[int]:
        """The ids of parameters that share their memory, and so cannot move into a bank."""
        owners = (module for module in modules if not peft.borrows_tokens(module))
        parameters = [p for m in owners for p in m.parameters(recurse=peft.is_adapted(m))]
        memory = [p.untyped_storage() if owns_memory(p) else None for p in parameters]
        users = Counter(map(id, memory))
        return {id(p) for p, own in zip(parameters, memory, strict=True) if users[id(own)] > 1}

    def _read_switches(self, paths: dict[Any, str]) -> None:
        """One routing serves all layers, so a layer that is switched unlike the others keeps PEFT's way."""
        for layer in self.banked:
            if layer.disable_adapters and layer.merged:
                layer.unmerge()  # as PEFT's forward would
        self.disabled = all(layer.disable_adapters for layer in self.banked)
        applied = {layer: peft.applied_adapters(layer) for layer in self.banked}
        self.active = list(dict.fromkeys(name for names in applied.values() for name in names))
        for layer, names in applied.items():
            expected = [name for name in self.active if name in peft.lora_names(layer)]
            if sorted(names) != sorted(expected) or layer.disable_adapters != self.disabled:
                self.unrouted[paths[layer]] = "its adapters are switched or merged unlike the other layers'"
                layer._lora_fused.usual = layer._lora_fused.operands = None
        self.banked = [layer for layer in self.banked if layer._lora_fused.usual is not None]
        self.device = self.banked[0]._lora_fused.usual.a.device if self.banked else torch.device("cpu")

        self.mix_refusal = None
        for layer, path in paths.items():
            if peft.is_lora(layer) and layer.merged:
                self.mix_refusal = "adapters are merged into the base weights; call unmerge_adapter() first"
            elif not peft.takes_adapter_names(layer):
                self.mix_refusal = f"PEFT cannot mix adapters in {path}: {self.unrouted[path]}"

    def _list_adapters(self) -> None:
        found: dict[str, Adapter] = defaultdict(Adapter)
        for layer in self.layers.values():
            for name in peft.adapters_of(layer):
                adapter = found[name]
                adapter.holders += peft.holders(layer, name)
                adapter.on_xla |= any(isinstance(b, StackedBank) for b in layer._lora_fused.banks.values())
                if peft.is_plain_linear(layer) and name in layer.lora_A:
                    adapter.dropouts += [layer.lora_dropout[name]] * hasattr(layer.lora_dropout[name], "p")
        self.adapters = dict(sorted(found.items()))
        self.note_addresses(self.adapters)

    def note_addresses(self, names: Collection[str]) -> None:
        """After parameters of these adapters have moved into or out of their banks."""
        by_slot = {self.slot_of[name]: self.adapters[name] for name in names if name in self.slot_of}
        for name in names:
            self.adapters[name].addresses = self.adapters[name].current_addresses()
            self.adapters[name].copies = []
        for slot, place, parameter in (copy for bank in self._banks() for copy in bank.copies()):
            if slot in by_slot:
                by_slot[slot].copies.append((place, parameter))


def _needs(banked: list[Any]) -> tuple[dict[str, None], int]:
    """The adapters' names and their largest rank."""
    names = ((layer, name) for layer in banked for name in peft.lora_names(layer))
    ranks = [(name, len(peft.lora_parts(layer, name)[0])) for layer, name in names]
    return dict.fromkeys(name for name, _ in ranks), max((rank for _, rank in ranks), default=0)
