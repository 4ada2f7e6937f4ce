"""The ops in plain PyTorch: what they mean, and how they run without Triton."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..lora.cpu import Groups


def row_count(table: Tensor) -> int:
    return math.prod(table.shape[:-1])


def resolve(
    numbers: Tensor, slots: Tensor | None, replaced: Tensor | None, vocabulary: int, addressed: int
) -> Tensor:
    """The row that each token reads, counted through all tables; -1 if anything is out of range."""
    numbers = numbers.long()
    valid = numbers >= 0
    if slots is not None:
        valid &= (numbers < vocabulary) & (slots >= -1) & (slots < addressed // max(vocabulary, 1) - 1)
        numbers = numbers + (slots.long() + 1) * vocabulary
    valid &= numbers < addressed
    if replaced is not None and replaced.numel():
        ordered, order = replaced.long().sort(stable=True)
        valid &= (ordered[0] >= 0) & (ordered[-1] < addressed)
        last = torch.searchsorted(ordered, numbers.contiguous(), right=True) - 1
        numbers = torch.where(ordered[last] == numbers, addressed + order[last], numbers)
    return torch.where(valid, numbers, -1)


def read_rows(tables: Sequence[Tensor], found: Tensor, dtype: torch.dtype) -> Tensor:
    def read(table: Tensor, rows: Tensor) -> Tensor:
        if table.dim() == 2:
            return table.index_select(0, rows).to(dtype)
        return table[rows // table.shape[1], rows % table.shape[1]].to(dtype)

    starts = list(itertools.accumulate(map(row_count, tables), initial=0))
    owners = torch.bucketize(found, found.new_tensor(starts[1:]), right=True)
    used = owners.unique().tolist()
    if len(used) == 1:
        return read(tables[used[0]], found - starts[used[0]]).contiguous()
    out = tables[0].new_empty((len(found), tables[0].shape[-1]), dtype=dtype)
    for owner in used:
        tokens = (owners == owner).nonzero()[:, 0]
        out.index_copy_(0, tokens, read(tables[owner], found[tokens] - starts[owner]))
    return out


def sum_rows(grad: Tensor, keys: Tensor, divisors: Tensor | None, out: Tensor) -> None:
    """Only the rows in use are held in float32."""
    tokens = (keys >= 0).nonzero()[:, 0]
    used, numbers = keys[tokens].long().unique(return_inverse=True)
    rows = grad.index_select(0, tokens).to(torch.promote_types(grad.dtype, torch.float32))
    if divisors is not None:
        rows /= divisors[tokens, None]
    sums = rows.new_zeros((len(used), rows.shape[1]))
    # Each of the two keeps a fixed order only on its own device.
    sums = sums.index_add_(0, numbers, rows) if rows.is_cpu else sums.index_put_((numbers,), rows, True)
    out.zero_().index_copy_(0, used, sums.to(out.dtype))


def routed_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], slots: Tensor, out: Tensor
) -> None:
    groups = Groups(slots, x.shape[0])
    pieces = zip(groups.slots, groups.tokens.split(groups.sizes), groups.split(x, out.dtype), strict=True)
    for slot, tokens, rows in pieces:
        bias = biases[slot].to(out.dtype) if biases else None
        out.index_copy_(0, tokens, F.linear(rows, weights[slot].to(out.dtype), bias))
