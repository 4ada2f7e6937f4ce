"""The canonical view of one graph: its values, who uses them, and what is written when."""

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import networkx as nx
import torch
from torch import fx

from ..torch_internals import example, is_plain_tensor, is_readable, storage_id, symbolic
from . import effects, spellings
from .canonical import Add, Cast, Integers, Op, Product, Reshape, StoredLinear, Value, Where, operands
from .sizes import Size, memory_order
from .wrapped import FOUR_BIT_MATMUL, Wrapped, result_of_wrapped

T = TypeVar("T")


@dataclass
class _Call:
    view: "GraphView"
    result: Value

    def may_skip(self, value: Value) -> bool:
        source, call = value.inputs[0], self.result
        return value.epoch == call.epoch and not self.view.writes_between(
            source, source.position, call.position
        )

    def step(self, op: Op, shape: Sequence[Size] | None = None, dtype: torch.dtype | None = None) -> Value:
        result = self.result
        like = result.example if dtype is None else torch.empty(0, dtype=dtype, device="meta")
        value = Value(like, result.origin, result.position, result.epoch)
        value.identity = op if isinstance(op, Integers) else value
        value.shape = result.shape if shape is None else tuple(shape)
        _define(value, op)
        return value


def _define(value: Value, op: Op) -> None:
    value.op, value.inputs = op, operands(op)
    if isinstance(op, Add):
        biased = any(sum(size != 1 for size in side.shape) <= 1 for side in value.inputs)
        value.contracts = biased and any(side.contracts for side in value.inputs)
    elif isinstance(op, Product | Reshape | Cast | Where):
        value.contracts = (isinstance(op, Product) and op.contracts) or any(v.contracts for v in value.inputs)


def _reached(graph: nx.DiGraph, starts: Iterable[T]) -> list[T]:
    """Not by `nx.descendants`, which counts a view's nodes first and would make the pass quadratic."""
    return list(itertools.chain.from_iterable(nx.bfs_layers(graph, list(starts))))


def ancestors_among(values: Collection[Value], starts: Iterable[Value]) -> list[Value]:
    """Those of the values that the starts are, or are computed from by way of them alone."""
    reads = nx.DiGraph({value: [each for each in value.inputs if each in values] for value in values})
    return _reached(reads, (start for start in starts if start in values))


class GraphView:
    """Built in one pass, and changes nothing."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.values: list[Value] = []
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self._current: dict[fx.Node, Value] = {}
        self._aliases: dict[int | None, list[fx.Node]] = defaultdict(list)
        self._writes: dict[int | None, list[int]] = defaultdict(list)
        self._identities: dict[Hashable, int] = {}
        self._reshaped = {
            storage_id(example(target))
            for node in graph.nodes
            if effects.reshapes_in_place(node)
            for target in effects.written(node)
        }
        epoch = 0
        for node in graph.nodes:
            epoch += effects.is_barrier(node)
            self._add(node, epoch)

    @cached_property
    def _reads(self) -> nx.DiGraph:
        """Few graphs need it, and the rules ask before the graph changes."""
        return nx.DiGraph({node: node.all_input_nodes for node in self.graph.nodes})

    def ancestors_since(self, nodes: Iterable[fx.Node], first: int) -> list[fx.Node]:
        """The nodes and all that they need, as far back as a position, in an order that can run."""
        starts = [node for node in nodes if self.position[node] >= first]
        if not starts:
            return []
        window = nx.subgraph_view(self._reads, filter_node=lambda node: self.position[node] >= first)
        return sorted(_reached(window, starts), key=self.position.__getitem__)

    def discard(self) -> None:
        """Values refer to each other both ways. Unlinked, they go at once, and not in a slow collection."""
        for value in self.values:
            del value.op, value.inputs, value.users

    def writes_between(self, value: Value, start: int, stop: int) -> list[Value]:
        """The writes to a value's memory strictly between two positions."""
        positions = self._writes.get(value.memory, [])
        return [
            self.values[p] for p in positions[bisect_right(positions, start) : bisect_left(positions, stop)]
        ]

    def is_input(self, value: Value) -> bool:
        """Whether its memory is that of one of the graph's inputs."""
        return any(not alias.op.startswith("call") for alias in self._aliases[value.memory][:1])

    def is_trusted(self, value: Value) -> bool:
        return not self._reshaped or not value.is_tensor or value.memory not in self._reshaped

    def _add(self, node: fx.Node, epoch: int) -> None:
        written = effects.written(node)
        name = effects.name_of(node)
        value = Value(example(node), node, len(self.values), epoch, own_node=node, identity=node)
        target = written[0] if len(written) == 1 else None
        functional = effects.functional_name(name) if name and target else None
        if target and functional and target is node.args[0] and self._is_private(target):
            value.hold(example(target))
            if self._read(value, functional):
                value.own_node, value.overwrites = None, self._current[target]
                for handle in self.handles(value):
                    self._current[handle] = value
            else:
                value.hold(example(node))
        elif target and functional and target is node.args[0]:
            trial = replace(value)
            value.visible_write = trial.op if self._read(trial, functional) else None
        elif wrapped := result_of_wrapped(node):
            self._read_wrapped(value, wrapped)
        elif name and not written:
            self._read(value, name)
        if value.op is None:
            value.inputs = [self._contents(n) for n in node.all_input_nodes]
        if value.op is not None or not effects.reads_only_metadata(node):
            self._link(value)
        if (
            not written
            and not value.dtype.is_floating_point
            and (value.op or effects.is_cheap_and_pure(node))
        ):
            value.identity = self._identify(node)
        elif name in ("getitem", "select", "narrow"):
            value.identity = self._identify(node), epoch  # the grad mode tells two equal slices apart

        self._current[node] = value
        self.values.append(value)
        if value.is_tensor:
            self._aliases[value.memory].append(node)
        for storage in {storage_id(example(n)) for n in written} if written else ():
            self._writes[storage].append(value.position)

    def _read_wrapped(self, value: Value, wrapped: Wrapped) -> None:
        if self._read(value, FOUR_BIT_MATMUL, wrapped) and wrapped.wrapper is not value.origin:
            assert isinstance(value.op, StoredLinear)
            _define(value, replace(value.op, wrapper=self._current[wrapped.wrapper]))

    def _read(self, value: Value, name: str, wrapped: Wrapped | None = None) -> bool:
        node = wrapped.wrapper if wrapped else value.origin
        if not spellings.is_known(name) or 0 in value.shape or not is_readable(value.example):
            return False
        if self._reshaped and not all(
            map(self.is_trusted, [value, *map(self._contents, node.all_input_nodes)])
        ):
            return False
        call = wrapped or node
        args, kwargs = fx.node.map_arg((call.args, call.kwargs), self._argument)
        op = spellings.read(name, _Call(self, value), args, dict(kwargs))
        if op is None:
            return False
        _define(value, op)
        return True

    def _contents(self, node: fx.Node) -> Value:
        """What a read of the node sees now."""
        value = self._current[node]
        writes = self._writes.get(value.memory)
        if writes and writes[-1] > value.position:
            changed = Value(value.example, node, writes[-1], value.epoch, overwrites=value)
            changed.identity = (node, changed.position)
            value.users.append(changed)
            value = self._current[node] = changed
        return value

    def _argument(self, node: fx.Node) -> Any:
        """A symbolic integer that tracing has since pinned is as good as a literal."""
        value = self._contents(node)
        if value.is_tensor:
            return value
        pinned = isinstance(value.example, torch.SymInt) and isinstance(symbolic(value.example), int)
        return symbolic(value.example) if pinned else value

    def _link(self, value: Value) -> None:
        for source in value.inputs:
            source.users.append(value)
            if source.origin is value.origin:
                self._link(source)

    def _identify(self, node: fx.Node) -> Hashable:
        def identity(source: fx.Node) -> Any:
            return (self._contents(source).identity,)

        call = (effects.name_of(node), repr(fx.node.map_arg((node.args, node.kwargs), identity)))
        return self._identities.setdefault(call, len(self._identities))

    def _is_private(self, target: fx.Node) -> bool:
        """Whether a write to `target` can be seen only through `target` itself."""
        tensor = example(target)
        if not is_plain_tensor(tensor) or memory_order(tensor) is None:
            return False
        aliases = self._aliases[storage_id(tensor)]
        if not all(alias.op.startswith("call") for alias in aliases):
            return False
        current = self._current[target]
        if any(not write.is_write for write in self.writes_between(current, -1, len(self.values))):
            return False
        others = set(aliases) - set(self.handles(current))
        return all(
            user in aliases or effects.reads_only_metadata(user) for alias in others for user in alias.users
        )

    @staticmethod
    def handles(value: Value) -> list[fx.Node]:
        """The nodes through which later calls read a value: in-place writes return their target."""
        nodes = []
        while value.own_node is None and value.overwrites is not None:
            nodes += [value.origin] * value.is_write
            value = value.overwrites
        return [*nodes, value.own_node] if value.own_node is not None else nodes
