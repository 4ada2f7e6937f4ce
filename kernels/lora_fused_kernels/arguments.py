"""Checks of the public ops' arguments. Each error starts with the argument's name."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_tensor(name: str, value: Tensor, dtypes: Sequence[torch.dtype], beside: tuple[str, Tensor]) -> None:
    """`beside` is the op's first tensor, with its name. All others share its device."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected one of the dtypes {tuple(dtypes)}, got {value.dtype}")
    if value.device != beside[1].device:
        raise ValueError(
            f"{name}: expected the device of {beside[0]}, {beside[1].device}, got {value.device}"
        )


def check_shape(name: str, value: Tensor, shape: Sequence[int | str]) -> None:
    """A string names an axis that may have any size."""
    sizes = zip(shape, value.shape, strict=False)
    if value.dim() != len(shape) or any(not isinstance(want, str) and want != got for want, got in sizes):
        raise ValueError(
            f"{name}: expected the shape [{', '.join(map(str, shape))}], got {list(value.shape)}"
        )


def check_int(name: str, value: int, lowest: int | None = 0) -> None:
    if not isinstance(value, (int, torch.SymInt)):  # torch 2.9 cannot trace a union here
        raise TypeError(f"{name}: expected an int, got {type(value).__name__}")
    if lowest is not None and value < lowest:
        raise ValueError(f"{name}: expected {lowest} or more, got {value}")
