"""From indices to what the kernels take: checked slots, and an order that groups them."""

import torch
from torch import Tensor

from .library import define_opaque, uses_triton

# What an index below zero means in the source.
WRAP = "wrap"  # bank[i] counts from the end
ERROR = "error"  # index_select, embedding and one_hot refuse it
MINUS_ONE = "minus_one"  # our own ops: -1 is no adapter
IGNORE = "ignore"  # a mask: whatever is out of range selects nothing

# Up to this many tokens share one tile, so their order is of no account; nor is that of rows this long.
TILE_TOKENS = 32


def lowest_index(count: int, negative: str) -> int | None:
    """None if no index is an error."""
    return {WRAP: -count, ERROR: 0, MINUS_ONE: -1, IGNORE: None}[negative]


def _route(
    ids: Tensor, keep: Tensor | None, count: int, negative: str, what: str = "adapter index"
) -> Tensor:
    """int32 slots in [-1, count), with -1 where `keep` is false. An error calls an index `what`."""
    lowest = lowest_index(count, negative)
    if uses_triton(ids.device):
        from .gpu import routing

        return routing.route(ids, keep, count, lowest, wrap=negative == WRAP, what=what)
    ids = ids.long()
    if lowest is not None and (bad := ids[(ids < lowest) | (ids >= count)]).numel():
        raise IndexError(f"{what} {bad[0].item()} is out of range: expected {lowest} to {count - 1}")
    if negative == WRAP:
        ids = torch.where(ids < 0, ids + count, ids)
    used = (ids >= 0) & (ids < count)
    return torch.where(used if keep is None else used & keep, ids, -1).int().contiguous()


def _group_rows(slots: Tensor) -> Tensor:
    """The rows in stable order of their slots."""
    if uses_triton(slots.device):
        from .gpu import routing

        return routing.group_rows(slots)
    return slots.argsort(stable=True).int()


def _one_for_each_row(rows: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape, dtype=torch.int32)


route = define_opaque(
    'route(Tensor ids, Tensor? keep, SymInt count, str negative, str what="adapter index") -> Tensor',
    _route,
    _one_for_each_row,
    "xla.routing:route",
)
group_rows = define_opaque(
    "group_rows(Tensor slots) -> Tensor", _group_rows, _one_for_each_row, "xla.routing:group_rows"
)


def worth_grouping(rows: object, row_length: object) -> bool:
    """Whether a tile could mix many adapters. A size that is not a plain int could be anything."""
    if not isinstance(row_length, int):
        return True
    return row_length < TILE_TOKENS and (not isinstance(rows, int) or rows * row_length > TILE_TOKENS)
