"""The arguments of a merge, which every implementation takes in the same form."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The kernel unrolls its loop over separate states, and its compile time grows with their square.
MAX_SEPARATE_STATES = 16
MAX_ROW_AXES = 3


class Merge(NamedTuple):
    """With w = exp(rate * (maxima - top)) and total = sum of w * sums, over the states of each row:

        v = sum of w * values / total        s = top + log(total) / rate

    Several `values` are one state each, [*rows, width]. A single one holds all states on its first axis. With
    `indptr` or `owners` those are dealt out to `segments`, which become the result's first axis.
    `maxima` and `sums` lack the width. Without `sums` they are 1; with `weighs` they multiply the values too.

    `top` is the largest of the maxima. If it is given as `shift`, s is the total itself, and v is divided by
    it only if `normalises`. A state whose maximum is -inf is empty, whatever else it holds. With
    `drops_infinite`, so is one with +inf, which otherwise outweighs all others.
    """

    values: Sequence[Tensor]
    maxima: Sequence[Tensor]
    rate: float
    dtype: torch.dtype
    indptr: Tensor | None = None
    owners: Tensor | None = None
    segments: int = 0
    sums: Sequence[Tensor] = ()
    weighs: bool = False
    shift: Tensor | None = None
    normalises: bool = True
    drops_infinite: bool = False

    @property
    def is_stacked(self) -> bool:
        return len(self.values) == 1

    @property
    def is_ragged(self) -> bool:
        return self.indptr is not None or self.owners is not None

    @property
    def rows(self) -> tuple[int, ...]:
        own = tuple(self.maxima[0].shape[int(self.is_stacked) :])
        return (self.segments, *own) if self.is_ragged else own

    @property
    def wide(self) -> torch.dtype:
        """What is computed in, and the dtype of s."""
        dtypes = (each.dtype for each in (*self.values, *self.maxima, *self.sums))
        return functools.reduce(torch.promote_types, dtypes, torch.promote_types(self.dtype, torch.float32))

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        first = self.values[0]
        return first.new_empty((*self.rows, first.shape[-1]), dtype=self.dtype), first.new_empty(
            self.rows, dtype=self.wide
        )
