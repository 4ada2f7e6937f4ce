"""Looking into the autograd function in which bitsandbytes wraps its 4-bit matmul for training."""

import operator
import re
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..torch_internals import example, registered_name

FOUR_BIT_MATMUL = "bitsandbytes.gemm_4bit"
_IN_BITSANDBYTES = re.compile(r'File ".*[/\\]bitsandbytes[/\\][^"]*", line \d+.*\n(?!(?s:.)*File ")')


class Wrapped(NamedTuple):
    """The inner call, with the outer graph's nodes as its arguments."""

    wrapper: fx.Node
    args: Any
    kwargs: Any


def _calls(body: fx.GraphModule) -> list[fx.Node]:
    calls = (node for node in body.graph.nodes if node.op.startswith("call"))
    return [node for node in calls if isinstance(example(node), Tensor)]


def wrapped_in(wrapper: fx.Node) -> Wrapped | None:
    """Only in bitsandbytes' own function, since another's backward could be anything."""
    if registered_name(wrapper.target) != "higher_order.autograd_function_apply":
        return None
    names = (getattr(each, "target", "") for each in wrapper.args[:2])
    forward, backward = (getattr(wrapper.graph.owning_module, name, None) for name in names)
    if forward is None or backward is None or not (calls := _calls(forward)) or not _calls(backward):
        return None
    *views, call = calls
    if not all(_IN_BITSANDBYTES.search(each.stack_trace or "") for each in (*calls, *_calls(backward))):
        return None
    if registered_name(call.target) != f"{FOUR_BIT_MATMUL}.default" or any(v.target != "view" for v in views):
        return None
    if forward.graph.output_node().all_input_nodes[0] is not call:
        return None
    inner = forward.graph.find_nodes(op="placeholder")
    outer: dict[Any, Any] = dict(zip(inner[::-1], wrapper.args[:1:-1], strict=False))  # `ctx` may come first
    for view in views:  # of the packed weight, whose shape means nothing
        outer[view] = outer[view.args[0]]
    return Wrapped(wrapper, *fx.node.map_arg((call.args, call.kwargs), outer.__getitem__))


def result_of_wrapped(node: fx.Node) -> Wrapped | None:
    """Newer torch returns a tuple, and under a checkpoint adds inner values that nothing reads."""
    if node.target is operator.getitem and node.args == (node.prev, 0):
        is_only_use = not any(user.users for user in node.prev.users if user is not node)
        return wrapped_in(node.prev) if is_only_use and isinstance(example(node.prev), tuple) else None
    return None if isinstance(example(node), tuple) else wrapped_in(node)
