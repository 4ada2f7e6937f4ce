"""transformers' `generate`, on a static cache whose memory is kept between calls."""

import contextlib
import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from transformers import (
    Cache,
    CompileConfig,
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    PreTrainedModel,
    StaticCache,
)

from ..._compat import eager, transformers
from ..._compat.transformers import cache_layers_in, halves_of
from ..call.caches import KeptLayer
from ..call.dispatcher import Call, Dispatcher, Kwargs
from ..call.runner import Purpose
from ..steps.replay import Steps
from ..subclassing import Mixin, has_own_forward, plain_class

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_MASKED_ATTENTION = ("sdpa", "eager")  # others may look at a static cache's empty entries


def run(
    dispatcher: Dispatcher, call: Call, plain: Callable[..., object], args: Sequence[object], kwargs: Kwargs
) -> object:
    core = dispatcher.core
    call.generations += 1
    try:
        with dispatcher.routed(call) as routing, contextlib.ExitStack() as stack:
            # An encoder runs before any forward.
            for encoder in dispatcher.ownership.encoders if dispatcher.runner else ():
                compiled = functools.partial(dispatcher.run, call, encoder, call.tracer)
                stack.enter_context(dispatcher.diverting(call, encoder, compiled))
            routing.sequences = dispatcher.ownership.foldable(call.towers, args, kwargs)
            call.is_settled = call.generations == 1 and not _runs_users_code(dispatcher, args, kwargs)
            call.steps = Steps(call.is_settled)
            outputs = plain(core, *args, **kwargs)
    finally:
        call.generations -= 1
    dispatcher.forgive_reads(call)
    if isinstance(outputs, MutableMapping):
        _hand_over(core, outputs)
    return outputs


def _runs_users_code(dispatcher: Dispatcher, args: Sequence[object], kwargs: Kwargs) -> bool:
    """Between its steps: a hook, a processor, a stopping criterion, a streamer or a loop of its own."""
    given = [each for each in eager.leaves((args, kwargs)) if not isinstance(each, Tensor)]
    has_hooks = dispatcher.inventory.has_hooks or eager.has_hooks(dispatcher.core)
    is_custom = "custom_generate" in kwargs or transformers.has_its_own_loop(dispatcher.chain)
    return has_hooks or is_custom or has_own_forward(dispatcher.core) or any(map(_is_users_code, given))


def _is_users_code(argument: object) -> bool:
    """transformers' own streamers only decode and pass on."""
    is_custom_streamer = hasattr(argument, "put") and not type(argument).__module__.startswith(
        "transformers."
    )
    return callable(argument) or is_custom_streamer


def _hand_over(model: PreTrainedModel, outputs: MutableMapping[str, object]) -> None:
    """A cache that `generate` returns must outlive the next call, and have room to grow."""
    for key, cache in list(outputs.items()):
        if not any(isinstance(layer, KeptLayer) for layer in cache_layers_in([cache])):
            continue
        halves = []
        for half in halves_of(cache):
            halves.append(DynamicCache(config=model.config.get_text_config(decoder=True)))
            for i, layer in enumerate(half.layers):
                if length := int(layer.get_seq_length()):
                    halves[-1].update(
                        layer.keys[:, :, :length].clone(), layer.values[:, :, :length].clone(), i
                    )
        outputs[key] = EncoderDecoderCache(*halves) if len(halves) == 2 else halves[0]


def _why_not_static(
    model: PreTrainedModel, cache: Cache, config: GenerationConfig, mode: str, length: int
) -> str | None:
    if config.cache_implementation not in (None, "static"):
        return f"its cache is {config.cache_implementation!r}"
    if mode not in _MODES or config.is_assistant:
        return f"it uses {mode}"
    if config.output_attentions:
        return "it returns attentions"  # they would have the cache's length
    if (attention := transformers.attention_of(model)) not in _MASKED_ATTENTION:
        return f"the model's attention is {attention!r}"
    if not transformers.takes_static_cache(plain_class(model), model.config):
        return f"a {type(model).__name__} may not take a static cache"
    layers = cache_layers_in([cache])
    if not all(type(layer) in transformers.KEY_VALUE_LAYERS for layer in layers):
        return "the model caches more than keys and values"
    leaves_window = any(getattr(layer, "sliding_window", length) < length for layer in layers)
    return (
        "its sliding window has no mask"
        if leaves_window and not transformers.masks_its_windows(model)
        else None
    )


def _kept_cache(dispatcher: Dispatcher, cache: Cache, length: int) -> Cache:
    """Sliding windows get full layers too: their masks already hide what is out of the window."""
    # Each length is a CUDA graph, and attention reads all of it: 64, 128, 192, 256, 384, 512, 768, ...
    step = min(max(64, (1 << (length - 1).bit_length()) // 4), 1024)
    lengths = length + -length % step, None
    config, memory, halves = dispatcher.core.config.get_text_config(decoder=True), dispatcher.cache_memory, []  # type: ignore[operator,union-attr]
    for i, half in enumerate(halves_of(cache)):
        halves.append(StaticCache(config, max_cache_len=lengths[0]))
        halves[i].layers = [
            KeptLayer(lengths[i], memory.setdefault((i, j), {})) for j in range(len(half.layers))
        ]
    return EncoderDecoderCache(*halves) if len(halves) == 2 else halves[0]


class Generator(Mixin):
    _lora_fused: Dispatcher

    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: Kwargs, *args: Any, **kwargs: Any
    ) -> object:
        given, dispatcher = dict(model_kwargs), self._lora_fused
        result = plain_class(self)._prepare_cache_for_generation(
            self, generation_config, model_kwargs, *args, **kwargs
        )
        if dispatcher.runner is None or [call.generations for call in dispatcher.calls] != [1]:
            return result
        (call,), (mode, _, length, *_) = dispatcher.calls, (*args, *kwargs.values())
        call.eager |= bool(generation_config.disable_compile)
        for key, cache in model_kwargs.items():
            if call.eager or cache is given.get(key) or not isinstance(cache, Cache):
                continue
            if (cause := _why_not_static(self, cache, generation_config, mode.value, length)) is None:
                longest = max(length, getattr(generation_config, "max_cache_len", None) or 0)
                model_kwargs[key] = _kept_cache(dispatcher, cache, longest)
            elif (
                self.device.type == "cuda"
                and dispatcher.runner.uses_graphs(Purpose.STEP)
                and not cache.is_compileable
            ):
                dispatcher.notices.of_the_call(f"generate() runs without CUDA graphs, since {cause}")
        return result

    def get_compiled_call(self: Any, compile_config: CompileConfig | None = None) -> Callable[..., object]:
        if compile_config is None and self._lora_fused.runner is not None:
            return self.__call__  # compiled already
        return plain_class(self).get_compiled_call(self, compile_config)
