"""Why a matmul that looks like part of an adapter was not read as one. Nothing here decides a rewrite."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import reasons
from ..reasons import Reason
from ..view.canonical import (
    Add,
    Cast,
    Dropout,
    Gather,
    Lookup,
    Product,
    Value,
    Where,
    behind_views,
    is_view,
    widens,
)
from ..view.effects import name_of
from ..view.graph_view import GraphView
from ..view.sizes import Size
from .terms import MOST_RANK_WITHOUT_BASE

_FARTHEST = 12  # steps back from a matmul


class _Layer(NamedTuple):
    """A matmul or a convolution, with a weight that is the same for all tokens."""

    call: Value
    x: Value
    inputs: Size
    outputs: Size
    has_bias: bool
    overlaps: bool = False


def near_miss(view: GraphView, call: Value) -> Reason | None:
    product = _product(call)
    if product is None:
        return None
    for operand, _ in product.operands:
        if reason := _about_its_matrices(view, operand, product):
            return reason
    if len(product.operands) > 2:
        return reasons.FURTHER_FACTOR if _has_a_low_rank_pair(view, product) else None
    expands = (layer for layer in _layers(view, call) if _is_narrow(layer.inputs, layer.outputs))
    return next(filter(None, (_about_its_shrink(view, expand) for expand in expands)), None)


def _is_narrow(rank: Size, width: Size) -> bool:
    return isinstance(rank, int) and isinstance(width, int) and 2 * rank <= width


def _long_axes(shape: tuple[Size, ...]) -> int:
    return sum(size != 1 for size in shape)


def _name(value: Value) -> str:
    return name_of(value.origin) or "an unknown operation"


def _product(call: Value) -> Product | None:
    """The call's matmul, without its bias."""
    steps = [each for each in call.inputs if each.origin is call.origin and isinstance(call.op, Add)]
    ops = (each.op for each in (call, *steps))
    return next((op for op in ops if isinstance(op, Product) and op.contracts and op.operands[1:]), None)


def _is_weight(view: GraphView, value: Value, steps: int = 2) -> bool:
    """One of the graph's inputs, or a few cheap steps from them."""
    value = behind_views(value)
    if view.is_input(value):
        return True
    is_cheap = steps and value.inputs and not value.contracts and not isinstance(value.op, Gather | Lookup)
    return bool(is_cheap) and all(_is_weight(view, each, steps - 1) for each in value.inputs)


def _layers(view: GraphView, call: Value) -> Iterator[_Layer]:
    """Each way to read the call as a layer: where both operands are inputs, either may be the weight."""
    if call.op is None and _name(call).startswith("conv") and len(call.inputs) > 1:
        x, weight, *bias = call.inputs
        if len(weight.shape) > 2:
            yield _Layer(call, x, math.prod(weight.shape[1:]), weight.shape[0], bool(bias), overlaps=True)
    elif (product := _product(call)) and len(product.operands) == 2:
        kept = {label for axis in product.result for label in axis}
        for (x, x_axes), (weight, axes) in (product.operands, product.operands[::-1]):
            own = {label for axis in axes for label in axis if product.sizes[label] != 1}
            if _is_weight(view, weight) and not (own & kept).intersection(sum(x_axes, ())):
                inputs, outputs = (
                    math.prod(product.sizes[a] for a in side) for side in (own - kept, own & kept)
                )
                yield _Layer(call, x, inputs, outputs, isinstance(call.op, Add))


def _way_back(view: GraphView, start: Value) -> list[Value]:
    """The one layer that a value is computed from, then the steps from there to the value."""
    steps, calls, waiting = set[Value](), set[Value](), [start]
    while waiting and len(steps) <= _FARTHEST:
        value = waiting.pop()
        if _product(value) or any(_layers(view, value)):
            calls.add(value)
        elif value not in steps:
            steps.add(value)
            sources = [value.overwrites] if value.overwrites and not value.op else value.inputs
            sources = [each for each in sources if each.is_tensor]
            if len(sources) > 1:  # all but weights, masks and scales
                size = math.prod(value.shape)
                sources = [each for each in sources if math.prod(each.shape) == size]
                sources = [
                    each for each in sources if each.dtype != torch.bool and not _is_weight(view, each)
                ]
            if not sources:
                return []
            waiting += sources
    return [] if waiting or len(calls) != 1 else [*calls, *sorted(steps, key=lambda step: step.position)]


def _about_its_shrink(view: GraphView, expand: _Layer) -> Reason | None:
    """Two matmuls with several things between them may be anything, unless they lie beside a base layer."""
    way = _way_back(view, expand.x)
    for shrink in _layers(view, way[0]) if way else ():
        if shrink.outputs != expand.inputs or not _is_narrow(shrink.outputs, shrink.inputs):
            continue
        found = list(_obstacles(view, shrink, way[1:], expand))
        if found and ((len(found) == 1 and not shrink.overlaps) or _has_a_base(view, shrink, expand)):
            return found[0]
    return None


def _obstacles(view: GraphView, shrink: _Layer, steps: list[Value], expand: _Layer) -> Iterator[Reason]:
    if shrink.overlaps:
        yield reasons.OVERLAPPING_WINDOWS.at(shrink.call.origin)
    if shrink.has_bias:
        yield reasons.BIAS_BETWEEN.at(shrink.call.origin)
    for step in steps:
        op = step.op
        if isinstance(op, Cast):
            if not widens(op.source.dtype, step.dtype) and step.dtype != expand.call.dtype:
                yield reasons.rounded(step.dtype).at(step.origin)
        elif isinstance(op, Add) and any(_long_axes(side.shape) <= 1 for side in step.inputs):
            yield reasons.BIAS_BETWEEN.at(step.origin)
        elif not _only_scales(step):
            write = view.values[step.position]  # the step itself, unless it is what a write left
            yield reasons.between_matmuls(_name(write)).at(write.origin)
    way = [shrink.call, *steps]
    if changed := [step for step in way if step.epoch != expand.call.epoch]:
        yield reasons.MODE_BETWEEN_MATMULS.at(changed[-1].origin)
    inside = {step.origin for step in (*way, expand.call)}
    uses = [(step, user) for step in way for user in step.users if user.origin not in inside]
    if uses and not any(step.op is None and step.overwrites for step in steps):  # that write has been named
        step, user = uses[0]
        if user.origin in view.ancestors_since([expand.x.origin], step.position):  # as in a norm
            yield reasons.between_matmuls(_name(user)).at(user.origin)
        yield reasons.USED_ELSEWHERE.at(step.origin)
    if shrink.outputs > MOST_RANK_WITHOUT_BASE:
        yield reasons.too_many(
            "its rank is {}",
            shrink.outputs,
            "away from a base layer, an adapter's is",
            MOST_RANK_WITHOUT_BASE,
        )


def _only_scales(step: Value) -> bool:
    op = step.op
    if isinstance(op, Product):
        return not op.contracts
    return is_view(op) or (isinstance(op, Where) and None in (op.if_true, op.if_false))


def _readers(value: Value) -> list[Value]:
    """Its users, and those of its views, casts and scaled copies."""
    found = list(value.users)
    for each in itertools.islice(found, _FARTHEST):
        found += each.users if _only_scales(each) or isinstance(each.op, Cast) else ()
    return found


def _has_a_base(view: GraphView, shrink: _Layer, expand: _Layer) -> bool:
    if not any(isinstance(each.op or each.visible_write, Add) for each in _readers(expand.call)):
        return False
    x = behind_views(shrink.x)
    x = behind_views(x.op.source) if isinstance(x.op, Dropout) else x
    calls = (view.values[value.position] for value in _readers(x))
    layers = (layer for call in calls for layer in _layers(view, call))
    return any((layer.inputs, layer.outputs) == (shrink.inputs, expand.outputs) for layer in layers)


def _about_its_matrices(view: GraphView, operand: Value, product: Product) -> Reason | None:
    """What keeps an operand that is made of a bank, or of A and B, from being read where it lies."""
    ways: list[tuple[Value, list[Value]]] = [(operand, [])]
    for value, changes in itertools.islice(ways, _FARTHEST):
        value = behind_views(value)
        op, made = value.op, _product(value)
        if isinstance(op, Gather | Lookup):
            if reason := _about_the_pick(view, value, op, changes, product):
                return reason
        elif made and _mixes_a_bank(view, made, product):
            return reasons.MIXED_BANK.at(value.origin)
        elif made and all(_is_weight(view, each) for each, _ in made.operands):
            if reason := _about_the_product(view, value, made, changes):
                return reason
        elif not made and not view.is_input(value):
            ways += [
                (each, [*changes, value])
                for each in value.inputs
                if _long_axes(each.shape) >= _long_axes(value.shape)
            ]
    return None


def _is_bank(view: GraphView, value: Value) -> bool:
    """A projection into heads has three axes too, but its first is the longest."""
    count, *matrix = value.shape or [0]
    return len(matrix) == 2 and any(_is_narrow(count, size) for size in matrix) and _is_weight(view, value)


def _mixes_a_bank(view: GraphView, made: Product, product: Product) -> bool:
    """Whether it sums a bank's matrices into one for each token, and `product` has tokens on both sides."""
    kept = sum(made.result, ())
    banks = (axes for value, axes in made.operands if _is_bank(view, value))
    is_mix = any([label in kept for label in sum(axes, ())] == [False, True, True] for axes in banks)
    shared = set(sum(product.result, ())).intersection(*(sum(axes, ()) for _, axes in product.operands))
    return is_mix and len(kept) > 2 and bool(shared)


def _about_the_pick(
    view: GraphView, picked: Value, op: Gather | Lookup, changes: list[Value], product: Product
) -> Reason | None:
    indices = (op.index,) if isinstance(op, Gather) else op.indices
    entry = op.table.shape[len(indices) + (op.axis if isinstance(op, Gather) else 0) :]
    is_routed = any(not index.is_constant for index in indices)
    if _long_axes(entry) < 2 or not is_routed or not _is_weight(view, op.table):
        return None
    if len(indices) > 1:
        return reasons.SEVERAL_INDICES.at(picked.origin)
    if changes := [step for step in changes if not _only_scales(step)]:
        step = changes[-1]
        return (reasons.MIXED_BANK if step.contracts else reasons.changed_once_picked(_name(step))).at(
            step.origin
        )
    if len(product.operands) > 2:
        return reasons.FURTHER_FACTOR
    kept = sum(product.result, ())
    summed = tuple(size for label, size in product.sizes.items() if label not in kept)
    return reasons.FURTHER_AXIS if _long_axes(entry) > 2 or _long_axes(summed) > 1 else None


def _about_the_product(view: GraphView, value: Value, made: Product, changes: list[Value]) -> Reason | None:
    if not all(isinstance(step.op, Add) or (_only_scales(step) and not step.inputs[1:]) for step in changes):
        return None
    sources = [behind_views(each) for each, _ in made.operands]
    sides = (side for step in changes if isinstance(step.op, Add) for side in step.inputs)
    is_of_weights = all(isinstance(each.example, torch.nn.Parameter) for each in sources) or any(
        _is_weight(view, side) and side.shape == value.shape for side in sides
    )
    return (
        reasons.MULTIPLIED_OUT.at(value.origin)
        if is_of_weights and _has_a_low_rank_pair(view, made)
        else None
    )


def _has_a_low_rank_pair(view: GraphView, product: Product) -> bool:
    """Whether two matrices share a summed axis that is much shorter than their other axes."""
    sizes, kept, narrow = product.sizes, sum(product.result, ()), Counter[object]()
    for value, axes in product.operands:
        long = sorted((label for axis in axes for label in axis if sizes[label] != 1), key=str)
        for rank, width in (long, long[::-1]) if len(long) == 2 and _is_weight(view, value) else ():
            narrow[rank] += rank not in kept and _is_narrow(sizes[rank], sizes[width])
    return any(count > 1 for count in narrow.values())
