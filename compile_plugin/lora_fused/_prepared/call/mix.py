"""`adapter_names`, checked: which adapters each row uses, and with what weights."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._compat.peft import NO_ADAPTER
from .packing import Packing, wrong_length

Row = tuple[tuple[str, float], ...]
Mix = list[Row]

_SEQUENCE_INPUTS = ("input_ids", "inputs", "inputs_embeds", "decoder_input_ids", "hidden_states")
# These tell the batch size, since other inputs need not have a row for each sample (masks, positions).
_BATCH_INPUTS = (*_SEQUENCE_INPUTS, "input_features", "pixel_values", "sample")


def batch_size(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    for value in (*args[:1], *map(kwargs.get, _BATCH_INPUTS)):
        if isinstance(value, Tensor) and value.dim():
            return value.shape[0]
    return None


def has_a_ragged_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Such as image patches, of which there could by chance be as many as there are tokens."""
    rows, values = (1, batch_size(args, kwargs)), (*args, *{**kwargs, "position_ids": None}.values())
    return any(isinstance(value, Tensor) and value.dim() > 1 and len(value) not in rows for value in values)


def sequence_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The inputs that are [rows, tokens, ...]."""
    values = (*args[:1], *map(kwargs.get, _SEQUENCE_INPUTS))
    return tuple(value for value in values if isinstance(value, Tensor) and value.dim() > 1)


class Packed(NamedTuple):
    """A mix, and which of its items each token uses."""

    mix: Mix
    owners: Tensor  # [rows, tokens], on the host


def read_call(
    adapter_names: object, args: Sequence[Any], kwargs: Mapping[str, Any], may_pack: bool
) -> tuple[Mix | None, Packed | Packing | None]:
    """Its mix, and if that must have an item for each packed sequence, what knows the owner of each token."""
    if isinstance(adapter_names, Packed):
        return adapter_names.mix, adapter_names
    rows = batch_size(args, kwargs)
    is_list = isinstance(adapter_names, Sequence) and not isinstance(adapter_names, str)
    if not (may_pack and rows and is_list and (count := len(adapter_names)) != rows):  # type: ignore[arg-type]
        return read_mix(adapter_names, rows), None
    length = next((each.shape[1] for each in sequence_inputs(args, kwargs)), None)
    packing = Packing(count, rows, length, kwargs)
    return read_mix(adapter_names, count), packing


def read_mix(adapter_names: object, rows: int | None) -> Mix | None:
    """None for a batch of no rows."""
    if isinstance(adapter_names, str) or not isinstance(adapter_names, Sequence):
        raise TypeError(f"adapter_names: expected a list with an item for each row, got {adapter_names!r}")
    if len(adapter_names) != rows and not (rows is None and adapter_names):
        raise wrong_length(len(adapter_names), rows)
    return [_read_row(item) for item in adapter_names] or None


def check_names(mix: Mix, known: Collection[str]) -> None:
    if unknown := {name for name in names_in(mix) if name not in known}:
        raise ValueError(
            f"adapter_names: no adapter is named {', '.join(sorted(map(repr, unknown)))}; "
            f"expected {NO_ADAPTER!r} or one of {sorted(known)}"
        )


def _read_row(item: object) -> Row:
    if isinstance(item, str):
        return () if item == NO_ADAPTER else ((item, 1.0),)
    if not isinstance(item, Mapping):
        raise TypeError(f"adapter_names: expected a name or a dict of names and weights, got {item!r}")
    for name, weight in item.items():
        if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise ValueError(f"adapter_names: expected a finite number as {name!r}'s weight, got {weight!r}")
    return tuple((name, float(weight)) for name, weight in item.items() if name != NO_ADAPTER)


def names_in(mix: Mix) -> set[str]:
    return {name for row in set(mix) for name, _ in row}


def only(mix: Mix, names: Collection[str]) -> Mix:
    return [tuple(part for part in row if part[0] in names) for row in mix]


def repeated(mix: Mix, times: int) -> Mix:
    return mix if times == 1 else [row for row in mix for _ in range(times)]


def columns(mix: Mix) -> list[tuple[list[str], list[float]]]:
    """The names and weights of each row's first adapter, then of each row's second, and so on."""
    padded = (
        [row[i] if i < len(row) else (NO_ADAPTER, 1.0) for row in mix] for i in range(max(1, *map(len, mix)))
    )
    return [([name for name, _ in column], [weight for _, weight in column]) for column in padded]


def is_weighted(mix: Mix) -> bool:
    return any(weight != 1 for row in set(mix) for _, weight in row)
