"""The merge ops as users call them, with FlashInfer's signatures: argument checks around `merge`."""

import math

import torch
from torch import Tensor

from ..arguments import check_shape, check_tensor
from ..library import FLOAT_DTYPES, INDEX_DTYPES
from .merge import merge_alone, merge_in_place, overwrite, wants_grad
from .problem import Merge


def merge_state(
    v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor, *, base: float = 2
) -> tuple[Tensor, Tensor]:
    """Merge two states. v is [tokens, heads, width], and s its log-sum-exp to `base`, [tokens, heads].

    Returns v in `v_a`'s dtype and s in float32. A state with s = -inf is empty, and so is one with +inf, as
    flash-attention marks a row with no keys. Two of them give (0, -inf).
    """
    _check_pair(("v_a", "s_a", "v_b", "s_b"), v_a, s_a, v_b, s_b)
    return _merged(Merge([v_a, v_b], [s_a, s_b], _rate(base), v_a.dtype))


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None, *, base: float = 2
) -> None:
    """As `merge_state`, into `v` and `s`. A token whose `mask` is false is left untouched."""
    _check_pair(("v", "s", "v_other", "s_other"), v, s, v_other, s_other)
    if mask is not None:
        check_tensor("mask", mask, (torch.bool, torch.uint8, *INDEX_DTYPES), ("v", v))
        check_shape("mask", mask, v.shape[:1])
        mask = mask.bool()
    for name, tensor in (("v", v), ("s", s)):
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{name}: it is expanded, so several of its elements are one; clone it first")
    m = Merge([v, v_other], [s, s_other], _rate(base), v.dtype, drops_infinite=True)
    if wants_grad(m):
        raise RuntimeError("merge_state_in_place has no gradient; use merge_state, or torch.no_grad()")
    if v.device.type == "xla":  # its tensors are values, which no op of ours can write to
        overwrite(m, mask)
    else:
        merge_in_place(v, s, v_other, s_other, mask, m.rate)


def merge_states(v: Tensor, s: Tensor, *, base: float = 2) -> tuple[Tensor, Tensor]:
    """Merge stacked states: v is [tokens, states, heads, width] and s is [tokens, states, heads]."""
    _check_state(("v", "s"), v, s, ("tokens", "states", "heads", "width"), ("v", v))
    return _merged(Merge([v.transpose(0, 1)], [s.transpose(0, 1)], _rate(base), v.dtype))


def variable_length_merge_states(
    v: Tensor, s: Tensor, indptr: Tensor, *, base: float = 2
) -> tuple[Tensor, Tensor]:
    """Row t merges the states `indptr[t]:indptr[t + 1]` of v, [states, heads, width], and of s."""
    _check_state(("v", "s"), v, s, ("states", "heads", "width"), ("v", v))
    check_tensor("indptr", indptr, INDEX_DTYPES, ("v", v))
    if indptr.dim() != 1 or indptr.shape[0] == 0:
        raise ValueError(f"indptr: expected the shape [tokens + 1], got {list(indptr.shape)}")
    return _merged(Merge([v], [s], _rate(base), v.dtype, indptr, None, indptr.shape[0] - 1))


def _merged(m: Merge) -> tuple[Tensor, Tensor]:
    v, s = merge_alone(*m._replace(drops_infinite=True))
    return v, s


def _rate(base: float) -> float:
    if not isinstance(base, (int, float)):
        raise TypeError(f"base: expected a number such as 2 or math.e, got {base!r}")
    if not 1 < base < math.inf:
        raise ValueError(f"base: expected a finite number above 1, got {base}")
    return math.log(base)


def _check_state(
    names: tuple[str, ...], v: Tensor, s: Tensor, shape: tuple[int | str, ...], first: tuple[str, Tensor]
) -> None:
    check_tensor(names[0], v, FLOAT_DTYPES, first)
    check_tensor(names[1], s, FLOAT_DTYPES, first)
    check_shape(names[0], v, shape)
    check_shape(names[1], s, v.shape[:-1])


def _check_pair(names: tuple[str, ...], v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor) -> None:
    _check_state(names[:2], v, s, ("tokens", "heads", "width"), (names[0], v))
    _check_state(names[2:], v_other, s_other, tuple(v.shape), (names[0], v))
