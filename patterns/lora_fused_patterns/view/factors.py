"""A value as a product of factors over labelled axes, opened up one operation at a time.

An axis is a sequence of labels, so a reshape only regroups them. A gather and a one-hot product both open
into a `Selector`: table[ids[t]] = sum over l of (ids[t] == l) * table[l].
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.routing import IGNORE

from .canonical import Cast, Equals, Gather, Iota, OneHot, Product, Reshape, Value, Where, is_view, widens
from .sizes import Size, quotient

Axis = tuple[int, ...]


class Labels:
    """The labels of one match. Splitting one in two holds for everything that carries it."""

    def __init__(self) -> None:
        self._sizes: list[Size] = []
        self._halves: dict[int, Axis] = {}
        self._sets: dict[tuple[Axis, ...], frozenset[int]] = {}

    def new(self, size: Size) -> Axis:
        if size == 1:
            return ()
        self._sizes.append(size)
        return (len(self._sizes) - 1,)

    def flat(self, *axes: Iterable[int]) -> Axis:
        """The labels of some axes in order, with every split applied."""
        if not self._halves:
            return tuple(axes[0] if len(axes) == 1 else itertools.chain(*axes))
        flat: list[int] = []
        for axis in axes:
            for label in axis:
                flat += self.flat(self._halves[label]) if label in self._halves else (label,)
        return tuple(flat)

    def set_of(self, *axes: Axis) -> frozenset[int]:
        """As `flat`, in no order. Remembered until the next split, since rules ask again and again."""
        if (known := self._sets.get(axes)) is None:
            known = self._sets[axes] = frozenset(self.flat(*axes))
        return known

    def size(self, axis: Iterable[int]) -> Size:
        return math.prod(map(self._sizes.__getitem__, axis))

    def regroup(self, axis: Axis, shape: Sequence[Size]) -> tuple[Axis, ...] | None:
        """Deal an axis out to a shape, as reshape does; None if the sizes do not nest."""
        waiting = list(self.flat(axis))
        axes = []
        for size in shape:
            taken = []
            while size != 1:
                if not waiting:
                    return None
                label = waiting.pop(0)
                if (rest := quotient(size, self._sizes[label])) is not None:
                    taken.append(label)
                    size = rest
                elif (inner := quotient(self._sizes[label], size)) is not None:
                    self._halves[label] = self.new(size) + self.new(inner)
                    self._sets.clear()
                    waiting[:0] = self._halves[label]
                else:
                    return None
            axes.append(tuple(taken))
        return None if waiting else tuple(axes)

    def layout(self, factor: Factor, *axes: Axis) -> Hashable:
        """Equal for two factors that hold the same data along `axes`, across matches too."""
        own = self.flat(*factor.axes)
        strides = {label: self.size(own[i + 1 :]) for i, label in enumerate(own)}
        layout = []
        for axis in axes:
            runs: list[tuple[Size, Size]] = []
            for label in self.flat(axis):
                size, stride = self._sizes[label], strides.get(label, 0)
                if runs and runs[-1][1] == size * stride:
                    size *= runs.pop()[0]
                runs.append((size, stride))
            layout.append(tuple(runs))
        return factor.value.identity, tuple(layout)


@dataclass(eq=False, slots=True)
class Factor:
    value: Value
    axes: tuple[Axis, ...]
    read_at: int
    shared: bool = False  # something outside needs it, so opening a matmul in it would do that work twice

    def input(self, value: Value, axes: tuple[Axis, ...]) -> Factor:
        return Factor(value, axes, self.value.position, self.shared or len(value.users) > 1)

    def broadcast_input(self, value: Value) -> Factor:
        axes = self.axes[len(self.axes) - len(value.shape) :]
        return self.input(value, tuple(a if n != 1 else () for a, n in zip(axes, value.shape, strict=True)))


@dataclass(frozen=True)
class Selector:
    """1 where `index` equals the position along `slots`, else 0."""

    index: Factor
    slots: Axis
    negative: str


@dataclass(frozen=True)
class Mask:
    condition: Factor
    negated: bool = False


@dataclass
class Network:
    """scale * (the sum over `summed` of the product of all factors, selectors and masks)."""

    labels: Labels
    epoch: int
    factors: list[Factor] = field(default_factory=list)
    selectors: list[Selector] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    scale: float = 1.0
    summed: list[int] = field(default_factory=list)
    matmuls: list[Value] = field(default_factory=list)
    rounded_to: list[torch.dtype] = field(default_factory=list)  # by casts that were opened
    opened: list[Factor] = field(default_factory=list)
    find_selectors: bool = True

    def carried(self, factor: Factor) -> frozenset[int]:
        return self.labels.set_of(*factor.axes)

    def slot_labels(self) -> frozenset[int]:
        return self.labels.set_of(*[selector.slots for selector in self.selectors])

    def is_open_to(self, factor: Factor) -> bool:
        """An in-place write cannot be both dropped and kept for another reader."""
        value = factor.value
        return value.epoch == self.epoch and not (factor.shared and value.is_write)

    def look_through(self, factor: Factor, any_cast: bool = False) -> Factor | None:
        """The source of a view or of a cast between floating types; it changes nothing."""
        op = factor.value.op
        if not self.is_open_to(factor):
            return None
        if isinstance(op, Reshape):
            axes = self.labels.regroup(self.labels.flat(*factor.axes), op.source.shape)
            return None if axes is None else factor.input(op.source, axes)
        if isinstance(op, Cast):
            floats = op.source.dtype in FLOAT_DTYPES and factor.value.dtype in FLOAT_DTYPES
            return factor.input(op.source, factor.axes) if floats or any_cast else None
        if isinstance(op, Product) and is_view(op) and (inputs := self.operands(factor, op)):
            return inputs[0][0]
        return None

    def trail(self, factor: Factor, any_cast: bool = False) -> list[Factor]:
        """The factor, then each source behind its views and casts."""
        trail = [factor]
        while source := self.look_through(trail[-1], any_cast):
            trail.append(source)
        return trail

    def note(self, factor: Factor) -> None:
        self.opened.append(factor)
        op = factor.value.op
        if isinstance(op, Cast) and not widens(op.source.dtype, factor.value.dtype):
            self.rounded_to.append(factor.value.dtype)

    def strip(
        self, factor: Factor, roundings: Sequence[torch.dtype] = (), broadcasts: bool = False
    ) -> Factor:
        """An operand without its views, and without the casts that lose nothing or round to `roundings`."""
        trail = [factor]
        while source := self.look_through(factor := trail[-1]):
            dtype, is_whole = factor.value.dtype, broadcasts or self.carried(source) == self.carried(factor)
            if not is_whole or not (widens(source.value.dtype, dtype) or dtype in roundings):
                break
            trail.append(source)
        while len(trail) > 1 and trail[-1].value.node is None:
            trail.pop()
        self.opened += trail[:-1]
        return trail[-1]

    def add(self, factor: Factor) -> None:
        """Multiply by a factor, as a selector or a mask if it is one."""
        if factor.value.contracts or not self._add_indicator(factor):
            self.factors.append(factor)

    def add_mask(self, condition: Factor, negated: bool) -> None:
        if negated or not self._add_indicator(condition):
            self.masks.append(Mask(self.strip(condition, broadcasts=True), negated))

    def open(self, factor: Factor) -> bool:
        """Replace a factor by what it was computed from."""
        value, op = factor.value, factor.value.op
        if not self.is_open_to(factor) or (isinstance(op, Product) and op.contracts and factor.shared):
            return False
        if source := self.look_through(factor):
            self.factors.append(source)
        elif isinstance(op, Product) and (inputs := self.operands(factor, op)):
            self.scale *= op.scale
            self.summed += inputs[1]
            self.matmuls += [value] * op.contracts
            for operand in inputs[0]:
                self.add(operand)
        elif isinstance(op, Where) and None in (op.if_true, op.if_false):
            self.add_mask(factor.broadcast_input(op.mask), negated=op.if_true is None)
            self.add(factor.broadcast_input(op.if_true or op.if_false))  # type: ignore[arg-type]
        elif isinstance(op, Gather):
            slots, end = self.labels.new(op.table.shape[op.axis]), op.axis + len(op.index.shape)
            self.summed += slots
            self._add_selector(factor.input(op.index, factor.axes[op.axis : end]), slots, op.negative)
            self.factors.append(factor.input(op.table, (*factor.axes[: op.axis], slots, *factor.axes[end:])))
        else:
            return False
        self.factors.remove(factor)
        self.note(factor)
        return True

    def operands(self, factor: Factor, op: Product) -> tuple[list[Factor], list[int]] | None:
        """A product's operands in our labels, and the new labels that it sums over."""
        ours: dict[Hashable, Axis] = {}
        for theirs, axis in zip(op.result, factor.axes, strict=True):
            parts = (axis,) if len(theirs) == 1 else self.labels.regroup(axis, [op.sizes[a] for a in theirs])
            if parts is None:
                return None
            ours.update(zip(theirs, parts, strict=True))
        summed = {label: self.labels.new(size) for label, size in op.sizes.items() if label not in ours}
        ours.update(summed)
        inputs = [
            factor.input(value, tuple(self.labels.flat(*(ours[label] for label in axis)) for axis in axes))
            for value, axes in op.operands
        ]
        return inputs, list(self.labels.flat(*summed.values()))

    def _add_selector(self, index: Factor, slots: Axis, negative: str) -> None:
        self.selectors.append(Selector(self.strip(index, broadcasts=True), slots, negative))

    def _add_indicator(self, factor: Factor) -> bool:
        """Zeros and ones survive any cast, so what lies behind every cast tells."""
        *views, source = self.trail(factor, any_cast=True)
        if self.find_selectors and self.is_open_to(source) and self._add_one_hot(source):
            self.opened += [*views, source]
        elif source.value.dtype == torch.bool and source.value.node is not None:
            self.opened += views
            self.masks.append(Mask(source))
        else:
            return False
        return True

    def _add_one_hot(self, factor: Factor) -> bool:
        op = factor.value.op
        if isinstance(op, OneHot):
            self._add_selector(factor.input(op.index, factor.axes[:-1]), factor.axes[-1], op.negative)
            return True
        if not isinstance(op, Equals) or not isinstance(op.right, Value):
            return False
        for index, other in ((op.left, op.right), (op.right, op.left)):
            trail = self.trail(factor.broadcast_input(other))
            count, iota = trail[-1], trail[-1].value.op
            slots = quotient(count.value.shape[0], iota.run) if isinstance(iota, Iota) else None
            if slots and (axes := self.labels.regroup(count.axes[0], (slots, count.value.shape[0] // slots))):
                self.opened += trail
                self._add_selector(factor.broadcast_input(index), axes[0], IGNORE)
                return True
        return False
