"""Lowering a repeated block once: a graph is cut between a model's layers, and equal pieces share code."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lora_fused_patterns.rewrite.rule import dotted
from lora_fused_patterns.torch_internals import example, is_plain_tensor, storage_id, symbolic
from lora_fused_patterns.view import effects

from ._compat import dynamo
from ._compat.dynamo import Compiled

Lowering = Callable[[fx.GraphModule, Sequence[Any]], Compiled]

_FEWEST_REPEATS = 3
# The first sets no mode. The other two share a handle, which cannot leave its piece.
_HARMLESS_BARRIERS = ("_log_api_usage_once", "_enter_autocast", "_exit_autocast")


class _Piece:
    """Consecutive nodes. Two pieces of one `form` compute the same function of their inputs."""

    def __init__(self, nodes: list[fx.Node], sizes: dict[Any, fx.Node]) -> None:
        """`sizes` are the graph's inputs that give each symbol its value."""
        self.nodes, inside = nodes, set(nodes)
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
        self._same = {node: sizes.get(symbolic(example(node)), node) for node in read if _is_size(node)}
        symbols = {symbol for node in (*read, *nodes) for symbol in dynamo.symbols_in(example(node))}
        self._has_its_symbols = symbols <= sizes.keys()
        needed = [node for symbol, node in sizes.items() if symbol in symbols]
        self.inputs = list(dict.fromkeys([*needed, *(self._same.get(node, node) for node in read)]))
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self.form = self._form()

    def _form(self) -> Hashable:
        number = {node: i for i, node in enumerate((*self.inputs, *self.nodes))}

        def spelled(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                return fx.Node, number[self._same.get(argument, argument)]
            return argument if isinstance(argument, int | float | str | torch.device) else (id(argument),)

        # As text, 1 differs from 1.0 and True, and 0.0 from -0.0.
        calls = [
            (node.op, node.target, repr(fx.node.map_aggregate((node.args, node.kwargs), spelled)))
            for node in self.nodes
        ]
        layouts = [_layout(example(node)) for node in self.inputs]
        return tuple(layouts), tuple(calls), tuple(number[node] for node in self.outputs)

    def stands_alone(self) -> bool:
        """Only plain tensors and sizes cross its borders, and it writes to no input that has an alias."""
        crossing = (*self.inputs, *self.outputs)
        if not all(_is_size(node) or is_plain_tensor(example(node)) for node in crossing):
            return False
        holders = Counter(storage_id(example(node)) for node in self.inputs)
        return self._has_its_symbols and all(holders[each] <= 1 for each in storages_written_by(self.nodes))

    def as_module(self, root: fx.GraphModule) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(self.inputs)}
        for node, copy in copies.items():
            copy.meta["example_value"] = example(node)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, lambda each: copies[self._same.get(each, each)])
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule(root, graph)


def storages_written_by(nodes: Iterable[fx.Node]) -> set[int | None]:
    return {storage_id(example(each)) for node in nodes for each in effects.written(node)}


def _is_size(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _layout(value: Any) -> Hashable:
    if not is_plain_tensor(value):
        return symbolic(value) if isinstance(value, torch.SymInt) else id(value)
    numbers = (*value.shape, *value.stride(), value.storage_offset())
    return *map(symbolic, numbers), value.dtype, value.device, value.requires_grad


def _runs_by_block(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """A block is the outermost module that has a number for its name, as in "model.layers.3"."""

    def block(node: fx.Node) -> str | None:
        paths = (dotted(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
        return next((path for path in paths if path.rpartition(".")[2].isdigit()), None)

    return [list(run) for _, run in itertools.groupby(nodes, block)]


def _with_shared_indices_apart(run: list[fx.Node], written: Collection[int | None]) -> list[list[fx.Node]]:
    """The first layer also works out the routing for all the others. Without that, it is like them."""
    inside, movable = set(run), set[fx.Node]()
    for node in run:
        values = [example(each) for each in (node, *node.all_input_nodes)]
        are_indices = all(is_plain_tensor(each) and not each.is_floating_point() for each in values)
        is_free = are_indices and not any(storage_id(each) in written for each in values)
        if is_free and all(each in movable or each not in inside for each in node.all_input_nodes):
            movable.add(node)
    shared: set[fx.Node] = set()
    for node in reversed(run):
        if node in movable and any(user in shared or user not in inside for user in node.users):
            shared.add(node)
    parts = [node for node in run if node in shared], [node for node in run if node not in shared]
    return [part for part in parts if part]


def _may_be_cut(node: fx.Node) -> bool:
    """Each piece is lowered in the ambient state, and from the shapes that the fake tensors have now."""
    sets_a_mode = effects.is_barrier(node) and getattr(node.target, "__name__", "") not in _HARMLESS_BARRIERS
    return not sets_a_mode and not effects.reshapes_in_place(node) and not dynamo.depends_on_data(node)


def _cut(graph: fx.Graph) -> list[_Piece]:
    """Nothing, unless a block repeats. What does not repeat stays together."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    runs = _runs_by_block(nodes)
    if len(runs) < _FEWEST_REPEATS or not all(map(_may_be_cut, graph.nodes)):
        return []
    sizes = {symbolic(example(node)): node for node in graph.find_nodes(op="placeholder") if _is_size(node)}
    written = storages_written_by(nodes)
    blocks = [_Piece(part, sizes) for run in runs for part in _with_shared_indices_apart(run, written)]
    counts = Counter(block.form for block in blocks)

    def repeats(block: _Piece) -> bool:
        return counts[block.form] >= _FEWEST_REPEATS and bool(block.outputs) and len(block.nodes) > 1

    pieces: list[_Piece] = []
    for is_repeated, group in itertools.groupby(blocks, repeats):
        own = list(group)
        pieces += own if is_repeated else [_Piece([node for block in own for node in block.nodes], sizes)]
    return pieces if len(pieces) > 1 and all(piece.stands_alone() for piece in pieces) else []


def lower_in_pieces(module: fx.GraphModule, inputs: Sequence[Any], lower: Lowering) -> Compiled:
    """For a graph that needs no gradient. One that cannot be cut is lowered whole."""
    if not (pieces := _cut(module.graph)):
        return lower(module, inputs)
    graph, lowered = fx.Graph(), dict[Hashable, Compiled]()
    values = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}
    for piece in pieces:
        if piece.form not in lowered:
            examples = [dynamo.as_backend_input(example(node)) for node in piece.inputs]
            lowered[piece.form] = _as_function(lower(piece.as_module(module), examples))
        results = graph.call_function(lowered[piece.form], tuple(values[node] for node in piece.inputs))
        for i, node in enumerate(piece.outputs):
            values[node] = graph.call_function(operator.getitem, (results, i))
    graph.node_copy(module.graph.output_node(), values.__getitem__)
    return fx.GraphModule({}, graph).forward


def _as_function(compiled: Compiled) -> Compiled:
    """A graph's code needs a plain name for what it calls."""

    def piece(*inputs: Tensor | int) -> Any:
        return compiled(*inputs)

    return piece
