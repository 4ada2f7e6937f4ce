"""Each edit as two small graphs with the same inputs, to be drawn or run apart from the model."""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx

from ..torch_internals import example, set_example, storage_id
from ..view import effects
from ..view.canonical import Value
from ..view.graph_view import GraphView
from .region import Region
from .rule import Rewrite

_MOST_STEPS_BACK = 12


class Source(NamedTuple):
    """An input, by positions in the unedited graph: the node's contents just before `read_at` runs."""

    node: int
    read_at: int


@dataclass(frozen=True, eq=False)
class Excerpt:
    part: str  # the subgraph's name; empty for the top graph
    rewrites: tuple[Rewrite, ...]
    before: fx.Graph
    after: fx.Graph
    sources: tuple[Source, ...]
    position: int  # autocast is as it is here


class ExcerptCutter:
    """Follows the edits of one graph."""

    def __init__(self, part: str, graph: fx.Graph) -> None:
        self._part = part
        self._time = {node: position for position, node in enumerate(graph.nodes)}
        self._original = dict(self._time)  # and for a replacement, what it stands for
        self._values: dict[fx.Node, Value] = {}

    def start_pass(self, view: GraphView) -> None:
        self._view, self._values = view, {value.origin: value for value in view.values}

    def cut(
        self,
        region: Region,
        created: Sequence[fx.Node],
        results: Sequence[fx.Node],
        rewrites: Sequence[Rewrite],
    ) -> Excerpt:
        """Call it when the new nodes are built, and nothing reads them yet."""
        position = self._time[self._view.values[region.position].origin]
        self._time.update(dict.fromkeys(created, position))
        roots = [root.node for root in region.roots if root.node is not None]
        new, new_inputs = self._new_calls([*results, *created])
        old, old_inputs = self._old_calls(region, new_inputs)
        inputs, writes = sorted(new_inputs | old_inputs), [node for node in old if effects.written(node)]
        sources = tuple(self._source(node, writes, position) for node in inputs)
        before, after = _copy(inputs, old, roots), _copy(inputs, new, results)
        for result, root in zip(results, roots, strict=True):
            if root in self._original:
                self._original[result] = self._original[root]
        return Excerpt(self._part, tuple(rewrites), before, after, sources, position)

    def _new_calls(self, waiting: list[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
        """With their inputs. An input must exist in the unedited graph, so shared routing comes along."""
        calls, inputs = set[fx.Node](), set[fx.Node]()
        while waiting:
            node = waiting.pop()
            if node in self._original and not self._is_slice(node):
                inputs.add(_holder(node))
            elif node not in calls:
                calls.add(node)
                waiting += node.all_input_nodes
        return calls, inputs

    def _old_calls(self, region: Region, new_inputs: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
        """The region, and the steps between it and what the new calls read, which others may share."""
        inside = {value.origin for value in region.values() if value.origin.op.startswith("call")}

        @functools.cache
        def leads_to_an_input(node: fx.Node, steps: int = _MOST_STEPS_BACK) -> bool:
            if node in new_inputs or not steps or not self._is_plumbing(node):
                return node in new_inputs
            read = [] if effects.reads_only_metadata(node) else node.all_input_nodes
            sources = [*read, *(self._writes_to(node) if _is_no_alias(node) else ())]
            return not node.all_input_nodes or any(leads_to_an_input(source, steps - 1) for source in sources)

        calls = {node for node in inside if effects.written(node)}
        reads = [(source, call) for call in calls for source in call.all_input_nodes]
        reads += [(root.node, root.origin.next) for root in region.roots if root.node is not None]
        # The rule may read an input as it was before writes that stay for others.
        end = max(region.position, *(root.position for root in region.roots))
        looked_through = {
            value.node: [w.origin for w in self._view.writes_between(value, value.position, end)]
            for value in (factor.value for factor in region.inputs if factor.value.is_tensor)
        }
        inputs = set()
        while reads:
            node, reader = reads.pop()
            node = _holder(node)
            belongs = node not in new_inputs and (node in inside or leads_to_an_input(node))
            if node in self._original and not belongs:
                inputs.add(node)
                needed = [write for write in looked_through.get(node, ()) if write < reader]
            else:
                needed = [node, *(w for w in self._writes_to(node) if w < reader and _is_no_alias(node))]
            for call in set(needed) - calls:
                calls.add(call)
                reads += [(source, call) for source in call.all_input_nodes]
        return calls, inputs

    def _writes_to(self, node: fx.Node) -> list[fx.Node]:
        value = self._values.get(node)
        found = self._view.writes_between(value, -1, len(self._values)) if value and value.is_tensor else []
        return [write.origin for write in found]

    def _is_plumbing(self, node: fx.Node) -> bool:
        value = self._values.get(node)
        if value is None or value.is_costly:
            return False
        return value.op is not None or effects.is_cheap_and_pure(node)

    def _is_slice(self, node: fx.Node) -> bool:
        """The rules take equal slices as one, so only their table has the same gradient on both sides."""
        return (
            effects.name_of(node) in ("getitem", "select", "narrow")
            and getattr(example(node), "requires_grad", False)
            and isinstance(example(node.all_input_nodes[0]), torch.Tensor)
            and not self._writes_to(node)
        )

    def _source(self, node: fx.Node, writes: Collection[fx.Node], position: int) -> Source:
        origin = self._original[node]
        own_writes = (self._time[write] for write in writes if _holder(write) is node)
        aliased = (self._time[write] for write in self._writes_to(node) if write in writes)
        return Source(origin, max(origin + 1, min([position, *own_writes, *aliased])))


def _copy(inputs: Sequence[fx.Node], calls: Iterable[fx.Node], outputs: Sequence[fx.Node]) -> fx.Graph:
    graph, twins = fx.Graph(), {}
    for node in inputs:
        twins[node] = graph.placeholder(node.name)
        set_example(twins[node], example(node))

    def twin_of(node: fx.Node) -> fx.Node:
        return twins[node if node in twins else _holder(node)]

    for node in sorted(calls):
        twins[node] = graph.node_copy(node, twin_of)
    graph.output(tuple(map(twin_of, outputs)))
    return graph


def _is_no_alias(node: fx.Node) -> bool:
    return all(storage_id(example(source)) != storage_id(example(node)) for source in node.all_input_nodes)


def _holder(node: fx.Node) -> fx.Node:
    """A write returns its target, so the two are one tensor."""
    while effects.functional_name(effects.name_of(node) or "") and effects.written(node):
        node = effects.written(node)[0]
    return node
