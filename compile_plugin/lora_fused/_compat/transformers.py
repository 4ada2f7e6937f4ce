"""What we rely on in transformers beyond its public API. `hosts` also extends the methods named here."""

import sys
from collections.abc import Iterable, Mapping

import transformers
from torch import nn
from transformers import Cache, EncoderDecoderCache, PreTrainedModel

from . import importing, require

with importing("transformers"):
    from transformers.cache_utils import CacheLayerMixin as CacheLayer
    from transformers.cache_utils import (
        DynamicLayer,
        DynamicSlidingWindowLayer,
        StaticLayer,
        StaticSlidingWindowLayer,
    )

KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)
STATIC_TENSORS = ("keys", "values", "cumulative_length")
COMPILED_CALL = "_compiled_call"  # an attribute, bound to its model


def generates(model: nn.Module) -> bool:
    return isinstance(model, transformers.GenerationMixin)


def check(model: nn.Module) -> None:
    if generates(model):
        require(model, "transformers", "_prepare_cache_for_generation")
        require(StaticLayer(max_cache_len=1), "transformers", *STATIC_TENSORS, "is_initialized")
    if isinstance(model, PreTrainedModel):
        require(model, "transformers", "_can_compile_fullgraph")
        require(model.config, "transformers", "_attn_implementation")


def takes_static_cache(plain: type[PreTrainedModel]) -> bool:
    """It says so, and does not make its cache in a way of its own."""
    usual = transformers.GenerationMixin._prepare_cache_for_generation
    return (
        bool(getattr(plain, "_can_compile_fullgraph", False)) and plain._prepare_cache_for_generation is usual
    )


def masks_its_windows(model: PreTrainedModel) -> bool:
    """A config may name a window that only the cache heeds, by dropping what is older."""
    names = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    return bool(names & vars(sys.modules[type(model.get_decoder()).__module__]).keys())


def attention_of(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config(decoder=True)._attn_implementation)


def halves_of(cache: Cache) -> list[Cache]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def cache_layers_in(values: Iterable[object]) -> list[CacheLayer | None]:
    """None stands for those of a cache that has yet to make them."""
    caches = (value for value in values if isinstance(value, Cache))
    return [layer for cache in caches for half in halves_of(cache) for layer in half.layers or [None]]


def is_continuous_batch(kwargs: Mapping[str, object]) -> bool:
    """Whether a forward's arguments are a step of continuous batching."""
    return "write_index" in kwargs and "read_index" in kwargs
