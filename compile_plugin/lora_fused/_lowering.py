"""Handing a rewritten graph to the compiler that turns it into code."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

import lora_fused_kernels
import lora_fused_patterns
from lora_fused_kernels.xla import setup
from lora_fused_patterns import torch_internals
from lora_fused_patterns.graphs import is_our_op, parts_of
from lora_fused_patterns.torch_internals import Compiled

from . import _openxla
from ._kernel_builds import building_kernels
from ._options import Options


@functools.cache
def source_hash() -> str:
    """torch's caches key an op by its name, so they would serve code traced from an older body."""
    digest = hashlib.sha256()
    for module in (lora_fused_kernels.__file__, lora_fused_patterns.__file__, __file__):
        for path in sorted(Path(module).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"lora_fused-{digest.hexdigest()[:16]}"


def lower(graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
    on_xla = any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in inputs)
    compiler = options.lower or ("openxla" if on_xla else "inductor")
    ours = [node for part in parts_of(graph).values() for node in part.graph.nodes if is_our_op(node.target)]
    if compiler == "openxla":
        setup.require(with_jax=bool(ours))
    # A graph without our ops shares Inductor's own cache entries.
    tag = torch_internals.cache_tag(source_hash()) if ours else contextlib.nullcontext()
    with tag, building_kernels(ours):
        if compiler == "inductor":
            return torch_internals.run_inductor(graph, inputs, options.inductor)
        if compiler == "openxla":
            return _openxla.lower(graph, inputs)
        return torch_internals.run_backend(compiler, graph, inputs)
