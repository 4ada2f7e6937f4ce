"""`prepare`, `compile` and `unprepare`. PEFT is imported only when one of them is called."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from ._compat import dynamo

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: Model, max_adapters: int | None = None, max_rank: int | None = None) -> Model:
    """Make a PEFT model's routing a tensor, in place. Its parameters stay where they are.

    `max_adapters` and `max_rank` reserve room, so that loading an adapter later compiles nothing. By default
    they are what is loaded now. Calling it again is harmless.
    """
    return _prepare(model, max_adapters, max_rank, None)


def compile(
    model: Model, max_adapters: int | None = None, max_rank: int | None = None, **compile_args: Any
) -> Model:
    """`prepare`, then compile `forward` and `generate` in place. `compile_args` are `torch.compile`'s."""
    return _prepare(model, max_adapters, max_rank, compile_args)


def unprepare(model: Model) -> Model:
    """Undo `prepare` and `compile`, in place. The adapters keep their current weights."""
    _models().unprepare(_unwrapped(model))
    return model


def _prepare(
    model: Model, count: int | None, rank: int | None, compile_args: Mapping[str, Any] | None
) -> Model:
    for name, value in (("max_adapters", count), ("max_rank", rank)):
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name}: expected a positive integer or None, got {value!r}")
    _models().prepare(_unwrapped(model), count, rank, compile_args)
    return model


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return dynamo.wrapped_module(model)


def _models() -> ModuleType:
    try:
        from ._prepared.hosts import model
    except ModuleNotFoundError as error:
        raise ImportError(f"prepared models need {error.name}: install lora-fused's `peft` extra") from error
    return model
