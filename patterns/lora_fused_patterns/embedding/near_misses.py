"""Why look-ups that nearly override a table were not read so. Nothing here decides a rewrite."""

from .. import reasons
from ..reasons import Reason
from ..view.canonical import (
    Add,
    Gather,
    Lookup,
    MaskedWrite,
    Scatter,
    Value,
    Where,
    behind_views,
    views_and_casts,
)
from ..view.factors import Factor, Labels, Network
from ..view.graph_view import GraphView
from . import masks


def near_miss(view: GraphView, root: Value) -> Reason | None:
    op, net = root.op, Network(Labels(), root.epoch)
    top = Factor(root, tuple(map(net.labels.new, root.shape)), root.position)
    if (table := _table_of(root)) and isinstance(table.op, Scatter):
        is_added_to = table.op.adds and view.is_input(behind_views(table.op.target))
        return reasons.ROWS_ADDED.at(table.origin) if is_added_to else None
    if isinstance(op, Where) and op.if_true and op.if_false:
        mask, sides = top.broadcast_input(op.mask), [op.if_true, op.if_false]
    elif isinstance(op, MaskedWrite):
        mask, sides = top.broadcast_input(op.mask), [op.target]
    elif isinstance(op, Add) and (both := masks.masked_sides(net, top, op)):
        mask, sides = both[0].mask, [side.rows.value for side in both]
    else:
        return None
    if not all((table := _table_of(side)) and view.is_input(table) for side in sides):
        return None
    if isinstance(op, Add) and not masks.read_masked_sum(net, top, op):
        return reasons.MASKS_NOT_OPPOSITE
    if not masks.is_by_row(net, mask, top):
        return reasons.MASK_WITHIN_ROWS.at(mask.value.origin)
    for step in (step for side in sides for step in views_and_casts(side)):
        if step.epoch != root.epoch:
            return reasons.MODE_CHANGES.at(step.origin)
        if len(step.users) > 1 and step.example.requires_grad:
            return reasons.ROWS_USED_ELSEWHERE.at(step.origin)
    return None


def _table_of(value: Value) -> Value | None:
    """If the value is single rows of one."""
    op = behind_views(value).op
    if isinstance(op, Gather):
        return op.table if op.axis == 0 and len(op.table.shape) == 2 else None
    return op.table if isinstance(op, Lookup) and len(op.table.shape) == len(op.indices) + 1 else None
