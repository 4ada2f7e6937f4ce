"""a * m + b * (not m) is where(m, a, b)."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..view.canonical import Add, Product, Where
from ..view.effects import name_of
from ..view.factors import Factor, Network

# Each comparison of integers with a number n, as (the test, what to add to n, whether it is negated).
_COMPARISONS = {
    "lt": ("lt", 0, False), "ge": ("lt", 0, True), "le": ("lt", 1, False), "gt": ("lt", 1, True),
    "eq": ("eq", 0, False), "ne": ("eq", 0, True),
}  # fmt: skip


class _Side(NamedTuple):
    rows: Factor
    mask: Factor  # boolean
    passes_on: bool  # the mask's value where the rows count
    opened: list[Factor]


def is_by_row(net: Network, source: Factor, rows: Factor) -> bool:
    """Whether it is the same along each of the rows."""
    return not net.carried(net.trail(source)[-1]) & net.labels.set_of(rows.axes[-1])


def masked_sides(net: Network, total: Factor, op: Add) -> tuple[_Side, _Side] | None:
    left, right = (_side(net, total.broadcast_input(value)) for value in (op.left, op.right))
    return (left, right) if left and right and op.alpha == 1 else None


def read_masked_sum(net: Network, total: Factor, op: Add) -> tuple[Factor, Factor, Factor] | None:
    """The mask, the rows where it is true, and the others."""
    if (sides := masked_sides(net, total, op)) is None:
        return None
    left, right = sides
    (test, when), (other_test, other_when) = (_meaning(net, side, total) for side in (left, right))
    if test != other_test or when == other_when:
        return None
    net.opened += [*left.opened, *right.opened]
    return (left.mask, left.rows, right.rows) if left.passes_on else (left.mask, right.rows, left.rows)


def _side(net: Network, factor: Factor) -> _Side | None:
    op = factor.value.op
    if not net.is_open_to(factor):
        return None
    if isinstance(op, Where) and (rows := op.if_true or op.if_false) and None in (op.if_true, op.if_false):
        mask = factor.broadcast_input(op.mask)
        return _Side(factor.broadcast_input(rows), mask, op.if_false is None, [factor])
    if (
        not isinstance(op, Product)
        or op.contracts
        or op.scale != 1
        or name_of(factor.value.origin) == "einsum"
    ):
        return None
    operands = (net.operands(factor, op) or ([], []))[0]
    for kept, weight in (operands, operands[::-1]) if len(operands) == 2 else ():
        *opened, mask = net.trail(weight, any_cast=True)
        is_complement = _is_one_minus(mask)
        if is_complement:
            *further, mask = mask, *net.trail(mask.input(mask.value.inputs[0], mask.axes), any_cast=True)
            opened += further
        if mask.value.dtype == torch.bool and kept.value.dtype.is_floating_point:
            return _Side(kept, mask, not is_complement, [factor, *opened])
    return None


def _is_one_minus(factor: Factor) -> bool:
    node = factor.value.origin
    is_own = factor.value.own_node is node and not node.kwargs
    return is_own and name_of(node) == "sub" and isinstance(node.args[0], int | float) and node.args[0] == 1


def _meaning(net: Network, side: _Side, total: Factor) -> tuple[Hashable, bool]:
    """A test that is equal for equal masks, and its outcome where the side counts."""
    mask, when = net.trail(side.mask)[-1], side.passes_on
    while mask.value.own_node is mask.value.origin and len(mask.value.inputs) == 1:
        name, args, (source,) = name_of(mask.value.origin), mask.value.origin.args, mask.value.inputs
        behind = net.trail(mask.input(source, mask.axes))[-1] if source.shape == mask.value.shape else None
        if behind and name in ("invert", "logical_not", "bitwise_not") and source.dtype == torch.bool:
            mask, when = behind, not when
        elif behind and name in _COMPARISONS and type(args[-1]) is int and not source.dtype.is_floating_point:
            test, step, negated = _COMPARISONS[name]
            return (net.labels.layout(behind, *total.axes), test, args[-1] + step), when != negated
        else:
            break
    return net.labels.layout(mask, *total.axes), when
