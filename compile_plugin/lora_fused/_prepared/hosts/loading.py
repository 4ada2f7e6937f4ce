"""Loading an adapter, all or nothing.

PEFT's loading stops half way: the adapter is listed, its weights are partly random, and an initialisation
such as PiSSA has already changed the base weights.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import eager, peft
from ..call.dispatcher import Dispatcher
from ..subclassing import state_of

_loading: set[Dispatcher] = set()  # `load_adapter` calls `add_adapter`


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
            if dispatcher not in _loading:
                _loading.add(dispatcher)
                stack.callback(_loading.remove, dispatcher)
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


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


def _ids(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


@contextlib.contextmanager
def undone_on_failure(model: nn.Module, name: str) -> Iterator[None]:
    attributes = [vars(module) for module in _modules_that_may_change(model, name)]
    held: list[Any] = [
        *attributes,
        *(v for own in attributes for v in own.values() if isinstance(v, dict | list | set)),
    ]
    containers = [(each, each.copy()) for each in held]
    modes = [(module, module.training) for module in model.modules()]
    tensors = _tensors(model)
    memory = {each: (each.requires_grad, each.data) for each in tensors.values()}
    values = {each: each.detach().clone() for key, each in tensors.items() if f".{name}." in f"{key}."}

    def keep_what_it_overwrites(_: nn.Module, incoming: Mapping[str, Tensor], *__: object) -> None:
        """An adapter's file may hold biases and embeddings of the base."""
        for key, tensor in _tensors(model).items():
            if key in incoming and tensor in memory and tensor not in values:
                values[tensor] = tensor.detach().clone()

    try:
        with model.register_load_state_dict_pre_hook(keep_what_it_overwrites):
            yield
    except BaseException:
        for container, before in containers:
            if _ids(container) == _ids(before):  # diffusers' configs refuse to be written
                continue
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for module, training in modes:
            module.training = training
        for tensor, (requires_grad, data) in memory.items():
            if eager.owns_memory(tensor):
                tensor.data = data
            if tensor in values:
                tensor.data.copy_(values[tensor])
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        raise
