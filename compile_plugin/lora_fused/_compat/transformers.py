"""What we rely on in transformers beyond its public API. `hosts` also extends the methods named here."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel, masking_utils

from . import importing, private, require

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
_LOOP = (
    *(name for name, each in vars(transformers.GenerationMixin).items() if inspect.isroutine(each)),
    "create_masks_for_generate",
    "base_model_prepare_inputs_for_generation",  # where PEFT keeps the model's own while its stands in
)
_KNOWN_CODE = ("transformers", "peft", "torch", "contextlib", "lora_fused")


def generates(model: nn.Module) -> bool:
    return isinstance(model, transformers.GenerationMixin)


def check(model: nn.Module) -> None:
    if generates(model):
        require(model, "transformers", "_prepare_cache_for_generation")
        require(StaticLayer(max_cache_len=1), "transformers", *STATIC_TENSORS, "is_initialized")
    if isinstance(model, PreTrainedModel):
        require(model, "transformers", "_can_compile_fullgraph")
        require(model.config, "transformers", "_attn_implementation")


def takes_static_cache(plain: type[PreTrainedModel], config: PreTrainedConfig) -> bool:
    """It says so, and neither makes nor measures its cache in a way of its own."""
    usual = transformers.GenerationMixin._prepare_cache_for_generation
    # As Bloom does in transformers 5.17. Our cache has no length until the prompt has run.
    measures = "get_max_length" in inspect.unwrap(plain.prepare_inputs_for_generation).__code__.co_names
    is_chunked = getattr(config.get_text_config(decoder=True), "attention_chunk_size", None) is not None
    return (
        bool(getattr(plain, "_can_compile_fullgraph", False))
        and plain._prepare_cache_for_generation is usual
        and not measures
        and (not is_chunked or _masks_chunks_ahead())
    )


def _masks_chunks_ahead() -> bool:
    """For a static cache, `generate` makes the masks itself. In transformers 5.17 that raises on chunks."""
    return "block_sequence_ids" in inspect.signature(masking_utils.create_chunked_causal_mask).parameters


def _is_known_code(method: object) -> bool:
    """By where it was written, since `functools.wraps` copies `__module__`."""
    package = getattr(method, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(method, "__wrapped__", None)
    return package in _KNOWN_CODE and (wrapped is None or _is_known_code(wrapped))


def has_its_own_loop(chain: Iterable[nn.Module]) -> bool:
    """Some of what `generate` does between two steps is code from neither transformers nor PEFT."""
    return not all(
        _is_known_code(getattr(model, name))
        for model in chain
        for name in _LOOP
        if name in vars(model) or hasattr(type(model), name)
    )


def masks_its_windows(model: PreTrainedModel) -> bool:
    """A config may name a window that only the cache heeds, by dropping what is older."""
    names = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
    return bool(names & vars(sys.modules[type(model.get_decoder()).__module__]).keys())


def attention_of(model: PreTrainedModel) -> str:
    return str(model.config.get_text_config(decoder=True)._attn_implementation)


def is_experts(module: nn.Module) -> bool:
    """Whether it computes through transformers' experts interface, which fixes its parameters' meaning."""
    interface = sys.modules.get("transformers.integrations.moe")
    return interface is not None and getattr(type(module).forward, "__globals__", None) is vars(interface)


def implementation_of(experts: Any) -> str | None:
    return experts.config._experts_implementation


def why_not_plain_experts(experts: nn.Module) -> str | None:
    require(experts, "transformers", "has_bias", "is_transposed", "_apply_gate")
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are sharded"
    name = implementation_of(experts)
    forward = private("transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS").get(name)
    is_custom = forward is not None and not forward.__module__.startswith("transformers.")
    return f"its experts run {name!r}, which is not transformers' own" if is_custom else None


def projections_of(experts: nn.Module) -> tuple[str, str]:
    """The names of their parameters, in the order in which they apply."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def activated(experts: Any, up: Tensor) -> Tensor:
    return experts._apply_gate(up) if getattr(experts, "has_gate", True) else experts.act_fn(up)


def normed(experts: Any, down: Tensor, ids: Tensor) -> Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm(down, ids) if has_norm else down


def halves_of(cache: Cache) -> list[Cache]:
    is_pair = isinstance(cache, EncoderDecoderCache)
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def cache_layers_in(values: Iterable[object]) -> list[CacheLayer | None]:
    """None stands for those of a cache that has yet to make them."""
    caches = (value for value in values if isinstance(value, Cache))
    return [layer for cache in caches for half in halves_of(cache) for layer in half.layers or [None]]
