"""Compiling our Triton kernels on other threads while a graph is lowered, not one by one in its first run."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from lora_fused_kernels.library import TRITON
from lora_fused_kernels.lora.problem import Projection
from lora_fused_patterns.rewrite.graphs import IMPLEMENTATION
from lora_fused_patterns.torch_internals import example

from ._compat import dynamo, inductor

_log = logging.getLogger("lora_fused")


@dataclass(frozen=True)
class _Operand:
    layout: Any


def _described(value: Any) -> Any:
    """A fake tensor or a symbol is of no use on another thread."""
    return _Operand(dynamo.layout_now(value)) if isinstance(value, Tensor) else dynamo.value_now(value)


def _stand_in(value: Any) -> Any:
    if not isinstance(value, _Operand):
        return value
    shape, strides, dtype = value.layout
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _triton_calls(nodes: Iterable[fx.Node]) -> set[tuple[Any, torch.device]]:
    calls = set()
    for node in (node for node in nodes if node.meta.get(IMPLEMENTATION) == TRITON):
        arguments: Any = fx.node.map_arg(node.args, example)
        p = Projection(*arguments).without_b_biases()
        calls.add((fx.node.map_aggregate(tuple(p), _described), p.x.device))
    return calls


@contextlib.contextmanager
def building_kernels(nodes: Iterable[fx.Node]) -> Iterator[None]:
    calls = _triton_calls(nodes)
    if not calls or (threads := inductor.inductor_setting("compile_threads") or 1) == 1:
        yield
        return
    from lora_fused_kernels.lora.gpu import projection as gpu

    def build(arguments: Any, device: torch.device) -> None:
        try:
            gpu.build(Projection(*fx.node.map_aggregate(arguments, _stand_in)), device)
        except Exception:  # the first run builds whatever is missing, and raises what matters
            _log.debug("a kernel was not built ahead", exc_info=True)

    with ThreadPoolExecutor(threads, "lora_fused") as pool:
        for call in calls:
            pool.submit(build, *call)
        yield
