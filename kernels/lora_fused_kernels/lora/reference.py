"""The ops in plain PyTorch: what they mean, and the decomposition that a compiler gets."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import table
from .problem import Projection


def for_each_token(by_row: Tensor, tokens: int) -> Tensor:
    """Repeat each row's entry for the row's tokens."""
    rows, *rest = by_row.shape
    return by_row.unsqueeze(1).expand(rows, tokens // torch.sym_max(rows, 1), *rest).reshape(tokens, *rest)


def gate_for_each_token(gate: Tensor, slots: Tensor | None, tokens: int) -> Tensor:
    if gate.dim() == 2:
        return for_each_token(gate, tokens)
    assert slots is not None
    rows = for_each_token(torch.arange(gate.shape[1], device=gate.device), tokens)
    slots = for_each_token(slots, tokens)
    return torch.where(slots[:, None] >= 0, gate[slots, rows], 0)


def apply_gate(low: Tensor, gate: Tensor) -> Tensor:
    """A zero in the gate also shuts out a NaN, as `where` would, and still gets its gradient."""
    return (torch.where((gate == 0) & ~low.isfinite(), 0, low) * gate).to(low.dtype)


def _start(p: Projection, sibling: int) -> list[Tensor]:
    if not p.weights:
        return [*p.addends[sibling:][:1]]
    weight, stored = p.weights[sibling], p.four_bits
    if stored.codes:
        weight = stored.unpacked(weight, stored.scales_of(sibling, p.siblings), p.x.shape[1], p.x.dtype)
    return [F.linear(p.x, weight, p.biases[sibling])]


def _total(p: Projection, terms: list[Tensor]) -> Tensor:
    # With a third axis Inductor makes no addmm of it, and fuses the sum into whatever reads it.
    first, *others = (term[None] for term in terms)
    return sum(others, first).squeeze(0).to(p.out_dtype).contiguous()


def add_to_bases(p: Projection, deltas: Sequence[Tensor]) -> list[Tensor]:
    return [_total(p, [*_start(p, sibling), delta]) for sibling, delta in enumerate(deltas)]


def add_b_biases(p: Projection, outs: Sequence[Tensor]) -> list[Tensor]:
    """To a projection that left them out. Inductor fuses this into whatever reads the outputs."""
    dtype, results = torch.promote_types(p.adapter_dtype, torch.float32), []
    for sibling, out in enumerate(outs):
        terms = []
        for slot, entry in enumerate(p.entries(sibling)):
            if (b_bias := p.b_biases[entry]) is None:
                continue
            term = b_bias.to(p.adapter_dtype).to(dtype) * p.scales[entry]
            if p.slots is not None:
                mine = p.slots >= 0 if p.banked else p.slots == slot
                term = torch.where(for_each_token(mine, p.x.shape[0])[:, None], term, 0)
            terms.append(term)
        results.append(_total(p, [out, *terms]) if terms else out)
    return results


def project(p: Projection, gather_matmul: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Differentiable. `gather_matmul(x, bank)` applies a bank by `p.slots`."""
    tokens, dtype = p.x.shape[0], p.adapter_dtype
    x = p.x.to(dtype)
    slots = None if p.slots is None else for_each_token(p.slots, tokens)[:, None]

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        return gather_matmul(rows, weight) if p.banked else F.linear(rows, weight.to(dtype))

    outs = []
    for sibling in range(p.siblings):
        terms = _start(p, sibling)
        for slot, entry in enumerate(p.entries(sibling)):
            # Selecting on both sides keeps a NaN to its own rows in the backward pass too.
            mine = None if slots is None or p.banked else slots == slot
            own = x if mine is None else torch.where(mine, x, 0)
            low = multiply(F.dropout(own, p.dropouts[entry]) if any(p.dropouts) else own, p.a[entry])
            if (gate := p.gates[entry]) is not None:
                low = apply_gate(low, gate_for_each_token(gate, p.slots, tokens))
            delta = multiply(low, p.b[entry])
            if (b_bias := p.b_biases[entry]) is not None:
                delta = delta + b_bias.to(dtype)
            delta = delta * p.scales[entry]
            terms.append(delta if mine is None else torch.where(mine, delta, 0))
        outs.append(_total(p, terms))
    return outs


def add_adapters(
    total: Tensor, x: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None, dtype: torch.dtype,
    *_: object,
) -> Tensor:  # fmt: skip
    """Row by row, as PEFT computes each. It reads the table on the host."""
    out = total.to(torch.promote_types(total.dtype, dtype), copy=True)
    stacks = slots if slots.dim() == 2 else slots[:, None]
    strengths = torch.ones_like(stacks) if weights is None else weights.reshape(stacks.shape)
    for row, stack in enumerate(stacks.tolist()):
        for slot, found, strength in zip(stack, table.read(rows, stack), strengths[row], strict=True):
            if found and slot >= 0 and strength:
                a, b, scale = found
                out[row] += F.linear(F.linear(x[row].to(dtype), a.to(dtype)), b.to(dtype)) * scale * strength
    return out.to(total.dtype)


def project_known_groups(p: Projection, positions: Tensor, group_rows: Sequence[int]) -> list[Tensor]:
    """Separate adapters whose numbers of rows are known when tracing, so that each gets its own matmuls.

    `p.order` lists the rows that use an adapter, by slot, and `positions` tells where each is in that list.
    """
    assert p.slots is not None
    rows, dtype = p.slots.shape[0], p.adapter_dtype

    def grouped(by_token: Tensor) -> tuple[Tensor, ...]:
        by_row = by_token.reshape(rows, -1, by_token.shape[1])
        return by_row[p.order].flatten(0, 1).split([count * by_row.shape[1] for count in group_rows])

    inputs, outs = grouped(p.x.to(dtype)), []
    for sibling, width in enumerate(p.widths):
        deltas = []
        for slot, entry in enumerate(p.entries(sibling)):
            low = F.linear(inputs[slot], p.a[entry].to(dtype))
            if (gate := p.gates[entry]) is not None:
                low = apply_gate(low, grouped(for_each_token(gate, p.x.shape[0]))[slot])
            b_bias = p.b_biases[entry]
            deltas.append(F.linear(low, p.b[entry].to(dtype), None if b_bias is None else b_bias.to(dtype)))
        scales = [p.scales[entry] for entry in p.entries(sibling)]
        scale: Tensor | float = scales[0]
        if len(set(scales)) > 1:
            wide = torch.promote_types(dtype, torch.float32)
            scale = p.x.new_tensor(scales, dtype=wide)[p.slots][:, None, None]
        delta = torch.cat(deltas).reshape(sum(group_rows), -1, width)[positions] * scale
        delta = torch.where(p.slots[:, None, None] >= 0, delta, 0)
        outs.append(_total(p, [*_start(p, sibling), delta.flatten(0, 1)]))
    return outs
