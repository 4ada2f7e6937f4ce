"""`lookup`: each output row is read from one of several tables, once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..library import LIBRARY, define_opaque, uses_triton
from ..routing import IGNORE, route
from . import reference
from .gradient import sum_rows

# Tables are kernel arguments, and a launch takes 4 KB of those.
MAX_TABLES = 160
# The kernel compares each token with every replaced row. Past this many, sorting them first is quicker.
_MOST_TO_COMPARE = 2048


def _flattened(table: Tensor) -> Tensor:
    """Two axes if that needs no copy, else three."""
    if table.dim() > 3:
        table = table.flatten(0, -3)
    if table.dim() == 3 and (1 in table.shape[:2] or table.stride(0) == table.shape[1] * table.stride(1)):
        return table.flatten(0, 1)
    return table


def _lookup(
    tables: Sequence[Tensor],
    patches: int,
    numbers: Tensor,
    slots: Tensor | None,
    replaced: Tensor | None,
    divisors: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The rows `numbers` of the tables laid end to end, and the number that each was finally read from.

    A table is [..., width]. A number out of range is an error. With `slots`, all tables are cut into parts as
    long as the first, and a number counts from the part `slot + 1`.

    No number reaches the last `patches` tables. Their rows stand in for those listed in `replaced`; of two
    for one, the later does. Each output row's gradient is divided by its divisor, or dropped for a zero.
    """
    tables = [_flattened(table) for table in tables]
    counts = [reference.row_count(table) for table in tables]
    addressed = sum(counts[: len(counts) - patches])
    if uses_triton(numbers.device) and addressed and tables[0].shape[-1]:
        from .gpu import lookup as gpu

        if replaced is not None and len(replaced) > _MOST_TO_COMPARE:
            numbers = reference.resolve(numbers, slots, replaced, counts[0], addressed)
            slots, replaced, addressed = None, None, sum(counts)
        return gpu.lookup(tables, counts, addressed, numbers, slots, replaced, dtype)
    found = reference.resolve(numbers, slots, replaced, counts[0], addressed)
    if (found < 0).any():
        raise IndexError("lora_fused: a token, or the index of a table or of a replaced row, is out of range")
    return reference.read_rows(tables, found, dtype), found


def _fake_lookup(
    tables: Sequence[Tensor], patches: int, numbers: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    rows = numbers.new_empty((numbers.shape[0], tables[0].shape[-1]), dtype=args[-1])
    return rows, numbers.new_empty(
        numbers.shape, dtype=torch.int32 if numbers.device.type == "xla" else torch.int64
    )


lookup = define_opaque(
    "lookup(Tensor[] tables, int patches, Tensor numbers, Tensor? slots, Tensor? replaced, Tensor? divisors, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    _lookup,
    _fake_lookup,
    "embedding.xla:lookup",
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.tables = [(table.shape, reference.row_count(table), table.dtype) for table in inputs[0]]
    ctx.save_for_backward(output[1], inputs[5])


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Any, ...]:
    found, divisors = ctx.saved_tensors
    keep = None if divisors is None else divisors != 0
    grads: list[Tensor | None] = []
    start = 0
    for (shape, count, dtype), trains in zip(ctx.tables, ctx.needs_input_grad[0], strict=True):
        if trains:
            keys = route(found - start, keep, count, IGNORE)
        grads.append(sum_rows(grad, keys, divisors, count, dtype).view(shape) if trains else None)
        start = start + count
    return grads, *[None] * 6


torch.library.register_autograd(lookup, _backward, setup_context=_save, lib=LIBRARY)
