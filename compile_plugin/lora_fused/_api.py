"""`prepare`, `compile` and `unprepare`. PEFT is imported only when one of them is called."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from ._compat import dynamo

Model = TypeVar("Model")  # a module, or a diffusers pipeline


def prepare(model: Model, max_adapters: int | None = None, max_rank: int | None = None) -> Model:
    """Make the routing of a PEFT model or a diffusers pipeline a tensor, in place. No parameter moves.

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
    host, unwrapped = _host_of(model)
    host.unprepare(unwrapped)
    return model


def _prepare(
    model: Model, count: int | None, rank: int | None, compile_args: Mapping[str, Any] | None
) -> Model:
    for name, value in (("max_adapters", count), ("max_rank", rank)):
        if value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name}: expected a positive integer or None, got {value!r}")
    host, unwrapped = _host_of(model)
    host.prepare(unwrapped, count, rank, compile_args)
    return model


def _host_of(model: object) -> tuple[ModuleType, object]:
    pipeline = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", ())
    if isinstance(model, pipeline):
        return _host("pipelines"), model
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model: expected a torch.nn.Module or a diffusers pipeline, got {type(model).__name__}"
        )
    return _host("model"), dynamo.wrapped_module(model)


def _host(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"._prepared.hosts.{name}", __package__)
    except ModuleNotFoundError as error:
        raise ImportError(f"prepared models need {error.name}: install lora-fused's `peft` extra") from error
