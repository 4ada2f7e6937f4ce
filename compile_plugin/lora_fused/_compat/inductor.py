"""Inductor's private names."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from . import private
from .dynamo import Compiled


def inductor_modes() -> dict[str, dict[str, Any]]:
    return private("torch._inductor:list_mode_options")()


def inductor_setting(name: str) -> Any:
    return operator.attrgetter(name)(private("torch._inductor.config"))


def inductor_option_types() -> dict[str, Any]:
    config = private("torch._inductor.config")
    return {name: config.get_type(name) for name in config.get_config_copy()}


def run_inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Compiled:
    """Through the wrapper that `torch.compile` uses itself, so that its side settings apply too."""
    compiled: Compiled = private("torch:_TorchCompileInductorWrapper")(None, options, None)(graph, inputs)
    return compiled


def call_attribute_of(op: Any, attribute: str, is_wanted: Callable[[torch.device], bool]) -> None:
    """Inductor's Python code will call that attribute of an opaque op, in place of the op."""
    lowerings, V = private("torch._inductor.lowering:lowerings"), private("torch._inductor.virtualized:V")
    private("torch._inductor.lowering:make_fallback")(op)
    as_usual = lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        first = len(V.graph.operations)
        result = as_usual(*args, **kwargs)
        calls: list[Any] = [] if V.graph.cpp_wrapper else V.graph.operations[first:]
        for call in calls:
            if getattr(call, "op_overload", None) is op and is_wanted(call.get_device()):
                call.python_kernel_name += f".{attribute}"
        return result

    lowerings[op] = lower
