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
        return rewrite_and_lower(graph, options, lambda: graph.forward)[0]

    model = torch_internals.uncompiled(model)
    with capture() as report:
        # A prepared model turns its mix into a tensor first, and starts the trace itself.
        is_prepared = hasattr(type(getattr(model, "__self__", model)), "_plain_class")
        torch_internals.trace_apart(model, backend, args, kwargs, from_the_top=not is_prepared)
    return report
