"""Turning a model into a prepared one and back, and the methods that it gains."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._compat import dynamo, frames, peft
from . import caches
from .calls import Dispatcher
from .runner import Runner
from .subclassing import Mixin, extend, has_own_forward, restore, state_of


def prepare(
    model: nn.Module, count: int | None, rank: int | None, compile_args: Mapping[str, Any] | None
) -> None:
    """`compile_args` of None leaves the model as compiled or uncompiled as it was."""
    if state_of(model) is None:
        _check(model)
    _prepare(model, count, rank, None if compile_args is None else Runner(compile_args))


def _prepare(model: nn.Module, count: int | None, rank: int | None, runner: Runner | None) -> None:
    dispatcher = state_of(model) or Dispatcher(model)
    if state_of(model) is None:
        for _, module in peft.outer_modules(model):
            unprepare(module)
    with dispatcher.lock:
        dispatcher.inventory.reserve(count, rank)
        for module in (module for module in dispatcher.chain if state_of(module) is None):
            if module is dispatcher.core and hasattr(type(module), "_prepare_cache_for_generation"):
                extend(module, dispatcher, _Generator, methods=_wrapped_methods)
            elif module is dispatcher.core or module is dispatcher.model:
                extend(module, dispatcher, _Model, methods=_wrapped_methods)
            else:  # or a PEFT wrapper would borrow the core's `__deepcopy__`, and be copied as the core
                extend(module, dispatcher, _Copyable)
        if runner and (dispatcher.runner is None or dispatcher.runner.compile_args != runner.compile_args):
            dispatcher.runner = runner


def _has_lora(model: nn.Module) -> bool:
    return any(peft.is_lora(module) for _, module in peft.outer_modules(model))


def _check(model: nn.Module) -> None:
    if not _has_lora(model):
        raise ValueError(f"model: expected LoRA layers from PEFT, and this {type(model).__name__} has none")
    for module in peft.down_to_core(model):
        if has_own_forward(module):
            raise ValueError(
                f"model: the forward of its {type(module).__name__} has been replaced or compiled, which "
                "would hide adapter_names from us; prepare the model first"
            )


def unprepare(model: nn.Module) -> None:
    if isinstance(dispatcher := state_of(model), Dispatcher):
        with dispatcher.lock:
            dispatcher.inventory.release()
            for module in dispatcher.chain:
                restore(module)


def _entry(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    def enter(tracer: Any, self: Any, args: Any, kwargs: Any) -> Any:
        if (dispatcher := state_of(self)) is None:  # accelerate's wrapper of this method outlives `unprepare`
            return frames.call_traced(tracer, plain, (self, *args), kwargs)
        return dispatcher.enter(tracer, self, name, args, kwargs)

    @frames.never_a_graph
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            # We are inside a function that someone else traces. Without a mix, PEFT's own code will do.
            if kwargs.get("adapter_names") is None:
                return plain(self, *args, **kwargs)
            dynamo.break_graph("adapter_names becomes a tensor outside the graph")
        return frames.call_untraced(enter, self, args, kwargs)

    return method


def _in_turn(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A change of adapters waits for other threads' calls."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._lora_fused.lock:
            return plain(self, *args, **kwargs)

    return method


def _loader(plain: Callable[..., Any], name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        dispatcher, adapter = self._lora_fused, kwargs.get("adapter_name", args[1] if args[1:] else "default")
        # Outside inference mode, or the new parameters could never become views of a bank.
        with dispatcher.lock, torch.inference_mode(False):
            with peft.undone_on_failure(dispatcher.model, adapter):
                result = plain(self, *args, **kwargs)
            dispatcher.inventory.refresh()
        return result

    return method


_WRAPPERS = {
    "forward": _entry,
    "generate": _entry,
    "load_adapter": _loader,
    **dict.fromkeys(("add_adapter", "delete_adapter", "set_adapter"), _in_turn),
}


def _wrapped_methods(plain: type) -> dict[str, Any]:
    """Each keeps its signature, which transformers and its trainers read."""
    found = {name: getattr(plain, name) for name in _WRAPPERS if hasattr(plain, name)}
    return {name: functools.wraps(own)(_WRAPPERS[name](own, name)) for name, own in found.items()}


class _Copyable(Mixin):
    _lora_fused: Dispatcher

    def _plain_attributes(self) -> dict[str, Any]:
        # transformers' compiled call is bound to this model, and would run its weights for a copy.
        return {key: value for key, value in super()._plain_attributes().items() if key != "_compiled_call"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        dispatcher = self._lora_fused
        is_part = id(dispatcher.model) in memo
        twin = memo[id(self)] = object.__new__(self._plain_class)
        twin.__setstate__(copy.deepcopy(self._plain_attributes(), memo))
        if not is_part:
            inventory, runner = dispatcher.inventory, dispatcher.runner
            with dispatcher.lock:
                inventory.keep_up()
            _prepare(
                twin, inventory.count or None, inventory.rank or None, runner and Runner(runner.compile_args)
            )
        return twin


class _Model(_Copyable):
    def __delattr__(self: Any, name: str) -> None:
        self._plain_class.__delattr__(self, name)
        # The last step of `merge_and_unload` and `unload`, but also of deleting the last adapter.
        if name == "peft_config" and not _has_lora(self):
            unprepare(self)

    def _replicate_for_data_parallel(self: Any) -> nn.Module:
        """A replica has copies of the weights, and no banks."""
        replica = self._plain_class._replicate_for_data_parallel(self)
        restore(replica)
        return replica

    def _enable_peft_forward_hooks(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Hooks are what Dynamo misses and an exception leaves behind, so the call carries their values."""
        if torch.compiler.is_dynamo_compiling() or not self._lora_fused.calls:
            return self._plain_class._enable_peft_forward_hooks(self, *args, **kwargs)
        if kwargs.get("alora_offsets") is not None:
            call = self._lora_fused.calls[-1]
            if (kwargs.get("num_beams") or 1) > 1 or any(len(row) > 1 for row in call.mix or ()):
                raise ValueError("aLoRA takes neither beam search nor several adapters in one row")
            call.layer_kwargs["alora_offsets"] = kwargs["alora_offsets"]
        return contextlib.nullcontext()


class _Generator(_Model):
    """A transformers model that generates."""

    def _prepare_cache_for_generation(
        self: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        given, dispatcher = dict(model_kwargs), self._lora_fused
        result = self._plain_class._prepare_cache_for_generation(
            self, generation_config, model_kwargs, *args, **kwargs
        )
        if dispatcher.runner is None or [call.generations for call in dispatcher.calls] != [1]:
            return result
        dispatcher.calls[0].eager = bool(generation_config.disable_compile)
        mode, rows, length = (*args, *kwargs.values())[:3]
        rows *= max(generation_config.num_beams, generation_config.num_return_sequences)
        memory = dispatcher.cache_memory
        for key, cache in model_kwargs.items():
            is_new = cache is not given.get(key) and caches.layers_in([cache])
            if (
                is_new
                and not dispatcher.calls[0].eager
                and memory.can_replace(self, cache, generation_config, mode)
            ):
                length = max(length, getattr(generation_config, "max_cache_len", None) or 0)
                model_kwargs[key] = memory.replace(self, cache, rows, length, given.get("encoder_outputs"))
        return result

    def get_compiled_call(self: Any, compile_config: Any = None) -> Any:
        if compile_config is None and self._lora_fused.runner is not None:
            return self.__call__  # compiled already
        return self._plain_class.get_compiled_call(self, compile_config)
