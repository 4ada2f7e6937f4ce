"""A matmul with a table in which rows were replaced: the head that is tied to trainable tokens."""

import functools
from dataclasses import dataclass

import torch
from torch import fx

from lora_fused_kernels.embedding.heads import patched_linear
from lora_fused_kernels.library import DECOMPOSED, JAX
from lora_fused_kernels.routing import route

from ..lora.terms import ResultAxes, Term, read_term, result_axes_of
from ..rewrite.builder import Builder
from ..rewrite.region import Region
from ..rewrite.rule import Emitted, Match
from ..view.canonical import Add, Product, Scatter, Value, behind_views
from ..view.factors import Axis, Factor
from ..view.graph_view import GraphView
from .reader import RowReader
from .row_numbers import LookupBuilder
from .rows import Patch


@dataclass
class _Head:
    frame: ResultAxes
    axes: tuple[Axis, ...]
    term: Term
    weight: Factor
    patches: list[Patch]


def _is_written(value: Value) -> bool:
    return isinstance(behind_views(value).op, Scatter)


def _multiplies_written_table(root: Value) -> bool:
    if isinstance(root.op, Add):  # `linear` with a bias
        return any(side.origin is root.origin and _multiplies_written_table(side) for side in root.inputs)
    return isinstance(root.op, Product) and root.op.contracts and any(map(_is_written, root.inputs))


def match_head(view: GraphView, root: Value) -> Match | None:
    for frame, top in result_axes_of(root) if _multiplies_written_table(root) else ():
        term = read_term(frame, top, 1)
        if (
            not term
            or term.selector
            or term.masks
            or term.gates
            or term.scale != 1
            or term.dtype != root.dtype
        ):
            continue
        reader, weight, patches = RowReader(view, frame.labels, root, root.dtype), term.matrices[0], []
        if tuple(map(frame.labels.flat, weight.axes)) != (frame.labels.flat(frame.features), term.depth):
            continue
        while isinstance(op := weight.value.op, Scatter) and weight.value.epoch == root.epoch:
            if (patch := reader.patch(weight, op)) is None:
                break
            patches.append(patch)
            weight = reader.net.strip(weight.input(op.target, weight.axes), (root.dtype,))
        if patches:
            inputs = (term.x, weight, *reader.inputs, *([term.bias.vector] if term.bias else []))
            head = _Head(frame, top.axes, term, weight, patches[::-1])
            return Match(
                Region((root,), (*term.opened, *reader.inner), inputs), functools.partial(_emit, head)
            )
    return None


def _emit(head: _Head, builder: Builder) -> list[Emitted]:
    frame, term, root = head.frame, head.term, head.frame.root
    labels, device, count = frame.labels, root.device, frame.labels.size(frame.features)
    lookups = LookupBuilder(builder, labels, root, root.dtype)

    def operand(factor: Factor, *axes: Axis) -> fx.Node:
        return builder.cast(builder.arrange(labels, factor, axes, device), root.dtype)

    indices, rows = [], []
    for patch in head.patches:
        if patch.known:
            indices.append(builder.integers(patch.known, device))
        else:
            ids = lookups.arrange(patch.index)
            indices.append(
                builder.call(route, ids, None, builder.size(count), patch.negative, "replaced row")
            )
        rows.append(builder.cast(lookups.patch_rows(patch, indices[-1], count), root.dtype))
    known = [row for patch in head.patches for row in patch.known or ()]
    distinct = all(patch.known for patch in head.patches) and len(set(known)) == len(known)
    out = builder.call(
        patched_linear,
        operand(term.x, frame.tokens, term.depth),
        operand(head.weight, frame.features, term.depth),
        term.bias and operand(term.bias.vector, frame.features),
        *(parts[0] if len(parts) == 1 else builder.call(torch.cat, parts) for parts in (rows, indices)),
        distinct,
    )
    node = builder.rearrange(labels, out, (frame.tokens, frame.features), head.axes)
    how = JAX if device.type == "xla" else DECOMPOSED
    return [Emitted(node, "patched_linear", how, "a head with replaced rows, and no copy of its table")]
