"""`grouped_linear`: each run of tokens times its own weight, as the experts of a mixture are applied."""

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


# A prepared layer calls it. On a GPU the pass then joins it with its adapters.
grouped_linear = define_composite(
    "grouped_linear(Tensor x, Tensor bank, Tensor ends) -> Tensor", _grouped_linear
)
