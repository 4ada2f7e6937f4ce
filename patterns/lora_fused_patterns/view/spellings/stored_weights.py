"""Readers for linear layers whose weight is no plain matrix."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lora_fused_kernels.lora.four_bits import CODES, NESTED_BLOCK

from ..canonical import Op, StoredLinear, Value
from ..wrapped import FOUR_BIT_MATMUL
from .registry import Call, all_ints, reads


@reads("lora_fused.grouped_linear")
def _grouped_linear(call: Call, x: Value, bank: Value, ends: Value) -> Op | None:
    return StoredLinear(x, bank, run_ends=ends)


def _is_dense(value: Value | None, count: int, dtype: torch.dtype | None = None) -> bool:
    if value is None or not all_ints(value.shape) or dtype not in (None, value.dtype):
        return False
    return (
        math.prod(value.shape) == count and value.example.is_contiguous() and not value.example.requires_grad
    )


@reads(FOUR_BIT_MATMUL)
def _four_bit_matmul(
    call: Call, A: Value, B: Value, shapeB: Sequence[Any], absmax: Value, blocksize: Any, quant_type: str,
    bias: Value | None = None, absmax_8bit: Value | None = None, absmax_code: Value | None = None,
    absmax_offset: Value | None = None,
) -> Op | None:  # fmt: skip
    """The kernels trust these sizes."""
    if quant_type not in CODES or not all_ints([*shapeB, blocksize]):
        return None
    size = math.prod(shapeB)
    blocks = -(-size // blocksize)
    scales: list[tuple[Any, int, torch.dtype]] = [(absmax, blocks, torch.float32)]
    if absmax_8bit is not None:
        scales = [
            (absmax, -(-blocks // NESTED_BLOCK), torch.float32),
            (absmax_8bit, blocks, torch.uint8),
            (absmax_code, 256, torch.float32),
            (absmax_offset, 1, torch.float32),
        ]
    if not _is_dense(B, -(-size // (2 * B.dtype.itemsize))) or not all(_is_dense(*each) for each in scales):
        return None
    return StoredLinear(A, B, bias, None, quant_type, blocksize, tuple(value for value, *_ in scales))
