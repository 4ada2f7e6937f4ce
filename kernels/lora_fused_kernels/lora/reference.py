"""The ops in plain PyTorch: what they mean, and the decomposition that a compiler gets."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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


def project(p: Projection, gather_matmul: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """Differentiable. `gather_matmul(x, bank)` applies a bank by `p.slots`."""
    tokens, dtype = p.x.shape[0], p.adapter_dtype
    x = p.x.to(dtype)
    slots = None if p.slots is None else for_each_token(p.slots, tokens)[:, None]

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        return gather_matmul(rows, weight) if p.banked else F.linear(rows, weight.to(dtype))

    outs = []
    for sibling in range(p.siblings):
        terms = [F.linear(p.x, p.weights[sibling], p.biases[sibling])] if p.weights else []
        terms += p.addends[sibling : sibling + 1]
        for slot, entry in enumerate(p.entries(sibling)):
            # Selecting on both sides keeps a NaN to its own rows in the backward pass too.
            mine = None if slots is None or p.banked else slots == slot
            low = multiply(x if mine is None else torch.where(mine, x, 0), p.a[entry])
            if (gate := p.gates[entry]) is not None:
                low = apply_gate(low, gate_for_each_token(gate, p.slots, tokens))
            delta = multiply(low, p.b[entry])
            if (b_bias := p.b_biases[entry]) is not None:
                delta = delta + b_bias.to(dtype)
            delta = delta * p.scales[entry]
            terms.append(delta if mine is None else torch.where(mine, delta, 0))
        outs.append(sum(terms[1:], terms[0]).to(p.out_dtype).contiguous())
    return outs
