"""A merge in plain PyTorch: what it means, the CPU's form, and the decomposition that a compiler gets."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..embedding.gradient import sum_rows
from ..library import define_opaque
from ..routing import ERROR, route
from .problem import Merge


def _owners_of(indptr: Tensor, total: int) -> Tensor:
    """Each state's segment, or -1 outside them all."""
    bounds = indptr.long().contiguous()
    if bounds[0] < 0 or bounds[-1] > total or (bounds.diff() < 0).any():
        raise ValueError(f"indptr: expected bounds that never fall, from 0 up to at most {total} states")
    owners = torch.searchsorted(bounds, torch.arange(total, device=bounds.device), right=True) - 1
    return owners.masked_fill(owners == len(bounds) - 1, -1).int()


owners_of = define_opaque(
    "owners_of(Tensor indptr, SymInt total) -> Tensor",
    _owners_of,
    lambda indptr, total: indptr.new_empty(total, dtype=torch.int32),
)


class _Separate:
    def largest(self, each: Sequence[Tensor]) -> Tensor:
        return functools.reduce(torch.maximum, each)

    def total(self, each: Sequence[Tensor]) -> Tensor:
        return functools.reduce(operator.add, each)

    def by_state(self, by_row: Tensor) -> Tensor:
        return by_row


class _Stacked(_Separate):
    def largest(self, each: Sequence[Tensor]) -> Tensor:
        return each[0].amax(0) if each[0].shape[0] else each[0].new_full(each[0].shape[1:], -math.inf)

    def total(self, each: Sequence[Tensor]) -> Tensor:
        return each[0].sum(0)


class _Ragged(_Separate):
    def __init__(self, m: Merge) -> None:
        self._count = m.segments
        if m.indptr is not None:
            self._keys = owners_of(m.indptr, m.maxima[0].shape[0])
        else:
            self._keys = route(m.owners, None, m.segments, ERROR, "owner")

    def largest(self, each: Sequence[Tensor]) -> Tensor:
        (s,) = each
        targets = (self._keys.long() + 1).view(-1, *[1] * (s.dim() - 1)).expand_as(s)
        return s.new_full((self._count + 1, *s.shape[1:]), -math.inf).scatter_reduce(0, targets, s, "amax")[
            1:
        ]

    def total(self, each: Sequence[Tensor]) -> Tensor:
        states, *rest = each[0].shape
        rows: Tensor = sum_rows(
            each[0].reshape(states, math.prod(rest)), self._keys, None, self._count, each[0].dtype
        )
        return rows.view(self._count, *rest)

    def by_state(self, by_row: Tensor) -> Tensor:
        return torch.cat([by_row, by_row.new_ones((1, *by_row.shape[1:]))])[self._keys]

    def without_strays(self, s: Tensor) -> Tensor:
        """States outside all segments are empty, so whatever they hold gets a gradient of zero."""
        return s.masked_fill((self._keys < 0).view(-1, *[1] * (s.dim() - 1)), -math.inf)


class _Weighed(NamedTuple):
    states: _Separate
    empty: list[Tensor]
    factors: list[Tensor]  # of the values
    s: Tensor


def _weigh(m: Merge) -> _Weighed:
    states = _Ragged(m) if m.is_ragged else _Stacked() if m.is_stacked else _Separate()
    maxima, largest = [s.to(m.wide) for s in m.maxima], torch.finfo(m.wide).max
    if m.drops_infinite:
        maxima = [s.masked_fill(s == math.inf, -math.inf) for s in maxima]
    if isinstance(states, _Ragged):
        maxima = [states.without_strays(maxima[0])]
    top = states.largest([s.detach() for s in maxima]) if m.shift is None else m.shift.to(m.wide)
    # Finite bounds keep inf - inf out: -inf then weighs nothing, and +inf everything.
    offset = states.by_state(top.clamp(-largest, largest))
    differences = (s.clamp(max=largest) - offset for s in maxima)
    weights = [each.exp() if m.rate == 1 else (each * (m.rate / math.log(2))).exp2() for each in differences]
    empty = [s == -math.inf for s in maxima]
    shares = [w * own.masked_fill(e, 0) for w, own, e in zip(weights, m.sums, empty, strict=False)] or weights
    total = states.total(shares)
    divisor = total.masked_fill(total == 0, 1)
    factors = shares if m.weighs else weights
    if m.normalises:
        factors = [factor / states.by_state(divisor) for factor in factors]
    s = total if m.shift is not None else (top + divisor.log() / m.rate).masked_fill(total == 0, -math.inf)
    return _Weighed(states, empty, factors, s)


def _values(m: Merge, weighed: _Weighed) -> list[Tensor]:
    return [v.masked_fill(empty[..., None], 0) for v, empty in zip(m.values, weighed.empty, strict=True)]


def merge(m: Merge) -> tuple[Tensor, Tensor]:
    """Differentiable, with no NaN in the gradient of an empty state."""
    weighed = _weigh(m)
    terms = [v * factor[..., None] for v, factor in zip(_values(m, weighed), weighed.factors, strict=True)]
    return weighed.states.total(terms).to(m.dtype).contiguous(), weighed.s.contiguous()


def merge_backward(m: Merge, grad_v: Tensor, grad_s: Tensor) -> list[Tensor]:
    """With p a state's share and d = grad_v . v: dv = p * grad_v, ds = p * (rate * (d - mean d) + grad_s)."""
    weighed = _weigh(m)
    states, shares = weighed.states, weighed.factors
    grad = states.by_state(grad_v.to(m.wide))
    dots = [(grad * v).sum(-1) for v in _values(m, weighed)]
    mean = states.total([p * d for p, d in zip(shares, dots, strict=True)])
    rest = states.by_state(grad_s - m.rate * mean)
    return [
        *(p[..., None] * grad for p in shares),
        *(p * (m.rate * d + rest) for p, d in zip(shares, dots, strict=True)),
    ]
