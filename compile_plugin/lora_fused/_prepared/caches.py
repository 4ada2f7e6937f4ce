"""transformers' key-value caches under CUDA graphs, which need fixed shapes and addresses."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer
from transformers.cache_utils import StaticSlidingWindowLayer as StaticWindowLayer

from .._compat import dynamo, eager

_TENSORS = ("keys", "values", "cumulative_length")
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticWindowLayer)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class Kind(enum.Enum):
    FIXED = enum.auto()  # or there is no cache
    GROWING = enum.auto()
    UNALLOCATED = enum.auto()


def _halves(cache: Any) -> list[Any]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def layers_in(values: Iterable[Any]) -> list[Any]:
    caches = (value for value in values if isinstance(value, Cache))
    return [layer for cache in caches for half in _halves(cache) for layer in half.layers or [None]]


def kind_of(layers: list[Any]) -> Kind:
    # A sliding window counts in a Python int, and each value of that would be a CUDA graph of its own.
    if not all(type(layer) in (StaticLayer, _KeptLayer) for layer in layers):
        return Kind.GROWING
    return Kind.FIXED if all(layer.is_initialized for layer in layers) else Kind.UNALLOCATED


def is_ours(layers: list[Any]) -> bool:
    return isinstance(layers[0], _KeptLayer)


def pin(layers: list[Any]) -> None:
    """transformers marks them itself only when it allocates them outside a compiled call."""
    for layer in (layer for layer in layers if layer.is_initialized):
        for name in _TENSORS:
            dynamo.mark_static_address(getattr(layer, name))


def with_own_memory(outputs: Any, given: Mapping[str, Any]) -> Any:
    """Outputs that the next replay of a CUDA graph leaves alone."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Cache) and not any(leaf is value for value in given.values()):
            for layer in filter(None, layers_in([leaf])):
                vars(layer).update(eager.map_leaves(copy, vars(layer)))
        return leaf.clone() if isinstance(leaf, Tensor) else leaf

    return eager.map_leaves(copy, outputs)


class _KeptLayer(StaticLayer):
    """It takes the memory that earlier calls used, so that their CUDA graphs still hold."""

    def __init__(self, length: int, memory: dict[str, Tensor]) -> None:
        super().__init__(max_cache_len=length)
        self._memory = memory

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        with torch.inference_mode(False):
            super().lazy_initialization(key_states, value_states)
            for name in _TENSORS:
                fresh, kept = getattr(self, name), self._memory.get(name)
                alike = kept is not None and (kept.dtype, kept.device) == (fresh.dtype, fresh.device)
                if kept is None or not alike or len(kept) < fresh.numel():
                    kept = self._memory[name] = fresh.new_empty(fresh.numel())
                setattr(self, name, kept[: fresh.numel()].view_as(fresh).detach().zero_())
        pin([self])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for tensor in (self.keys, self.values) if self.is_initialized else ():
            tensor.copy_(tensor.index_select(0, beam_idx.to(tensor.device)))


class CacheMemory:
    """One model's static caches for `generate`."""

    def __init__(self) -> None:
        self._memory: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)

    @staticmethod
    def can_replace(model: Any, cache: Any, config: Any, mode: Any) -> bool:
        return (
            config.cache_implementation in (None, "static")
            and mode.value in _MODES
            and not config.is_assistant
            and not config.output_attentions  # they would have the cache's length
            and getattr(model, "_can_compile_fullgraph", False)
            and all(type(layer) in _ATTENTION_LAYERS for layer in layers_in([cache]))
        )

    def replace(self, model: Any, cache: Any, rows: int, length: int, encoder_outputs: Any) -> Any:
        """Sliding windows get full layers too: their masks already hide what is out of the window."""
        # Few distinct lengths mean few CUDA graphs.
        lengths = [min(max(64, 1 << (length - 1).bit_length()), length + -length % 1024)]
        if isinstance(cache, EncoderDecoderCache):
            lengths.append(encoder_outputs[0].shape[1])
        halves = []
        for i, (half, size) in enumerate(zip(_halves(cache), lengths, strict=True)):
            halves.append(StaticCache(model.config.get_text_config(decoder=True), max_cache_len=size))
            halves[i].layers = [_KeptLayer(size, self._memory[i, j]) for j in range(len(half.layers))]
        if len(halves) == 2:
            return EncoderDecoderCache(*halves)
        # Allocated now, it lets the prompt run compiled too. Under autocast its dtype is not yet known.
        shape = model._get_static_cache_init_shape()
        has_two_shapes = hasattr(model.config, "decoder_attention_heads")  # that one is then the encoder's
        if shape is not None and not has_two_shapes and not torch.is_autocast_enabled(model.device.type):
            with torch.inference_mode(False):
                halves[0].early_initialization(rows, *shape, model.dtype, model.device)
        return halves[0]


def hand_over(model: Any, outputs: Any) -> None:
    """A cache that `generate` returns must outlive the next call, and have room to grow."""
    for key, cache in list(outputs.items()) if isinstance(outputs, Mapping) else ():
        if not isinstance(cache, Cache) or not is_ours(layers_in([cache])):
            continue
        halves = []
        for half in _halves(cache):
            halves.append(DynamicCache(config=model.config.get_text_config(decoder=True)))
            for i, layer in enumerate(half.layers):
                if length := int(layer.get_seq_length()):
                    halves[-1].update(
                        layer.keys[:, :, :length].clone(), layer.values[:, :, :length].clone(), i
                    )
        outputs[key] = EncoderDecoderCache(*halves) if len(halves) == 2 else halves[0]
