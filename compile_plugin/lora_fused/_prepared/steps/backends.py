"""Our backend, as it lowers the prompts and the steps of `generate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from lora_fused_patterns.rewrite.graphs import parts_of
from lora_fused_patterns.torch_internals import example, is_plain_tensor, registered_name, storage_id
from lora_fused_patterns.view import effects

from ... import _backend
from ..._backend import Backend
from ..._compat import cuda_graphs, dynamo, eager
from ..._compat.dynamo import Compiled
from ..._options import CUDA_GRAPHS, Options
from ..._pieces import storages_written_by
from .attention import fold_query_groups
from .replay import WholeStep

STEP_FRAME = "lora_fused_step"  # starts the name of the function that runs one whole step
_BRANCHES = ("higher_order.cond", "higher_order.while_loop")
_INDEXED_WRITES = ("setitem", "index_put", "index_put_")


class PromptBackend(Backend):
    def finish(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
        return _backend.lower(graph, inputs, options, by_block=True)


class StepBackend(Backend):
    def finish(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
        on_xla = any(each.device.type == "xla" for each in inputs if isinstance(each, Tensor))
        if on_xla or torch.is_grad_enabled():
            return super().finish(graph, inputs, options)
        fold_query_groups(graph)
        device = device_to_record_on(graph)
        is_whole = dynamo.is_all_that_a_frame_does(graph, STEP_FRAME)
        if not is_whole or (device is None and options.inductor.get(CUDA_GRAPHS)):
            return super().finish(graph, inputs, options)  # torch's CUDA graphs record what they can of it
        written = _written_inputs(graph.graph)
        unrecorded = replace(options, inductor=options.inductor | {CUDA_GRAPHS: False})
        return WholeStep(_backend.lower(graph, inputs, unrecorded, by_block=True), device, written)


def _written_inputs(graph: fx.Graph) -> set[int]:
    written, inputs = storages_written_by(graph.nodes), graph.find_nodes(op="placeholder")
    return {position for position, node in enumerate(inputs) if storage_id(example(node)) in written}


def device_to_record_on(module: fx.GraphModule) -> torch.device | None:
    """None if some of its work is the host's, or on another device, or makes the host wait."""
    nodes = [node for part in parts_of(module).values() for node in part.graph.nodes]
    tensors = [leaf for leaf in eager.leaves(list(map(example, nodes))) if isinstance(leaf, Tensor)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) != 1 or not all(map(is_plain_tensor, tensors)) or any(map(_needs_the_host, nodes)):
        return None
    return next(filter(cuda_graphs.can_record_on, devices), None)


def _needs_the_host(node: fx.Node) -> bool:
    if effects.name_of(node) in _INDEXED_WRITES:  # by a mask, they count its elements
        indices = eager.leaves(fx.node.map_arg(node.args[1:2], example))
        return any(isinstance(each, Tensor) and each.dtype in (torch.bool, torch.uint8) for each in indices)
    is_branch = registered_name(node.target) in _BRANCHES
    return is_branch or dynamo.depends_on_data(node) or cuda_graphs.is_marked_unsafe(node.target)
