"""From a graph's values to expressions in the states that they were computed from."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace

import torch

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.merge.problem import MAX_SEPARATE_STATES
from lora_fused_kernels.routing import ERROR

from ..view.canonical import (
    Add,
    AlongAxis,
    Cast,
    Concat,
    Function,
    Gather,
    Op,
    Product,
    Scatter,
    Select,
    Value,
    Zeros,
    is_view,
    operands,
    views_and_casts,
    widens,
)
from ..view.factors import Axis, Factor, Labels, Network
from ..view.sizes import Size
from .algebra import UNKNOWN, Algebra, OverBudget, Ratio
from .roles import Role, Roles

_MOST_STEPS = 1500
_DEEPEST = 120
_LOGARITHMS = {"log", "log2", "log1p", "logsigmoid", "logaddexp", "logaddexp2", "logsumexp", "log_softmax"}


def name_of_contents(value: Value) -> Hashable:
    """Equal for `s[i]`, however often and in whatever way it is written."""
    entries = []
    while isinstance(op := value.op, Select):
        entries.append((op.axis, op.position, value.epoch))
        value = op.source
    return value.identity, *entries


class Sums(enum.Enum):
    """What becomes of a sum over an axis."""

    CLOSED = enum.auto()  # an unknown
    OVER_STATES = enum.auto()  # one symbol, for one axis of states
    UNROLLED = enum.auto()  # a term for each entry


class Expansion:
    """Inside an exponent it opens what is linear and logarithms; elsewhere, what has an exponential in it."""

    def __init__(
        self, roles: Roles, labels: Labels, root: Value, sums: Sums, own: Collection[Value], sign: int = 0
    ) -> None:
        """`own` are results of an earlier merge that are opened all the same.

        With a `sign`, it is assumed of the first difference whose sign matters, as in `abs` or `minimum`.
        """
        self.roles, self.labels, self.root, self.sums, self._own = roles, labels, root, sums, own
        self.net = Network(labels, root.epoch)
        self.algebra = Algebra(1e-15 if root.dtype == torch.float64 else 1e-7)
        self.exponents: list[tuple[Factor, Ratio]] = []  # all that was met inside one
        self.opened: list[Factor] = []
        self.roundings: list[Value] = []  # the casts that were opened, and lose something
        self.states: Axis = ()
        self.owners: Factor | None = None
        self.segments: Axis = ()
        self.pins: dict[int, int] = {}  # labels that stand for one entry of an axis
        self.met_sum = self.met_entry = self.met_order = self.is_over_budget = False
        self._compared: Ratio | None = None
        self._sign = sign
        self._pin_labels: dict[tuple[Size, int], Axis] = {}
        self._unknowns: dict[Hashable, Factor] = {}
        self._known: dict[Hashable, Ratio] = {}
        self._depth = 0

    def key(self, factor: Factor) -> Hashable:
        return name_of_contents(factor.value), tuple(map(self.labels.flat, factor.axes))

    def unknown(self, factor: Factor) -> Ratio:
        return self.algebra.single(
            self.algebra.symbol(UNKNOWN, self._unknowns.setdefault(self.key(factor), factor))
        )

    def varies(self, factor: Factor) -> bool:
        return bool(self.net.carried(factor) & self.labels.set_of(self.states))

    def expand(self, factor: Factor, in_exponent: bool = False) -> Ratio:
        factor = (
            replace(factor, value=self.roles.writer(factor.value)) if self._is_own_write(factor) else factor
        )
        key = factor.value, self.key(factor), in_exponent
        if key not in self._known:
            if len(self._known) > _MOST_STEPS or self._depth > _DEEPEST:
                raise OverBudget
            self._depth += 1
            try:
                ratio = self._open(factor, in_exponent)
            finally:
                self._depth -= 1
            self.opened += [factor] * (ratio is not None)
            self._known[key] = ratio = ratio or self.unknown(factor)
            if in_exponent and (factor.value.node is not None or isinstance(factor.value.op, Select)):
                self.exponents.append((factor, ratio))
        return self._known[key]

    def _is_own_write(self, factor: Factor) -> bool:
        """A write that others can see is opened only if the root makes up for it, by writing there too."""
        write = self.roles.writer(factor.value)
        return bool(write.visible_write and self.root.visible_write) and write.example is self.root.example

    def _open(self, factor: Factor, in_exponent: bool) -> Ratio | None:
        value = factor.value
        op = value.visible_write if self._is_own_write(factor) else value.op
        if op is None or value.epoch != self.root.epoch or value.dtype not in FLOAT_DTYPES:
            return None
        if value in self.roles.merged and value not in self._own:
            return None
        is_weighted = self.roles.of(value) is Role.WEIGHTED
        if isinstance(op, Cast) and not widens(op.source.dtype, value.dtype):
            # Rounding a weight costs little, but rounding an exponent changes the result.
            if in_exponent or not is_weighted:
                return None
            self.roundings.append(value)
        if source := self._same_numbers(factor, op):
            return self.expand(source, in_exponent)
        if isinstance(op, Zeros):
            return None if in_exponent else self.algebra.constant(0)
        if isinstance(op, Function) and op.name in ("maximum", "minimum", "abs"):
            self.met_order |= op.name != "maximum"  # a maximum alone must cancel
            return self._by_order(factor, op) if self._sign and in_exponent else None
        if isinstance(op, Function | AlongAxis):
            is_linear = op.name == "offset"
            fits = (is_weighted and (op.name in _LOGARITHMS) == in_exponent) or (is_linear and in_exponent)
            if not fits:
                return None
            return (
                self._function(factor, op, in_exponent)
                if isinstance(op, Function)
                else self._along(factor, op)
            )
        if isinstance(op, Add) and (in_exponent or is_weighted or _is_difference_of_states(op)):
            left, right = (
                self.expand(factor.broadcast_input(side), in_exponent) for side in (op.left, op.right)
            )
            return self.algebra.add(left, right, op.alpha)
        if isinstance(op, Product) and (
            len(op.operands) == 1 and not op.contracts if in_exponent else is_weighted
        ):
            return self._product(factor, op, in_exponent)
        return (
            self._scatter(factor, op) if isinstance(op, Scatter) and is_weighted and not in_exponent else None
        )

    def _same_numbers(self, factor: Factor, op: Op) -> Factor | None:
        """The source of a view, of a cast, of one entry, or of a state's own segment's value."""
        flat, axes = self.labels.flat, list(factor.axes)
        if is_view(op) or isinstance(op, Cast):
            return self.net.look_through(factor)
        if isinstance(op, Select):
            self.met_entry = True
            if self.sums is Sums.UNROLLED and op.source.shape[op.axis] <= MAX_SEPARATE_STATES:
                axes.insert(op.axis, self._pin(op.source.shape[op.axis], op.position))
                return factor.input(op.source, tuple(axes))
        elif isinstance(op, Concat):
            self.met_entry = True
            pinned = flat(axes[op.axis])
            entry = self.pins.get(pinned[0], -1) if len(pinned) == 1 else -1
            for part in op.parts if entry >= 0 else ():
                if entry < part.shape[op.axis]:
                    axes[op.axis] = self._pin(part.shape[op.axis], entry)
                    return factor.input(part, tuple(axes))
                entry -= part.shape[op.axis]
        elif isinstance(op, Gather) and self.owners and op.axis == 0 and len(op.index.shape) == 1:
            is_by_owner = flat(axes[0]) == flat(self.states) and self._is_owner(
                factor.input(op.index, (axes[0],))
            )
            if is_by_owner and op.table.shape[0] == self.labels.size(self.segments):
                return factor.input(op.table, (self.segments, *axes[1:]))
        return None

    def _pin(self, size: int, entry: int) -> Axis:
        if (size, entry) not in self._pin_labels:
            self._pin_labels[size, entry] = self.labels.new(size)
            self.pins.update(dict.fromkeys(self._pin_labels[size, entry], entry))
        return self._pin_labels[size, entry]

    def _is_owner(self, index: Factor) -> bool:
        assert self.owners is not None
        ours, theirs = (
            self.labels.layout(self.net.trail(f, any_cast=True)[-1], self.states)
            for f in (self.owners, index)
        )
        return ours == theirs

    def _state_axis(self, size: Size, others: Collection[Axis]) -> Axis | None:
        """The states' label, if an axis of this size beside these others can be it."""
        self.states = self.states or self.labels.new(size)
        is_taken = self.labels.set_of(*others) & self.labels.set_of(self.states)
        return self.states if self.labels.size(self.states) == size and not is_taken else None

    def _sum(self, size: Size, others: Collection[Axis], term: Callable[[Axis], Ratio]) -> Ratio | None:
        self.met_sum = True
        if size == 1:
            return term(())
        if self.sums is Sums.UNROLLED and isinstance(size, int) and size <= MAX_SEPARATE_STATES:
            return functools.reduce(self.algebra.add, (term(self._pin(size, entry)) for entry in range(size)))
        if self.sums is Sums.OVER_STATES and not self.owners and (axis := self._state_axis(size, others)):
            return self.algebra.sum(term(axis), self.varies)
        return None

    def _scatter(self, factor: Factor, op: Scatter) -> Ratio | None:
        """A sum over the states of each segment."""
        self.met_sum, value, flat = True, factor.value, self.labels.flat
        is_sum = (
            op.adds and op.negative == ERROR and isinstance(op.target.op, Zeros) and len(op.index.shape) == 1
        )
        if self.sums is not Sums.OVER_STATES or not is_sum or op.rows.shape[1:] != value.shape[1:]:
            return None
        if (self.states and not self.owners) or not (axis := self._state_axis(op.rows.shape[0], factor.axes)):
            return None
        index = factor.input(op.index, (axis,))
        if self.owners is None:
            self.owners, self.segments = self.net.strip(index), factor.axes[0]
        if flat(factor.axes[0]) != flat(self.segments) or not self._is_owner(index):
            return None
        return self.algebra.sum(self.expand(factor.input(op.rows, (axis, *factor.axes[1:]))), self.varies)

    def _product(self, factor: Factor, op: Product, in_exponent: bool) -> Ratio | None:
        inputs, summed = self.net.operands(factor, op) or ([], [0, 0])

        def term(axis: Axis) -> Ratio:
            def renamed(own: Axis) -> Axis:
                return tuple(new for label in own for new in (axis if label in summed else (label,)))

            factors = (self.expand(replace(f, axes=tuple(map(renamed, f.axes))), in_exponent) for f in inputs)
            return self.algebra.scale(functools.reduce(self.algebra.multiply, factors), op.scale)

        if len(summed) != 1:
            return None if summed else term(())
        return self._sum(self.labels.size(summed), factor.axes, term)

    def _by_order(self, factor: Factor, op: Function) -> Ratio | None:
        algebra = self.algebra
        x, *others = (self.expand(factor.broadcast_input(each), True) for each in operands(op))
        y = others[0] if others else algebra.scale(x, -1)
        difference = algebra.add(x, y, -1) if others else x
        self._compared = self._compared or difference
        for sign in (1, -1):
            if algebra.are_equal(algebra.scale(difference, sign), self._compared):
                return x if (sign == self._sign) == (op.name != "minimum") else y
        return None

    def _along(self, factor: Factor, op: AlongAxis) -> Ratio | None:
        algebra, axes = self.algebra, factor.axes
        before, after = axes[: op.axis], axes[op.axis + (len(axes) == len(op.source.shape)) :]

        def entry(axis: Axis) -> Ratio:
            return self.expand(factor.input(op.source, (*before, axis, *after)), True)

        total = self._sum(op.source.shape[op.axis], before + after, lambda axis: algebra.exp(entry(axis)))
        if total is None:
            return None
        if op.name == "logsumexp":
            return algebra.log(total)
        share = algebra.divide(algebra.exp(entry(axes[op.axis])), total)
        return share if op.name == "softmax" else algebra.log(share)

    def _function(self, factor: Factor, op: Function, in_exponent: bool) -> Ratio:
        algebra, name, one = self.algebra, op.name, self.algebra.constant(1)
        takes_exponents = (
            in_exponent if name == "offset" else name not in ("log", "log2", "log1p", "divide", "lerp")
        )
        x, *others = (
            self.expand(factor.broadcast_input(each), takes_exponents)
            if isinstance(each, Value)
            else algebra.constant(each)
            for each in op.operands
        )
        rate = math.log(2) if name.endswith("2") else 1

        def exp(exponent: Ratio, times: float = rate) -> Ratio:
            return algebra.exp(algebra.scale(exponent, times))

        def sigmoid(times: float) -> Ratio:
            return algebra.divide(one, algebra.add(one, exp(x, -times)))

        meanings: dict[str, Callable[[], Ratio]] = {
            "exp": lambda: exp(x),
            "expm1": lambda: algebra.add(exp(x), one, -1),
            "sigmoid": lambda: sigmoid(1),
            "tanh": lambda: algebra.add(algebra.scale(sigmoid(2), 2), one, -1),
            "log": lambda: algebra.scale(algebra.log(x), 1 / rate),
            "log1p": lambda: algebra.log(algebra.add(one, x)),
            "logsigmoid": lambda: algebra.log(sigmoid(1)),
            "logaddexp": lambda: algebra.scale(algebra.log(algebra.add(exp(x), exp(others[0]))), 1 / rate),
            "divide": lambda: algebra.divide(x, others[0]),
            "offset": lambda: algebra.add(algebra.multiply(x, others[0]), others[1]),
            "lerp": lambda: algebra.add(x, algebra.multiply(others[1], algebra.add(others[0], x, -1))),
        }
        return meanings[name.removesuffix("2")]()


def _is_difference_of_states(op: Add) -> bool:
    """As in a - w * (a - b). Any other sum of plain values is one state."""
    copies = (*views_and_casts(op.left), *views_and_casts(op.right))
    return op.alpha == -1 and any(len(value.users) > 1 for value in copies)
