"""A tensor as rows of its last axis, each of them copied from some table: how they are chosen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..view.factors import Axis, Factor
from ..view.sizes import Size


@dataclass(frozen=True)
class Operand:
    """A factor, and the axes in which it is wanted."""

    factor: Factor
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Table:
    """Where reading stops. None is one row of zeros."""

    data: Operand | None
    shape: tuple[Size, ...]
    is_weight: bool = False  # it is, or is a view of, one of the graph's inputs
    is_bank: bool = False  # and that has an axis for its tables


@dataclass(frozen=True)
class Reshaped:
    source: Rows
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Rearranged:
    source: Rows
    source_axes: tuple[Axis, ...]
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Scaled:
    source: Rows
    scale: float
    by_row: Operand | None


@dataclass(frozen=True)
class Picked:
    """The source, indexed on its axes from `axis` on."""

    source: Rows
    axis: int
    indices: tuple[Operand, ...]
    sizes: tuple[Size, ...]  # of the source's axes from `axis` on, but for the last
    negative: str
    is_embedding: bool
    padding_idx: int
    by_frequency: bool


@dataclass(frozen=True)
class Joined:
    """The parts end to end along an axis; with `order`, then those entries of the first axis."""

    parts: tuple[Rows, ...]
    axis: int
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Chosen:
    mask: Operand
    if_true: Rows
    if_false: Rows


@dataclass(frozen=True)
class Filled:
    """The source's rows go, in turn, where the mask is true."""

    mask: Operand
    source: Table
    target: Rows
    uses_all: bool


@dataclass(frozen=True)
class Patch:
    index: Operand
    rows: Operand
    negative: str
    known: tuple[int, ...] | None  # the rows' numbers, if they are constant and in range


@dataclass(frozen=True)
class Patched:
    """A matrix of `count` rows, with some replaced."""

    target: Rows
    count: Size
    patch: Patch


Rows = Table | Reshaped | Rearranged | Scaled | Picked | Joined | Chosen | Filled | Patched


def sources(rows: Rows) -> list[Rows]:
    if isinstance(rows, Joined):
        return list(rows.parts)
    return [item for item in vars(rows).values() if isinstance(item, Rows)]


def walk(rows: Rows, into_tables: bool = True) -> Iterator[Rows]:
    """Every step. Without `into_tables`, not how the tables that are indexed were built."""
    waiting = [rows]
    while waiting:
        yield (step := waiting.pop())
        if into_tables or not is_lookup(step):
            waiting += sources(step)


def bare(rows: Rows) -> Rows:
    """What lies behind views and scales."""
    return bare(rows.source) if isinstance(rows, Reshaped | Rearranged | Scaled) else rows


def is_lookup(rows: Rows) -> bool:
    """Single rows of a weight. Indexing an activation is as much at home in attention or in a router."""
    if not isinstance(rows, Picked) or len(rows.indices) != len(rows.sizes):
        return False
    return rows.is_embedding or any(isinstance(step, Table) and step.is_weight for step in walk(rows))


def has_lookup(rows: Rows) -> bool:
    return any(map(is_lookup, walk(rows, into_tables=False)))
