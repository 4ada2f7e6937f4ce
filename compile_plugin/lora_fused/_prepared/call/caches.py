"""transformers' key-value caches under CUDA graphs, which need fixed shapes and addresses."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ..._compat import eager
from ..._compat.dynamo import mark_static_address
from ..._compat.transformers import STATIC_TENSORS, CacheLayer, StaticLayer, cache_layers_in


class KeptLayer(StaticLayer):
    """It takes the memory that earlier calls used, so that their CUDA graphs still hold.

    A config does not tell every layer's shape. So the prompt's keys and values are first held as they come,
    and `settle` then moves them into that memory.
    """

    def __init__(self, length: int | None, memory: dict[str, Tensor]) -> None:
        """A length of None is that of the first keys, as in cross-attention."""
        super().__init__(max_cache_len=length)
        self._memory = memory

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return super().get_mask_sizes(query_length) if self.is_initialized else (query_length, 0)

    def get_max_length(self) -> int:
        return self.max_cache_len if self.is_initialized else -1

    def get_seq_length(self) -> Tensor | int:
        return super().get_seq_length() if self.is_initialized or self.keys is None else self.keys.shape[2]

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        if self.is_initialized:
            return super().update(keys, values, *args, **kwargs)
        self.keys, self.values = keys, values
        return keys, values

    def settle(self) -> None:
        if self.is_initialized or self.keys is None:
            return
        keys, values = self.keys, self.values
        self.max_cache_len: int = self.max_cache_len or keys.shape[2]
        with torch.inference_mode(False):
            self.lazy_initialization(keys, values)
            for name in STATIC_TENSORS:
                fresh, kept = getattr(self, name), self._memory.get(name)
                alike = kept is not None and (kept.dtype, kept.device) == (fresh.dtype, fresh.device)
                if kept is None or not alike or len(kept) < fresh.numel():
                    kept = self._memory[name] = fresh.new_empty(fresh.numel())
                setattr(self, name, kept[: fresh.numel()].view_as(fresh).detach().zero_())
        self.update(keys, values)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for tensor in (self.keys, self.values) if self.is_initialized else ():
            tensor.copy_(tensor.index_select(0, beam_idx.to(tensor.device)))


class Condition(enum.Enum):
    FIXED = enum.auto()  # or there is no cache
    GROWING = enum.auto()
    UNALLOCATED = enum.auto()


def condition_of(layers: Sequence[CacheLayer | None]) -> Condition:
    # A sliding window counts in a Python int, and each value of that would be a CUDA graph of its own.
    if not all(type(layer) in (StaticLayer, KeptLayer) for layer in layers):
        return Condition.GROWING
    # A layer that shares another's keys and values never has any.
    return (
        Condition.FIXED
        if not layers or any(layer and layer.is_initialized for layer in layers)
        else Condition.UNALLOCATED
    )


def pin(layers: Sequence[Any]) -> None:
    """transformers marks them itself only when it allocates them outside a compiled call."""
    for layer in layers:
        if isinstance(layer, KeptLayer):
            layer.settle()
        for name in STATIC_TENSORS if layer.is_initialized else ():
            mark_static_address(getattr(layer, name))


def with_own_memory(outputs: object, given: Mapping[str, object]) -> object:
    """Outputs that the next replay of a CUDA graph leaves alone."""

    def copy(leaf: object) -> object:
        if isinstance(leaf, Cache) and not any(leaf is value for value in given.values()):
            for layer in filter(None, cache_layers_in([leaf])):
                vars(layer).update(eager.map_leaves(copy, vars(layer)))
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    return eager.map_leaves(copy, outputs)
