"""`explain`: a report for one call, without lowering anything."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from lora_fused_patterns import torch_internals
from lora_fused_patterns.torch_internals import Compiled

from ._backend import rewrite_and_lower
from ._options import parse_options
from ._report import Report, capture


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Trace `model(*args, **kwargs)` anew, run it once, and report what the backend rewrites."""
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    options = parse_options(None, None)

    # Dynamo reuses a trace only for the backend that made it, and this one is new.
    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        return rewrite_and_lower(graph, options, lambda: graph.forward)

    with capture() as report:
        torch_internals.trace_apart(torch_internals.uncompiled(model), backend, args, kwargs)
    return report
