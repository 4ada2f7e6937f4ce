"""Reading a value as rows of tables."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.routing import WRAP

from ..view.canonical import (
    Add,
    Cast,
    Concat,
    Gather,
    Integers,
    Lookup,
    MaskedWrite,
    OneHot,
    Product,
    Reshape,
    Scatter,
    Select,
    Value,
    Where,
    is_view,
    widens,
)
from ..view.effects import name_of
from ..view.factors import Axis, Factor, Labels, Network
from ..view.graph_view import GraphView
from ..view.sizes import Size, quotient
from . import masks
from .rows import (
    Chosen,
    Filled,
    Joined,
    Operand,
    Patch,
    Patched,
    Picked,
    Rearranged,
    Reshaped,
    Rows,
    Scaled,
    Table,
)

# A value that is reached along several paths is read once for each, so this keeps the pass linear.
_MOST_STEPS = 1000
_DEEPEST = 200


class RowReader:
    """It reads for one root. `inner` and `inputs` gather the region."""

    def __init__(self, view: GraphView, labels: Labels, root: Value, dtype: torch.dtype) -> None:
        self.view, self.labels, self.root, self.dtype = view, labels, root, dtype
        self.net = Network(labels, root.epoch)
        self.inputs: list[Factor] = []
        self._steps = self._depth = self._inside_tables = 0

    @property
    def inner(self) -> list[Factor]:
        return self.net.opened

    def read(self, outer: Factor) -> Rows:
        """The result has the value's own leading axes."""
        factor = replace(outer, axes=self._own_axes(outer.value))
        self._steps, self._depth = self._steps + 1, self._depth + 1
        rows = self._open(factor) if self._may_open(factor) else None
        self._depth -= 1
        if rows is None:
            return self._table(factor, factor.axes, factor.value.shape)
        self._own(factor)
        return rows

    def operand(self, factor: Factor, axes: tuple[Axis, ...] | None = None) -> Operand:
        source = self.net.strip(factor, broadcasts=True)
        self.inputs.append(source)
        return Operand(source, factor.axes if axes is None else axes)

    def patch(self, factor: Factor, op: Scatter) -> Patch | None:
        """The rows that a write puts into a matrix."""
        value = factor.value
        if op.adds or len(value.shape) != 2 or len(op.index.shape) != 1 or len(op.rows.shape) > 2:
            return None
        if not {op.rows.dtype, value.dtype} <= set(FLOAT_DTYPES):
            return None
        if not widens(op.rows.dtype, value.dtype) and value.dtype != self.dtype:
            return None
        index = self._input(factor, op.index)
        written = replace(factor, axes=(index.axes[0], factor.axes[1]))
        rows = self.net.strip(written.broadcast_input(op.rows), (self.dtype,))
        self._own(factor)
        self.inputs.append(rows)
        known, count = None, value.shape[0]
        if isinstance(op.index.op, Integers) and isinstance(count, int):
            lowest, listed = -count if op.negative == WRAP else 0, op.index.op.values
            known = tuple(row % count for row in listed) if all(lowest <= r < count for r in listed) else None
        return Patch(self.operand(index), Operand(rows, written.axes), op.negative, known)

    def _own(self, factor: Factor) -> None:
        # A write that others read stays until they are gone too.
        if not (factor.shared and factor.value.is_write):
            self.inner.append(factor)

    def _own_axes(self, value: Value) -> tuple[Axis, ...]:
        return tuple(map(self.labels.new, value.shape))

    def _input(self, factor: Factor, value: Value) -> Factor:
        return factor.input(value, self._own_axes(value))

    def _may_open(self, factor: Factor) -> bool:
        value = factor.value
        if self._steps > _MOST_STEPS or self._depth > _DEEPEST or not value.shape:
            return False
        if value.epoch != self.root.epoch:
            return False
        # Rows that are kept for another reader would give their table a second gradient.
        costs_twice = value.is_write or (value.example.requires_grad and not is_view(value.op))
        return bool(self._inside_tables) or not (factor.shared and costs_twice)

    def _table(self, factor: Factor, axes: tuple[Axis, ...], shape: tuple[Size, ...]) -> Table:
        source = self.net.strip(factor, (self.dtype,), broadcasts=True)
        self.inputs.append(source)
        is_weight = self.view.is_input(source.value)
        return Table(Operand(source, axes), shape, is_weight, is_weight and len(source.value.shape) > 2)

    def _open(self, factor: Factor) -> Rows | None:
        value, op = factor.value, factor.value.op
        if isinstance(op, Reshape) and op.source.shape[-1:] == value.shape[-1:]:
            return Reshaped(self.read(factor.input(op.source, ())), value.shape[:-1])
        if isinstance(op, Cast) and op.source.dtype in FLOAT_DTYPES and value.dtype in FLOAT_DTYPES:
            is_harmless = widens(op.source.dtype, value.dtype) or value.dtype == self.dtype
            return self.read(factor.input(op.source, ())) if is_harmless else None
        if isinstance(op, Product):
            return self._view(factor) if is_view(op) else self._product(factor, op)
        if isinstance(op, Gather):
            return self._picked(factor, Lookup(op.table, (op.index,), op.negative), op.axis)
        if isinstance(op, Lookup):
            return self._picked(factor, op, 0)
        if isinstance(op, Concat) and op.axis < len(value.shape) - 1:
            parts = (self.read(factor.input(part, ())) for part in op.parts)
            return self._restacked(factor, op) or Joined(tuple(parts), op.axis)
        if isinstance(op, Where):
            sides = (factor.broadcast_input(side) if side else None for side in (op.if_true, op.if_false))
            return self._chosen(factor, factor.broadcast_input(op.mask), *sides)
        if isinstance(op, Add) and (choice := masks.read_masked_sum(self.net, factor, op)):
            return self._chosen(factor, *choice)
        if isinstance(op, MaskedWrite):
            return self._filled(factor, op)
        if isinstance(op, Scatter) and (patch := self.patch(factor, op)):
            return Patched(self.read(factor.input(op.target, ())), value.shape[0], patch)
        return None

    def _has_features(self, source: Factor, factor: Factor) -> bool:
        """Whether the two have the same last axis."""
        return bool(source.axes) and self.labels.flat(source.axes[-1]) == self.labels.flat(factor.axes[-1])

    def _broadcast(self, source: Factor, factor: Factor) -> Rows:
        return Rearranged(self.read(source), source.axes[:-1], factor.axes[:-1])

    def _view(self, factor: Factor) -> Rows | None:
        source = self.net.look_through(factor)
        return self._broadcast(source, factor) if source and self._has_features(source, factor) else None

    def _product(self, factor: Factor, op: Product) -> Rows | None:
        operands, summed = self.net.operands(factor, op) or ([], [])
        if len(operands) > 2:
            return None
        for rows, other in zip(
            operands, [*operands[:0:-1], operands[0] if operands[1:] else None], strict=False
        ):
            if not self._has_features(rows, factor) or not rows.value.dtype.is_floating_point:
                continue
            if op.contracts:
                if other and op.scale == 1 and (picked := self._one_hot(factor, rows, other, summed)):
                    return picked
            elif not self._inside_tables and (other is None or masks.is_by_row(self.net, other, factor)):
                by_row = self.operand(other, factor.axes[:-1]) if other else None
                return Scaled(self._broadcast(rows, factor), op.scale, by_row)
        return None

    def _one_hot(self, factor: Factor, table: Factor, other: Factor, summed: list[int]) -> Rows | None:
        *views, hot = self.net.trail(other, any_cast=True)
        op, flat = hot.value.op, self.labels.flat
        if not isinstance(op, OneHot) or len(table.axes) != 2 or factor.value.dtype != table.value.dtype:
            return None
        if not flat(table.axes[0]) == flat(hot.axes[-1]) == flat(summed):
            return None
        self.inner.extend([*views, hot])
        index = self.operand(hot.input(op.index, hot.axes[:-1]), factor.axes[:-1])
        return Picked(
            self._read_table(table), 0, (index,), table.value.shape[:1], op.negative, False, -1, False
        )

    def _read_table(self, factor: Factor) -> Rows:
        self._inside_tables += 1
        rows = self.read(factor)
        self._inside_tables -= 1
        return rows

    def _picked(self, factor: Factor, op: Lookup, axis: int) -> Rows | None:
        if axis + len(op.indices) >= len(op.table.shape):
            return None
        return Picked(
            self._read_table(factor.input(op.table, ())),
            axis,
            tuple(self.operand(self._input(factor, index)) for index in op.indices),
            op.table.shape[axis:-1],
            op.negative,
            name_of(factor.value.origin) == "embedding",
            op.padding_idx,
            op.by_frequency,
        )

    def _restacked(self, factor: Factor, op: Concat) -> Rows | None:
        """A stack of single entries of a few tensors, which is how PEFT puts a mixed batch together."""
        steps: list[Factor] = []
        entries: list[tuple[Factor, int]] = []
        for part in op.parts:
            source = factor.input(part, ())
            while isinstance(source.value.op, Reshape) and self.net.is_open_to(source):
                steps.append(source)
                source = source.input(source.value.op.source, ())
            pick, row = source.value.op, 0
            if isinstance(pick, Select) and pick.axis == 0 and self.net.is_open_to(source):
                steps.append(source)
                source, row = source.input(pick.source, ()), pick.position
            elif source.value.shape[:1] != (1,):
                return None
            shape = source.value.shape
            if op.axis or part.shape != (1, *shape[1:]) or not isinstance(shape[0], int):
                return None
            entries.append((source, row))
        self.inner.extend(steps)
        only_here = {step.value for step in steps if not step.shared} | {factor.value}
        starts: dict[Value, int] = {}
        parts, total = [], 0
        for source, _ in entries:
            if source.value not in starts:
                starts[source.value], total = total, total + source.value.shape[0]
                parts.append(self.read(replace(source, shared=not only_here.issuperset(source.value.users))))
        return Joined(tuple(parts), 0, tuple(starts[source.value] + row for source, row in entries))

    def _chosen(self, factor: Factor, mask: Factor, *sides: Factor | None) -> Rows | None:
        if not masks.is_by_row(self.net, mask, factor):
            return None
        width = factor.value.shape[-1]
        branches: list[Rows] = []
        for side in sides:
            if side is None:
                branches.append(Table(None, (width,)))
            elif self._has_features(side, factor):
                branches.append(self.read(side))
            else:  # one number for the whole row
                axes, shape = (*side.axes[:-1], factor.axes[-1]), (*side.value.shape[:-1], width)
                branches.append(self._table(side, axes, shape))
        return Chosen(self.operand(mask, factor.axes[:-1]), *branches)

    def _filled(self, factor: Factor, op: MaskedWrite) -> Rows | None:
        mask, width = factor.broadcast_input(op.mask), factor.value.shape[-1]
        count = quotient(math.prod(op.source.shape), width)
        if (
            count is None
            or op.target.shape != factor.value.shape
            or not masks.is_by_row(self.net, mask, factor)
        ):
            return None
        source = self._input(factor, op.source)
        return Filled(
            self.operand(mask, factor.axes[:-1]),
            self._table(source, source.axes, (count, width)),
            self.read(factor.input(op.target, ())),
            op.uses_all,
        )
