"""TRL gives the core a forward that skips ours and calls the backbone, so that is what we compile."""

import contextlib
from collections.abc import Iterator

import torch

from ..._compat import frames
from ..call.dispatcher import Call, Dispatcher


@contextlib.contextmanager
def around_a_replaced_forward(dispatcher: Dispatcher, call: Call) -> Iterator[None]:
    backbone = getattr(dispatcher.core, "base_model", dispatcher.core)

    @frames.never_a_graph
    def forward(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling() or call.is_inside:
            return type(backbone).forward(backbone, *args, **kwargs)
        return dispatcher.forward(call, backbone, call.tracer, args, kwargs)

    with contextlib.ExitStack() as stack:
        if call.mix is not None:  # for the layers that it calls beside the backbone
            stack.enter_context(dispatcher.routed(call))
        if backbone is not dispatcher.core and "forward" not in vars(backbone):
            vars(backbone)["forward"] = forward
            stack.callback(vars(backbone).pop, "forward")
        yield
