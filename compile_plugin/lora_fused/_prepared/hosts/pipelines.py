"""A diffusers pipeline: its denoisers are prepared, and its call takes an adapter for each prompt."""

import contextlib
import copy
import copyreg
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..._compat import dynamo, peft
from ..call.dispatcher import Dispatcher
from ..call.mix import check_names, read_mix
from ..subclassing import has_own_forward, state_of
from . import diffusers, loading, model

_DENOISERS = ("transformer", "unet")  # or a name that starts so, as Wan's `transformer_2`


def _modules(pipe: Any) -> dict[str, nn.Module]:
    return {
        name: dynamo.wrapped_module(part)
        for name, part in pipe.components.items()
        if isinstance(part, nn.Module)
    }


def _denoisers(pipe: Any) -> list[nn.Module]:
    return [part for name, part in _modules(pipe).items() if name.startswith(_DENOISERS)]


def prepare(pipe: Any, count: int | None, rank: int | None, compile_args: Mapping[str, Any] | None) -> None:
    if not (denoisers := _denoisers(pipe)):
        raise ValueError(
            f"model: expected a pipeline with a transformer or a unet, and {type(pipe).__name__} has neither"
        )
    for denoiser in denoisers:
        model.prepare(denoiser, count, rank, compile_args)
    pipe.__class__ = _subclass(_plain_class(pipe))


def unprepare(pipe: Any) -> None:
    for denoiser in _denoisers(pipe):
        model.unprepare(denoiser)
    pipe.__class__ = _plain_class(pipe)


def _plain_class(pipe: Any) -> Any:
    return vars(type(pipe)).get("_plain_class", type(pipe))


def _prompts(arguments: Mapping[str, Any]) -> int | None:
    prompts = next(
        (arguments[key] for key in ("prompt", "prompt_embeds") if arguments.get(key) is not None), None
    )
    return None if prompts is None else 1 if isinstance(prompts, str) else len(prompts)


def _call_with_a_mix(
    plain: Callable[..., object], pipe: Any, names: object, *args: Any, **kwargs: Any
) -> object:
    bound = inspect.signature(plain).bind(pipe, *args, **kwargs)
    if (prompts := _prompts(bound.arguments)) is None:
        raise ValueError("adapter_names: it has an item for each prompt, so pass prompt or prompt_embeds")
    mix, denoisers = read_mix(names, prompts) or [], _denoisers(pipe)
    held = {part: _adapters_in(part) for part in _modules(pipe).values()}
    check_names(mix, set().union(*held.values()))
    shares = {part: diffusers.Share(mix, own, part in denoisers) for part, own in held.items() if own}
    with contextlib.ExitStack() as stack:
        for part in (part for part in shares if state_of(part) is None):  # a text encoder, say
            if has_own_forward(part):
                raise ValueError(
                    f"adapter_names: the pipeline's {type(part).__name__} has LoRAs and a replaced forward, "
                    "which would drop them. Group offloading does that: call lora_fused.prepare on it first."
                )
            model.prepare(part, None, None, None)
            stack.callback(model.unprepare, part)
        for dispatcher in (state_of(part) for part in shares if part not in denoisers):
            for state in dispatcher.inventory.states if dispatcher.runner is None else ():
                refuse = functools.partial(_refuse_outside_a_call, dispatcher)
                stack.enter_context(peft.base_of(state.layer).register_forward_pre_hook(refuse))
        with diffusers.all_scaled(shares, diffusers.take_scale(kwargs)), diffusers.sharing(shares):
            outputs = plain(pipe, *args, **kwargs)
    asked = [shares[part] for part in denoisers if part in shares]
    if asked and not any(share.was_taken for share in asked):
        raise RuntimeError(f"adapter_names: {type(pipe).__name__} ran its denoiser in a way that drops them")
    return outputs


def _refuse_outside_a_call(dispatcher: Dispatcher, *_: object) -> None:
    """As in a VAE's `decode`, which goes round its `forward`."""
    if not dispatcher.calls:
        name = type(dispatcher.model).__name__
        raise ValueError(f"adapter_names: the pipeline runs the LoRAs of its {name} in a way that drops them")


def _adapters_in(module: nn.Module) -> set[str]:
    layers = (layer for _, layer in peft.outer_modules(module) if peft.is_adapted(layer))
    return {name for layer in layers for name in peft.adapters_of(layer)}


@functools.cache
def _subclass(plain: Any) -> type:
    @functools.wraps(plain.__call__)
    def call(self: Any, *args: object, adapter_names: object = None, **kwargs: object) -> object:
        if adapter_names is None:
            return plain.__call__(self, *args, **kwargs)
        return _call_with_a_mix(plain.__call__, self, adapter_names, *args, **kwargs)

    def load_lora_weights(self: Any, *args: Any, **kwargs: Any) -> object:
        """One file holds the adapters of several components."""
        with contextlib.ExitStack() as stack:
            for part in _modules(self).values():
                stack.enter_context(loading.undone_on_failure(part, loading.name_in(args, kwargs)))
            return plain.load_lora_weights(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[object, ...]:
        return copyreg._reconstructor, (plain, object, None), vars(self)  # type: ignore[attr-defined]

    def deepcopy(self: Any, memo: dict[int, object]) -> object:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    own: dict[str, object] = {"__call__": call, "__reduce_ex__": reduce, "__deepcopy__": deepcopy}
    if hasattr(plain, "load_lora_weights"):
        own["load_lora_weights"] = functools.wraps(plain.load_lora_weights)(load_lora_weights)
    # diffusers writes the class's name into saved configs.
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    return type(plain)(plain.__name__, (plain,), {**names, **own, "_plain_class": plain})
