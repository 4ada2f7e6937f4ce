"""One matrix of all of a layer's adapters, in one tensor that PEFT's own parameters are views of."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat.dynamo import mark_static, marked_like
from .._compat.eager import is_sole_user, versions_of

_SLOT_ALIGNMENT = 8  # elements; compilers assume that a parameter starts on 16 bytes


@dataclass
class _Tenant:
    parameter: nn.Parameter
    place: Tensor
    apart: bool  # the parameter has memory of its own, and each call that uses it copies it to its place
    address: int  # of the place; `share_memory` moves a storage from under all its tensors
    returns: bool = False  # once nothing else uses its memory

    @property
    def in_place(self) -> bool:
        return self.parameter.is_set_to(self.place) and self.place.data_ptr() == self.address

    def stays_as(self, parameter: Tensor | None) -> bool:
        is_same = parameter is self.parameter and self.place.shape == self.parameter.shape
        return is_same and (self.apart or self.in_place)

    def move_out(self) -> None:
        if self.in_place:
            self.parameter.data = self.place.clone(memory_format=torch.contiguous_format)
        self.apart = True


class Bank:
    """`tensor` is [slots, ...]. A smaller matrix fills its slot's leading corner, and the rest is zero."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self._tenants: dict[int, _Tenant] = {}

    def fill(self, wanted: Mapping[int, nn.Parameter], shape: tuple[int, ...], tied: Collection[int]) -> None:
        """Hold exactly these, in the same tensor if possible. `tied` has the ids of shared parameters."""
        old = self.tensor
        like: list[Tensor] = list(wanted.values()) or ([] if old is None else [old])
        if not like:
            return
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in like))
        self._take_back_returning()
        # PEFT's hot swap makes a parameter a plain tensor. Any other is on loan, as in `functional_call`.
        known = {id(tenant.parameter) for tenant in self._tenants.values() if not tenant.apart}
        lent = {id(p) for p in wanted.values() if not isinstance(p, nn.Parameter)} - known
        fits = old is not None and (old.shape, old.dtype, old.device) == (shape, dtype, like[0].device)
        leaving = [slot for slot, tenant in self._tenants.items() if not tenant.stays_as(wanted.get(slot))]
        fits = fits and all(map(self._vacate, leaving))
        if not fits:
            self._allocate(shape, dtype, like[0].device, staying=wanted)
        for slot, parameter in wanted.items():
            if slot not in self._tenants:
                self._admit(slot, parameter, id(parameter) in tied or id(parameter) in lent)

    def _take_back_returning(self) -> None:
        for tenant in self._tenants.values():
            tenant.apart &= not (tenant.returns and is_sole_user(tenant.parameter))

    def _vacate(self, slot: int) -> bool:
        """Whether the slot can be used again. An earlier `state_dict` may still be looking at it."""
        self._tenants[slot].move_out()
        memory = StorageWeakRef(self._tenants.pop(slot).place.untyped_storage())
        if memory.expired() and self.tensor is not None:
            self.tensor[slot].zero_()
        return memory.expired()

    def _allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, staying: Mapping[int, Tensor]
    ) -> None:
        self._tenants = {slot: t for slot, t in self._tenants.items() if staying.get(slot) is not t.parameter}
        self.release()
        size = math.prod(shape[1:])
        memory = torch.zeros(shape[0], size + -size % _SLOT_ALIGNMENT, dtype=dtype, device=device)
        self.tensor = mark_static(memory[:, :size].view(shape).detach())

    def _admit(self, slot: int, parameter: nn.Parameter, must_stay: bool) -> None:
        assert self.tensor is not None
        corner = self.tensor[slot][tuple(map(slice, parameter.shape))]
        # A storage of its own, over the bank's memory: saving or copying it then takes only its own bytes.
        start, place = corner.storage_offset() * corner.itemsize, corner.new_empty(0)
        place.set_(corner.untyped_storage()[start : start + _span(corner)], 0, corner.shape, corner.stride())
        place.copy_(parameter)
        is_part = parameter.untyped_storage().nbytes() > _span(parameter) and parameter.requires_grad
        alike = (parameter.dtype, parameter.device) == (place.dtype, place.device)
        # A trainer's flat buffer must keep its parameter, as must memory shared between processes.
        apart = must_stay or is_part or not alike or (parameter.is_cpu and parameter.is_shared())
        if not apart:
            parameter.data = place
        self._tenants[slot] = _Tenant(parameter, place, apart, place.data_ptr())

    def release(self) -> None:
        """Give each parameter its own memory back."""
        for tenant in self._tenants.values():
            tenant.move_out()
        self.tensor, self._tenants = None, {}

    def is_changed_by(self, convert: Callable[[Tensor], Tensor]) -> bool:
        if self.tensor is None:
            return False
        probe = convert(self.tensor.new_empty(0))
        return (probe.dtype, probe.device) != (self.tensor.dtype, self.tensor.device)

    def close_gaps(self) -> None:
        """A matrix narrower than its slot has gaps, which safetensors refuses and `torch.save` writes."""
        for tenant in self._tenants.values():
            if not tenant.place.is_contiguous() and tenant.in_place:
                with torch.inference_mode(False):
                    tenant.move_out()
                tenant.returns = True

    def take_back(self) -> None:
        """Let the next `fill` decide anew which parameters stay apart."""
        for tenant in self._tenants.values():
            tenant.apart = False

    def copies(self) -> list[tuple[int, Tensor, Tensor]]:
        """Slot, place and parameter, for those that live apart."""
        return [(slot, t.place, t.parameter) for slot, t in self._tenants.items() if t.apart]

    def _trained(self, slots: Collection[int]) -> dict[int, Tensor]:
        trained: dict[int, Tensor] = {}
        for slot in slots:
            if (tenant := self._tenants.get(slot)) and tenant.parameter.requires_grad:
                if not tenant.parameter.is_contiguous():  # fused optimisers would misread the padding
                    tenant.move_out()
                trained[slot] = tenant.parameter
        return trained

    @staticmethod
    def link(banks: Sequence[Any], slots: Collection[int], gradients_last: bool = False) -> list[Tensor]:
        """Filled banks' tensors, with their gradients going to the trainable parameters in these slots."""
        trained = [bank._trained(slots) for bank in banks]
        # With nothing to train here they still need a gradient, so that every mix takes the same graph.
        parameters = [each for own in trained for each in own.values()] or [
            torch.empty(0, requires_grad=True)
        ]
        links = _Link.apply(banks, trained, gradients_last, *parameters)
        return [marked_like(link, bank.tensor) for link, bank in zip(links, banks, strict=True)]


def _span(tensor: Tensor) -> int:
    """The bytes from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


class _Link(torch.autograd.Function):
    """Views of a bank get no gradient through it, so this hands each its part."""

    @staticmethod
    def forward(
        ctx: Any, banks: Any, trained: list[dict[int, Tensor]], gradients_last: bool, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.trained, ctx.parameters, ctx.versions = trained, parameters, versions_of(parameters)
        ctx.gradients_last = gradients_last
        ctx.set_materialize_grads(False)
        return tuple([bank.tensor.detach() for bank in banks])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.versions != versions_of(ctx.parameters):
            raise RuntimeError("lora_fused: an adapter was changed in place between forward and backward")
        parts: list[Tensor | None] = []
        for grad, trained in zip(grads, ctx.trained, strict=True):
            parts += [None] * len(trained) if grad is None else _parts_of(grad, trained, ctx.gradients_last)
        return None, None, None, *(parts or [None])


def _parts_of(grad: Tensor, trained: Mapping[int, Tensor], lasts: bool) -> list[Tensor]:
    # A view saves a launch, but keeps all the slots' gradients alive.
    by_slot = grad.unbind() if lasts and 2 * len(trained) >= grad.shape[0] else None
    parts = []
    for slot, parameter in trained.items():
        part = grad[slot] if by_slot is None else by_slot[slot]
        if part.shape != parameter.shape:
            part = part[tuple(map(slice, parameter.shape))]
        parts.append(part.to(parameter, copy=by_slot is None))
    return parts
