"""LoRA on a linear layer. Without gradients the kernels read the adapters by address."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lora_fused_kernels.library import uses_triton
from lora_fused_kernels.lora.gather_matmul import gather_matmul
from lora_fused_kernels.lora.projection import add_adapters
from lora_fused_kernels.lora.table import Format

from ..._compat import peft
from ..store.addresses import Addresses
from ..store.slots import Use, Writes
from ..store.stacks import Numbers, take_all
from ..store.watch import Snapshot
from ..subclassing import plain_forward
from .kind import Operands, Reading, Reason, why_called
from .lora import Lora
from .rows import Rows, own, scaled

NUMBERS = (float, int)
Steps = list[tuple[Tensor, Tensor | None]]  # the slots and the weights for each `add` in turn


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def routed_product(x: Tensor, bank: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token times its slot's [out, in] matrix."""
    return gather_matmul(x, bank, slots.int(), None, None, 1.0, 0, bank.shape[1], dtype, dtype)


@dataclass(eq=False, slots=True)
class ByAddress:
    table: Tensor
    format: tuple[int, torch.dtype, torch.dtype, int, int]  # the table's, then the adapters' input and output

    def takes(self, x: Tensor) -> bool:
        """A hook may have moved the layer, or made its input need a gradient."""
        return x.device == self.table.device and not (x.requires_grad and torch.is_grad_enabled())

    def steps(self, rows: Rows, device: torch.device) -> Steps:
        return [rows.at_once(device)]

    def add(self, total: Tensor, tokens: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        rank, wide, narrow, depth, width = self.format
        if tokens.shape[-1] != depth or total.shape[-1] != width:  # no kernel could tell from an address
            raise RuntimeError(
                f"lora_fused: adapters from {depth} to {width} features do not fit a base layer "
                f"from {tokens.shape[-1]} to {total.shape[-1]}"
            )
        dtype = autocast_dtype(wide, tokens.device)
        out: Tensor = add_adapters(total, tokens, self.table, slots, weights, dtype, rank, wide, narrow)
        return out


@dataclass(eq=False, slots=True)
class Stacked:
    """Right under any backend, and our pass fuses it."""

    a: Tensor
    b: Tensor
    scales: Tensor
    rates: Tensor | float  # of dropout; one rate for all slots is fused

    def takes(self, x: Tensor) -> bool:
        return x.device == self.a.device

    def steps(self, rows: Rows, device: torch.device) -> Steps:
        """Without dropout, a stack that all rows share is one adapter of its summed rank."""
        is_one = rows.slots.shape[0] == 1 and not isinstance(self.rates, Tensor) and not self.rates
        return [rows.at_once(device)] if is_one else rows.columns(device)

    def dropped(self, tokens: Tensor, slots: Tensor) -> Tensor:
        tokens = tokens.to(self.a.dtype)
        if not isinstance(self.rates, Tensor):
            return F.dropout(tokens, self.rates) if self.rates else tokens
        rate = self.rates[slots].view(-1, *[1] * (tokens.dim() - 1))
        keep = torch.rand_like(tokens, dtype=rate.dtype) >= rate
        return (tokens * torch.where(keep, 1 / (1 - rate), 0)).to(tokens.dtype)

    def delta(self, tokens: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        if slots.dim() == 2:
            return self._summed(tokens, slots[0], None if weights is None else weights[0])
        # With no pass to fuse it, plain PyTorch would copy a matrix for each token.
        if tokens.shape[1] == 1 and not torch.compiler.is_compiling():
            dtype = autocast_dtype(self.a.dtype, tokens.device)
            low = routed_product(tokens[:, 0], self.a, slots, dtype)
            return routed_product(low, self.b, slots, dtype)[:, None] * scaled(self.scales, slots, weights)
        return tokens @ own(self.a, slots).mT @ own(self.b, slots).mT * scaled(self.scales, slots, weights)

    def _summed(self, tokens: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        rank = operator.index(len(slots)) * self.a.shape[1]  # a plain int, since kernels are built for it
        a, b = own(self.a, slots).reshape(rank, -1), own(self.b, slots).transpose(0, 1).reshape(-1, rank)
        gate = scaled(self.scales, slots, weights).expand(-1, 1, self.a.shape[1]).reshape(rank)
        low = tokens @ a.mT
        return (low * gate).to(low.dtype) @ b.mT

    def add(self, total: Tensor, tokens: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
        return total + self.delta(self.dropped(tokens, slots), slots, weights)


@dataclass(eq=False, slots=True)
class LinearOperands:
    adapters: ByAddress | Stacked
    biases: tuple[Tensor, Tensor] | None  # B's, and the scales

    def apply(self, layer: peft.Linear, rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.is_nested or x.numel() == 0 or not self.adapters.takes(x):
            return NotImplemented
        tokens, base = rows.split(layer, x), layer.base_layer(x, *args, **kwargs)
        total = base if tokens is x else base.reshape(*tokens.shape[:2], base.shape[-1])
        for slots, weights in self.steps(rows, x.device):
            total = self.add(layer, total, tokens, slots, weights)
            if self.biases is not None:
                bias = own(self.biases[0][:, None], slots) * scaled(self.biases[1], slots, weights)
                total = total + (bias if slots.dim() == 1 else bias.sum(1))
        total = total if total.dtype == base.dtype else total.to(base.dtype)
        return total if tokens is x else total.reshape(base.shape)

    def steps(self, rows: Rows, device: torch.device) -> Steps:
        return self.adapters.steps(rows, device)

    def add(
        self, layer: peft.Linear, total: Tensor, tokens: Tensor, slots: Tensor, weights: Tensor | None
    ) -> Tensor:
        return self.adapters.add(total, tokens, slots, weights)


class LinearLora(Lora):
    is_plain_sum = True

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._addresses, self._rates = Addresses(), Numbers()

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return peft.computes_as_linear(plain_forward(layer))

    def adapters(self) -> dict[str, tuple[object, ...]]:
        layer = self.layer
        held = [
            dict(each.items()) for each in (layer.lora_B, layer.lora_dropout, layer.lora_magnitude_vector)
        ]
        held += [layer.lora_variant, {name: self._of_scale(each) for name, each in layer.scaling.items()}]
        return {name: (a, *[each.get(name) for each in held]) for name, a in layer.lora_A.items()}

    def _of_scale(self, scale: object) -> object:
        """What of it makes the adapter a new one. Another number is left to `rescale`."""
        return float if self.is_plain_sum and isinstance(scale, NUMBERS) else scale

    def parts(self, name: str) -> dict[str, Tensor | None]:
        a, b = self.layer.lora_A[name], self.layer.lora_B[name]
        return {"a": a.weight, "b": b.weight, "bias": b.bias}

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        a, b, dropout = modules = (
            self.layer.lora_A[name],
            self.layer.lora_B[name],
            self.layer.lora_dropout[name],
        )
        seen.modules(*modules)
        if not self._is_plain(a, b, seen) or type(dropout) not in (nn.Dropout, nn.Identity):
            return Reason(f"adapter {name!r} is built of custom modules")
        if cause := why_called(*modules):
            return Reason(f"adapter {name!r} {cause}")
        found = super().check(name, seen)
        return found._replace(drops_out=self.rate(name) > 0) if isinstance(found, Reading) else found

    def _is_plain(self, a: nn.Module, b: nn.Module, seen: Snapshot) -> bool:
        return type(a) is type(b) is nn.Linear and a.bias is None

    def rate(self, name: str) -> float:
        dropout = self.layer.lora_dropout[name]
        return vars(dropout).get("p", 0.0) * dropout.training

    def put(self, slot: int, name: str | None) -> None:
        super().put(slot, name)
        self._put_addresses(slot, name)

    def rescale(self, writes: Writes) -> list[str]:
        scaling, changed = self.layer.scaling, []
        for slot, name in self.names.items():
            old, new = self.scales[slot], scaling.get(name)
            if isinstance(old, float) and isinstance(new, NUMBERS) and old != new:
                self.scales[slot] = float(new)
                changed.append(name)
                self._addresses.rescale(slot, float(new), writes)
        return changed

    def _put_addresses(self, slot: int, name: str | None) -> None:
        a, b = self.stacks["a"].sources, self.stacks["b"].sources
        self._addresses.put(slot, None if name is None else (a[slot], b[slot], self.scales[slot]))

    def _base_dtype(self) -> torch.dtype:
        base = self.layer.get_base_layer()
        return getattr(base, "compute_dtype", None) or base.weight.dtype

    def _format(self, use: Use) -> Format | None:
        """None if no kernel can follow a table here."""
        wide = torch.promote_types(self.stacks["a"].dtype, self.stacks["b"].dtype)
        own_dtype = self._base_dtype()
        is_half = wide == torch.float32 and own_dtype in (torch.float16, torch.bfloat16)
        if not uses_triton(self.device, wide, own_dtype) and self.device.type != "cpu":
            return None
        return Format(use.room.rank, wide, own_dtype if is_half else wide)

    def _dropout(self, use: Use) -> Tensor | float:
        rates = {slot: self.rate(name) for slot, name in self.names.items()} if use.drops_out else {}
        if len(set(rates.values())) <= 1:
            return max(rates.values(), default=0.0)
        by_slot = [rates.get(slot, 0.0) for slot in range(use.room.adapters)]
        return self._rates.take(by_slot, torch.float32, self.device, use)

    def _table(self, format: Format, use: Use) -> Tensor:
        return self._addresses.take(format, self.device, use)

    def operands(self, use: Use) -> Operands | None:
        if not self.stacks["a"].was_filled:
            return None
        format = None if use.in_plain_torch else self._format(use)
        shapes = {} if format else self.shapes_in_a_slot(self.stacked_rank(use))
        found = take_all(self.stacks, {"bias": (self.layer.out_features,), **shapes}, self.device, use)
        adapters: ByAddress | Stacked
        if format:
            adapters = ByAddress(
                self._table(format, use), (*format, self.layer.in_features, self.layer.out_features)
            )
        else:
            adapters = Stacked(found["a"], found["b"], self.stacked_scales(use), self._dropout(use))
        return LinearOperands(
            adapters, (found["bias"], self.stacked_scales(use)) if "bias" in found else None
        )
