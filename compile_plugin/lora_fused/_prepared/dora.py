"""DoRA's row norms, ||W + scale * B A||, made outside the graph and only when the weights have changed."""

import operator
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdRef

from lora_fused_kernels.library import without_autocast

from .._compat import peft
from .._compat.dynamo import mark_static
from .._compat.eager import stamp_of, versions_of
from .state import bookkeeping

NO_NORM = -1.0  # for a slot without DoRA


def row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """|W + sBA|^2 = |W|^2 + 2s (W A^T) . B + s^2 (B A A^T) . B, so the dense product is never made."""
    wide = torch.promote_types(torch.promote_types(weight.dtype, a.dtype), torch.float32)
    with without_autocast(weight.device):
        cross, a, b = (weight @ a.to(weight.dtype).T).to(wide), a.to(wide), b.to(wide) * scale
        own = torch.linalg.vector_norm(weight, dim=1, dtype=wide)
        return (own.square() + (torch.addmm(cross, b, a @ a.T, beta=2) * b).sum(1)).clamp(min=0).sqrt()


def norms_table(held: Tensor | None, magnitudes: Tensor) -> Tensor:
    """A row for each slot and a last one for none. It stays put, since a CUDA graph holds its address."""
    shape, dtype = (
        (len(magnitudes) + 1, magnitudes.shape[1]),
        torch.promote_types(magnitudes.dtype, torch.float32),
    )
    if held is not None and (held.shape, held.dtype, held.device) == (shape, dtype, magnitudes.device):
        return held
    return mark_static(magnitudes.new_full(shape, NO_NORM, dtype=dtype))


@dataclass
class _Adapter:
    layers: list[Any]
    slot: int
    weights: list[Tensor]  # its own; the base's are watched once for all adapters
    setting: Hashable  # what else the norms depend on
    versions: list[int] | None = None
    may_change: bool = False  # a fused optimiser's step leaves the versions as they are


class Norms:
    def __init__(self) -> None:
        self._adapters: dict[str, _Adapter] = {}
        self._base_holders: list[dict[str, Any]] = []
        self._held: list[Tensor | None] = []
        self._bases: list[Tensor] = []  # those of them that count their writes
        self._base_versions: list[int] = []

    def __contains__(self, name: str) -> bool:
        return name in self._adapters

    def forget(self) -> None:
        for adapter in self._adapters.values():
            adapter.versions = None

    def relist(self, banked: Sequence[Any], slot_of: Mapping[str, int]) -> None:
        layers = [layer for layer in banked if layer._lora_fused.norms is not None]
        self._watch_bases()
        self._base_holders = [peft.base_parameters(layer) for layer in layers]
        self._note_bases()
        earlier, self._adapters = self._adapters, {}
        for name, slot in slot_of.items() if layers else ():
            if own := [layer for layer in layers if peft.is_dora(layer, name)]:
                self._adapters[name] = adapter = _listed(own, name, slot)
                if name in earlier and earlier[name].setting == adapter.setting:
                    adapter.versions, adapter.may_change = earlier[name].versions, earlier[name].may_change
        for layer in layers:
            taken = {own.slot for name, own in self._adapters.items() if peft.is_dora(layer, name)}
            table = layer._lora_fused.norms
            table[[slot for slot in range(len(table)) if slot not in taken]] = NO_NORM

    def _note_bases(self) -> None:
        self._held = [holder.get("weight") for holder in self._base_holders]
        self._bases = _with_versions(self._held)
        self._base_versions = versions_of(self._bases)

    def _watch_bases(self) -> None:
        held = [holder.get("weight") for holder in self._base_holders]
        if any(map(operator.is_not, held, self._held)) or versions_of(self._bases) != self._base_versions:
            self._note_bases()
            self.forget()

    def expect_a_step_after(self, outputs: Iterable[Any]) -> None:
        """After the backward pass through these, whatever calls come before it."""

        def expect(*_: Any) -> None:
            for adapter in self._adapters.values():
                adapter.may_change |= any(w.requires_grad for w in (*adapter.weights, *self._bases))

        for output in outputs if self._adapters else ():
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(expect)

    def keep_up(self, names: Collection[str], trains: bool) -> None:
        self._watch_bases()
        for name in names if self._adapters else ():
            if (adapter := self._adapters.get(name)) is None:
                continue
            versions = versions_of(adapter.weights)
            if adapter.may_change or versions != adapter.versions:
                _compute(adapter, name)
                adapter.may_change = adapter.may_change and any(
                    w.grad is not None for w in (*adapter.weights, *self._bases)
                )
            adapter.versions, adapter.may_change = versions, adapter.may_change or trains


def _with_versions(weights: Iterable[Tensor | None]) -> list[Tensor]:
    return [weight for weight in weights if weight is not None and not weight.is_inference()]


def _listed(layers: list[Any], name: str, slot: int) -> _Adapter:
    own = [weight for layer in layers for weight in peft.lora_parts(layer, name)[:2]]
    weights = [*own, *(layer.get_base_layer().weight for layer in layers)]
    tables = tuple((WeakIdRef(layer._lora_fused.norms), layer.scaling[name]) for layer in layers)
    setting = slot, tables, tuple(map(stamp_of, weights)), tuple(map(id, weights))
    return _Adapter(layers, slot, _with_versions(own), setting)


@bookkeeping()
def _compute(adapter: _Adapter, name: str) -> None:
    for layer in adapter.layers:
        a, b, *_ = peft.lora_parts(layer, name)
        norms = row_norms(peft.base_matrix(layer), a, b, layer.scaling[name])
        layer._lora_fused.norms[adapter.slot] = norms
