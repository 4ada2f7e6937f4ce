"""transformers' paged cache behind an op, since its own `update` would break the graph in each layer."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._compat import batch_step
from ..._compat.dynamo import mark_static, mark_symbolic

_LIBRARY = torch.library.Library("lora_fused_paging", "DEF")
_TOKEN_AXES = {"input_ids": 1, "position_ids": 1, "logits_to_keep": 0}
_this_thread = threading.local()


def _update(key: Tensor, value: Tensor, layer: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Gives [1, length, heads, width]. Only its own layer reads what it writes, so it may pass for pure."""
    keys, values = batch_step.update_cache(_this_thread.inputs, key, value, int(layer))
    return _by_token(keys, key), _by_token(values, value)


def _by_token(found: Tensor, given: Tensor) -> Tensor:
    """With nothing cached, it finds what it was given, which an op may not return."""
    found = found.transpose(1, 2)
    is_given = found.data_ptr() == given.data_ptr()
    return found.clone(memory_format=torch.contiguous_format) if is_given else found.contiguous()


def _fake_update(key: Tensor, value: Tensor, layer: Tensor, length: int) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(1, length, each.shape[1], each.shape[3]) for each in (key, value))


_LIBRARY.define("update(Tensor key, Tensor value, Tensor layer, SymInt length) -> (Tensor, Tensor)")
_LIBRARY.impl("update", _update, "CompositeExplicitAutograd")
torch.library.register_fake("lora_fused_paging::update", _fake_update, lib=_LIBRARY)


@functools.cache
def _number(layer: int) -> Tensor:
    """As a constant, it would make no two layers alike."""
    with torch.inference_mode(False):
        return mark_static(torch.tensor([layer], device="cpu"))


class _Cache:
    def __init__(self, masks: Mapping[int, Tensor]) -> None:
        self._layers = {layer: (_number(layer), mask) for layer, mask in masks.items()}

    def update(self, key: Tensor, value: Tensor, layer_idx: int, kwargs: object) -> tuple[Tensor, Tensor]:
        number, mask = self._layers[layer_idx]
        keys, values = torch.ops.lora_fused_paging.update(key, value, number, mask.shape[-1])
        return keys.transpose(1, 2), values.transpose(1, 2)


def _for_any_size(tensor: Tensor, *axes: int) -> Tensor:
    """As a view, it would be guarded by the size of the buffer that it lies in."""
    return functools.reduce(mark_symbolic, axes, tensor.detach())


def _mask_for_any_size(mask: Tensor) -> Tensor:
    """Or Dynamo would guard on whether the tokens fill that buffer, which shows in the first two strides."""
    return _for_any_size(mask[0, 0][None, None], 2, 3)


@contextlib.contextmanager
def traceable(inputs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A step's inputs, as one graph takes them for any number of tokens. Its attention must take a mask."""
    kwargs = batch_step.for_the_model(inputs)
    kwargs |= {
        name: _for_any_size(kwargs[name], axis) for name, axis in _TOKEN_AXES.items() if name in kwargs
    }
    given, kinds = kwargs["attention_mask"], batch_step.kinds_of_attention(inputs)
    if isinstance(given, dict):
        kwargs["attention_mask"] = masks = {kind: _mask_for_any_size(each) for kind, each in given.items()}
    else:
        kwargs["attention_mask"] = mask = _mask_for_any_size(given)
        masks = dict.fromkeys(kinds.values(), mask)
    kwargs["cache"] = _Cache({layer: masks[kind] for layer, kind in kinds.items()})
    _this_thread.inputs = inputs
    try:
        yield kwargs
    finally:
        del _this_thread.inputs
