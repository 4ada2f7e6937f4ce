"""A layer's adapters as tensors with a slot axis, for plain PyTorch: training, XLA and the smaller parts.

A stack is a copy, which each call refreshes for the adapters that it uses. It stays at one address, which
CUDA graphs hold, unless a slot changes hands while a backward pass may yet read it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat import xla
from ..._compat.dynamo import mark_static, marked_like
from .slots import Copy, Use

Sources = dict[int, Tensor]  # by slot


class Numbers:
    """A value for each slot, such as a scale."""

    def __init__(self) -> None:
        self._tensor, self._is_lent = torch.empty(0, device="cpu"), False
        self._values: Sequence[object] = ()

    @property
    def was_taken(self) -> bool:
        return bool(self._values)

    def take(self, values: Sequence[object], dtype: torch.dtype, device: torch.device, use: Use) -> Tensor:
        is_alike = (self._tensor.dtype, self._tensor.device) == (dtype, device)
        if values != self._values or not is_alike:
            new = torch.tensor(values, dtype=dtype, device="cpu")
            if self._is_lent or not is_alike or new.shape != self._tensor.shape:
                self._tensor, self._is_lent = mark_static(torch.empty_like(new, device=device)), False
            self._tensor.copy_(new)
        self._values, self._is_lent = values, self._is_lent or use.needs_grad
        return self._tensor


class Stack:
    """One matrix or vector of each adapter. A smaller one lies in its slot's leading corner, in zeros."""

    def __init__(self, may_alias: bool = True, view: Callable[[Tensor], Tensor] | None = None) -> None:
        """`view` gives a source the axes that it has in its slot."""
        self._may_alias, self._view = may_alias and view is None, view
        self.sources: Sources = {}
        self.tensor = torch.empty(0, device="cpu")
        self.dtype = torch.bool  # below every float; it only widens, so that deleting compiles nothing
        self._made_from: Hashable = None
        self._copies: dict[int, list[Copy]] = {}  # for each slot that is laid out for its source
        self._lent: set[int] = set()

    @property
    def was_filled(self) -> bool:
        return self.dtype != torch.bool

    def widen(self, dtype: torch.dtype) -> None:
        self.dtype = torch.promote_types(self.dtype, dtype)

    def put(self, slot: int, source: Tensor | None) -> None:
        old, copies = self.sources.pop(slot, None), self._copies.get(slot, ())
        if old is not source or (source is not None and not all(self._copies_it(c, source) for c in copies)):
            self._copies.pop(slot, None)
        if source is not None:
            self.sources[slot] = source
            self.widen(source.dtype)

    def _copies_it(self, copy: Copy, source: Tensor) -> bool:
        """Assigning to `.data` may change a parameter's shape, and leaves its views behind."""
        if self._view is None:
            return copy.target.shape == source.shape
        return copy.source.is_set_to(self._view(source))

    def viewed(self, sources: Sources) -> Sources:
        view = self._view
        return sources if view is None else {slot: view(source) for slot, source in sources.items()}

    def take(self, shape: tuple[int, ...], device: torch.device, use: Use) -> Tensor:
        layout, lone, slots = (shape, self.dtype, device), self.sources.get(0), use.slot_of.values()
        if device.type == "xla":  # a write to one slot would be another XLA program for each mix
            return self._stacked_anew(shape, device)
        if (
            self._may_alias
            and shape[0] == 1
            and lone is not None
            and (lone.shape, lone.dtype) == (shape[1:], self.dtype)
            and lone.is_contiguous()
        ):
            if self._made_from != (address := (layout, lone.data_ptr())):
                self._replace(lone.data[None].detach(), address)  # all that there is room for needs no copy
            return self.tensor
        if self._made_from != layout:
            self._replace(torch.zeros(shape, dtype=self.dtype, device=device), layout)
        if self._lent.intersection(slots).difference(self._copies):
            self._replace(self.tensor.clone(), layout)
        for slot in slots:
            if slot not in self._copies:
                self._lay_out(slot)
            use.copies += self._copies[slot]
        self._lent.update(slots if use.needs_grad else ())
        return self.tensor

    def _replace(self, tensor: Tensor, made_from: Hashable) -> None:
        self.tensor, self._made_from, self._copies, self._lent = mark_static(tensor), made_from, {}, set()

    def _lay_out(self, slot: int) -> None:
        # Through `.data`, or autograd would take each call's copying for a change to what it has saved.
        whole, source = self.tensor.data[slot].zero_(), self.sources.get(slot)
        if source is not None and self._view is not None:
            source = self._view(source.detach())
        self._copies[slot] = [] if source is None else [Copy(whole[tuple(map(slice, source.shape))], source)]

    def _stacked_anew(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        made_from = shape, *((slot, xla.stamp_of(source)) for slot, source in sorted(self.sources.items()))
        if made_from != self._made_from:
            empty = torch.zeros(shape[1:], dtype=self.dtype, device=device)
            sources = self.viewed(self.sources)
            slots = [_padded(sources.get(slot, empty), empty) for slot in range(shape[0])]
            self._replace(torch.stack(slots), made_from)
            xla.compute_on_xla([self.tensor])
        return self.tensor


def _padded(source: Tensor, like: Tensor) -> Tensor:
    gaps = [want - own for want, own in zip(like.shape, source.shape, strict=True)]
    return F.pad(source.to(like.dtype), [side for gap in reversed(gaps) for side in (0, gap)])


def take_all(
    stacks: Mapping[str, Stack], shapes: Mapping[str, tuple[int, ...]], device: torch.device, use: Use
) -> dict[str, Tensor]:
    """Those that have a shape and were ever filled, with their gradients going to the adapters in use."""
    taken, slots = {role: stacks[role] for role in shapes if stacks[role].was_filled}, use.slot_of.values()
    tensors = [stack.take((use.room.adapters, *shapes[role]), device, use) for role, stack in taken.items()]
    if use.needs_grad:
        used = [{slot: s.sources[slot] for slot in slots if slot in s.sources} for s in taken.values()]
        use.stacked += [source for own in used for source in own.values()]
    if use.trains and taken:
        with torch.enable_grad():
            trained = [
                stack.viewed({slot: each for slot, each in own.items() if each.requires_grad})
                for stack, own in zip(taken.values(), used, strict=True)
            ]
            # With nothing to train here they still need a gradient, so that every mix takes the same graph.
            given = [each for own in trained for each in own.values()] or [torch.empty(0, requires_grad=True)]
            # On XLA, cutting out only the slots in use would be another program for each mix.
            cut = [s.viewed(dict(s.sources)) for s in taken.values()] if device.type == "xla" else trained
            links = _Link.apply(tensors, trained, cut, use.gradients_last, *given)
        tensors = list(map(marked_like, links, tensors))
    return dict(zip(taken, tensors, strict=True))


class _Link(torch.autograd.Function):
    """Hands each parameter its part of a stack's gradient."""

    @staticmethod
    def forward(
        ctx: Any, stacks: list[Tensor], trained: list[Sources], cut: list[Sources], lasts: bool, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.trained, ctx.cut, ctx.lasts = trained, cut, lasts
        ctx.set_materialize_grads(False)
        return tuple([stack.detach() for stack in stacks])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = []
        for grad, trained, cut in zip(grads, ctx.trained, ctx.cut, strict=True):
            found += map(({} if grad is None else _parts_of(grad, cut, ctx.lasts)).get, trained)
        return None, None, None, None, *(found or [None])


def _parts_of(grad: Tensor, sources: Sources, lasts: bool) -> Sources:
    on_xla = grad.device.type == "xla"
    # A view saves a launch, but keeps all the slots' gradients alive.
    by_slot = grad.unbind() if lasts and not on_xla and 2 * len(sources) >= len(grad) else None
    parts = {}
    for slot, source in sources.items():
        part = grad[slot] if by_slot is None else by_slot[slot]
        if part.shape != source.shape:
            part = part[tuple(map(slice, source.shape))]
        parts[slot] = part.to(source, copy=by_slot is None)
    if on_xla:
        xla.compute_on_xla(list(parts.values()))
    return parts
