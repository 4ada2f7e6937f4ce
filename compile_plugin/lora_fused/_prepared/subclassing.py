"""Changing one module's behaviour by giving it a subclass, so that no other model is touched."""

import contextlib
import copyreg
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

STATE = "_lora_fused"


class Mixin:
    """Pickled or copied, the module is plain again: nothing of ours ends up in a user's files."""

    _plain_class: type[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`type(model)(config)` makes a plain model."""
        plain = self._plain_class
        object.__setattr__(self, "__class__", plain)
        plain.__init__(self, *args, **kwargs)  # type: ignore[arg-type]

    def _plain_attributes(self) -> dict[str, Any]:
        attributes = dict(self._plain_class.__getstate__(self))  # type: ignore[arg-type]
        del attributes[STATE]
        return attributes

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (self._plain_class, object, None), self._plain_attributes()  # type: ignore[attr-defined]


def state_of(module: nn.Module) -> Any:
    """Not by `getattr`, which PEFT's wrappers pass on to what they wrap."""
    return vars(module).get(STATE)


def has_own_forward(module: nn.Module) -> bool:
    """Whether a `forward` set on the instance hides the class's. accelerate's device hook does not."""
    forward = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def plain_class(module: nn.Module) -> Any:
    return module._plain_class if isinstance(module, Mixin) else type(module)


def plain_forward(module: nn.Module) -> Callable[..., Any]:
    """Its own class's, unbound."""
    return plain_class(module).forward


class _EqualToPlain(type):
    """diffusers' `from_pipe` leaves out a model unless its class is `in` a tuple of the classes it takes."""

    def __eq__(cls: Any, other: object) -> bool:
        return other is cls or other is cls._plain_class

    __hash__ = type.__hash__  # caches must keep the two apart


@functools.cache
def _subclass(plain: type, mixins: tuple[type, ...], methods: Callable[[Any], dict[str, Any]] | None) -> type:
    # transformers and PEFT look models up by their class's name, and write it into saved configs.
    names = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    own = methods(plain) if methods else {}
    is_diffusers = type(plain) is type and any(
        each.__module__.startswith("diffusers.") for each in plain.__mro__
    )
    metaclass = _EqualToPlain if is_diffusers else type(plain)
    return metaclass(plain.__name__, (*mixins, plain), {**names, **own, "_plain_class": plain})


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward:
            vars(module)[name] = types.MethodType(new.forward, module)
    object.__setattr__(module, "__class__", new)


def extend(
    module: nn.Module, state: object, *mixins: type, methods: Callable[[Any], dict[str, Any]] | None = None
) -> None:
    plain: type = type(module)
    _set_class(module, _subclass(plain, mixins, methods))
    vars(module)[STATE] = state


def restore(module: Any) -> None:
    if state_of(module) is not None:
        _set_class(module, module._plain_class)
        del vars(module)[STATE]


@contextlib.contextmanager
def overridden(module: nn.Module, name: str, method: Callable[..., object]) -> Iterator[None]:
    """For this one module and this block. A method that is already the module's own stays."""
    is_ours = vars(module).setdefault(name, method) is method
    try:
        yield
    finally:
        if is_ours:
            del vars(module)[name]
