"""How the experts of a mixture are applied: tokens are sorted into runs, and each run has its own weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define_composite, has_grouped_mm
from .gather_matmul import gather_matmul


def suits_grouped_mm(bank: Tensor) -> bool:
    is_dense = bank.is_contiguous() or bank.mT.is_contiguous()
    return bank.dtype == torch.bfloat16 and is_dense and not any(size % 8 for size in bank.shape[1:])


def by_grouped_mm(x: Tensor, bank: Tensor, ends: Tensor) -> Tensor:
    out: Tensor = F.grouped_mm(x.contiguous(), bank.mT, offs=ends)
    return out


def _grouped_linear(x: Tensor, bank: Tensor, ends: Tensor) -> Tensor:
    """`bank` is [runs, out, in]. `ends` is int32 and never falls, and its last is the number of tokens."""
    if has_grouped_mm(x.device) and suits_grouped_mm(bank):
        return by_grouped_mm(x, bank, ends)
    runs = (torch.arange(x.shape[0], device=x.device)[:, None] >= ends).sum(1).int()
    out: Tensor = gather_matmul(x, bank, runs, None, None, 1.0, 0, bank.shape[1], bank.dtype, bank.dtype)
    return out


class _Spread(torch.autograd.Function):
    """Each of these two is the other's gradient. That of a plain index would be zeros, and then atomics."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        return tokens[owners]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return collect_rows(grad, *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        wide = torch.promote_types(rows.dtype, torch.float32)
        # Spelled out, since Inductor's kernel for a sum over so short an axis is several times as slow.
        first, *others = (rows[each].to(wide) for each in places.unbind(1))
        return sum(others, first).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return spread_rows(grad, *ctx.saved_tensors), None, None


# A token has a row for each choice. `owners` has each row's token, and `places` each token's rows.
_ROWS = "Tensor owners, Tensor places"
spread_rows = define_composite(f"spread_rows(Tensor tokens, {_ROWS}) -> Tensor", _Spread.apply)
collect_rows = define_composite(f"collect_rows(Tensor rows, {_ROWS}) -> Tensor", _Collect.apply)

# A prepared layer calls it. On a GPU the pass then joins it with its adapters.
grouped_linear = define_composite(
    "grouped_linear(Tensor x, Tensor bank, Tensor ends) -> Tensor", _grouped_linear
)
