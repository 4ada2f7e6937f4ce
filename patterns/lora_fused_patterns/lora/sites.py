"""Reading a sum as one adapted layer."""

from __future__ import annotations

from dataclasses import replace

from lora_fused_kernels.routing import MINUS_ONE, WRAP

from ..view.canonical import (
    Add,
    AddAdapters,
    Gather,
    Integers,
    Product,
    Scatter,
    StoredLinear,
    Value,
    Where,
    Zeros,
    behind_views,
    widens,
)
from ..view.factors import Axis, Factor, Mask, Network, Selector
from .bases import join_base
from .sums import AdaptedSum, are_exclusive
from .terms import MOST_RANK_WITHOUT_BASE, ResultAxes, Term, read_term, result_axes_of

# How deep sums of adapters may nest on the side that is added, as in y + (d1 + (d2 + d3)).
_MOST_NESTING = 3


def read_adapted_sum(root: Value) -> AdaptedSum | None:
    for matrices in (2, 1):
        for frame, top in result_axes_of(root):
            if site := SumReader(frame, matrices).read(top):
                return site
    return None


def _has_a_lone_matmul(value: Value, depth: int = _MOST_NESTING) -> bool:
    """Whether it is, or adds, a matmul with no other before it. That is no adapter, whatever the frame."""
    value = behind_views(value)
    op = value.op
    if isinstance(op, Add):
        return depth > 0 and any(_has_a_lone_matmul(side, depth - 1) for side in value.inputs)
    if not isinstance(op, Product) or not op.contracts or len(op.operands) != 2:
        return isinstance(op, StoredLinear)
    return not any(operand.contracts for operand in value.inputs)


class SumReader:
    """Reads adapters off a sum. A subclass may say what counts as one."""

    def __init__(self, frame: ResultAxes, matrices: int, nesting: int = 0) -> None:
        self.frame, self.matrices, self.nesting = frame, matrices, nesting
        self.net = Network(frame.labels, frame.root.epoch)
        self.terms: list[Term] = []
        self.inside: set[Value] = set()
        self.restarts: list[Factor | None] = []  # where(mask, restart + adapter, the sum so far)

    def read(self, top: Factor) -> AdaptedSum | None:
        start = self.read_terms(top)
        if not self.terms:
            return None
        if start and isinstance(start.value.op, Zeros):
            start = None
        frame = self.frame
        if any(term.choices for term in self.terms):
            if start or len(self.terms) > 1:
                return None  # it is matched alone, and Inductor fuses its sum with this one
            frame = frame.with_choices(self.terms[0])
        site = AdaptedSum(frame, top.axes, self.terms[::-1], start, opened=self.net.opened)
        if start and self.matrices == 2:
            join_base(site, start)
        if not site.terms or (start and start.value.node is None and not site.base):
            return None
        return (
            site
            if all(self.is_adapter(term) or self._is_on_base(site, term) for term in site.terms)
            else None
        )

    def read_terms(self, top: Factor) -> Factor | None:
        """Fill `terms`, last first, and return what they were added to."""
        start = self._walk(top)
        if not self._restarts_agree(start):
            self.terms.clear()
        return start

    def _walk(self, total: Factor) -> Factor | None:
        """Take adapters off the sum, last first. Returns what they were added to."""
        while self.matrices == 2 or not self.terms:
            *views, head = self._private_trail(total)
            before = len(self.net.opened)
            rest = self._step(head) if self.net.is_open_to(head) and not head.shared else None
            if rest is None:
                del self.net.opened[before:]
                is_start = total.shared or (self.terms and self._cannot_be_adapters(total))
                term = None if is_start else self.term(total)
                if term is None or (self.terms and not self.is_adapter(term)):
                    return total
                self.terms.append(term)
                return None
            for factor in (*views, head):
                self._own(factor)
            total = replace(rest, shared=not self.inside.issuperset(rest.value.users))
        return total

    def _own(self, factor: Factor) -> None:
        self.net.opened.append(factor)
        self.inside.add(factor.value)

    def _private_trail(self, factor: Factor) -> list[Factor]:
        """Look through views and through casts that lose nothing that the result keeps."""
        trail = [factor]
        while not trail[-1].shared and (source := self.net.look_through(trail[-1])):
            dtype = trail[-1].value.dtype
            if not (widens(source.value.dtype, dtype) or dtype == self.frame.root.dtype):
                break
            trail.append(source)
        return trail

    def term(self, factor: Factor, scale: float = 1.0) -> Term | None:
        if not factor.value.contracts or factor.shared:
            return None
        term = read_term(self.frame, factor, self.matrices, scale)
        if self.matrices == 1 and term and ((term.gates and not term.choices) or not self._uses_a_bank(term)):
            return None
        return term

    def _uses_a_bank(self, term: Term) -> bool:
        """`x[[1]] @ weight` is a plain matmul, though it also reads with x as the bank."""
        if term.selector is None:
            return False
        index, bank = term.selector.index, term.matrices[0].value
        is_weight = not bank.origin.op.startswith("call") and not isinstance(index.value.op, Integers)
        return bool((is_weight and self.frame.features) or self.net.carried(index))

    def _terms(self, factor: Factor, nested: bool) -> list[Term] | None:
        """One adapter, or a sum of nothing but adapters."""
        if not nested:
            term = self.term(factor)
            return term and [term]  # type: ignore[return-value]
        if self.nesting == _MOST_NESTING or self.matrices == 1 or self._cannot_be_adapters(factor):
            return None
        reader = type(self)(self.frame, self.matrices, self.nesting + 1)
        if reader._walk(factor) is not None or not reader._restarts_agree(None):
            return None
        self.net.opened += reader.net.opened
        return reader.terms

    def _cannot_be_adapters(self, factor: Factor) -> bool:
        """A shortcut: reading it would fail too, but slowly."""
        return self.matrices == 2 and _has_a_lone_matmul(factor.value)

    def _split(self, total: Factor) -> tuple[Factor, list[Term]] | None:
        """An addition as its other side and its adapters."""
        op = total.value.op
        if not isinstance(op, Add) or total.shared or not self.net.is_open_to(total):
            return None
        left, right = total.broadcast_input(op.left), total.broadcast_input(op.right)
        if op.alpha != 1:
            term = self.term(right, op.alpha)
            return term and (left, [term])  # type: ignore[return-value]
        if self._is_bias(left) or self._is_bias(right):
            return None  # read with its matmul
        ways = [(left, right), (right, left)]
        ways = [(rest, side) for rest, side in ways if not self._cannot_be_adapters(side)]
        for nested in (False, True):
            found = [(rest, terms) for rest, side in ways if (terms := self._terms(side, nested))]
            if found:
                return max(found, key=lambda option: all(map(self.is_adapter, option[1])))
        return None

    def _is_bias(self, factor: Factor) -> bool:
        tokens = self.frame.labels.set_of(self.frame.tokens)
        value = factor.value
        is_vector = not self.net.carried(factor) & tokens if tokens else value.origin.op == "placeholder"
        return is_vector and self.matrices == 2 and (bool(tokens) or len(value.shape) == 1)

    def _step(self, total: Factor) -> Factor | None:
        op = total.value.op
        if isinstance(op, Where):
            return self._where_step(total, op)
        if isinstance(op, AddAdapters):
            return self._table_step(total, op) if self.matrices == 2 else None
        if isinstance(op, Scatter):
            return self._rows_step(total, op) if self.matrices == 2 else None
        if split := self._split(total):
            self.terms += split[1]
            return split[0]
        return None

    def _table_step(self, total: Factor, op: AddAdapters) -> Factor | None:
        labels, (rows, length, features) = self.frame.labels, total.axes
        if labels.flat(features) != labels.flat(self.frame.features):
            return None
        depth, slots = labels.new(op.x.shape[2]), labels.new(op.table.shape[0])
        table = total.input(op.table, (slots, labels.new(op.table.shape[1])))
        stack = labels.new(op.slots.shape[1]) if len(op.slots.shape) == 2 else None
        index = (rows,) if stack is None else (rows, stack)
        term = Term(
            x=self.net.strip(total.input(op.x, (rows, length, depth)), (op.dtype,)),
            depth=depth,
            matrices=[table, table],
            rank=labels.new(op.format.rank),
            slots=[slots, slots],
            selector=Selector(total.input(op.slots, index), slots, MINUS_ONE),
            dtype=op.dtype,
            last_matmul=total.value,
            table=op.format,
            stack=stack,
            strengths=self.net.strip(total.input(op.weights, index)) if op.weights else None,
        )
        self.terms.append(term)
        return total.input(op.total, total.axes)

    def _where_step(self, total: Factor, op: Where) -> Factor | None:
        if op.if_true is None or op.if_false is None:
            return None
        condition = self.net.strip(total.broadcast_input(op.mask), broadcasts=True)
        if not self.net.carried(condition) <= self.frame.labels.set_of(self.frame.tokens):
            return None
        for changed, kept in ((op.if_true, op.if_false), (op.if_false, op.if_true)):
            *casts, side = self._private_trail(total.broadcast_input(changed))
            rest = total.broadcast_input(kept)
            start, terms = self._split(side) or (None, self._terms(side, nested=False))
            if not terms:
                continue
            if start is None or not self._same(start, rest):
                self.restarts.append(start)
            for factor in (*casts, *([side] if start else [])):
                self._own(factor)
            mask = Mask(condition, negated=changed is op.if_false)
            self.terms += [replace(term, masks=[*term.masks, mask]) for term in terms]
            return rest
        return None

    def _same(self, a: Factor, b: Factor) -> bool:
        axes = self.frame.tokens, self.frame.features
        return self.frame.labels.layout(a, *axes) == self.frame.labels.layout(b, *axes)

    def _restarts_agree(self, start: Factor | None) -> bool:
        """Replacing a row's sum equals adding to it, if no other adapter has touched the row."""
        if not self.restarts:
            return True
        from_zero = start is None or isinstance(start.value.op, Zeros)
        return are_exclusive(self.frame, self.terms) and all(
            from_zero if restart is None else start is not None and self._same(restart, start)
            for restart in self.restarts
        )

    def _constant_rows(self, index: Factor, count: object) -> tuple[int, ...] | None:
        op = index.value.op
        if not isinstance(op, Integers) or not isinstance(count, int):
            return None
        rows = tuple(row % count for row in op.values if -count <= row < count)
        return rows if len(set(rows)) == len(op.values) else None

    def _takes_rows(self, factor: Factor, rows: tuple[int, ...], axis: Axis, count: int) -> Gather | None:
        """The gather, if the factor is those rows of a table's first axis."""
        op, flat = factor.value.op, self.frame.labels.flat
        if not isinstance(op, Gather) or op.axis != 0 or op.table.shape[0] != count:
            return None
        if op.negative != WRAP and isinstance(op.index.op, Integers) and min(op.index.op.values) < 0:
            return None
        same_rows = self._constant_rows(factor.input(op.index, ()), count) == rows
        return (
            op if same_rows and flat(factor.axes[0]) == flat(axis) and self.net.is_open_to(factor) else None
        )

    def _rows_step(self, total: Factor, op: Scatter) -> Factor | None:
        """y[rows] += adapter(x[rows]), for constant rows: how PEFT runs a mixed batch."""
        frame, labels, count = self.frame, self.frame.labels, total.value.shape[0]
        rows = self._constant_rows(total.input(op.index, ()), count)
        row_axis, tokens = labels.flat(total.axes[0]), labels.flat(frame.tokens)
        if (
            rows is None
            or tokens[: len(row_axis)] != row_axis
            or op.rows.shape != (len(rows), *total.value.shape[1:])
        ):
            return None
        some = labels.new(len(rows))
        part = type(self)(replace(frame, tokens=some + tokens[len(row_axis) :]), 2, _MOST_NESTING)
        *opened, added = part._private_trail(total.input(op.rows, (some, *total.axes[1:])))
        target = total.input(op.target, total.axes)
        if op.adds:
            terms = part._terms(added, nested=False)
        else:
            old, terms = part._split(added) or (None, None)
            gather = old and self._takes_rows(old, rows, some, count)
            if not old or not gather or old.shared:
                return None
            if not self._same(old.input(gather.table, (total.axes[0], *old.axes[1:])), target):
                return None
            opened += [added, old]
        if not terms:
            return None
        (term,) = terms
        by_row = any(self.net.carried(gate) & labels.set_of(some) for gate in term.gates)
        whole = None if term.selector or term.masks or by_row else self.for_all_rows(term, rows, some, total)
        if whole is None:
            return None
        for factor in opened:
            self._own(factor)
        self.terms.append(replace(whole, rows=rows, row_axis=row_axis))
        return target

    def for_all_rows(self, term: Term, rows: tuple[int, ...], some: Axis, total: Factor) -> Term | None:
        """A term that was read for some rows, with the input of which it takes those rows."""
        source = self._takes_rows(term.x, rows, some, total.value.shape[0])
        if source is None or term.dropout:
            return None
        x = self.net.strip(term.x.input(source.table, (total.axes[0], *term.x.axes[1:])), (term.dtype,))
        return replace(term, x=x, opened=[*term.opened, term.x])

    def is_adapter(self, term: Term) -> bool:
        """Away from a base, two dense matmuls are an adapter only if they narrow, with no gate between."""
        if term.selector:
            return True
        labels = self.frame.labels
        rank, sizes = labels.size(term.rank), (labels.size(term.depth), labels.size(self.frame.features))
        ranks = labels.set_of(term.rank)
        for gate in term.gates:
            carried = self.net.carried(gate)
            if gate.value.dtype.is_floating_point and ranks and carried > ranks:
                return False  # a gated MLP
        if not isinstance(rank, int):
            return True
        narrows = any(not isinstance(size, int) or rank < size for size in sizes)
        return narrows and rank <= MOST_RANK_WITHOUT_BASE

    def _is_on_base(self, site: AdaptedSum, term: Term) -> bool:
        return site.base is not None and site.base.x_key(self.frame) == term.x_key(self.frame)
