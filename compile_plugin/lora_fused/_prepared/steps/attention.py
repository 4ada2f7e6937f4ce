"""Attention for one token, without a copy of the cache for each query head.

sdpa(q[b, h*g, 1], repeat(k), repeat(v)) = sdpa(q[b, h, g], k, v): a group's heads attend as its tokens would.
"""

import itertools
from typing import Any

import torch.nn.functional as F
from torch import fx

from lora_fused_patterns.rewrite.builder import Builder
from lora_fused_patterns.torch_internals import example, faking, is_plain_tensor, symbolic
from lora_fused_patterns.view import effects

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_ALL = slice(None)
_NEW_THIRD_AXIS = (_ALL, _ALL, None, _ALL, _ALL)


def fold_query_groups(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        key, value = (example(arguments[name]) for name in ("key", "value"))
        # Asking joins the two symbols. With one for each layer's values, no two layers would be alike.
        if key.shape[-2] == value.shape[-2] and _attends_for_one_token(arguments):
            _fold(node, arguments)
    module.recompile()


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(symbolic, example(node).shape))


def _attends_for_one_token(arguments: dict[str, Any]) -> bool:
    tensors = [arguments[name] for name in _ARGUMENTS[:4] if arguments.get(name) is not None]
    if not all(is_plain_tensor(example(each)) and example(each).dim() == 4 for each in tensors):
        return False
    is_plain = not any(arguments.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    return is_plain and _shape(arguments["query"])[2] == 1


def _repetition(node: fx.Node) -> list[fx.Node] | None:
    """The nodes from `x[:, :, None].expand(b, h, g, n, d).reshape(b, h * g, n, d)` back to x."""
    steps = [node]
    for name in ("reshape", "expand", "getitem"):
        if effects.name_of(steps[-1]) != name or not steps[-1].args:
            return None
        steps.append(steps[-1].args[0])  # type: ignore[arg-type]
    merged, expanded, indexed, source = steps
    if indexed.args[1] != _NEW_THIRD_AXIS or (len(_shape(source)), len(_shape(expanded))) != (4, 5):
        return None
    rows, heads, group, *others = _shape(expanded)
    is_repeated = (_shape(source), _shape(merged)) == ((rows, heads, *others), (rows, heads * group, *others))
    return steps if is_repeated else None


def _writes_between(first: fx.Node, last: fx.Node) -> bool:
    following = itertools.accumulate(itertools.repeat(None), lambda node, _: node.next, initial=first)
    return any(map(effects.written, itertools.takewhile(lambda node: node is not last, following)))


def _fold(node: fx.Node, arguments: dict[str, Any]) -> None:
    query, mask, graph = arguments["query"], arguments.get("attn_mask"), node.graph
    keys, values = _repetition(arguments["key"]), _repetition(arguments["value"])
    if keys is None or values is None or any(_writes_between(own[0], node) for own in (keys, values)):
        return
    (_, all_heads, _, width), heads = _shape(query), _shape(keys[-1])[1]
    value_width = _shape(node)[3]
    if not all(isinstance(size, int) for size in (all_heads, heads, width, value_width)):
        return
    if (_shape(values[-1])[1], _shape(keys[0])[1], _shape(values[0])[1]) != (heads, all_heads, all_heads):
        return

    call = Builder(node, (), {}, ()).call

    def by_group(each: fx.Node) -> fx.Node:
        return call("unflatten", call("squeeze", each, 2), 1, (heads, all_heads // heads))

    with faking(graph):
        mask = by_group(mask) if mask is not None and _shape(mask)[1] != 1 else mask
        folded = call(
            F.scaled_dot_product_attention,
            by_group(query),
            keys[-1],
            values[-1],
            mask,
            scale=arguments.get("scale"),
        )
        # Code that follows may view the result, which sdpa gives as one dense block for each row.
        result = call("contiguous", call("reshape", folded, -1, all_heads, 1, value_width))
    node.replace_all_uses_with(result)
    for unused in dict.fromkeys([node, *keys[:-1], *values[:-1]]):
        if not unused.users:
            graph.erase_node(unused)
