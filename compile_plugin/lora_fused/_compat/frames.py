"""Who called us; pausing Dynamo for one function, and handing a call back to it.

The names are found on import, since Dynamo would trace the search if it came in a call.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

from . import private

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Tracer = Callable[..., object] | bool | None  # stands for the `torch.compile` that is at work, if one is

_set_eval_frame, _set_strategy, _Strategy, _Action = (
    private(f"torch._C._dynamo.eval_frame:{name}")
    for name in ("set_eval_frame", "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
)
break_graph: Callable[[str], None] = private("torch._dynamo:graph_break")


def callers() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def never_a_graph(fn: Function) -> Function:
    """Dynamo starts no trace at this function, but still does at those that it calls."""
    _set_strategy(fn.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return fn


@never_a_graph
def call_untraced(fn: Callable[..., T], *args: object) -> T:
    """Run `fn(tracer, *args)` with Dynamo off."""
    tracer = _set_eval_frame(None)
    try:
        return fn(tracer, *args)
    finally:
        _set_eval_frame(tracer)


def call_traced(
    tracer: Tracer, fn: Callable[..., T], args: Sequence[object], kwargs: Mapping[str, object]
) -> T:
    """Hand one call back to the `torch.compile` that `call_untraced` paused."""
    before = _set_eval_frame(tracer)
    try:
        return fn(*args, **kwargs)
    finally:
        _set_eval_frame(before)
