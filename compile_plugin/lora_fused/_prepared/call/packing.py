"""Rows that hold several sequences, end to end."""

from collections.abc import Mapping

import torch
from torch import Tensor


def wrong_length(count: int, rows: int | None, other: str = "") -> ValueError:
    return ValueError(f"adapter_names: expected its length to be the batch size ({rows}){other}, got {count}")


class Packing:
    """Which of `count` sequences each token belongs to.

    That is found where the inputs lie. Waiting for it would leave a GPU idle until the model's first launch.
    """

    def __init__(self, count: int, rows: int, length: int | None, kwargs: Mapping[str, object]) -> None:
        found = _sequence_of_each_token(rows, length, kwargs)
        if found is None or not count:
            raise wrong_length(count, rows)
        self.owners = found.clamp(0, count - 1)  # [rows, tokens]
        self._count, self._last = count, found[-1, -1].to("cpu", non_blocking=found.is_cuda)
        self._arrival = torch.cuda.current_stream(found.device).record_event() if found.is_cuda else None

    def check(self, waits: bool) -> None:
        """That there are as many sequences. Unless it `waits`, it does nothing until that is known."""
        if self._arrival is not None:
            if not waits and not self._arrival.query():
                return
            self._arrival.synchronize()
        (rows, length), sequences = self.owners.shape, int(self._last) + 1
        if not sequences:
            raise ValueError(
                f"adapter_names: expected cu_seq_lens_q to rise from 0 to the {rows * length} tokens"
            )
        if sequences != self._count:
            other = f" or the number of packed sequences ({sequences})" * (sequences != rows)
            raise wrong_length(self._count, rows, other)


def _sequence_of_each_token(rows: int, length: int | None, kwargs: Mapping[str, object]) -> Tensor | None:
    """In reading order, or all -1 if the lengths do not add up. None if nothing says where they start."""
    ends, positions = kwargs.get("cu_seq_lens_q"), kwargs.get("position_ids")
    if isinstance(ends, Tensor) and ends.dim() == 1 and len(ends) > 1 and length:
        tokens = torch.arange(rows * length, device=ends.device).view(rows, length)
        add_up = (ends[0] == 0) & (ends.diff() >= 0).all() & (ends[-1] == rows * length)
        return torch.where(add_up, torch.bucketize(tokens, ends[1:].long(), right=True), -1)
    if not isinstance(positions, Tensor) or positions.numel() == 0:
        return None
    if positions.dim() == 3 and len(positions) == 4:  # the text's positions, then those of multimodal RoPE
        positions = positions[0]
    if positions.dim() != 2:
        return None
    positions = positions.expand(rows, -1)
    starts = positions.diff(prepend=positions[:, :1]) != 1
    return starts.flatten().cumsum(0).view(rows, -1) - 1


def kept_for_logits(owners: Tensor, kept: object) -> Tensor | None:
    """What transformers' `logits_to_keep` leaves of them. None if that is all."""
    if isinstance(kept, Tensor):
        return owners[:, kept.to(owners.device)]
    return owners[:, -kept:] if isinstance(kept, int) and kept else None
