"""Loading an adapter, all or nothing.

PEFT's loading stops half way: the adapter is listed, its weights are partly random, and an initialisation
such as PiSSA has already changed the base weights.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lora_fused_patterns.driver import without_collections

from ..._compat import eager, peft
from ..call.dispatcher import Dispatcher
from ..subclassing import state_of

# With their threads. A pipeline calls `load_adapter`, and that calls `add_adapter`.
_loading: set[tuple[nn.Module, int]] = set()


def name_in(args: Sequence[object], kwargs: Mapping[str, object]) -> str:
    """Of the adapter that a method with these arguments loads."""
    name = kwargs.get("adapter_name", args[1] if args[1:] else "default")
    return name if isinstance(name, str) else ""


def undoable(plain: Callable[..., object], method_name: str) -> Callable[..., object]:
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        dispatcher: Dispatcher = state_of(self)
        with dispatcher.lock, contextlib.ExitStack() as stack:
            if torch.is_inference_mode_enabled() and not any(map(Tensor.is_inference, self.parameters())):
                stack.enter_context(torch.inference_mode(False))  # or the new weights would fail the guards
            stack.enter_context(undone_on_failure(dispatcher.model, name_in(args, kwargs)))
            result = plain(self, *args, **kwargs)
        if method_name.startswith("load"):
            with dispatcher.lock:
                dispatcher.inventory.keep_up(())
        return result

    return method


def _modules_that_may_change(model: nn.Module, name: str) -> Iterator[nn.Module]:
    """All but those of the other adapters, which with many adapters are most."""
    waiting = [model]
    while waiting:
        yield (module := waiting.pop())
        holds_adapters = peft.is_adapted(module)
        for key, child in module.named_children():
            if (
                holds_adapters
                and key in getattr(module, "adapter_layer_names", ())
                and isinstance(child, nn.ModuleDict)
            ):
                yield child
                waiting += [child[name]] if name in child else []
            else:
                waiting.append(child)


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    both = {**eager.parameters_of(module), **eager.buffers_of(module)}
    return {key: tensor for key, tensor in both.items() if tensor is not None}


def _ids(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


class _Before:
    """All that loading an adapter of this name may change."""

    @without_collections()  # these many small objects would set off a walk of the whole heap
    def __init__(self, model: nn.Module, name: str) -> None:
        attributes = [vars(module) for module in _modules_that_may_change(model, name)]
        inner = [each for own in attributes for each in own.values() if isinstance(each, (dict, list, set))]
        self._held: list[Any] = attributes + inner
        self._copies = [each.copy() if each else () for each in self._held]
        self._modes: dict[nn.Module, bool] = {}
        self._memory: dict[Tensor, tuple[bool, Tensor]] = {}
        self._values: dict[Tensor, Tensor] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            self._modes[module] = module.training
            for key, tensor in _own_tensors(module).items():
                self._memory[tensor] = tensor.requires_grad, tensor.data
                if f".{name}." in f".{path}.{key}.":
                    self._values[tensor] = tensor.detach().clone()

    def keep_what_is_overwritten(self, model: nn.Module, incoming: Mapping[str, Tensor], *_: object) -> None:
        """An adapter's file may hold biases and embeddings of the base."""
        for path, _dot, key in (each.rpartition(".") for each in incoming):
            with contextlib.suppress(AttributeError):  # loading reports the keys that fit nothing
                tensor = _own_tensors(model.get_submodule(path)).get(key)
                if tensor is not None and tensor in self._memory and tensor not in self._values:
                    self._values[tensor] = tensor.detach().clone()

    def restore(self) -> None:
        for container, before in zip(self._held, self._copies, strict=True):
            if _ids(container) == _ids(before):  # diffusers' configs refuse to be written
                continue
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for module, training in self._modes.items():
            module.training = training
        for tensor, (requires_grad, data) in self._memory.items():
            if eager.owns_memory(tensor):
                tensor.data = data
            if tensor in self._values:
                tensor.data.copy_(self._values[tensor])
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)


@contextlib.contextmanager
def undone_on_failure(model: nn.Module, name: str) -> Iterator[None]:
    if (load := (model, threading.get_ident())) in _loading:
        yield
        return
    before = _Before(model, name)
    _loading.add(load)
    try:
        with model.register_load_state_dict_pre_hook(before.keep_what_is_overwritten):
            yield
    except BaseException:
        before.restore()
        raise
    finally:
        _loading.remove(load)
