"""Reading one term of a sum as a base projection, an adapter or a lone gather-matmul."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.lora.table import Format

from ..view.canonical import Add, Dropout, Gather, OneHot, StoredLinear, Value, Where
from ..view.factors import Axis, Factor, Labels, Mask, Network, Selector

# Real spellings open in about ten steps; the bound keeps the pass linear in the graph's size.
_MOST_STEPS = 40
# With no base layer beside them, two matmuls through more features than this are taken for no adapter.
MOST_RANK_WITHOUT_BASE = 512


@dataclass
class ResultAxes:
    """A result seen as [tokens, features]. It is summed over `choices`, if the tokens include those."""

    labels: Labels
    root: Value
    tokens: Axis
    features: Axis
    choices: Axis = ()

    @property
    def dtype(self) -> torch.dtype:
        """Of the op's output. What is yet to be summed stays wide."""
        return torch.promote_types(self.root.dtype, torch.float32) if self.choices else self.root.dtype

    def with_choices(self, term: Term) -> ResultAxes:
        """Each of a token's adapters then has a token of its own, in rows that stay as long as they can."""
        assert term.selector is not None
        tokens, routed = self.labels.flat(self.tokens), self.labels.set_of(*term.selector.index.axes)
        rows = max((i + 1 for i, label in enumerate(tokens) if label in routed), default=0)
        return replace(self, tokens=(*tokens[:rows], *term.choices, *tokens[rows:]), choices=term.choices)


def result_axes_of(root: Value) -> Iterator[tuple[ResultAxes, Factor]]:
    """The root with each choice of its features, the last axis first."""
    for feature_axes in _feature_axes(root):
        labels = Labels()
        axes = tuple(map(labels.new, root.shape))
        tokens = labels.flat(*(axis for i, axis in enumerate(axes) if i not in feature_axes))
        features = labels.flat(*(axes[i] for i in feature_axes))
        yield ResultAxes(labels, root, tokens, features), Factor(root, axes, root.position)


def _feature_axes(root: Value) -> Iterator[Sequence[int]]:
    long_axes = [axis for axis, size in enumerate(root.shape) if size != 1]
    yield from ([axis] for axis in reversed(long_axes))
    if len(long_axes) > 2:
        yield long_axes[-2:]  # heads and their width
    if len(long_axes) < len(root.shape):
        yield []


@dataclass(frozen=True)
class Bias:
    """Added after the last matmul, so only the scales that were met before it apply to it."""

    vector: Factor
    scale: float
    gates: tuple[Factor, ...]
    indicators: int


@dataclass
class Term:
    """x times one matrix or two, scaled, gated and masked by row. With a selector, the matrices are banks."""

    x: Factor
    depth: Axis  # x's features
    matrices: list[Factor]  # in the order in which they apply
    dtype: torch.dtype
    last_matmul: Value
    opened: list[Factor] = field(default_factory=list)
    rank: Axis = ()
    slots: Sequence[Axis] = ()  # each matrix's slot axis
    selector: Selector | None = None
    masks: Sequence[Mask] = ()
    gates: Sequence[Factor] = ()
    negated_gates: Sequence[Factor] = ()  # those of the gates that are masks, and pass where false
    scale: float = 1.0
    bias: Bias | None = None
    dropout: float = 0.0
    rows: tuple[int, ...] | None = None  # it applies only to these rows of the leading axis `row_axis`
    row_axis: Axis = ()
    some_rows: Axis = ()  # the axis of those rows, if x holds no others
    choices: Axis = ()  # it is a sum over these axes of its index, as over the top k adapters
    table: Format | None = None  # both matrices are then one table of addresses
    stack: Axis | None = None  # of a table's index, if a row uses several of its adapters
    strengths: Factor | None = None  # one for each entry of a table's index
    stored: StoredLinear | None = None  # of a base; `matrices` are then all that holds its weight

    def inputs(self) -> list[Factor]:
        inputs = [self.x, *self.matrices, *self.gates, *(mask.condition for mask in self.masks)]
        inputs += [self.selector.index] if self.selector else []
        inputs += [self.strengths] if self.strengths else []
        return [*inputs, self.bias.vector] if self.bias else inputs

    def x_key(self, frame: ResultAxes) -> Hashable:
        return frame.labels.layout(self.x, frame.tokens, self.depth)


def read_term(frame: ResultAxes, factor: Factor, matrices: int, scale: float = 1.0) -> Term | None:
    """Read a factor as x times this many matrices."""
    for find_selectors in (True, False):
        reader = _Reader(frame, factor, scale, find_selectors)
        term = reader.read(matrices)
        # A one-hot that selects no bank can still be an ordinary gate.
        if term or not reader.net.selectors or matrices == 1:
            return term
    return None


class _Reader:
    def __init__(self, frame: ResultAxes, factor: Factor, scale: float, find_selectors: bool) -> None:
        self.frame, self.labels = frame, frame.labels
        self.net = Network(
            frame.labels, frame.root.epoch, [factor], scale=scale, find_selectors=find_selectors
        )
        self.bias: Bias | None = None

    def read(self, count: int) -> Term | None:
        last = self._take_matrix(self.frame.features, is_last=True)
        if last is None:
            return None
        matrices = [last]
        if count == 2:
            first = self._take_matrix(self._beyond(last, self.frame.features), is_last=False)
            if first is None:
                return None
            matrices.insert(0, first)
        return self._finish(matrices)

    def _set(self, *axes: Axis) -> frozenset[int]:
        return self.labels.set_of(*axes)

    def _routed(self) -> frozenset[int]:
        return self._set(*(axis for selector in self.net.selectors for axis in selector.index.axes))

    def _tokens(self) -> frozenset[int]:
        """With the axes of the index that are summed over."""
        tokens = self._set(self.frame.tokens)
        return tokens | (self._routed() & self._set(tuple(self.net.summed))) if self.net.selectors else tokens

    def _beyond(self, factor: Factor, *axes: Axis) -> Axis:
        """The factor's labels, in its order, that are neither in `axes` nor slots."""
        known = self._set(*axes) | self.net.slot_labels()
        return tuple(label for label in self.labels.flat(*factor.axes) if label not in known)

    def _take_matrix(self, outputs: Axis, is_last: bool) -> Factor | None:
        """Open the factors that carry `outputs` until one is a matrix, the same for all tokens."""
        net = self.net
        for _ in range(_MOST_STEPS):
            tokens, wanted = self._tokens(), self._set(outputs) - net.slot_labels()
            carriers = [f for f in net.factors if not wanted or wanted & net.carried(f)]
            candidates = [f for f in carriers if self._is_matrix(f, outputs, is_last)]
            if candidates and net.matmuls and (len(carriers) == 1 or not is_last or not wanted):
                matrix = max(reversed(candidates), key=lambda f: len(net.carried(f) & net.slot_labels()))
                single_row = [f for f in candidates if self._gathers(f, single_row=True)]
                if not single_row:
                    net.factors.remove(matrix)
                    return matrix
                carriers = single_row
            outer = tokens | self._set(outputs)
            ranked = sorted(
                (f for f in carriers if (is_last and wanted) or f.value.contracts or net.carried(f) - outer),
                key=lambda f: (not net.carried(f) - outer, not self._gathers(f), not f.value.contracts),
            )
            if not any(self._open(factor, is_last) for factor in ranked):
                return None
        return None

    def _is_matrix(self, factor: Factor, outputs: Axis, is_last: bool) -> bool:
        net, carried = self.net, self.net.carried(factor)
        if carried & self._tokens():
            return False
        wanted, inputs = self._set(outputs) - net.slot_labels(), set(self._beyond(factor, outputs))
        if not wanted <= carried:
            return False
        # Only a rank can be 1, and then the matrix still has its outputs.
        if not inputs and not (is_last and wanted):
            return False
        return any(inputs <= net.carried(other) for other in net.factors if other is not factor)

    def _gathers(self, factor: Factor, single_row: bool = False) -> bool:
        source = self.net.trail(factor)[-1]
        while isinstance(op := source.value.op, Where) and None in (op.if_true, op.if_false):
            source = self.net.trail(source.broadcast_input(op.if_true or op.if_false))[-1]  # type: ignore[arg-type]
        return isinstance(op, Gather) and (not single_row or all(size == 1 for size in op.index.shape))

    def _open(self, factor: Factor, is_last: bool) -> bool:
        net, op = self.net, factor.value.op
        if not isinstance(op, Add):
            return net.open(factor)
        if not is_last or net.matmuls or self.bias or op.alpha != 1 or not net.is_open_to(factor):
            return False
        for product, vector in ((op.left, op.right), (op.right, op.left)):
            bias = factor.broadcast_input(vector)
            if product.contracts and net.carried(bias) <= self._set(self.frame.features):
                net.factors.remove(factor)
                net.note(factor)
                indicators = len(net.masks) + len(net.selectors)
                self.bias = Bias(net.strip(bias), net.scale, tuple(net.factors), indicators)
                net.factors.append(factor.broadcast_input(product))
                return True
        return False

    def _finish(self, matrices: list[Factor]) -> Term | None:
        net, frame, labels = self.net, self.frame, self.labels
        rank = self._beyond(matrices[-1], frame.features) if len(matrices) == 2 else ()
        depth = self._beyond(matrices[0], rank if len(matrices) == 2 else frame.features)
        tokens = self._tokens()
        choices, x = tuple(sorted(tokens - self._set(frame.tokens))), self._input(depth, len(matrices))
        if any(isinstance(f.value.op, OneHot) and f.value.node is None for f in (*net.factors, *matrices)):
            return None  # a gather that picks no matrix
        if x is None or self._set(depth) & self._set(frame.features) or (choices and not depth):
            return None
        gates = [factor for factor in net.factors if factor is not x]
        masks = [mask for mask in net.masks if net.carried(mask.condition) <= tokens]
        column_masks = [mask for mask in net.masks if mask not in masks]
        gates += [mask.condition for mask in column_masks]
        if any(not net.carried(gate) <= tokens | self._set(rank) for gate in gates):
            return None
        # A sum over a label that nothing carries would multiply by its size.
        if self._set(tuple(net.summed)) != self._set(rank, depth, choices) | net.slot_labels():
            return None
        slots = self._slot_axes(matrices, (*frame.tokens, *choices))
        if slots is None or not self._bias_fits():
            return None

        dtypes = tuple(matmul.dtype for matmul in net.matmuls)
        if any(
            value.dtype not in FLOAT_DTYPES for value in (*net.matmuls, *(f.value for f in (x, *matrices)))
        ):
            return None
        if any(dtype not in (frame.root.dtype, *dtypes) for dtype in net.rounded_to):
            return None
        x, *matrices = (net.strip(factor, dtypes) for factor in (x, *matrices))
        dropout, op, is_whole = 0.0, x.value.op, net.carried(x) >= tokens  # or its adapters share one mask
        if isinstance(op, Dropout) and len(matrices) == 2 and not x.shared and is_whole and net.is_open_to(x):
            net.opened.append(x)
            dropout, x = op.rate, net.strip(x.input(op.source, x.axes), dtypes)
        if net.selectors and len(matrices) == 2 and len(gates) == 1 and not column_masks:
            gates = [self._by_slot(gates[0], slots[0], (*frame.tokens, *choices)) or gates[0]]
        return Term(
            x=x,
            depth=labels.flat(depth),
            matrices=matrices,
            rank=rank,
            slots=slots,
            selector=net.selectors[0] if net.selectors else None,
            masks=masks,
            negated_gates=[mask.condition for mask in column_masks if mask.negated],
            gates=gates,
            scale=net.scale,
            bias=self.bias,
            dtype=functools.reduce(torch.promote_types, dtypes),
            opened=net.opened,
            last_matmul=net.matmuls[0],
            dropout=dropout,
            choices=choices,
        )

    def _input(self, depth: Axis, matrices: int) -> Factor | None:
        """It may lack axes of the index: all of a token's adapters then read the same numbers."""
        net, tokens, routed = self.net, self._tokens(), self._routed()
        whole = tokens | self._set(depth)
        for factor in sorted(net.factors, key=lambda factor: net.carried(factor) != whole):
            if not (lacking := whole ^ net.carried(factor)):
                return factor
            # `hidden[rows] @ weight` would pass too, with the weight as the input.
            is_clear = matrices == 2 or net.carried(factor) & routed or lacking == tokens
            if depth and self.frame.features and lacking <= routed & tokens and is_clear:
                return factor
        return None

    def _slot_axes(self, matrices: list[Factor], tokens: Axis) -> list[Axis] | None:
        """Each matrix's slot axis, if one index selects in all of them or in none."""
        net, labels = self.net, self.labels
        if not net.selectors:
            return [()] * len(matrices)
        choices = {(labels.layout(s.index, tokens), labels.size(s.slots), s.negative) for s in net.selectors}
        if len(choices) > 1 or any(not net.carried(s.index) <= self._set(tokens) for s in net.selectors):
            return None
        axes = {labels.flat(selector.slots) for selector in net.selectors}
        slots = [tuple(a for a in labels.flat(*m.axes) if a in net.slot_labels()) for m in matrices]
        return slots if set(slots) == axes else None

    def _by_slot(self, gate: Factor, slots: Axis, tokens: Axis) -> Factor | None:
        """For `scales[ids]`, the table: the op reads a scale for each slot itself, which saves a launch."""
        net, labels, selector = self.net, self.labels, self.net.selectors[0]
        *views, source = net.trail(gate)
        op = source.value.op
        if not isinstance(op, Gather) or not net.is_open_to(source) or op.negative != selector.negative:
            return None
        rounds = any(view.value.dtype != source.value.dtype for view in views)
        if rounds or op.table.shape != (labels.size(slots),) or op.table.node is None:
            return None
        index = net.trail(source.input(op.index, source.axes))[-1]
        chosen = net.trail(selector.index)[-1]
        if labels.layout(index, tokens) != labels.layout(chosen, tokens):
            return None
        net.opened += [*views, source]
        return source.input(op.table, (slots,))

    def _bias_fits(self) -> bool:
        """The op adds a bias to all rows of a separate adapter, and scales it by one number."""
        net, bias = self.net, self.bias
        if bias is None:
            return True
        by_row = any(net.carried(gate) for gate in bias.gates)
        return not (net.selectors or by_row or len(net.masks) > bias.indicators or net.scale == 0)
