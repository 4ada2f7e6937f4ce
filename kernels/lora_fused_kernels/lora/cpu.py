"""The routed ops as grouped matmuls: rows are sorted by adapter, and each adapter in use gets one matmul.

The grouping is read on the host, so on a GPU these serve only what Triton cannot take.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .problem import Projection
from .reference import apply_gate, for_each_token


class Groups:
    """The tokens that use an adapter, in order of their slots."""

    def __init__(self, slots: Tensor, tokens: int) -> None:
        ordered, self.tokens = for_each_token(slots, tokens).sort(stable=True)
        used, sizes = ordered.unique_consecutive(return_counts=True)
        self.slots: list[int] = used.tolist()
        self.sizes: list[int] = sizes.tolist()
        if self.slots and self.slots[0] < 0:
            del self.slots[0]
            self.tokens = self.tokens[self.sizes.pop(0) :]

    def split(self, by_token: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return by_token.index_select(0, self.tokens).to(dtype).split_with_sizes(self.sizes)

    def add_into(self, out: Tensor, parts: list[Tensor]) -> None:
        if not parts:
            return
        total = torch.cat(parts)
        if total.dtype == out.dtype:
            out.index_add_(0, self.tokens, total)
        else:  # sum first and round once
            out.index_copy_(0, self.tokens, (out.index_select(0, self.tokens) + total).to(out.dtype))


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a no-op `to` costs a dispatch


def gather_matmul(
    x: Tensor, bank: Tensor, slots: Tensor, out: Tensor, scale: float, dtype: torch.dtype
) -> None:
    """Add the scaled product into `out`."""
    groups = Groups(slots, x.shape[0])
    pairs = zip(groups.slots, groups.split(x, dtype), strict=True)
    groups.add_into(out, [F.linear(rows, _cast(bank[slot], dtype)) * scale for slot, rows in pairs])


def bank_gradient(grad: Tensor, x: Tensor, slots: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    groups = Groups(slots, x.shape[0])
    wide = torch.promote_types(dtype, torch.float32)
    out = x.new_zeros((count, grad.shape[1], x.shape[1]), dtype=dtype)
    for slot, grad_rows, rows in zip(
        groups.slots, groups.split(grad, wide), groups.split(x, wide), strict=True
    ):
        out[slot] = grad_rows.T @ rows
    return out


def project(p: Projection) -> list[Tensor]:
    assert p.slots is not None, "without routing, the decomposition is the CPU form"
    tokens, dtype, banked = p.x.shape[0], p.adapter_dtype, p.banked
    groups = Groups(p.slots, tokens)
    inputs = groups.split(p.x, dtype)
    outs = []
    for sibling, width in enumerate(p.widths):
        if p.weights:
            out = F.linear(p.x, p.weights[sibling], p.biases[sibling])
        elif p.addends:
            out = p.addends[sibling].clone(memory_format=torch.contiguous_format)
            out = out.to(torch.promote_types(out.dtype, p.out_dtype))
        else:
            out = p.x.new_zeros((tokens, width), dtype=p.out_dtype)
        first = p.entries(sibling).start
        unread = p.x.new_empty((), dtype=dtype)
        deltas = []
        for group, (slot, rows) in enumerate(zip(groups.slots, inputs, strict=True)):
            entry = first if banked else first + slot
            a, b = (p.a[entry][slot], p.b[entry][slot]) if banked else (p.a[entry], p.b[entry])
            low = F.linear(rows, _cast(a, dtype))
            if (gate := p.gates[entry]) is not None:
                gate_rows = groups.tokens.split_with_sizes(groups.sizes)[group] // (tokens // gate.shape[0])
                low = apply_gate(low, gate[gate_rows])
            scale, b_bias = p.scales[entry], p.b_biases[entry]
            start, start_scale = (unread, 0) if b_bias is None else (_cast(b_bias, dtype), scale)
            deltas.append(torch.addmm(start, low, _cast(b, dtype).t(), beta=start_scale, alpha=scale))
        groups.add_into(out, deltas)
        outs.append(_cast(out, p.out_dtype))
    return outs
