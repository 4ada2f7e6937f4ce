"""The private names of torch_xla and of Dynamo's bridge to it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .dynamo import Compiled


def compute_on_xla(tensors: list[torch.Tensor]) -> None:
    """Start what these lazy tensors wait for as one program, and leave all others as they are."""
    sys.modules["torch_xla"]._XLAC._xla_sync_multi(tensors, devices=[], wait=False, sync_xla_data=True)


def xla_memory_of(tensors: list[torch.Tensor]) -> list[int]:
    """A number for each one's device memory. What they wait for is computed first."""
    if not tensors:
        return []
    compute_on_xla(tensors)
    sys.modules["torch_xla"]._XLAC._xla_wait_device_ops([])
    return sys.modules["torch_xla"]._XLAC._get_tensors_handle(tensors)


def run_openxla(
    graph: fx.GraphModule, inputs: Sequence[Any], around: Callable[[fx.GraphModule, Any], Compiled]
) -> Compiled:
    """As `run_backend`, with `around(part, compile_it)` in charge of the forward and the backward graph."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.torchxla import xla_backend_helper

    def compile_part(part: fx.GraphModule, fakes: Any) -> Compiled:
        return make_boxed_func(around(part, lambda: xla_backend_helper(part, fakes)))

    return aot_autograd(fw_compiler=compile_part)(graph, list(inputs))
