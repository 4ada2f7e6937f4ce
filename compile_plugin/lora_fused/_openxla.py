"""`openxla`, kept clear of two faults of its bridge, which tells tensors apart by their device memory."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from lora_fused_patterns.torch_internals import example, storage_id, symbolic
from lora_fused_patterns.view.sizes import shape_of

from ._compat import xla
from ._compat.dynamo import Compiled


def lower(graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    return xla.run_openxla(graph, inputs, _compile_part)


def _compile_part(part: fx.GraphModule, openxla: Callable[[], Compiled]) -> Compiled:
    """A forward or a backward graph. Neither writes to its inputs."""
    _drop_idle_views(part)
    run, traced_sizes = openxla(), set()

    def call(*args: Any) -> Any:
        sizes = tuple(each for each in args if not isinstance(each, Tensor))
        if sizes in traced_sizes:
            return run(*args)
        outputs = run(*_apart(args))
        traced_sizes.add(sizes)
        return outputs

    return call


def _memory(node: Any) -> Any:
    value = example(node) if isinstance(node, fx.Node) else None
    if not isinstance(value, Tensor):
        return None
    steps = [symbolic(step) for step in (*value.stride(), value.storage_offset())]
    return storage_id(value), value.dtype, shape_of(value), steps


def _drop_idle_views(part: fx.GraphModule) -> None:
    """The bridge loses an output such as `weight[0:]`, and our ops save what they are given."""
    for node in list(part.graph.nodes):
        if (
            node.op == "call_function"
            and node.args
            and (own := _memory(node))
            and own == _memory(node.args[0])
        ):
            node.replace_all_uses_with(node.args[0])
            part.graph.erase_node(node)
    part.recompile()


def _apart(args: Sequence[Any]) -> list[Any]:
    """Inputs that share memory in the first call, as fresh clones do, would be read as one ever after."""
    tensors = [each for each in args if isinstance(each, Tensor) and each.device.type == "xla"]
    seen, own = set(), []
    memory_of = dict(zip(map(id, tensors), xla.xla_memory_of(tensors), strict=True))
    for each in args:
        memory = memory_of.get(id(each))
        own.append(each.cpu().to(each.device) if memory in seen else each)
        seen |= {memory} - {None}
    return own
