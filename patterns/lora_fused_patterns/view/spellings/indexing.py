"""Readers for what picks entries of a tensor, writes some, or joins tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lora_fused_kernels.library import INDEX_DTYPES
from lora_fused_kernels.routing import ERROR, WRAP

from ... import reasons
from ...reasons import Reason
from ..canonical import (
    Concat,
    Gather,
    Integers,
    Iota,
    Lookup,
    MaskedWrite,
    OneHot,
    Op,
    Reshape,
    Scatter,
    Select,
    Value,
    is_view,
    views_and_casts,
)
from ..effects import name_of
from .basics import einsum, permute, trailing, where
from .registry import Call, all_ints, is_number, is_tensor, reads

_LONGEST_SLICE = 8192  # a slice that is written to becomes a list of its rows


def _constant(call: Call, values: Sequence[int]) -> Value:
    return call.step(Integers(tuple(values)), (len(values),), torch.int64)


def _as_index(call: Call, item: Any) -> Value | None:
    if is_tensor(item) and item.dtype in INDEX_DTYPES:
        return item
    return _constant(call, item) if isinstance(item, list) and item and all_ints(item) else None


def _items(table: Value, index: Any) -> list[Any]:
    """One for each of the table's leading axes."""
    items = [item for item in (index if isinstance(index, tuple) else [index]) if item is not None]
    for at, item in enumerate(items):
        if item is Ellipsis:
            items[at : at + 1] = [slice(None)] * (len(table.shape) - len(items) + 1)
            break
    return items


def _read_index(call: Call, table: Value, index: Any) -> dict[int, Value] | None:
    """The axes that an index gathers on, if every other axis is kept whole."""
    gathered = {}
    for axis, (item, size) in enumerate(zip(_items(table, index), table.shape, strict=False)):
        if item == slice(None) or (type(item) is int and size == 1):
            continue
        if (rows := _as_index(call, item)) is None:
            return None
        gathered[axis] = rows
    return gathered


def _is_plain(index: Any) -> bool:
    """Whether it neither adds an axis nor drops one."""
    return not isinstance(index, tuple) or not any(item is None or is_number(item) for item in index)


@reads("getitem")
def _getitem(call: Call, table: Any, index: Any) -> Op | None:
    if not is_tensor(table):
        return _unbound(call, table, index)
    if (gathered := _read_index(call, table, index)) is None:
        return _one_entry(call, table, _items(table, index))
    if not gathered:
        return Reshape(table)
    if len(gathered) > 1:
        return _on_several_axes(call, table, gathered) if _is_plain(index) else None
    ((axis, rows),) = gathered.items()
    gather = Gather(table, axis, rows, WRAP)
    shape = (*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :])
    return gather if shape == call.result.shape else Reshape(call.step(gather, shape))


def _on_several_axes(call: Call, table: Value, gathered: dict[int, Value]) -> Op | None:
    """The indices' shape comes first in the result, unless they are neighbours behind a whole axis."""
    axes = list(gathered)
    if axes == [0, 1] and (own := _among_own_results(call, table, *gathered.values())):
        return own
    if axes != list(range(len(axes))):
        order = [*axes, *(axis for axis in range(len(table.shape)) if axis not in gathered)]
        if axes[-1] - axes[0] < len(axes) or (moved := permute(call, table, order)) is None:
            return None
        table = call.step(moved, [table.shape[axis] for axis in order])
    return Lookup(table, tuple(gathered.values()), WRAP)


def _among_own_results(call: Call, table: Value, rows: Value, index: Value) -> Op | None:
    """`results[arange(tokens), ids]`. As a product, only the chosen entries need computing."""
    *views, source = views_and_casts(rows)
    counts_up = source.op == Iota() and source.shape == table.shape[:1] and all(is_view(v.op) for v in views)
    is_column = rows.shape == (table.shape[0], *[1] * (len(index.shape) - 1))
    if not (
        table.contracts and table.shape[2:] and counts_up and is_column and index.shape[:1] == rows.shape[:1]
    ):
        return None
    hot = call.step(OneHot(index, WRAP), (*index.shape, table.shape[1]))
    chosen, rest = list(range(len(index.shape))), trailing(len(table.shape) - 2)
    return einsum([(table, [0, "entry", *rest]), (hot, [*chosen, "entry"])], [*chosen, *rest], contracts=True)


@reads("select")
def _select(call: Call, input: Value, dim: Any, index: Any) -> Op | None:
    if not all_ints((dim, index)) or not isinstance(input.shape[dim], int):
        return None
    axis = dim % len(input.shape)
    entry, shape = (
        Select(input, axis, index % input.shape[axis]),
        input.shape[:axis] + input.shape[axis + 1 :],
    )
    return entry if shape == call.result.shape else Reshape(call.step(entry, shape))


def _one_entry(call: Call, table: Value, items: list[Any]) -> Op | None:
    """`w[:, 0]`, or `w[:, :1]`."""
    cut = [(axis, item) for axis, item in enumerate(items) if item != slice(None)]
    if len(cut) != 1 or not isinstance(count := table.shape[cut[0][0]], int):
        return None
    axis, entry = cut[0]
    if isinstance(entry, slice):
        entries = _entries(entry, count)
        entry = entries[0] if len(entries) == 1 else None
    return _select(call, table, axis, entry)


def _entries(part: slice, count: int) -> range:
    """None of them if a bound is not a plain number."""
    bounds = [bound for bound in (part.start, part.stop, part.step) if bound is not None]
    return range(count)[part] if bounds and all_ints(bounds) else range(0)


def _unbound(call: Call, parts: Any, index: Any) -> Op | None:
    if not isinstance(parts, Value) or name_of(parts.origin) != "unbind" or len(parts.inputs) != 1:
        return None
    node = parts.origin
    return _select(call, parts.inputs[0], node.kwargs.get("dim", (*node.args[1:], 0)[0]), index)


@reads("index_select")
def _index_select(call: Call, input: Value, dim: Any, index: Value) -> Op | None:
    plain = type(dim) is int and len(index.shape) == 1 and input.shape
    return Gather(input, dim % len(input.shape), index, ERROR) if plain else None


def _embedding_options(args: Sequence[Any], kwargs: dict[str, Any], is_aten: bool) -> dict[str, Any]:
    own = (
        ["weight", "indices", "padding_idx"]
        if is_aten
        else ["input", "weight", "padding_idx", "max_norm", "norm_type"]
    )
    return {**dict(zip([*own, "scale_grad_by_freq", "sparse"], args, strict=False)), **kwargs}


def why_embedding_is_special(node: fx.Node) -> Reason | None:
    if name_of(node) != "embedding":
        return None
    options = _embedding_options(node.args, node.kwargs, node.target is not torch.nn.functional.embedding)
    if options.get("max_norm") is not None:
        return reasons.MAX_NORM
    return reasons.SPARSE if options.get("sparse") else None


@reads("embedding")
def _embedding(call: Call, *args: Any, **kwargs: Any) -> Op | None:
    is_aten = call.result.origin.target is not torch.nn.functional.embedding
    options = _embedding_options(args, kwargs, is_aten)
    table, tokens = options["weight"], options["indices" if is_aten else "input"]
    padding, by_frequency = options.get("padding_idx"), options.get("scale_grad_by_freq", False)
    if why_embedding_is_special(call.result.origin) or tokens.dtype not in INDEX_DTYPES:
        return None
    if padding is None:
        padding = -1
    elif type(padding) is int and padding < 0 and not is_aten:
        padding += table.shape[0]
    if type(padding) is not int or type(by_frequency) is not bool:
        return None
    if padding < 0 and not by_frequency:
        return Gather(table, 0, tokens, ERROR)
    return Lookup(table, (tokens,), ERROR, padding, by_frequency)


@reads("one_hot")
def _one_hot(call: Call, input: Value, num_classes: Any = -1) -> Op | None:
    return None if num_classes == -1 else OneHot(input)


@reads("cat", "concat", "concatenate")
def _concatenate(call: Call, tensors: Any, dim: Any = 0) -> Op | None:
    rank = len(call.result.shape)
    is_plain = type(dim) is int and all(is_tensor(part) and len(part.shape) == rank for part in tensors)
    return Concat(tuple(tensors), dim % rank) if is_plain else None


@reads("vstack", "row_stack")
def _stack_vertically(call: Call, tensors: Any) -> Op | None:
    return _concatenate(call, tensors)


@reads("stack")
def _stack(call: Call, tensors: Any, dim: Any = 0) -> Op | None:
    if type(dim) is not int or not all(map(is_tensor, tensors)):
        return None
    axis, shape = dim % len(call.result.shape), list(call.result.shape)
    shape[axis] = 1
    return Concat(tuple(call.step(Reshape(part), shape, part.dtype) for part in tensors), axis)


def _write_under_mask(call: Call, target: Value, mask: Value, rows: Value) -> Op | None:
    """`target[mask] = rows`, with a mask over all axes but the last."""
    if mask.shape != target.shape[:-1] or not mask.shape:
        return None
    column = call.step(Reshape(mask), (*mask.shape, 1), torch.bool)
    if len(rows.shape) <= 2 and math.prod(rows.shape[:-1]) == 1:
        return where(call, column, rows, target)
    is_matrix = rows.shape[1:] == target.shape[-1:]
    return MaskedWrite(target, column, rows, uses_all=True) if is_matrix else None


def _written_rows(call: Call, target: Value, index: Any) -> Value | None:
    first, *others = _items(target, index) or [None]
    if not all(item == slice(None) for item in others) or not _is_plain(index):
        return None
    count = target.shape[0]
    if isinstance(first, slice) and isinstance(count, int) and len(target.shape) == 2:
        rows = _entries(first, count)
        return _constant(call, rows) if 0 < len(rows) <= _LONGEST_SLICE else None
    return _as_index(call, [first] if type(first) is int and len(target.shape) == 2 else first)


@reads("setitem")
def _setitem(call: Call, target: Any, index: Any, rows: Any) -> Op | None:
    if not is_tensor(rows) or not target.shape:
        return None
    mask, *others = _items(target, index) or [None]
    if is_tensor(mask) and mask.dtype == torch.bool and _is_plain(index):
        is_whole = not others or (others[-1] == slice(None) and len(index) == 2 and index[0] is mask)
        return _write_under_mask(call, target, mask, rows) if is_whole else None
    targets = _written_rows(call, target, index)
    return Scatter(target, targets, rows, False, WRAP) if targets else None


@reads("index_put")
def _index_put(call: Call, input: Value, indices: Any, values: Value, accumulate: Any = False) -> Op | None:
    return _setitem(call, input, indices[0], values) if len(indices) == 1 and accumulate is False else None


def strict_write(input: Value, dim: Any, index: Value, source: Value, adds: bool) -> Op | None:
    # Unlike indexing, these refuse a negative row.
    refused = isinstance(index.op, Integers) and any(row < 0 for row in index.op.values)
    is_first_axis = type(dim) is int and dim in (0, -len(input.shape))
    return Scatter(input, index, source, adds, ERROR) if is_first_axis and not refused else None


@reads("index_add")
def _index_add(call: Call, input: Value, dim: Any, index: Value, source: Value) -> Op | None:
    return strict_write(input, dim, index, source, adds=True)


@reads("index_copy")
def _index_copy(call: Call, input: Value, dim: Any, index: Value, source: Value) -> Op | None:
    return strict_write(input, dim, index, source, adds=False)


@reads("masked_scatter")
def _masked_scatter(call: Call, input: Value, mask: Value, source: Value) -> Op | None:
    return MaskedWrite(input, mask, source, uses_all=False)
