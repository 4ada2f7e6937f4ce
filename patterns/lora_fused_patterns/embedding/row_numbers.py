"""Building a `lookup`: what the source did to rows is done to their numbers, and each row is read once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from lora_fused_kernels.embedding.gradient import gradient_divisors, share_gradient
from lora_fused_kernels.embedding.lookup import lookup
from lora_fused_kernels.embedding.row_numbers import fill_row_numbers, locate, replace_row_numbers
from lora_fused_kernels.routing import ERROR, WRAP

from ..rewrite.builder import Builder
from ..torch_internals import example
from ..view.canonical import Value
from ..view.factors import Labels
from ..view.sizes import Size, shape_of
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
    walk,
)


@dataclass(frozen=True)
class _Span:
    """Consecutive numbers, which need no tensor."""

    start: Size
    shape: tuple[Size, ...]


class _Listed(NamedTuple):
    """For each row: its number, its gradient's divisor and its scale. None is 1 for all."""

    numbers: fx.Node
    divisors: fx.Node | None = None
    scales: fx.Node | None = None


def _shape(node: fx.Node) -> tuple[Size, ...]:
    return shape_of(example(node))


class LookupBuilder:
    def __init__(self, builder: Builder, labels: Labels, root: Value, dtype: torch.dtype) -> None:
        self.builder, self.call, self.labels, self.dtype = builder, builder.call, labels, dtype
        self.device, self.needs_grad = root.device, root.example.requires_grad
        self._tables: list[fx.Node] = []
        self._addressed: Size = 0
        self._patches: list[tuple[fx.Node, fx.Node]] = []
        self._out_of_range: list[fx.Node] = []
        self._located: dict[Hashable, tuple[fx.Node, fx.Node]] = {}
        self._kernel_checks: Picked | None = None

    def build(self, rows: Rows) -> fx.Node:
        if isinstance(rows, Picked) and _is_whole_table(rows):
            self._kernel_checks = rows
        numbers, divisors, scales = self._listed(rows)
        shape = _shape(numbers)
        replaced = self._end_to_end([index for index, _ in self._patches]) if self._patches else None
        tables = [*self._tables, *(patch for _, patch in self._patches)]
        divisors = divisors and self._flat(divisors)
        both = self.call(
            lookup, tables, len(self._patches), self._checked(numbers), None, replaced, divisors, self.dtype
        )
        out = self.builder.reshape(self.call(operator.getitem, both, 0), (*shape, _shape(tables[0])[-1]))
        if scales is None:
            return out
        return self.builder.cast(self.call(operator.mul, out, self.call("unsqueeze", scales, -1)), self.dtype)

    def arrange(self, operand: Operand) -> fx.Node:
        return self.builder.arrange(self.labels, operand.factor, operand.axes, self.device)

    def patch_rows(self, patch: Patch, index: fx.Node, count: Size) -> fx.Node:
        rows = self.arrange(patch.rows)
        if not self.needs_grad or (patch.known and len(set(patch.known)) == len(patch.known)):
            return rows
        return self.call(share_gradient, rows, index, self.builder.size(count))

    def _flat(self, node: fx.Node) -> fx.Node:
        return self.builder.reshape(node, [math.prod(_shape(node))])

    def _end_to_end(self, nodes: Sequence[fx.Node]) -> fx.Node:
        flat = [self._flat(node) for node in nodes]
        return flat[0] if len(flat) == 1 else self.call(torch.cat, flat)

    def _checked(self, numbers: fx.Node) -> fx.Node:
        """Eager refuses any index out of range, used or not. One number of -1 makes the kernel do so too."""
        shape, numbers = _shape(numbers), self._flat(numbers)
        aligned: list[fx.Node] = []
        others: list[fx.Node] = []
        for flags in dict.fromkeys(self._out_of_range):
            own = _shape(flags)
            if len(own) <= len(shape) and all(
                n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
            ):
                flags = self.call("expand", flags, [self.builder.size(size) for size in shape])
            (aligned if math.prod(_shape(flags)) == math.prod(shape) else others).append(self._flat(flags))
        if others:
            rest = self._end_to_end(others)
            aligned.append(rest if _shape(rest) == _shape(numbers) else self.call("any", rest))
        for flags in aligned:
            numbers = self.call("masked_fill", numbers, flags, -1)
        return numbers

    def _index(self, operand: Operand, count: Size, negative: str) -> tuple[fx.Node, fx.Node]:
        builder = self.builder
        key = "locate", self.labels.layout(operand.factor, *operand.axes), count, negative
        if key not in self._located:
            index, negative = builder.index(self.arrange(operand), count, negative)
            self._located[key] = builder.call_for_two(locate, index, builder.size(count), negative == WRAP)
        return self._located[key]

    def _clamped(self, index: fx.Node, count: Size) -> fx.Node:
        return self.call("clamp", index, 0, self.builder.size(count - 1))

    def _plus(self, index: fx.Node, offset: Size) -> fx.Node:
        return index if offset == 0 else self.call(operator.add, index, self.builder.size(offset))

    def _count_up(self, span: _Span) -> fx.Node:
        steps = self.call(torch.arange, self.builder.size(math.prod(span.shape)), device=self.device)
        return self.builder.reshape(self._plus(steps, span.start), span.shape)

    def _add_table(self, table: fx.Node) -> _Span:
        span = _Span(self._addressed, _shape(table)[:-1])
        self._tables.append(table if span.shape else self.call("unsqueeze", table, 0))
        self._addressed += math.prod(span.shape)
        return span

    def _as_listed(self, numbers: _Span | _Listed) -> _Listed:
        return _Listed(self._count_up(numbers)) if isinstance(numbers, _Span) else numbers

    def _listed(self, rows: Rows) -> _Listed:
        return self._as_listed(self._row_numbers(rows))

    def _alike(self, change: Callable[..., fx.Node], *sources: _Span | _Listed) -> _Listed:
        """Do the same to the numbers, the divisors and the scales."""
        listed = [self._as_listed(source) for source in sources]
        results: list[Any] = []
        for nodes in zip(*listed, strict=True):
            dtype = next((example(node).dtype for node in nodes if node), None)
            pairs = zip(nodes, listed, strict=True)
            filled = (node or self.call(torch.ones_like, own.numbers, dtype=dtype) for node, own in pairs)
            results.append(dtype and change(*filled))
        return _Listed(*results)

    def _row_numbers(self, rows: Rows) -> _Span | _Listed:
        builder, call = self.builder, self.call
        match rows:
            case Table(None, shape):
                sizes = [builder.size(size) for size in shape]
                return self._add_table(call(torch.zeros, sizes, dtype=self.dtype, device=self.device))
            case Table(Operand() as data, shape):
                return self._add_table(builder.reshape(self.arrange(data), shape))
            case Reshaped(source, shape):
                if isinstance(numbers := self._row_numbers(source), _Span):
                    return replace(numbers, shape=shape)
                return self._alike(lambda node: builder.reshape(node, shape), numbers)
            case Rearranged(source, old, new):
                return self._alike(
                    lambda node: builder.rearrange(self.labels, node, old, new), self._row_numbers(source)
                )
            case Chosen(mask, if_true, if_false):
                choose = functools.partial(call, torch.where, self.arrange(mask))
                return self._alike(choose, self._row_numbers(if_true), self._row_numbers(if_false))
            case Scaled():
                return self._scaled(rows)
            case Picked():
                return self._picked(rows)
            case Joined():
                return self._joined(rows)
            case Filled():
                return self._filled(rows)
            case Patched():
                return self._patched(rows)
        raise TypeError(rows)

    def _scaled(self, rows: Scaled) -> _Listed:
        listed, wide = self._listed(rows.source), torch.promote_types(self.dtype, torch.float32)
        scales = listed.scales or self.call(torch.ones_like, listed.numbers, dtype=wide)
        if rows.by_row:
            value = rows.by_row.factor.value
            on_device = value.is_tensor and value.device == self.device
            scales = self.call(operator.mul, scales, self.arrange(rows.by_row) if on_device else value.node)
        return listed._replace(scales=self.call(operator.mul, scales, rows.scale))

    def _picked(self, rows: Picked) -> _Listed:
        source, indices = self._row_numbers(rows.source), []
        for operand, count in zip(rows.indices, rows.sizes, strict=False):
            if rows is self._kernel_checks:
                indices.append(self.arrange(operand))
            else:
                index, out_of_range = self._index(operand, count, rows.negative)
                indices.append(index)
                self._out_of_range.append(out_of_range)
        if isinstance(source, _Span) and rows.axis == 0 and len(indices) == len(rows.sizes):
            numbers = indices[0]
            for index, count in zip(indices[1:], rows.sizes[1:], strict=True):
                numbers = self.call(
                    operator.add, self.call(operator.mul, numbers, self.builder.size(count)), index
                )
            listed = _Listed(self._plus(numbers, source.start))
        else:
            where = (*[slice(None)] * rows.axis, *map(self._clamped, indices, rows.sizes))
            listed = self._alike(lambda node: self.call(operator.getitem, node, where), source)
        if not self.needs_grad or (rows.padding_idx < 0 and not rows.by_frequency):
            return listed
        count = self.builder.size(rows.sizes[0])
        own = self.call(gradient_divisors, indices[0], count, rows.padding_idx, rows.by_frequency)
        return listed._replace(
            divisors=self.call(operator.mul, own, listed.divisors) if listed.divisors else own
        )

    def _joined(self, rows: Joined) -> _Span | _Listed:
        parts = [self._row_numbers(part) for part in rows.parts]
        spans = [part for part in parts if isinstance(part, _Span)]
        if len(spans) == len(parts) and rows.axis == 0 and rows.order is None:
            return _Span(spans[0].start, (sum(span.shape[0] for span in spans), *spans[0].shape[1:]))
        joined = self._alike(lambda *nodes: self.call(torch.cat, list(nodes), rows.axis), *parts)
        if rows.order is None:
            return joined
        order = self.builder.integers(rows.order, self.device)
        return self._alike(lambda node: self.call(operator.getitem, node, order), joined)

    def _overwritten(self, target: _Listed, numbers: fx.Node, start: Size) -> _Listed:
        """Rows of a table that was added last have no divisor and no scale."""

        def kept(node: fx.Node | None) -> fx.Node | None:
            return node and self.call(
                "masked_fill", node, self.call(operator.ge, numbers, self.builder.size(start)), 1
            )

        return _Listed(numbers, kept(target.divisors), kept(target.scales))

    def _filled(self, rows: Filled) -> _Listed:
        target, source = self._listed(rows.target), self._row_numbers(rows.source)
        assert isinstance(source, _Span)
        bounds = map(self.builder.size, (source.start, source.shape[0]))
        mask = self.arrange(rows.mask)
        numbers, wrong = self.builder.call_for_two(
            fill_row_numbers, target.numbers, mask, *bounds, rows.uses_all
        )
        self._out_of_range.append(wrong)
        return self._overwritten(target, numbers, source.start)

    def _patched(self, rows: Patched) -> _Span | _Listed:
        patch, target, out_of_range = rows.patch, self._row_numbers(rows.target), None
        is_whole = self._kernel_checks is not None and self._kernel_checks.sizes == (rows.count,)
        if patch.known:
            index = self.builder.integers(patch.known, self.device)
        elif is_whole and patch.negative == ERROR:
            index = self.arrange(patch.index)
        else:
            index, out_of_range = self._index(patch.index, rows.count, patch.negative)
        new_rows = self.patch_rows(patch, index, rows.count)
        if isinstance(target, _Span):
            index = self._plus(index, target.start)
            self._patches.append(
                (self.call("masked_fill", index, out_of_range, -1) if out_of_range else index, new_rows)
            )
            return target
        self._out_of_range += [out_of_range] if out_of_range else []
        start = self._add_table(new_rows).start
        return self._overwritten(
            target, self.call(replace_row_numbers, target.numbers, index, self.builder.size(start)), start
        )


def _is_whole_table(rows: Picked) -> bool:
    """Whether its tokens are numbers as they stand, with the range that the kernel checks by itself."""
    steps = walk(rows.source)
    is_span = all(
        isinstance(step, Table | Reshaped | Patched)
        or (isinstance(step, Joined) and step.axis == 0 and not step.order)
        for step in steps
    )
    return is_span and rows.axis == 0 and len(rows.sizes) == 1 and rows.negative == ERROR
