"""Arithmetic on row numbers, ahead of a `lookup`. A compiler fuses all of it into one small kernel."""

import torch
from torch import Tensor

from ..library import define_composite


def _locate(index: Tensor, count: int, wraps: bool) -> tuple[Tensor, Tensor]:
    """An index counted from the front, and where it is out of range."""
    index = torch.where(index < 0, index + count, index) if wraps else index.clone()
    return index, (index < 0) | (index >= count)


def _fill_row_numbers(
    numbers: Tensor, mask: Tensor, start: int, count: int, uses_all: bool
) -> tuple[Tensor, Tensor]:
    """`count` numbers from `start` on go, in turn, where the mask is true; and whether `count` is wrong."""
    taken = mask.flatten().cumsum(0)
    wrong = taken > count
    if uses_all:
        # A count that data decides may turn out to be 1, and a single row goes everywhere.
        rows = torch.zeros_like(taken[-1]) + count
        taken, wrong = taken.minimum(rows), (taken[-1] != rows) & (rows != 1)
    return torch.where(mask, taken.view(mask.shape) + (start - 1), numbers), wrong


def _replace_row_numbers(numbers: Tensor, index: Tensor, start: int) -> Tensor:
    """The numbers from `start` on go to `index`. They are the highest, so the last entry for a row wins."""
    entries = torch.arange(index.shape[0], device=index.device) + start
    return numbers.long().scatter_reduce(0, index.long().clamp(0, numbers.shape[0] - 1), entries, "amax")


locate = define_composite("locate(Tensor index, SymInt count, bool wraps) -> (Tensor, Tensor)", _locate)
fill_row_numbers = define_composite(
    "fill_row_numbers(Tensor numbers, Tensor mask, SymInt start, SymInt count, bool uses_all) "
    "-> (Tensor, Tensor)",
    _fill_row_numbers,
)
replace_row_numbers = define_composite(
    "replace_row_numbers(Tensor numbers, Tensor index, SymInt start) -> Tensor", _replace_row_numbers
)
