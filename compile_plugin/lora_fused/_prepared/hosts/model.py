"""Turning a model into a prepared one and back, and the methods that it gains."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..._compat import eager, frames, peft, transformers
from ..call.dispatcher import Dispatcher, Kwargs
from ..call.mix import columns
from ..call.runner import Runner
from ..subclassing import Mixin, extend, has_own_forward, overridden, plain_class, restore, state_of
from . import continuous_batching, diffusers, generate, loading, task_pipelines, trainers

Method = Callable[..., Any]


def prepare(
    model: nn.Module, count: int | None, rank: int | None, compile_args: Mapping[str, Any] | None
) -> None:
    """`compile_args` of None leaves the model as compiled or uncompiled as it was."""
    if state_of(model) is None:
        _check(model)
    _prepare(model, count, rank, None if compile_args is None else Runner(compile_args))


def _prepare(model: nn.Module, count: int | None, rank: int | None, runner: Runner | None) -> None:
    is_new = state_of(model) is None
    dispatcher = state_of(model) or Dispatcher(model)
    dispatcher.restacks = diffusers.takes_loras_later(dispatcher.core)
    with dispatcher.lock:
        try:
            dispatcher.inventory.reserve(count, rank)
        except BaseException:
            if is_new:
                dispatcher.inventory.release()
            raise
        for _, module in peft.outer_modules(model) if is_new else ():
            unprepare(module)
        for module in (module for module in dispatcher.chain if state_of(module) is None):
            if module is dispatcher.core or module is dispatcher.model:
                mixins = [generate.Generator] * (module is dispatcher.core and transformers.generates(module))
                extend(module, dispatcher, *mixins, _Model, methods=_all_methods)
            else:  # or a PEFT wrapper would borrow the core's `__deepcopy__`, and be copied as the core
                extend(module, dispatcher, _Copyable, methods=_changing_methods)
        if runner and (dispatcher.runner is None or dispatcher.runner.compile_args != runner.compile_args):
            dispatcher.runner = runner


def _has_lora(model: nn.Module) -> bool:
    return any(isinstance(module, peft.LoraLayer) for _, module in peft.outer_modules(model))


def _check(model: nn.Module) -> None:
    if not _has_lora(model) and not diffusers.takes_loras_later(model):
        raise ValueError(f"model: expected LoRA layers from PEFT, and this {type(model).__name__} has none")
    for module in peft.down_to_core(model):
        if has_own_forward(module):
            raise ValueError(
                f"model: the forward of its {type(module).__name__} has been replaced or compiled, which "
                "would hide adapter_names from us; prepare the model first"
            )
        for library in (eager, peft, transformers):
            library.check(module)


def unprepare(model: nn.Module) -> None:
    if isinstance(dispatcher := state_of(model), Dispatcher):
        with dispatcher.lock:
            continuous_batching.refuse_while_in_use(dispatcher, "unprepare")
            dispatcher.inventory.release()
            for module in dispatcher.chain:
                restore(module)


def _take_names_from_callers(dispatcher: Dispatcher, args: Sequence[object], kwargs: Kwargs) -> None:
    """Pipelines and trainers do not hand them on as they are."""
    with dispatcher.lock:
        if dispatcher.calls:
            return
        task_pipelines.give_the_batch_its_names(dispatcher.model, args, kwargs)
        if kwargs.get("adapter_names") is None:
            trainers.refuse_dropped_names(dispatcher)
            diffusers.add_names(dispatcher.model, args, kwargs)


def _enter(
    tracer: frames.Tracer,
    module: nn.Module,
    method: str,
    plain: Method,
    args: Sequence[object],
    kwargs: Kwargs,
) -> object:
    """`forward` or `generate`, of the model or of its core."""
    dispatcher: Dispatcher | None = state_of(module)  # accelerate's wrapper of a method outlives `unprepare`
    if dispatcher is None or continuous_batching.takes(kwargs):
        return frames.call_traced(tracer, plain, (module, *args), kwargs)
    if module is dispatcher.model:
        _take_names_from_callers(dispatcher, args, kwargs)
    with dispatcher.entered(tracer, module, args, kwargs, generates=method == "generate") as call:
        if module is dispatcher.core and method == "generate":
            return generate.run(dispatcher, call, plain, args, kwargs)
        if module is dispatcher.core:
            with diffusers.scaled_as_asked(module, kwargs, call):
                return dispatcher.forward(call, module, tracer or call.tracer, args, kwargs)
        configs = module.peft_config.values()  # type: ignore[operator]
        if call.mix is not None and any(getattr(each, "alora_invocation_tokens", None) for each in configs):
            # PEFT finds aLoRA's offsets by it, and drops it.
            kwargs["adapter_names"] = columns(call.mix)[0][0]
        if method == "forward" and has_own_forward(dispatcher.core):
            with trainers.around_a_replaced_forward(dispatcher, call):
                return plain(module, *args, **kwargs)
        return plain(module, *args, **kwargs)


def _entry(plain: Method, name: str) -> Method:
    @frames.never_a_graph
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            # We are inside a function that someone else traces. Without a mix, PEFT's own code will do.
            if kwargs.get("adapter_names") is None:
                return plain(self, *args, **kwargs)
            frames.break_graph("adapter_names becomes a tensor outside the graph")
        return frames.call_untraced(_enter, self, name, plain, args, kwargs)

    return method


def _in_turn(plain: Method, name: str) -> Method:
    """A change of adapters waits for other threads' calls."""

    def method(self: "_Copyable", *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return plain(self, *args, **kwargs)
        with (dispatcher := self._lora_fused).lock:
            if name.startswith(("delete", "merge", "unload")):
                deleted = eager.leaves((args, kwargs)) if name.startswith("delete") else None
                continuous_batching.refuse_while_in_use(dispatcher, name, deleted)
            result = plain(self, *args, **kwargs)
            if name.startswith(("delete", "unload")) and state_of(dispatcher.model) is dispatcher:
                dispatcher.inventory.keep_up(())  # which lets go of its memory
        return result

    return method


def _walking_once(plain: Method, name: str) -> Method:
    """Strengths may change on every step, and diffusers searches all modules for the layers each time."""

    def method(self: Any, *args: object, **kwargs: object) -> object:
        def named_modules(*args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
            if args or kwargs or torch.compiler.is_dynamo_compiling():
                return type(self).named_modules(self, *args, **kwargs)
            return self._lora_fused.inventory.all_modules()

        with overridden(self, "named_modules", named_modules):
            return plain(self, *args, **kwargs)

    return _in_turn(method, name)


def _disabling(plain: Method, _: str) -> Method:
    """Calls may run inside the block, on any thread. Only its start and its end wait for them."""

    @contextlib.contextmanager
    def method(self: "_Copyable") -> Iterator[None]:
        dispatcher, thread, block = self._lora_fused, threading.get_ident(), contextlib.ExitStack()
        with dispatcher.lock:
            block.enter_context(plain(self))
            dispatcher.disabling.append(thread)
        try:
            yield
        finally:
            with dispatcher.lock, block:
                dispatcher.disabling.remove(thread)

    return method


_CHANGES = {
    **dict.fromkeys(("load_adapter", "load_lora_adapter"), loading.undoable),
    **dict.fromkeys(("add_adapter", "add_weighted_adapter"), loading.undoable),
    **dict.fromkeys(
        (
            "set_adapter", "delete_adapter", "delete_adapters", "merge_adapter", "unmerge_adapter",
            "disable_adapter_layers", "enable_adapter_layers", "disable_adapters", "enable_adapters",
            "unload", "merge_and_unload", "unload_lora",
        ),
        _in_turn,
    ),
    "set_adapters": _walking_once,
    "disable_adapter": _disabling,
}  # fmt: skip


def _wrapped(plain: type, wrappers: Mapping[str, Callable[[Method, str], Method]]) -> dict[str, object]:
    """Each keeps its signature, which transformers and its trainers read."""
    found = {name: getattr(plain, name) for name in wrappers if hasattr(plain, name)}
    return {name: functools.wraps(own)(wrappers[name](own, name)) for name, own in found.items()}


def _changing_methods(plain: type) -> dict[str, object]:
    return _wrapped(plain, _CHANGES)


def _all_methods(plain: type) -> dict[str, object]:
    own = {"forward": _entry, "generate": _entry, "enable_input_require_grads": trainers.without_piling_hooks}
    return _wrapped(plain, {**_CHANGES, **continuous_batching.METHODS, **own})


class _Copyable(Mixin):
    _lora_fused: Dispatcher

    def _plain_attributes(self) -> dict[str, object]:
        # transformers' compiled call is bound to this model, and would run its weights for a copy.
        return {
            k: value for k, value in super()._plain_attributes().items() if k != transformers.COMPILED_CALL
        }

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Module:
        dispatcher = self._lora_fused
        is_part = id(dispatcher.model) in memo
        twin = memo[id(self)] = object.__new__(self._plain_class)
        twin.__setstate__(copy.deepcopy(self._plain_attributes(), memo))
        if not is_part:
            with dispatcher.lock:
                dispatcher.inventory.keep_up(list(dispatcher.inventory.adapters))
            inventory, runner = dispatcher.inventory, dispatcher.runner
            count, rank = inventory.room.adapters or None, inventory.max_rank
            _prepare(twin, count, rank, runner and Runner(runner.compile_args))
        return twin


class _Model(_Copyable):
    def __delattr__(self: Any, name: str) -> None:
        plain_class(self).__delattr__(self, name)
        # The last step of `merge_and_unload` and `unload`, but also of deleting the last adapter.
        if name == "peft_config" and not _has_lora(self) and not diffusers.takes_loras_later(self):
            unprepare(self)

    def _replicate_for_data_parallel(self: Any) -> nn.Module:
        """A replica has copies of the weights, which we know nothing of."""
        replica: nn.Module = plain_class(self)._replicate_for_data_parallel(self)
        restore(replica)
        return replica

    def _enable_peft_forward_hooks(
        self: Any, *args: object, **kwargs: Any
    ) -> contextlib.AbstractContextManager[None]:
        """Hooks are what Dynamo misses and an exception leaves behind, so the call carries their values."""
        is_ours = not torch.compiler.is_dynamo_compiling() and self._lora_fused.calls
        if not is_ours or not peft.hooks_only_carry_arguments(self):
            return self._plain_class._enable_peft_forward_hooks(self, *args, **kwargs)
        if kwargs.get("alora_offsets") is not None:
            call = self._lora_fused.calls[-1]
            if (kwargs.get("num_beams") or 1) > 1 or any(len(row) > 1 for row in call.mix or ()):
                raise ValueError("aLoRA takes neither beam search nor several adapters in one row")
            call.layer_kwargs["alora_offsets"] = kwargs["alora_offsets"]
        return contextlib.nullcontext()
