"""The private names of torch_xla and of Dynamo's bridge to it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from . import private
from .dynamo import Compiled


def stamp_of(tensor: torch.Tensor) -> int:
    """An XLA tensor has no address, but a number that is new after every write."""
    return private("torch_xla:_XLAC._xla_get_tensor_id")(tensor)


def compute_on_xla(tensors: list[torch.Tensor]) -> None:
    """Start what these lazy tensors wait for as one program, and leave all others as they are."""
    private("torch_xla:_XLAC._xla_sync_multi")(tensors, devices=[], wait=False, sync_xla_data=True)


def xla_memory_of(tensors: list[torch.Tensor]) -> list[int]:
    """A number for each one's device memory. What they wait for is computed first."""
    if not tensors:
        return []
    compute_on_xla(tensors)
    private("torch_xla:_XLAC._xla_wait_device_ops")([])
    return private("torch_xla:_XLAC._get_tensors_handle")(tensors)


def run_openxla(
    graph: fx.GraphModule, inputs: Sequence[Any], around: Callable[[fx.GraphModule, Any], Compiled]
) -> Compiled:
    """As `run_backend`, with `around(part, compile_it)` in charge of the forward and the backward graph."""
    make_boxed_func = private("functorch.compile:make_boxed_func")
    aot_autograd = private("torch._dynamo.backends.common:aot_autograd")
    xla_backend_helper = private("torch._dynamo.backends.torchxla:xla_backend_helper")

    def compile_part(part: fx.GraphModule, fakes: Any) -> Compiled:
        return make_boxed_func(around(part, lambda: xla_backend_helper(part, fakes)))

    return aot_autograd(fw_compiler=compile_part)(graph, list(inputs))
