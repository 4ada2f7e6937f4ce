"""One excerpt as the boxes and the diff that the page draws."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.torch_internals import example, storage_id
from lora_fused_patterns.view import effects

from .listing import Listing, function_name, type_of
from .names import short_path

_ONLY_LAY_OUT = ("reshape", "contiguous", "size")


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
        "removed": [(" " if line in kept else "-") + line for line in old],
        "added": [(" " if line in kept else "+") + line for line in new],
    }


def _boxes(graph: fx.Graph, paths: Mapping[str, str]) -> list[dict[str, Any]]:
    """In order, each with the positions of those that it reads."""
    boxes: list[dict[str, Any]] = []
    drawn: dict[fx.Node, int] = {}
    for node in graph.nodes:
        if node.op == "output" or (node.op == "placeholder" and not node.users):
            continue
        title = paths.get(node.name, node.name) if node.op == "placeholder" else _title(node)
        sources = [drawn[source] for source in node.all_input_nodes]
        drawn[node] = len(boxes)
        boxes.append(
            {"title": title, "kind": _kind(node, title), "type": type_of(example(node)), "from": sources}
        )
        if node.target is operator.setitem:
            drawn[node.all_input_nodes[0]] = drawn[node]  # later calls read what it wrote
    return boxes


def _kind(node: fx.Node, title: str) -> str:
    if node.op == "placeholder":
        return "weight" if "." in title else "input"
    if title.startswith("lora_fused."):
        return "fused"
    sources = [example(source) for source in node.all_input_nodes]
    is_view = sources and storage_id(sources[0]) == storage_id(example(node)) and not effects.written(node)
    return "view" if is_view or effects.name_of(node) in _ONLY_LAY_OUT else "call"


def _title(node: fx.Node) -> str:
    if isinstance(node.target, str):
        return node.target
    if node.target is getattr:
        return str(node.args[1])
    if node.target is operator.getitem:
        return f"[{node.args[1]}]" if isinstance(node.args[1], int) else "index"
    name = function_name(node.target).removeprefix("torch.ops.").removesuffix(".default")
    return name if name.startswith("lora_fused.") else name.rpartition(".")[2]
