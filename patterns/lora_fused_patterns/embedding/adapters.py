"""LoRA on an embedding: base[token] + scale * B @ A[:, token], for separate adapters.

With banks, the expand is a gather-matmul and the shrink a look-up in a bank, and each is matched as that.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import fx

from lora_fused_kernels.library import GROUPED, implementation_on
from lora_fused_kernels.lora.gather_matmul import gather_matmul

from ..lora.sites import SumReader
from ..lora.sums import are_exclusive
from ..lora.terms import MOST_RANK_WITHOUT_BASE, ResultAxes, Term, read_term, result_axes_of
from ..rewrite.builder import Builder
from ..rewrite.region import Region
from ..rewrite.rule import Emitted, Match
from ..view.canonical import Gather, Lookup, Value
from ..view.factors import Axis, Factor
from ..view.graph_view import GraphView
from .reader import RowReader
from .row_numbers import LookupBuilder
from .rows import Rows, has_lookup


class _AdapterReader(SumReader):
    """An adapter is one matrix times rows that were looked up."""

    def term(self, factor: Factor, scale: float = 1.0) -> Term | None:
        is_own_product = factor.value.contracts and not factor.shared
        term = read_term(self.frame, factor, 1, scale) if is_own_product else None
        if term is None or term.selector or term.bias or term.negated_gates:
            return None
        labels, x = self.frame.labels, term.x
        if not isinstance(x.value.op, Gather | Lookup) or labels.flat(*x.axes[-1:]) != labels.flat(
            term.depth
        ):
            return None
        rank = labels.size(term.depth)
        return None if isinstance(rank, int) and rank > MOST_RANK_WITHOUT_BASE else term

    def is_adapter(self, term: Term) -> bool:
        return True

    def _cannot_be_adapters(self, factor: Factor) -> bool:
        return False

    def for_all_rows(self, term: Term, rows: tuple[int, ...], some: Axis, total: Factor) -> Term | None:
        """Its look-up stays one of its own rows' tokens."""
        return replace(term, some_rows=some)


@dataclass
class _Site:
    frame: ResultAxes
    axes: tuple[Axis, ...]
    base: tuple[Factor, Rows]
    terms: list[tuple[Term, Rows]]


def match_adapters(view: GraphView, root: Value) -> Match | None:
    frame, top = next(result_axes_of(root), (None, None))
    if frame is None or top is None:
        return None
    summed = _AdapterReader(frame, 2)
    start = summed.read_terms(top)
    if (
        start is None
        or not summed.terms
        or frame.labels.flat(*start.axes[-1:]) != frame.labels.flat(frame.features)
    ):
        return None
    terms, inner, inputs = summed.terms[::-1], list(summed.net.opened), []
    lookups = []
    for factor in (start, *(term.x for term in terms)):
        reader = RowReader(view, frame.labels, root, factor.value.dtype)
        lookups.append(reader.read(factor))
        inner += reader.inner
        inputs += reader.inputs
    if not all(map(has_lookup, lookups)):
        return None
    for term in terms:
        inner += term.opened
        inputs += [factor for factor in term.inputs() if factor is not term.x]
    site = _Site(frame, top.axes, (start, lookups[0]), list(zip(terms, lookups[1:], strict=True)))
    fixed = frozenset((term.matrices[0].value.origin.name, term.rows) for term in terms if term.rows)
    return Match(Region((root,), tuple(inner), tuple(inputs)), functools.partial(_emit, site), fixed)


def _emit(site: _Site, builder: Builder) -> list[Emitted]:
    frame, root, terms = site.frame, site.frame.root, [term for term, _ in site.terms]
    emitter = _Emitter(builder, frame)
    out = emitter.look_up(*site.base, frame.tokens, frame.features)
    lows = [emitter.low(term, rows) for term, rows in site.terms]
    by_constant_rows = all(term.rows for term in terms) and are_exclusive(frame, terms)
    has_plain_ranks = all(isinstance(frame.labels.size(term.depth), int) for term in terms)
    if by_constant_rows and has_plain_ranks and len({term.dtype for term in terms}) == 1:
        expands = [emitter.by_rows(terms, lows)]
    else:
        pairs = zip(terms, lows, strict=True)
        expands = [emitter.by_rows([t], [low]) if t.rows else emitter.by_mask(t, low) for t, low in pairs]
    width = builder.size(frame.labels.size(frame.features))
    for i, (low, bank, slots) in enumerate(expands):
        dtype = terms[i].dtype
        out_dtype = root.dtype if i == len(expands) - 1 else torch.promote_types(root.dtype, dtype)
        out = builder.call(gather_matmul, low, bank, slots, None, out, 1.0, 0, width, dtype, out_dtype)
    node = builder.rearrange(frame.labels, out, (frame.tokens, frame.features), site.axes)
    implementation = implementation_on(emitter.device, GROUPED, root.dtype, terms[0].dtype)
    detail = f"an embedding with {len(terms)} adapter{'s' * (len(terms) > 1)}"
    return [Emitted(node, "lookup, gather_matmul", implementation, detail)]


class _Emitter:
    """The arguments of the expands."""

    def __init__(self, builder: Builder, frame: ResultAxes) -> None:
        self.builder, self.frame, self.labels = builder, frame, frame.labels
        self.device = frame.root.device

    def _arrange(self, factor: Factor, *axes: Axis) -> fx.Node:
        return self.builder.arrange(self.labels, factor, axes, self.device)

    def look_up(self, factor: Factor, rows: Rows, *axes: Axis) -> fx.Node:
        node = LookupBuilder(self.builder, self.labels, self.frame.root, factor.value.dtype).build(rows)
        return self.builder.rearrange(self.labels, node, factor.axes, axes)

    def low(self, term: Term, rows: Rows) -> fx.Node:
        """[tokens, rank], scaled."""
        builder, tokens = self.builder, self.labels.flat(self.frame.tokens)
        if term.rows:
            tokens = term.some_rows + tokens[len(self.labels.flat(term.row_axis)) :]
        wide = torch.promote_types(term.dtype, torch.float32)
        low = builder.cast(self.look_up(term.x, rows, tokens, term.depth), wide)
        for gate in term.gates:
            on_device = gate.value.is_tensor and gate.value.device == self.device
            low = builder.call(
                operator.mul, low, self._arrange(gate, tokens, ()) if on_device else gate.value.node
            )
        return builder.call(operator.mul, low, term.scale)

    def _matrix(self, term: Term) -> fx.Node:
        return self._arrange(term.matrices[0], self.frame.features, term.depth)

    def by_mask(self, term: Term, low: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node]:
        builder, slots = self.builder, self.builder.integers([0], self.device)
        for mask in term.masks:
            sides = (-1, slots) if mask.negated else (slots, -1)
            slots = builder.call(torch.where, self._arrange(mask.condition, self.frame.tokens), *sides)
        return low, builder.call("unsqueeze", self._matrix(term), 0), slots

    def by_rows(self, terms: Sequence[Term], lows: Sequence[fx.Node]) -> tuple[fx.Node, fx.Node, fx.Node]:
        builder, labels = self.builder, self.labels
        ranks = [labels.size(term.depth) for term in terms]
        rank = max(ranks)

        def padded(nodes: Sequence[fx.Node]) -> list[fx.Node]:
            return [
                builder.call(F.pad, n, (0, builder.size(rank - own)))
                for n, own in zip(nodes, ranks, strict=True)
            ]

        slot_of = {row: slot for slot, term in enumerate(terms) for row in term.rows or ()}
        position_of, count = (
            {row: position for position, row in enumerate(slot_of)},
            labels.size(terms[0].row_axis),
        )
        positions = builder.integers([position_of.get(row, 0) for row in range(count)], self.device)
        grouped = builder.call(
            "reshape", builder.call(torch.cat, padded(lows)), len(slot_of), -1, builder.size(rank)
        )
        low = builder.call("flatten", builder.call(operator.getitem, grouped, positions), 0, 1)
        bank = builder.call(torch.stack, padded([self._matrix(term) for term in terms]))
        return low, bank, builder.integers([slot_of.get(row, -1) for row in range(count)], self.device)
