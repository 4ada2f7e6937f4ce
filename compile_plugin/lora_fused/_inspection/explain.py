"""`explain`: a report for one call, without lowering anything."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from .._backend import rewrite_and_lower
from .._compat import dynamo
from .._compat.dynamo import Compiled
from .._options import parse_options
from .report import Report, capture


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Trace `model(*args, **kwargs)` anew, run it once, and report what the backend rewrites."""
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    with capture() as report:
        trace_into(report, model, args, kwargs, verify=False)
    return report


def trace_into(
    report: Report, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], verify: bool
) -> None:
    """The report must be open."""
    options = parse_options(None, {"verify": verify})

    # Dynamo reuses a trace only for the backend that made it, and this one is new.
    def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        return rewrite_and_lower(graph, options, lambda: graph.forward)[0]

    model = dynamo.uncompiled(model)
    owner = getattr(model, "__self__", model)
    report._tally.meet([owner] if isinstance(owner, nn.Module) else [])
    # A prepared model turns its mix into a tensor first, and starts the trace itself.
    is_prepared = hasattr(type(owner), "_plain_class")
    dynamo.trace_apart(model, backend, args, kwargs, from_the_top=not is_prepared)
