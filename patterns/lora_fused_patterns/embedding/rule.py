"""The `embedding` rule: which values are worth rewriting, and which cannot be."""

import functools

from lora_fused_kernels.embedding.lookup import MAX_TABLES
from lora_fused_kernels.library import FLOAT_DTYPES, PLAIN, implementation_on

from .. import reasons
from ..reasons import Reason
from ..rewrite.builder import Builder
from ..rewrite.devices import why_no_kernel
from ..rewrite.region import Region, obstacle, unreadable_input
from ..rewrite.rule import Emitted, Findings, Match, OnFailure
from ..view.canonical import (
    Add,
    AlongAxis,
    Cast,
    Concat,
    Function,
    Gather,
    Iota,
    Lookup,
    MaskedWrite,
    OneHot,
    Product,
    Scatter,
    Value,
    Where,
    widens,
)
from ..view.factors import Factor, Labels
from ..view.graph_view import GraphView
from ..view.spellings.indexing import why_embedding_is_special
from .adapters import match_adapters
from .heads import match_head
from .near_misses import near_miss
from .reader import RowReader
from .row_numbers import LookupBuilder
from .rows import Chosen, Filled, Joined, Patched, Picked, Rows, Table, bare, has_lookup, is_lookup, walk


def find_embeddings(view: GraphView, on_failure: OnFailure) -> Findings:
    findings, claimed, near = Findings(), set[Value](), _near_tables(view)
    explained: set[Value] = set()  # parts of a choice that was declined as a whole
    # Last to first, so that a whole choice is tried before its parts.
    for root in reversed(view.values):
        if reason := why_embedding_is_special(root.origin):
            findings.misses.append((root, reason))
        if root in claimed or root not in near or not _could_be_root(root):
            continue
        try:
            match, reason = match_head(view, root) or match_adapters(view, root), None
            if not match:
                match, reason = _match_lookup(view, root)
            if match:
                reason = reason or _unsupported(match.region) or obstacle(view, match.region)
            else:
                reason = near_miss(view, root)
        except Exception as error:
            on_failure(root, error)
            continue
        if reason and root not in explained:
            findings.misses.append((root, reason))
            explained |= match.region.values() if match else set()
        elif match and not reason:
            findings.matches.append(match)
            claimed |= {factor.value for factor in match.region.inner if not factor.shared}
    findings.misses.reverse()
    return findings


def _near_tables(view: GraphView) -> set[Value]:
    """What canonical operations alone make of a look-up or a write. Most of a model is not."""
    near: set[Value] = set()

    def is_near(value: Value) -> bool:
        if isinstance(value.op, Gather | Lookup | MaskedWrite | Scatter | OneHot):
            return True
        inputs = () if isinstance(value.op, Function | AlongAxis | None) else value.inputs
        return any(source in near or (source.origin is value.origin and is_near(source)) for source in inputs)

    for value in view.values:
        if is_near(value):
            near.add(value)
    return near


def _could_be_root(value: Value) -> bool:
    op = value.op
    if value.dtype not in FLOAT_DTYPES or not value.shape:
        return False
    if isinstance(op, Cast):
        return not widens(op.source.dtype, value.dtype)
    is_matmul = isinstance(op, Product) and op.contracts
    return is_matmul or isinstance(op, Add | Concat | Gather | Lookup | MaskedWrite | Scatter | Where)


def _unsupported(region: Region) -> Reason | None:
    device = region.roots[0].device
    if reason := why_no_kernel(region) or unreadable_input(region):
        return reason
    values = (factor.value for factor in region.inputs if not factor.value.is_constant)
    if any(value.shape and value.device != device for value in values):
        return reasons.OTHER_DEVICE
    return None


def _match_lookup(view: GraphView, root: Value) -> tuple[Match | None, Reason | None]:
    """A match, and why the op cannot take its tables."""
    reader = RowReader(view, Labels(), root, root.dtype)
    rows = reader.read(Factor(root, (), root.position))
    detail = _what_is_gained(bare(rows), root)
    if detail is None:
        return None, None
    region = Region((root,), tuple(reader.inner), tuple(reader.inputs))
    return Match(region, functools.partial(_emit, reader.labels, root, rows, detail)), _unfit(rows, root)


def _unfit(rows: Rows, root: Value) -> Reason | None:
    tables = [step for step in walk(rows) if isinstance(step, Table | Patched)]
    if len(tables) > MAX_TABLES:
        advice = "Stack the tables into one bank, and index that."
        return reasons.too_many(
            "it chooses among {} tables", len(tables), "a look-up among", MAX_TABLES, advice
        )
    for value in (step.data.factor.value for step in tables if isinstance(step, Table) and step.data):
        if value.dtype not in FLOAT_DTYPES or value.device != root.device:
            return reasons.OTHER_TABLE.at(value.origin)
    return None


def _what_is_gained(rows: Rows, root: Value) -> str | None:
    """None where Inductor does as well: it can fuse a plain look-up with its neighbours."""
    if isinstance(rows, Filled):
        return "placeholders filled in turn"
    if isinstance(rows, Picked):
        return _gain_of_lookup(rows, root) if has_lookup(rows) else None
    steps = list(walk(rows, into_tables=False))
    tables = [step for step in steps if isinstance(step, Table) and step.data]
    lookups = sum(map(is_lookup, steps))
    if isinstance(rows, Joined):
        return "a table for each row of the batch" if lookups and not tables and rows.order else None
    sources = lookups + len(tables) + sum(isinstance(step, Patched) for step in steps)
    if isinstance(rows, Chosen | Patched) and lookups and sources > 1 and all(map(_is_at_hand, tables)):
        return f"a choice among {sources} tables"
    return None


def _gain_of_lookup(rows: Picked, root: Value) -> str | None:
    steps = list(walk(rows.source))
    if any(isinstance(step, Patched) for step in steps):
        return "replaced rows, and no copy of the table"
    if any(isinstance(step, Joined | Chosen | Picked) for step in steps):
        return "tables read where they lie, and not put together"
    if any(isinstance(step, Table) and step.is_bank for step in steps) and not _counts_up(rows):
        return "a bank of tables"
    return "a table that trains" if rows.is_embedding and root.example.requires_grad else None


def _counts_up(rows: Picked) -> bool:
    """`hidden[arange(batch), last]` picks from an activation."""
    return any(isinstance(index.factor.value.op, Iota) for index in rows.indices)


def _is_at_hand(table: Table) -> bool:
    """Whether it lies in memory anyway, or is one row. Inductor would fuse anything else into the choice."""
    assert table.data is not None
    value = table.data.factor.value
    return table.is_weight or value.contracts or all(size == 1 for size in value.shape[:-1])


def _emit(labels: Labels, root: Value, rows: Rows, detail: str, builder: Builder) -> list[Emitted]:
    node = LookupBuilder(builder, labels, root, root.dtype).build(rows)
    return [Emitted(node, "lookup", implementation_on(root.device, PLAIN), detail)]
