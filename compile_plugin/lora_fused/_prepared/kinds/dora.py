"""A linear layer with DoRA adapters, and perhaps plain ones beside them.

DoRA divides by the row norms of W + scale * B A. They are made outside the graph, and only after a change.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lora_fused_kernels.library import without_autocast

from ..._compat import eager, peft
from ..store.slots import Use, make_copies
from ..store.stacks import Stack, take_all
from ..store.watch import Snapshot
from .kind import Operands, Reading, Reason, why_called
from .linear import LinearLora, LinearOperands, Stacked, Steps
from .rows import Rows


def row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: Tensor | float) -> Tensor:
    """|W + sBA|^2 = |W|^2 + 2s (W A^T) . B + s^2 (B A A^T) . B, so the dense product is never made."""
    wide = torch.promote_types(torch.promote_types(weight.dtype, a.dtype), torch.float32)
    with without_autocast(weight.device):
        cross, a, b = (weight @ a.to(weight.dtype).T).to(wide), a.to(wide), b.to(wide) * scale
        own = torch.linalg.vector_norm(weight, dim=1, dtype=wide)
        return (own.square() + (torch.addmm(cross, b, a @ a.T, beta=2) * b).sum(1)).clamp(min=0).sqrt()


@dataclass(eq=False, slots=True)
class DoraOperands(LinearOperands):
    magnitudes: Tensor
    inverse_norms: Tensor  # zero for a slot without DoRA, and in a last row for no slot

    def steps(self, rows: Rows, device: torch.device) -> Steps:
        """Each adapter scales the sum of those before it."""
        return rows.columns(device)

    def add(
        self, layer: peft.Linear, total: Tensor, tokens: Tensor, slots: Tensor, weights: Tensor | None
    ) -> Tensor:
        """Scales each output but for its bias by magnitude / norm. With dropout, the change sees the mask."""
        inverse, bias = self.inverse_norms[slots], getattr(layer.base_layer, "bias", None)
        scale = torch.where(inverse == 0, 1, self.magnitudes[slots] * inverse)[:, None]
        bias, adapters = 0 if bias is None else bias, self.adapters
        if isinstance(adapters, Stacked) and (isinstance(adapters.rates, Tensor) or adapters.rates):
            kept = adapters.dropped(tokens, slots)
            base = layer.base_layer.forward(kept.to(tokens.dtype)) - bias  # PEFT calls no hooks for this
            return (total + (scale - 1) * base + scale * adapters.delta(kept, slots, weights)).to(total.dtype)
        out = adapters.add(total, tokens, slots, weights).to(total.dtype).to(scale.dtype)
        return ((out - bias) * scale + bias).to(total.dtype)


class Dora(LinearLora):
    is_plain_sum = False

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        # A kernel that is handed an alias of a weight would count as writing to it.
        self.stacks = defaultdict(lambda: Stack(may_alias=False))
        self._inverse_norms = Stack()
        self._base: Snapshot | None = None  # the same one for as long as W is unchanged

    @staticmethod
    def claims(layer: peft.Linear) -> bool:
        return LinearLora.claims(layer) and any(peft.is_dora(layer, name) for name in layer.lora_variant)

    def check_layer(self, seen: Snapshot) -> Reason | None:
        base = self.layer.get_base_layer()
        if self._base is None or not self._base.holds():
            self._base = Snapshot()
            self._base.dicts(eager.parameters_of(base))
            self._base.contents(self.layer, base.weight)
        seen.include(self._base)
        reason = super().check_layer(seen)
        is_stored = "weight" in eager.parameters_of(base)
        return reason if is_stored else Reason("its base weight is computed on each call, as in pruning")

    def adapters(self) -> dict[str, tuple[object, ...]]:
        return {name: (*own, self._base) for name, own in super().adapters().items()}

    def parts(self, name: str) -> dict[str, Tensor | None]:
        is_dora = peft.is_dora(self.layer, name)
        magnitudes = self.layer.lora_magnitude_vector[name].weight if is_dora else None
        return {**super().parts(name), "magnitudes": magnitudes}

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        found = super().check(name, seen)
        if isinstance(found, Reason) or not peft.is_dora(self.layer, name):
            return found
        seen.modules(module := self.layer.lora_magnitude_vector[name])
        if isinstance(scale := self.layer.scaling[name], Tensor):
            seen.contents(self.layer, scale)
        cause = why_called(module)
        return Reason(f"adapter {name!r} {cause}") if cause else found._replace(refuses_weights=True)

    def watch(self, name: str, seen: Snapshot, *tensors: Tensor) -> None:
        if peft.is_dora(self.layer, name):
            seen.contents(self.layer, *tensors)
        else:
            seen.addresses(*tensors)

    def put(self, slot: int, name: str | None) -> None:
        super().put(slot, name)
        self._inverse_norms.put(slot, None)

    def operands(self, use: Use) -> Operands | None:
        linear, norms = super().operands(use), self._inverse_norms
        if not isinstance(linear, LinearOperands) or not self.stacks["magnitudes"].was_filled:
            return linear
        a, b, magnitudes = (self.stacks[role].sources for role in ("a", "b", "magnitudes"))
        for slot in (magnitudes.keys() & use.slot_of.values()) - norms.sources.keys():
            norms.put(slot, 1 / row_norms(peft.base_matrix(self.layer), a[slot], b[slot], self.scales[slot]))
        norms.widen(torch.promote_types(self.stacks["magnitudes"].dtype, torch.float32))
        # A write to any of these shows, so without gradients they are copied only now.
        own, width = use if use.needs_grad else replace(use, copies=[]), self.layer.out_features
        found = take_all(self.stacks, {"magnitudes": (width,)}, self.device, own)
        inverse = norms.take((use.room.adapters + 1, width), self.device, own)
        make_copies([] if own is use else own.copies)
        return DoraOperands(linear.adapters, linear.biases, found["magnitudes"], inverse)
