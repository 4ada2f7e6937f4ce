"""An adapter's two convolutions, with filters of its own for each row of the batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define_opaque, without_autocast

_BY_AXES = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolve_rows(
    x: Tensor, a: Tensor, b: Tensor, gate: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:  # fmt: skip
    """`a` is [rows, rank, in, ...], `b` is [rows, out, rank, ...] and `gate` is [rows, rank].

    The batch falls into equal rows, which become the groups of a convolution. No `padding` means "same".
    """
    rows, convolve = a.shape[0], _BY_AXES[x.dim() - 2]
    side_by_side = x.unflatten(0, (rows, -1)).transpose(0, 1).flatten(1, 2)
    low = convolve(side_by_side, a.flatten(0, 1), None, stride, padding or "same", dilation, rows)
    if gate is not None:
        low = (low * gate.reshape(-1, *[1] * len(stride))).to(low.dtype)
    return convolve(low, b.flatten(0, 1), groups=rows).unflatten(1, (rows, -1)).transpose(0, 1).flatten(0, 1)


def _layout(x: Tensor) -> torch.memory_format:
    return (
        _CHANNELS_LAST.get(x.dim(), torch.contiguous_format) if x.stride(1) == 1 else torch.contiguous_format
    )


def _convolve_any_rank(x: Tensor, *args: Any) -> Tensor:
    with without_autocast(x.device):
        return convolve_rows(x, *args[:-1]).contiguous(memory_format=_layout(x))


def _new_output(x: Tensor, *args: Any) -> Tensor:
    return torch.empty(args[-1], dtype=x.dtype, device=x.device, memory_format=_layout(x))


# Inductor compiles a convolution of its own again for each number of channels. No gradient passes through.
convolve_any_rank = define_opaque(
    "convolve_any_rank(Tensor x, Tensor a, Tensor b, Tensor? gate, int[] stride, int[] padding, "
    "int[] dilation, SymInt[] out_shape) -> Tensor",
    _convolve_any_rank,
    _new_output,
)
