"""Launches for training. A step is soon bound by the host, so each kind of call is planned only once."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from ...gpu.hardware import Hardware, dot_precision, hardware
from ...gpu.launching import kinds_of, remembered, run_planned
from ..factors import Dtypes, Factors, Gradients, Needs, Routing
from ..four_bits import FourBits
from . import tuning
from .four_bits import unpacked
from .many_tokens import Base, Expand, Gradient, Shrink, with_dense_rows
from .wide_adapter import Columns, Matrices

T = TypeVar("T")
R = TypeVar("R")


def _planned(
    kind: Hashable, like: Tensor, dtypes: Dtypes, plan: Callable[[Hardware], T], run: Callable[[T], R]
) -> R:
    card = hardware(like.device)
    return run_planned((kind, like.device, dtypes, dot_precision(card, dtypes.out)), card, plan, run)


def lay_out(
    slots: Tensor, bounds: Tensor, layout: tuple[Tensor, Tensor], tokens: int, room: int, window: int
) -> None:
    """It fills `layout`: a routing's places and ranges."""
    routing = Routing(slots, *layout, bounds=bounds)

    def plan() -> Columns:
        banks = Matrices(True, widths=(0,), ranks=(room,), slot_count=len(bounds) - 1, strides=None)
        return Columns(banks, tokens, slots, window, slots.device, hardware(slots.device))

    columns = remembered((lay_out, kinds_of(routing), slots.device, tokens, room, window), plan)
    columns.fill(routing, [slots])  # the kernel reads no bank


def shrink(
    x: Tensor, a: Sequence[Tensor], routing: Routing, factors: Factors, dtypes: Dtypes, window: int,
    ungated: Tensor | None,
) -> Tensor:  # fmt: skip
    """It also fills `ungated`, with the products before their gates."""
    x = with_dense_rows(x)

    def plan(card: Hardware) -> Shrink:
        matrices = Matrices.of(a, True, len(a))
        columns = Columns(matrices, len(x), routing.slots, window, x.device, card)
        return Shrink([x], matrices, columns, factors, dtypes)

    kinds = kinds_of((x, *routing, ungated, factors.seed, *a, *factors.gates))
    kind = (shrink, kinds, window, *factors.rates)
    return _planned(kind, x, dtypes, plan, lambda run: run([x], a, routing, factors, ungated))


def expand(
    base: Base, stored: FourBits, lows: Tensor, b: Sequence[Tensor], routing: Routing, factors: Factors,
    dtypes: Dtypes,
) -> list[Tensor]:  # fmt: skip
    if stored.codes:
        base = base._replace(weights=unpacked(base.weights, stored, base.inputs[0], hardware(lows.device)))

    def plan(card: Hardware) -> Expand:
        matrices = Matrices.of(b, False, len(b))
        columns = Columns(matrices, lows.shape[1], routing.slots, lows.shape[2], lows.device, card)
        return Expand(base, matrices, columns, factors, dtypes, dtypes.out)

    kinds = kinds_of((lows, *routing, *b, *base.inputs, *base.weights, *base.biases, *base.addends))
    kind = (expand, kinds, len(base.weights))
    return _planned(kind, lows, dtypes, plan, lambda run: run(base, lows, b, routing, factors))


class Saved(NamedTuple):
    """What a backward pass is given."""

    grads: Sequence[Tensor]
    lows: Tensor
    x: Tensor
    weights: Sequence[Tensor]
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    routing: Routing


class _Backward:
    def __init__(self, s: Saved, factors: Factors, dtypes: Dtypes, needs: Needs, card: Hardware) -> None:
        a, b, siblings = Matrices.of(s.a, True, len(s.a)), Matrices.of(s.b, False, len(s.b)), len(s.a)
        columns = Columns(a, len(s.x), s.routing.slots, s.lows.shape[2], s.x.device, card)
        common, goes_on = (columns, factors, dtypes), needs.x or needs.a or needs.gates
        is_joint = goes_on and needs.b and columns.window <= tuning.MOST_JOINT_RANK
        self._of_b = Gradient(s.grads, b, *common, shrinks=is_joint) if needs.b else None
        self._shrink = Shrink(s.grads, b, *common) if goes_on and not is_joint else None
        self._of_a = Gradient([s.x] * siblings, a, *common) if needs.a else None
        self._of_x = Expand(Base(s.grads, s.weights), a, *common, s.x.dtype) if needs.x else None

    def __call__(self, s: Saved, factors: Factors, found: Gradients) -> Gradients:
        routing, low_grads = s.routing, None
        if self._of_b:
            low_grads = self._of_b(s.grads, s.lows, s.b, routing, factors, found.b, found.ungated)
        if self._shrink:
            low_grads = self._shrink(s.grads, s.b, routing, factors, found.ungated)
        if low_grads is not None and self._of_a:
            self._of_a([s.x] * len(s.a), low_grads, s.a, routing, factors, found.a)
        if low_grads is not None and self._of_x:
            (x_grad,) = self._of_x(Base(s.grads, s.weights), low_grads, s.a, routing, factors)
            return found._replace(x=x_grad)
        return found


def backward(
    s: Saved, stored: FourBits, factors: Factors, dtypes: Dtypes, needs: Needs, found: Gradients
) -> Gradients:
    """It fills `found`, and adds x's gradient to it."""
    if stored.codes and needs.x:
        s = s._replace(weights=unpacked(s.weights, stored, s.x, hardware(s.x.device)))
    s = s._replace(x=with_dense_rows(s.x), grads=list(map(with_dense_rows, s.grads)))
    tensors = (s.lows, s.x, *s.routing, factors.seed, *s.grads, *s.a, *s.b, *factors.gates)
    kind = (backward, kinds_of((*tensors, *s.weights)), len(s.a), needs, *factors.rates)
    return _planned(
        kind,
        s.x,
        dtypes,
        lambda card: _Backward(s, factors, dtypes, needs, card),
        lambda run: run(s, factors, found),
    )
