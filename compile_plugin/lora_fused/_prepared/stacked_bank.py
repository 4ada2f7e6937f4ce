"""A bank on an XLA device, where a parameter cannot be a view of another tensor's memory."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.dynamo import mark_static
from .._compat.eager import stamp_of
from .._compat.xla import compute_on_xla
from .bank import Bank


class StackedBank(Bank):
    """A copy of the parameters, made anew whenever one of them has changed."""

    def __init__(self) -> None:
        super().__init__()
        self._parameters: dict[int, nn.Parameter] = {}
        self._made_from: Hashable = None

    def fill(self, wanted: Mapping[int, nn.Parameter], shape: tuple[int, ...], tied: Collection[int]) -> None:
        like: list[Tensor] = list(wanted.values()) or ([] if self.tensor is None else [self.tensor])
        made_from = shape, tuple((slot, stamp_of(parameter)) for slot, parameter in wanted.items())
        self._parameters = dict(wanted)
        if not like or made_from == self._made_from:
            return
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in like))
        empty = torch.zeros(shape[1:], dtype=dtype, device=like[0].device)
        slots = [_padded(wanted[slot], empty) if slot in wanted else empty for slot in range(shape[0])]
        self.tensor, self._made_from = mark_static(torch.stack(slots)), made_from
        compute_on_xla([self.tensor])

    def release(self) -> None:
        self.tensor, self._parameters, self._made_from = None, {}, None

    def is_changed_by(self, convert: Callable[[Tensor], Tensor]) -> bool:
        return True

    @staticmethod
    def link(banks: Sequence[Any], slots: Collection[int], gradients_last: bool = False) -> list[Tensor]:
        return [bank._linked(slots) for bank in banks]

    def _linked(self, slots: Collection[int]) -> Tensor:
        trained = {slot: each for slot, each in self._parameters.items() if each.requires_grad}
        used = [slot for slot in slots if slot in trained]
        parameters: list[Tensor] = [trained[slot] for slot in used] or [torch.empty(0, requires_grad=True)]
        return mark_static(_Link.apply(self, trained, used, *parameters))


def _padded(parameter: Tensor, like: Tensor) -> Tensor:
    gaps = [want - own for want, own in zip(like.shape, parameter.shape, strict=True)]
    return F.pad(parameter.to(like.dtype), [side for gap in reversed(gaps) for side in (0, gap)])


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bank: Any, trained: dict[int, Tensor], used: list[int], *_: Tensor) -> Tensor:
        ctx.trained, ctx.used = trained, used
        return bank.tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Cutting out only the slots in use would be another XLA program for each mix.
        parts = {
            slot: grad[slot][tuple(map(slice, parameter.shape))].to(parameter.dtype, copy=True)
            for slot, parameter in ctx.trained.items()
        }
        compute_on_xla(list(parts.values()))
        used: list[Tensor | None] = [parts[slot] for slot in ctx.used]
        return None, None, None, *(used or [None])
