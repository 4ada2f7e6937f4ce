"""A quick look at each value, so that the algebra runs only where a merge could be."""

import enum

from ..view.canonical import (
    AlongAxis,
    Function,
    Op,
    Product,
    Scatter,
    Value,
    behind_views,
    is_view,
    operands,
)
from ..view.graph_view import GraphView

EXPONENTIALS = {"exp", "exp2", "expm1", "sigmoid", "tanh", "softmax"}
_SMOOTH_MAXIMA = {"logaddexp", "logaddexp2", "logsigmoid", "logsumexp", "log_softmax"}
_FARTHEST = 12  # steps from an exponential; without a bound, one gate would mark all that follows it


class Role(enum.IntEnum):
    """The larger one wins where they meet."""

    PLAIN = 0
    SCORES = 1  # a matmul's result, such as a query-key product
    ATTENTION = 2  # their exponentials
    WEIGHTED = 3  # other exponentials, and what is computed from them


class Roles:
    def __init__(self, view: GraphView) -> None:
        self._view = view
        self._known: dict[Value, tuple[Role, int]] = {}
        # To what follows, these are states like any other: a merge's results, and what was too large to read.
        self.merged: set[Value] = set()

    def writer(self, value: Value) -> Value:
        """After an in-place write, the call that made it."""
        if value.op is None and value.overwrites is not None:
            write = self._view.values[value.position]
            return write if write.example is value.example else value
        return value

    def of(self, value: Value) -> Role:
        return self._with_distance(value)[0]

    def _with_distance(self, value: Value) -> tuple[Role, int]:
        value = self.writer(value)
        if value not in self._known:
            op = value.op or value.visible_write
            inputs = [each for each in (operands(op) if op else value.inputs) if each not in self.merged]
            self._known[value] = self._find(value, op, inputs)
        return self._known[value]

    def _find(self, value: Value, op: Op | None, inputs: list[Value]) -> tuple[Role, int]:
        if op is None:  # a mask or a soft cap keeps scores what they are
            roles = [self.of(each) for each in inputs if value.shape and each.shape == value.shape]
            return max((role for role in roles if role is not Role.WEIGHTED), default=Role.PLAIN), 0
        found = [self._with_distance(each) for each in inputs]
        role = max((role for role, _ in found), default=Role.PLAIN)
        name = op.name if isinstance(op, Function | AlongAxis) else None
        if name in EXPONENTIALS | _SMOOTH_MAXIMA and role not in (Role.SCORES, Role.ATTENTION):
            return Role.WEIGHTED, 0
        if role is Role.WEIGHTED:
            distance = min(own for role, own in found if role is Role.WEIGHTED) + (not is_view(op))
            return (role, distance) if distance <= _FARTHEST else (Role.PLAIN, 0)
        if isinstance(op, Product) and op.contracts:
            return Role.SCORES if role is not Role.ATTENTION and _multiplies(op) else Role.PLAIN, 0
        if name == "logsumexp" or isinstance(op, Scatter):
            return Role.PLAIN, 0
        return Role.ATTENTION if name in EXPONENTIALS - {"tanh"} else role, 0


def _multiplies(op: Product) -> bool:
    """Whether it sums products of two tensors."""
    source = behind_views(op.operands[0][0])
    return len(op.operands) > 1 or (isinstance(source.op, Product) and len(source.op.operands) > 1)
