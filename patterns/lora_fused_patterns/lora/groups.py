"""Which of a site's adapters share one call, and how the rows choose among them."""

import functools
import operator
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import fx

from lora_fused_kernels import routing
from lora_fused_kernels.lora.problem import MAX_SEPARATE_ADAPTERS

from ..rewrite.builder import Builder
from ..view.canonical import widens
from ..view.factors import Axis, Factor
from .sums import AdaptedSum, are_exclusive
from .terms import ResultAxes, Term


def leading_tokens(frame: ResultAxes, factors: list[Factor]) -> Axis:
    """The fewest leading token labels that cover the factors. The tokens inside them form a row."""
    tokens = frame.labels.flat(frame.tokens)
    carried = frame.labels.flat(*(axis for factor in factors for axis in factor.axes))
    return tokens[: max((tokens.index(label) + 1 for label in carried if label in tokens), default=0)]


def _is_routed(term: Term) -> bool:
    return bool(term.selector or term.masks or term.rows is not None)


@dataclass
class AdapterGroup:
    """One bank; or separate adapters, of which a row uses at most one; or adapters that all rows use."""

    frame: ResultAxes
    terms: list[Term]

    @property
    def x_dtype(self) -> torch.dtype:
        term = self.terms[0]
        return term.x.value.dtype if widens(term.x.value.dtype, term.dtype) else term.dtype

    def operands_key(self, term: Term) -> Hashable:
        dtypes = tuple(matrix.value.dtype for matrix in term.matrices)
        return term.x_key(self.frame), term.dtype, dtypes, term.table, _is_routed(term)

    def takes(self, term: Term) -> bool:
        first, terms = self.terms[0], [*self.terms, term]
        if first.selector or term.selector or self.operands_key(first) != self.operands_key(term):
            return False
        return len(terms) <= MAX_SEPARATE_ADAPTERS and (
            not _is_routed(term) or are_exclusive(self.frame, terms)
        )

    def gate_rows(self) -> Axis:
        return leading_tokens(self.frame, [gate for term in self.terms for gate in term.gates])

    def rows(self) -> Axis:
        first = self.terms[0]
        if first.rows is not None:
            return first.row_axis
        conditions = [mask.condition for term in self.terms for mask in term.masks]
        return leading_tokens(
            self.frame, [*conditions, first.selector.index] if first.selector else conditions
        )

    def _index_axes(self) -> list[Axis]:
        """Of the ops' `slots` and `strengths`."""
        stack = self.terms[0].stack
        return [self.rows()] if stack is None else [self.rows(), stack]

    def routing_key(self) -> Hashable:
        """Equal for groups, at any site, that choose their adapters alike."""
        labels, rows, axes = self.frame.labels, self.rows(), self._index_axes()

        def describe(term: Term) -> Hashable:
            masks = tuple((labels.layout(mask.condition, rows), mask.negated) for mask in term.masks)
            chosen = term.selector
            index = chosen and (
                labels.layout(chosen.index, *axes),
                labels.size(chosen.slots),
                chosen.negative,
            )
            return term.rows, masks, index, term.strengths and labels.layout(term.strengths, *axes)

        return self.frame.root.device, labels.size(rows), tuple(map(describe, self.terms))

    def emit_routing(
        self, builder: Builder, is_in_order: bool = False
    ) -> tuple[fx.Node | None, fx.Node | None]:
        """The ops' `slots` and `order`, built once for all layers that route alike."""
        if not _is_routed(self.terms[0]):
            return None, None
        labels, rows, key = self.frame.labels, self.rows(), self.routing_key()
        slots = builder.once(("slots", key), lambda: self._emit_slots(builder))
        row_length = labels.size(labels.flat(self.frame.tokens)[len(labels.flat(rows)) :])
        stays = is_in_order or self.terms[0].stack is not None
        if stays or labels.size(rows) == 1 or not routing.worth_grouping(labels.size(rows), row_length):
            return slots, None
        return slots, builder.once(("order", key), lambda: builder.call(routing.group_rows, slots))

    def emit_strengths(self, builder: Builder) -> fx.Node | None:
        if (strengths := self.terms[0].strengths) is None:
            return None

        def emit() -> fx.Node:
            node = builder.arrange(self.frame.labels, strengths, self._index_axes(), self.frame.root.device)
            return builder.call("contiguous", builder.cast(node, torch.float32))

        made: fx.Node = builder.once(("strengths", self.routing_key()), emit)
        return made

    def emit_known_groups(self, builder: Builder) -> tuple[fx.Node, fx.Node, fx.Node, list[int]]:
        """For constant rows: `slots`, `order`, `positions` and `group_rows`."""
        device, key = self.frame.root.device, self.routing_key()
        order = [row for term in self.terms for row in term.rows or ()]
        position_of = {row: position for position, row in enumerate(order)}
        positions = [position_of.get(row, 0) for row in range(self.frame.labels.size(self.rows()))]
        return (
            builder.once(("slots", key), lambda: self._emit_slots(builder)),
            builder.once(("used rows", key), lambda: builder.integers(order, device)),
            builder.once(("positions", key), lambda: builder.integers(positions, device)),
            [len(term.rows or ()) for term in self.terms],
        )

    def _emit_slots(self, builder: Builder) -> fx.Node:
        labels, rows, first = self.frame.labels, self.rows(), self.terms[0]
        device = self.frame.root.device

        def by_row(factor: Factor) -> fx.Node:
            node = builder.arrange(labels, factor, self._index_axes(), device)
            return (
                node
                if factor.value.device.type in (device.type, "meta")
                else builder.call("to", node, device)
            )

        def applies(term: Term) -> fx.Node | None:
            tests = [
                builder.call(operator.invert, by_row(m.condition)) if m.negated else by_row(m.condition)
                for m in term.masks
            ]
            return functools.reduce(functools.partial(builder.call, operator.and_), tests) if tests else None

        if first.rows is not None:
            slot_of = {row: slot for slot, term in enumerate(self.terms) for row in term.rows or ()}
            return builder.integers([slot_of.get(row, -1) for row in range(labels.size(rows))], device)
        if selector := first.selector:
            count = labels.size(selector.slots)
            index, negative = builder.index(by_row(selector.index), count, selector.negative)
            if first.stack is None:
                return builder.call(routing.route, index, applies(first), builder.size(count), negative)
            flat = builder.call(
                routing.route, builder.call("flatten", index), None, builder.size(count), negative
            )
            return builder.call("view_as", flat, index)
        slots: fx.Node | int = -1
        for slot, term in enumerate(self.terms):
            slots = builder.call(torch.where, applies(term), slot, slots)
        return builder.call("to", slots, torch.int32)


def group_adapters(site: AdaptedSum) -> list[AdapterGroup]:
    """In order; the first takes the base along, and each adds to the result of the one before."""
    groups: list[AdapterGroup] = []
    for term in site.terms:
        if groups and groups[-1].takes(term):
            groups[-1].terms.append(term)
        else:
            groups.append(AdapterGroup(site.frame, [term]))
    return groups
