"""What the ops for many tokens share with their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """What multiplies a projection between x and B. Each list has an item for each matrix or bank."""

    scales: Sequence[float]
    gates: Sequence[Tensor | None]
    rates: Sequence[float] = ()
    seed: Tensor | None = None  # of the dropout masks

    def kept_scales(self) -> tuple[float, ...]:
        if self.seed is None:
            return tuple(self.scales)
        return tuple([scale / (1 - rate) for scale, rate in zip(self.scales, self.rates, strict=True)])


class Routing(NamedTuple):
    """Of one call, as the kernels take it. It is all None if every token uses the same adapters."""

    slots: Tensor | None = None
    places: Tensor | None = None  # and `ranges`: see `gpu/packing_kernels.py`
    ranges: Tensor | None = None
    order: Tensor | None = None  # of the rows by slot, in training
    bounds: Tensor | None = None  # of each slot's run in that order
    strengths: Tensor | None = None


class Dtypes(NamedTuple):
    adapters: torch.dtype
    out: torch.dtype

    @property
    def lows(self) -> torch.dtype:
        """Of the rank-sized products. A gate or a loss scale could take them out of float16's range."""
        return torch.float32 if self.adapters == torch.float16 else self.adapters


class Needs(NamedTuple):
    """Which gradients a backward pass makes."""

    x: bool
    a: bool
    b: bool
    gates: bool


class Gradients(NamedTuple):
    """None or empty where they are not needed."""

    x: Tensor | None
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    ungated: Tensor | None  # of the rank-sized products, before their scales and gates

    def flat(self) -> list[Tensor]:
        return [each for each in (self.x, *self.a, *self.b, self.ungated) if each is not None]
