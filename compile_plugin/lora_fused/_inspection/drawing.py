"""One excerpt as the boxes and the diff that the page draws."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from lora_fused_patterns.excerpts import Excerpt
from lora_fused_patterns.torch_internals import example

from .listing import Listing, function_name, type_of
from .names import short_path


def describe(excerpt: Excerpt, input_paths: Mapping[str, str]) -> dict[str, Any]:
    parents = [short_path(rewrite.module_path).split(".")[:-1] for rewrite in excerpt.rewrites]
    shared = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*parents, strict=False))
    parent = "".join(f"{steps[0]}." for steps in shared)
    paths = {
        node.name: short_path(input_paths[node.name]).removeprefix(parent)
        for node in excerpt.before.find_nodes(op="placeholder")
        if input_paths.get(node.name)
    }
    graphs = excerpt.before, excerpt.after
    listing = Listing(graphs, paths)
    old, new = ([listing.statement(n) for n in graph.nodes if n.op != "placeholder"] for graph in graphs)
    kept = set(old) & set(new)
    return {
        "before": _boxes(excerpt.before, paths),
        "after": _boxes(excerpt.after, paths),
        "diff": [(" " if line in kept else "-") + line for line in old]
        + [f"+{line}" for line in new if line not in kept],
    }


def _boxes(graph: fx.Graph, paths: Mapping[str, str]) -> list[dict[str, Any]]:
    """In order. Weights are lines inside the call that reads them, or they would crowd out the calls."""
    boxes: list[dict[str, Any]] = []
    drawn: dict[fx.Node, int] = {}
    for node in graph.nodes:
        is_input = node.op == "placeholder"
        if node.op == "output" or (is_input and (not node.users or "." in paths.get(node.name, ""))):
            continue
        title = paths.get(node.name, node.name) if is_input else _title(node)
        sources = node.all_input_nodes
        drawn[node] = len(boxes)
        boxes.append(
            {
                "title": title,
                "kind": "input" if is_input else "fused" if title.startswith("lora_fused.") else "call",
                "type": type_of(example(node)),
                "weights": [[paths[n.name], type_of(example(n))] for n in sources if n not in drawn],
                "from": [drawn[n] for n in sources if n in drawn],
            }
        )
        if node.target is operator.setitem and node.args[0] in drawn:
            drawn[node.all_input_nodes[0]] = drawn[node]  # later calls read what it wrote
    return boxes


def _title(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    if node.target is operator.getitem and isinstance(node.args[1], int):
        return f"[{node.args[1]}]"
    name = function_name(node.target).removeprefix("torch.ops.").removesuffix(".default")
    return name if name.startswith("lora_fused.") else name.rpartition(".")[2]
