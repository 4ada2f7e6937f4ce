"""Weights in bitsandbytes' 4-bit storage: two to a byte, the earlier in the high bits, scaled by blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FP4_SIZES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# What each of the 16 values stands for, as a share of its block's scale.
CODES = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ),
    "fp4": (*_FP4_SIZES, *(-size for size in _FP4_SIZES)),
}  # fmt: skip
LEAST_BLOCK = 32  # the kernels need rows and blocks that are multiples of it
NESTED_BLOCK = 256


class FourBits(NamedTuple):
    """How some siblings' weights are stored. With no `codes` they are plain matrices.

    `block_scales` has the same number of tensors for each sibling in turn. One is a float32 scale for each
    block. Four are nested scales: a factor for each `NESTED_BLOCK` blocks, a byte for each block, the 256
    numbers that those bytes stand for, and an offset.
    """

    codes: str = ""
    block_size: int = 0
    block_scales: Sequence[Tensor] = ()

    def scales_of(self, sibling: int, siblings: int) -> Sequence[Tensor]:
        each = len(self.block_scales) // siblings
        return self.block_scales[sibling * each : (sibling + 1) * each]

    def unpacked(self, weight: Tensor, scales: Sequence[Tensor], depth: int, dtype: torch.dtype) -> Tensor:
        """[out, depth], in plain PyTorch."""
        scale, *nested = scales
        if nested:
            indices, numbers, offset = nested
            scale = numbers[indices.int()] * scale.repeat_interleave(NESTED_BLOCK)[: len(indices)] + offset
        pairs = weight.flatten().view(torch.uint8).int()
        values = scale.new_tensor(CODES[self.codes])[torch.stack([pairs >> 4, pairs & 15], 1).flatten()]
        return (values * scale.repeat_interleave(self.block_size)[: len(values)]).view(-1, depth).to(dtype)
