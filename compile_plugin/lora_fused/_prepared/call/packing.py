"""Rows that hold several sequences, end to end."""

from collections.abc import Mapping

import torch
from torch import Tensor


def sequence_of_each_token(rows: int, kwargs: Mapping[str, object]) -> Tensor | None:
    """[rows, tokens] on the host, numbered in reading order. None if nothing says where sequences start."""
    ends, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if isinstance(ends, Tensor) and ends.dim() == 1 and (total := int(ends[-1])) and total % rows == 0:
        return torch.repeat_interleave(ends.cpu().diff().long()).view(rows, -1)
    if not isinstance(positions, Tensor) or positions.numel() == 0:
        return None
    if positions.dim() == 3 and len(positions) == 4:  # the text's positions, then those of multimodal RoPE
        positions = positions[0]
    if positions.dim() != 2:
        return None
    positions = positions.cpu().expand(rows, -1)
    starts = positions.diff(prepend=positions[:, :1]) != 1
    return starts.flatten().cumsum(0).view(rows, -1) - 1


def kept_for_logits(owners: Tensor, kept: object) -> Tensor | None:
    """What transformers' `logits_to_keep` leaves of them. None if that is all."""
    if isinstance(kept, Tensor):
        return owners[:, kept.cpu()]
    return owners[:, -kept:] if isinstance(kept, int) and kept else None
