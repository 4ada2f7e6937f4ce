"""LoRA through `target_parameters` on the experts of a mixture. No expert's weight is ever rebuilt.

Each token has a choice of several experts. A choice is routed as a row of one token would be, to the entry
`slot * experts + expert` of a table or a stack.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lora_fused_kernels.lora.grouped import collect_rows, grouped_linear, spread_rows
from lora_fused_kernels.lora.table import Format, aligned_like
from lora_fused_kernels.routing import ERROR, route

from ..._compat import peft, transformers
from ..store.addresses import Addresses
from ..store.slots import Room, Use
from ..store.stacks import Stack
from ..store.watch import Snapshot
from .kind import Operands, Reading, Reason, why_called
from .linear import ByAddress, LinearOperands, Stacked
from .parameter import Parameter, is_plain_weight
from .rows import Rows

_OUTER = "lora_fused_outer"  # the keyword by which a wrapper hands its operands to the one inside


def _add(
    adapters: ByAddress | Stacked, total: Tensor, x: Tensor, entries: Tensor, weights: Tensor | None
) -> Tensor:
    if isinstance(adapters, Stacked):
        a, b, experts = adapters.a.flatten(0, 1), adapters.b.flatten(0, 1), adapters.a.shape[1]
        adapters = Stacked(a, b, adapters.scales.repeat_interleave(experts), 0.0)
    return adapters.add(total[:, None], x[:, None], entries, weights).squeeze(1)


@dataclass(eq=False, slots=True)
class ExpertsOperands:
    adapters: ByAddress | Stacked

    def apply(self, layer: peft.ParameterWrapper, rows: Rows, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if x.numel() == 0 or not self.adapters.takes(x):
            return NotImplemented
        by_name = {**kwargs.pop(_OUTER, {}), layer.parameter_name: self.adapters}
        if peft.wraps_a_wrapper(layer):
            return layer.base_layer(x, *args, **kwargs, **{_OUTER: by_name})
        first, second = (*args, *kwargs.values())  # each model has its own names for them
        chosen, shares = (second, first) if first.is_floating_point() else (first, second)
        return self._mixture(layer, rows, by_name, x, chosen, shares).to(x.dtype)

    def _mixture(
        self, layer: peft.ParameterWrapper, rows: Rows, by_name: Mapping[str, ByAddress | Stacked], x: Tensor,
        chosen: Tensor, shares: Tensor,
    ) -> Tensor:  # fmt: skip
        experts, count, choices = layer.base_layer, layer.num_experts, chosen.shape[1]
        # Checked first, since int32 sorts in half the passes.
        ids, order = route(chosen.flatten(), None, count, ERROR, "expert index").sort(stable=True)
        ends = (ids <= torch.arange(count, device=ids.device)[:, None]).sum(1).int()
        row = order // (choices * rows.entries_in_each(rows.slots.shape[0], layer, x))
        columns = [
            (
                torch.where(slots[row] >= 0, slots[row] * count + ids, -1),
                None if weights is None else weights[row],
            )
            for slots, weights in rows.columns(x.device)
        ]

        def project(name: str, inputs: Tensor) -> Tensor:
            weight = getattr(experts, name)
            total = grouped_linear(
                inputs.to(weight.dtype), weight.mT if experts.is_transposed else weight, ends
            )
            for entries, weights in columns if name in by_name else ():
                total = _add(by_name[name], total, inputs, entries, weights)
            total = total.to(weight.dtype)
            return (
                total + getattr(experts, f"{name}_bias")[ids].to(total.dtype) if experts.has_bias else total
            )

        up, down = transformers.projections_of(experts)
        places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
        sorting = order // choices, places.view(chosen.shape)
        out = project(up, spread_rows(x, *sorting))
        out = transformers.normed(experts, project(down, transformers.activated(experts, out)), ids.long())
        return collect_rows(out * shares.flatten()[order, None], *sorting)


class Experts(Parameter):
    """PEFT keeps A as [expert * rank, in], and B as [out, rank * expert]."""

    is_plain_sum = False

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        count = self._count = self.layer.num_experts
        self._addresses = Addresses(count)
        self._trains = False  # its last operands did
        self._copied: dict[str, object] = {}  # it changes with each copy of a B
        self.stacks["a"] = Stack(view=lambda a: a.unflatten(0, (count, -1)))
        self.stacks["b"] = Stack(view=lambda b: b.unflatten(1, (-1, count)).permute(2, 0, 1))

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return Parameter.claims(layer) and transformers.is_experts(peft.base_of(layer))

    def check_layer(self, seen: Snapshot) -> Reason | None:
        layer, experts = self.layer, self.layer.get_base_layer()
        seen.hooks(experts)
        seen.value(experts, transformers.implementation_of)
        if reason := super().check_layer(seen):
            return reason
        if cause := why_called(experts):
            return Reason(f"its module {cause}")
        names = transformers.projections_of(experts)
        if not all(is_plain_weight(getattr(experts, name, None)) for name in names):
            return Reason("its experts are quantised, sharded or offloaded")
        if layer.parameter_name not in names or self._count == 1:
            return Reason(f"{layer.parameter_name} is not a projection of several experts")
        if peft.takes_inputs_last(layer) == experts.is_transposed:
            return Reason(f"PEFT reads {layer.parameter_name} the other way round than its module does")
        cause = transformers.why_not_plain_experts(experts)
        return Reason(cause) if cause else None

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        found = super().check(name, seen)
        if isinstance(found, Reason):
            return found
        rank, rest = divmod(found.needs.rank, self._count)
        return (
            Reason(f"adapter {name!r} does not fit the experts")
            if rest
            else found._replace(needs=Room(rank=rank))
        )

    def watch(self, name: str, seen: Snapshot, *tensors: Tensor) -> None:
        """B's values matter only to the table's copy. Training writes to B on each step, and makes none."""
        a, b = tensors
        seen.addresses(a)
        if self._trains:
            seen.addresses(b)
            seen.dicts(self._copied)
        else:
            seen.contents(self.layer, b)

    def shapes_in_a_slot(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {role: (self._count, *shape) for role, shape in self.shapes(rank).items()}

    def _put_addresses(self, slot: int, name: str | None) -> None:
        self._addresses.put(slot, None)

    def _table(self, format: Format, use: Use) -> Tensor:
        """An expert's B is spread over all of PEFT's, so the table points to a copy."""
        for slot in self.names.keys() & use.slot_of.values():
            if slot not in self._addresses:
                a, b = (self.stacks[role].viewed(self.stacks[role].sources)[slot].detach() for role in "ab")
                self._addresses.put(slot, (a, aligned_like(b, b.dtype).copy_(b), self.scales[slot]))
                self._copied["last"] = object()
        return super()._table(format, use)

    def operands(self, use: Use) -> Operands | None:
        linear, self._trains = super().operands(use), use.trains
        return ExpertsOperands(linear.adapters) if isinstance(linear, LinearOperands) else None
