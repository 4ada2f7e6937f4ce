"""A mix as the tensors that the layers read."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._compat.dynamo import mark_symbolic
from .mix import Mix, is_weighted

_LEAST_SYMBOLIC = 2  # Dynamo never takes a size of 1 for a symbol
_FILTERS_AT_A_TIME = 8  # as tensor cores take channels


def slots_and_weights(
    rows: Mix, slot_of: Mapping[str, int], device: torch.device, for_any: int = 0
) -> tuple[Tensor, Tensor | None]:
    """With `for_any`, one graph serves all weights, and all stacks of up to so many adapters."""
    size = max(1, min(for_any, _LEAST_SYMBOLIC), *map(len, rows))

    def upload(by_row: Sequence[list[float]], padding: float, dtype: torch.dtype) -> Tensor:
        padded = [row + [padding] * (size - len(row)) for row in by_row]
        if size == 1:
            return _upload([only for (only,) in padded], dtype, device)
        return mark_symbolic(_upload(padded, dtype, device), 1) if for_any else _upload(padded, dtype, device)

    slots = upload([[slot_of.get(name, -1) for name, _ in row] for row in rows], -1, torch.int64)
    if not for_any and not is_weighted(rows):
        return slots, None
    return slots, upload([[weight for _, weight in row] for row in rows], 1, torch.float32)


def filters(rows: Mix, ranks: Mapping[str, int], device: torch.device) -> Tensor:
    """As `Rows.filters`, for adapters that have at most these ranks in any convolution."""
    used = [[(i, n) for i, (name, _) in enumerate(row) for n in range(ranks.get(name, 0))] for row in rows]
    size = max(1, *map(len, used))
    size += -size % _FILTERS_AT_A_TIME
    padded = [row + [(0, -1)] * (size - len(row)) for row in used]
    by_part = [[[pair[part] for pair in row] for row in padded] for part in range(2)]
    return mark_symbolic(_upload(by_part, torch.int64, device), 2)


def _upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the step before."""
    pinned = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return pinned.to(device, non_blocking=True)
