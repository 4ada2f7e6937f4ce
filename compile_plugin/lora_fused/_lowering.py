"""Handing a rewritten graph to the compiler that turns it into code."""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

import lora_fused_kernels
import lora_fused_patterns
from lora_fused_kernels import library, routing
from lora_fused_kernels.lora import projection, training
from lora_fused_kernels.lora.gather_matmul import gather_matmul
from lora_fused_kernels.xla import setup
from lora_fused_patterns.rewrite.graphs import is_our_op, parts_of

from . import _openxla
from ._compat import dynamo, inductor
from ._compat.dynamo import Compiled
from ._kernel_builds import building_kernels
from ._options import CUDA_GRAPHS, Options
from ._pieces import Lowering, lower_in_pieces


@functools.cache
def source_hash() -> str:
    """torch's caches key an op by its name, so they would serve code traced from an older body."""
    digest = hashlib.sha256()
    for module in (lora_fused_kernels.__file__, lora_fused_patterns.__file__, __file__):
        for path in sorted(Path(module).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"lora_fused-{digest.hexdigest()[:16]}"


@functools.cache
def _skip_the_dispatcher() -> None:
    """For the ops that each layer calls: without CUDA graphs, it takes as long as their launches do."""
    routes, trains = (
        (routing.route, routing.group_rows),
        (training.lay_out, training.shrink, training.expand, training.fused_backward),
    )
    for op in (gather_matmul, *routes, *trains):
        inductor.call_attribute_of(op, "directly", lambda device: library.uses_triton(device))
    inductor.call_attribute_of(
        projection.project_kernel, "directly", lambda device: device.type in ("cpu", "cuda")
    )


def _suited_to_our_ops(settings: dict[str, Any]) -> dict[str, Any]:
    if not settings.get("cpp_wrapper", inductor.inductor_setting("cpp_wrapper")):
        return settings
    warnings.warn(
        "lora_fused turned cpp_wrapper off for a rewritten graph: it crashes on ops that return lists.",
        stacklevel=2,
    )
    return settings | {"cpp_wrapper": False}


def _may_share_code(settings: dict[str, Any]) -> bool:
    """Freezing bakes weights into the code, and torch would record each piece as a CUDA graph of its own."""
    names = ("freezing", CUDA_GRAPHS)
    is_set = any(settings.get(name, inductor.inductor_setting(name)) for name in names)
    return not is_set and not torch.is_grad_enabled()


def lower(graph: fx.GraphModule, inputs: Sequence[Any], options: Options, by_block: bool = False) -> Compiled:
    """With `by_block`, layers that are alike are compiled once."""
    on_xla = any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in inputs)
    compiler = options.lower or ("openxla" if on_xla else "inductor")
    ours = [node for part in parts_of(graph).values() for node in part.graph.nodes if is_our_op(node.target)]
    if compiler == "openxla":
        setup.require(with_jax=bool(ours))
        lowering: Lowering = _openxla.lower
    elif compiler == "inductor":
        _skip_the_dispatcher()
        settings = _suited_to_our_ops(options.inductor) if ours else options.inductor
        lowering = functools.partial(inductor.run_inductor, options=settings)
    else:
        lowering = functools.partial(dynamo.run_backend, compiler)
    # A graph without our ops shares Inductor's own cache entries.
    tag = dynamo.cache_tag(source_hash()) if ours else contextlib.nullcontext()
    with tag, building_kernels(ours):
        if by_block and not on_xla and compiler != "openxla" and _may_share_code(options.inductor):
            return lower_in_pieces(graph, inputs, lowering)
        return lowering(graph, inputs)
