"""Building the `merge` op for a proved merge."""

import operator
from typing import Any

from torch import fx

from lora_fused_kernels.merge.merge import implementation, merge
from lora_fused_kernels.merge.problem import MAX_ROW_AXES, Merge

from ..rewrite.builder import Builder
from ..rewrite.rule import Emitted
from ..torch_internals import example
from ..view.factors import Axis, Factor
from .proof import ProvedMerge


def _row_axes(found: ProvedMerge) -> list[Axis]:
    """The kernel takes a stride for each. Segments come first."""
    segments = found.expansion.labels.flat(found.expansion.segments)
    labels = [label for label in found.rows if label not in segments]
    joined = max(1, len(labels) - MAX_ROW_AXES + 1 + bool(found.expansion.owners))
    return [tuple(labels[:joined]), *((label,) for label in labels[joined:])]


def emit_merge(found: ProvedMerge, builder: Builder) -> list[Emitted]:
    expansion, root = found.expansion, found.root.value
    labels, device = expansion.labels, root.device
    rows, states = _row_axes(found), [expansion.states] if expansion.states else []
    out_rows = [expansion.segments, *rows] if expansion.owners else rows

    def operand(factor: Factor, *axes: Axis) -> fx.Node:
        pins = [label for label in labels.flat(*factor.axes) if label in expansion.pins]
        node = builder.arrange(labels, factor, [*((pin,) for pin in pins), *axes], device)
        return builder.call(operator.getitem, node, tuple(map(expansion.pins.get, pins))) if pins else node

    arguments: tuple[Any, ...] = (
        [operand(state.value, *states, *rows, found.features) for state in found.states],
        [operand(state.maximum, *states, *rows) for state in found.states],
        float(found.rate),
        root.dtype,
        None,
        expansion.owners and operand(expansion.owners, *states),
        builder.size(labels.size(expansion.segments)),
        [operand(state.total, *states, *rows) for state in found.states if state.total],
        found.weighs,
        found.shift and operand(found.shift, *out_rows),
        found.normalises,
        False,  # in eager, a sum of +inf outweighs the others
    )
    v, s = builder.call_for_two(merge, *arguments)
    v = builder.rearrange(labels, v, [*out_rows, found.features], found.root.axes)
    if root.visible_write:
        first = min((f.value for f in found.inner if f.value.visible_write), key=lambda value: value.position)
        v = builder.call("copy_", first.origin.args[0], v)
    how = implementation(Merge(*fx.node.map_arg(arguments, example)), root.example.requires_grad)
    results = [Emitted(v, "merge", how, _describe(found))]
    for factor, multiple in found.sums:
        own = s if multiple == 1 and len(results) == 1 else builder.call(operator.mul, s, multiple)
        results.append(
            Emitted(builder.cast(builder.rearrange(labels, own, out_rows, factor.axes), factor.value.dtype))
        )
    return results


def _describe(found: ProvedMerge) -> str:
    expansion = found.expansion
    states = "ragged" if expansion.owners else "stacked" if expansion.states else len(found.states)
    return f"{states} states" + ", each with its sum and maximum" * (not found.is_plain)
