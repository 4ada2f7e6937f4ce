"""Pausing Dynamo for one function, and handing a call back to it."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)


def never_a_graph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts no trace at this function, but still does at those that it calls."""
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    set_code_exec_strategy(fn.__code__, skip)
    return fn


@never_a_graph
def call_untraced(fn: Callable[..., Any], *args: Any) -> Any:
    """Run `fn(tracer, *args)` with Dynamo off. `tracer` is the enclosing `torch.compile`, if there is one."""
    tracer = set_eval_frame(None)
    try:
        return fn(tracer, *args)
    finally:
        set_eval_frame(tracer)


def call_traced(tracer: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Hand one call back to the `torch.compile` that `call_untraced` paused."""
    before = set_eval_frame(tracer)
    try:
        return fn(*args, **kwargs)
    finally:
        set_eval_frame(before)
