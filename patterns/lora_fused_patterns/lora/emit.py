"""Building the fused ops for matched sites."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lora_fused_kernels.library import DECOMPOSED, GROUPED, implementation_on
from lora_fused_kernels.lora import projection
from lora_fused_kernels.lora.gather_matmul import gather_matmul
from lora_fused_kernels.lora.problem import Projection

from ..rewrite.builder import Builder
from ..rewrite.graphs import IMPLEMENTATION
from ..rewrite.rule import Emitted
from ..torch_internals import example
from ..view.factors import Axis, Factor
from .groups import AdapterGroup, group_adapters
from .sums import AdaptedSum
from .terms import Term


class _Operands:
    """One site's factors as the ops' arguments."""

    def __init__(self, builder: Builder, site: AdaptedSum) -> None:
        self.builder, self.site, self.frame = builder, site, site.frame
        self.device = site.frame.root.device

    def arrange(self, factor: Factor, *axes: Axis) -> fx.Node:
        return self.builder.arrange(self.frame.labels, factor, axes, self.device)

    def x(self, term: Term, dtype: torch.dtype) -> fx.Node:
        return self.builder.cast(self.arrange(term.x, self.frame.tokens, term.depth), dtype)

    def addend(self) -> fx.Node | None:
        if self.site.base or not self.site.addend:
            return None
        return self.arrange(self.site.addend, self.frame.tokens, self.frame.features)

    def matrix(self, term: Term, which: int, outputs: Axis, inputs: Axis) -> fx.Node:
        slots = [term.slots[which]] if term.selector else []
        return self.arrange(term.matrices[which], *slots, outputs, inputs)

    def weight(self, base: Term) -> fx.Node | None:
        if base.stored:
            return base.stored.weight.node
        return self.builder.cast(self.matrix(base, 0, self.frame.features, base.depth), base.dtype)

    def bias(self, term: Term, dtype: torch.dtype) -> fx.Node | None:
        """The op multiplies it by the term's whole scale, and by none of its gates."""
        bias, builder = term.bias, self.builder
        if bias is None:
            return None
        vector = self.arrange(bias.vector, self.frame.features)
        if bias.scale != term.scale:
            vector = builder.call(operator.mul, vector, bias.scale / term.scale)
        for gate in bias.gates:
            vector = builder.call(operator.mul, vector, self._gate_factor(gate, dtype, ()))
        return builder.cast(vector, dtype)

    def gate(self, term: Term, rows: Axis) -> fx.Node | None:
        if not term.gates:
            return None
        labels, builder = self.frame.labels, self.builder
        dtype = torch.float64 if term.dtype == torch.float64 else torch.float32
        carried = labels.set_of(*(axis for gate in term.gates for axis in gate.axes))
        wanted = [rows, term.rank]
        if carried & labels.set_of(term.slots[0]):
            wanted.insert(0, term.slots[0])
        axes = [axis if carried & labels.set_of(axis) else () for axis in wanted]
        factors = []
        for gate in term.gates:
            factor = self._gate_factor(gate, dtype, *axes)
            factors.append(builder.call(operator.sub, 1, factor) if gate in term.negated_gates else factor)
        product = functools.reduce(functools.partial(builder.call, operator.mul), factors)
        return builder.rearrange(labels, product, axes, wanted)

    def _gate_factor(self, gate: Factor, dtype: torch.dtype, *axes: Axis) -> fx.Node:
        builder, value = self.builder, gate.value
        if value.is_tensor and value.device == self.device:
            return builder.cast(self.arrange(gate, *axes), dtype)
        # A number that lives on the host joins the device as a kernel argument, with no copy.
        one = builder.call(torch.ones, [1] * len(axes), dtype=dtype, device=self.device)
        number = builder.call(operator.mul, one, value.node)
        return builder.rearrange(self.frame.labels, number, [()] * len(axes), axes)

    def result(self, out: fx.Node) -> fx.Node:
        frame, builder, tokens = self.frame, self.builder, self.frame.tokens
        if frame.choices:
            kept = tuple(label for label in tokens if label not in frame.choices)
            axes = kept, frame.choices, frame.features
            apart = builder.rearrange(frame.labels, out, (tokens, frame.features), axes)
            out, tokens = builder.call("sum", apart, 1), kept
        out = builder.cast(out, frame.root.dtype)
        return builder.rearrange(frame.labels, out, (tokens, frame.features), self.site.axes)


def emit_gather_matmul(site: AdaptedSum, builder: Builder) -> list[Emitted]:
    (group,), (term,), frame = group_adapters(site), site.terms, site.frame
    operands = _Operands(builder, site)
    bank = operands.matrix(term, 0, frame.features, term.depth)
    width = builder.size(frame.labels.size(frame.features))
    out = builder.call(
        gather_matmul,
        operands.x(term, group.x_dtype),
        bank,
        *group.emit_routing(builder),
        operands.addend(),
        term.scale,
        0,
        width,
        term.dtype,
        frame.dtype,
    )
    if weights := operands.gate(term, frame.tokens):  # of each token's choices, which are yet to be summed
        out = builder.call(operator.mul, out, builder.cast(weights, frame.dtype))
    dtypes = term.dtype, example(bank).dtype, frame.dtype
    implementation = implementation_on(operands.device, GROUPED, *dtypes)
    return [Emitted(operands.result(out), "gather_matmul", implementation, "a lone shrink or expand")]


def emit_projection(sites: Sequence[AdaptedSum], mean_work: int, builder: Builder) -> list[Emitted]:
    """Siblings' first groups are one call. Each further group adds to its own site's result."""
    operands = [_Operands(builder, site) for site in sites]
    groups = [group_adapters(site) for site in sites]
    firsts, mean_work = [first for first, *_ in groups], mean_work if builder.pays_for_launches else 0
    outs, implementation = _project(operands, firsts, _start(operands), mean_work)
    results = []
    for each, out, (_, *further) in zip(operands, outs, groups, strict=True):
        for group in further:
            (out,), _ = _project([each], [group], _added_to([out], 1, each.frame.dtype))
        results.append(Emitted(each.result(out), "project", implementation, _describe(each.site, len(sites))))
    return results


def _added_to(addends: list[fx.Node], siblings: int, dtype: torch.dtype) -> dict[str, Any]:
    return {"addends": addends, "biases": [None] * siblings, "out_dtype": dtype}


def _start(operands: Sequence[_Operands]) -> dict[str, Any]:
    """The projection's fields for what the siblings' adapters are added to."""
    bases = [(each, each.site.base) for each in operands if each.site.base]
    if not bases:
        addends = [addend for each in operands if (addend := each.addend())]
        return _added_to(addends, len(operands), operands[0].frame.dtype)
    fields: dict[str, Any] = {
        "weights": [each.weight(base) for each, base in bases],
        "biases": [each.bias(base, base.dtype) for each, base in bases],
        "out_dtype": bases[0][1].dtype,
    }
    if stored := [base.stored for _, base in bases if base.stored]:
        fields["run_ends"] = stored[0].run_ends and stored[0].run_ends.node
        fields["codes"], fields["block_size"] = stored[0].codes, stored[0].block_size
        fields["block_scales"] = [value.node for each in stored for value in each.block_scales]
    return fields


def _project(
    operands: Sequence[_Operands], groups: Sequence[AdapterGroup], start: dict[str, Any], mean_work: int = 0
) -> tuple[list[fx.Node], str]:
    builder, lead, first = operands[0].builder, groups[0], groups[0].terms[0]
    entries = [(o, group, term) for o, group in zip(operands, groups, strict=True) for term in group.terms]
    p = Projection.of(
        x=operands[0].x(first, start["out_dtype"] if "weights" in start else lead.x_dtype),
        **start,
        **(_tables if first.table else _matrices)([(o, term) for o, _, term in entries]),
        scales=[float(term.scale) for _, _, term in entries],
        gates=[o.gate(term, group.gate_rows()) for o, group, term in entries],
        b_biases=[o.bias(term, term.dtype) for o, _, term in entries],
        dropouts=[float(term.dropout) for _, _, term in entries],
        strengths=lead.emit_strengths(builder),
        adapter_dtype=first.dtype,
    )
    slots: Any
    order: Any
    if first.rows is not None and operands[0].device.type == "cpu":
        slots, order, *sorted_rows = lead.emit_known_groups(builder)
        p, implementation = p._replace(slots=slots, order=order), DECOMPOSED
        outs = builder.call(projection.project_known_groups, *p, *sorted_rows)
    else:
        slots, order = lead.emit_routing(builder, is_in_order=p.run_ends is not None)
        p = p._replace(slots=slots, order=order)
        needs_grad = any(group.frame.root.example.requires_grad for group in groups)
        implementation = projection.implementation(fx.node.map_arg(p, example), needs_grad, mean_work)
        outs = builder.call(projection.project, *p, mean_work=mean_work)
    outs.meta[IMPLEMENTATION] = implementation
    return [builder.call(operator.getitem, outs, i) for i in range(len(groups))], implementation


def _matrices(entries: Sequence[tuple[_Operands, Term]]) -> dict[str, Any]:
    return {
        "a": [o.matrix(term, 0, term.rank, term.depth) for o, term in entries],
        "b": [o.matrix(term, 1, o.frame.features, term.rank) for o, term in entries],
    }


def _tables(entries: Sequence[tuple[_Operands, Term]]) -> dict[str, Any]:
    """The projection's fields that describe its tables."""
    table = entries[0][1].table
    assert table is not None
    widths = [o.builder.size(o.frame.labels.size(o.frame.features)) for o, _ in entries]
    return {
        "tables": [term.matrices[0].value.node for _, term in entries],
        "table_sizes": [table.rank, *widths],
        "table_wide": table.wide,
        "table_narrow": table.narrow,
    }


def _kind_of(base: Term) -> str:
    return "base" if not base.stored else "4-bit base" if base.stored.codes else "experts' weights"


def _describe(site: AdaptedSum, siblings: int) -> str:
    count = len(site.terms)
    parts = ["a bank of adapters" if site.terms[0].selector else f"{count} adapter{'s' * (count > 1)}"]
    parts += (
        [f"with the {_kind_of(site.base)}"] if site.base else [f"alone: {site.note}"] if site.note else []
    )
    parts += ["summed over each token's choices"] * bool(site.frame.choices)
    parts += ["with dropout"] * any(term.dropout for term in site.terms)
    parts += [f"one of {siblings} siblings"] * (siblings > 1)
    return ", ".join(parts)
