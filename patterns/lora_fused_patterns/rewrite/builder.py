"""Adds nodes to a graph. Each is run on fake values as it is made, so a mistake shows before any edit."""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from lora_fused_kernels.routing import ERROR

from ..torch_internals import example, set_example, storage_id, symbolic, up_to_date
from ..view.canonical import MODULO, Integers, Iota, Select, Value
from ..view.factors import Axis, Factor, Labels
from ..view.sizes import Size, memory_order, shape_of
from .fakes import FakeCalls
from .graphs import is_our_op

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_UNNUMBERED_XLA = torch.device("xla")


class Builder:
    def __init__(
        self,
        anchor: fx.Node,
        inputs: Sequence[Factor],
        made: dict[Hashable, Any],
        fleeting: Collection[int | None],
        pays_for_launches: bool = False,
    ) -> None:
        """New nodes go before `anchor`. `made` holds what earlier matches built for later ones to use.

        `fleeting` is memory that changes before the backward pass, so that our ops must save copies of it.
        """
        self._fleeting, self.pays_for_launches = fleeting, pays_for_launches
        self.created: list[fx.Node] = []
        self.made: dict[Hashable, Any] = {}
        self._anchor = anchor
        self._inputs = inputs
        self._made_earlier = made
        self._fakes: FakeCalls = self.once(FakeCalls, FakeCalls)

    def call(self, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> fx.Node:
        """A string names a method of the first argument."""
        if self._fleeting and is_our_op(target):
            args, kwargs = fx.node.map_arg((args, kwargs), self._lasting)
        if target != "to":
            args, kwargs = fx.node.map_arg((args, kwargs), self._on_numbered_device)
        result = self._fakes.run(target, *fx.node.map_arg((args, kwargs), example))
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            if isinstance(target, str):
                node = graph.call_method(target, args, kwargs)
            else:
                node = graph.call_function(target, args, kwargs)
        node.meta.update((key, self._anchor.meta[key]) for key in _PROVENANCE if key in self._anchor.meta)
        set_example(node, result)
        self.created.append(node)
        return node

    def _lasting(self, node: fx.Node) -> fx.Node:
        return self.call("clone", node) if storage_id(example(node)) in self._fleeting else node

    def _on_numbered_device(self, node: fx.Node) -> fx.Node:
        """Fake tensors take "xla" and "xla:0" for two devices, and refuse to mix them."""
        value = example(node)
        if isinstance(value, torch.Tensor) and value.device == _UNNUMBERED_XLA:
            return self.call("to", node, torch.device("xla", 0))
        return node

    def call_for_two(self, target: Callable[..., Any], *args: Any) -> tuple[fx.Node, fx.Node]:
        both = self.call(target, *args)
        return self.call(operator.getitem, both, 0), self.call(operator.getitem, both, 1)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Build something once for the whole graph."""
        if key in self._made_earlier:
            return self._made_earlier[key]
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]

    def integers(self, values: Sequence[int], device: torch.device) -> fx.Node:
        return self.call(torch.tensor, list(values), dtype=torch.int32, device=device)

    def index(self, node: fx.Node, count: Size, negative: str) -> tuple[fx.Node, str]:
        """With a meaning that the ops know."""
        return (
            (self.call("remainder", node, self.size(count)), ERROR)
            if negative == MODULO
            else (node, negative)
        )

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if example(node).dtype == dtype else self.call("to", node, dtype)

    def reshape(self, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
        if shape_of(example(node)) == tuple(map(up_to_date, shape)):
            return node
        if sum(not isinstance(size, int) for size in shape) == 1:
            return self.call("reshape", node, [size if isinstance(size, int) else -1 for size in shape])
        return self.call("reshape", node, [self.size(size) for size in shape])

    def arrange(self, labels: Labels, factor: Factor, axes: Sequence[Axis], device: torch.device) -> fx.Node:
        """The factor with the given axes, broadcast along the labels that it lacks."""
        value = factor.value
        node = self.integers(value.op.values, device) if isinstance(value.op, Integers) else value.node
        if node is None and isinstance(value.op, Iota):
            node = self.call(torch.arange, self.size(value.shape[0]), device=device)
        if node is None and isinstance(value.op, Select):
            node = self.call("select", value.op.source.node, value.op.axis, value.op.position)
        assert node is not None
        return self.rearrange(labels, node, factor.axes, axes)

    def rearrange(
        self, labels: Labels, node: fx.Node, source: Sequence[Axis], axes: Sequence[Axis]
    ) -> fx.Node:
        have, want = labels.flat(*source), labels.flat(*axes)
        if have != want:
            order = [have.index(label) for label in want if label in have]
            if order != sorted(order):
                node = self.call("permute", self.reshape(node, [labels.size([a]) for a in have]), order)
            if len(want) > len(have):
                node = self._broadcast(labels, node, set(have), axes)
        return self.reshape(node, [labels.size(axis) for axis in axes])

    def _broadcast(self, labels: Labels, node: fx.Node, have: set[int], axes: Sequence[Axis]) -> fx.Node:
        """An axis is taken apart only if the node has some of its labels, since that costs two reshapes."""
        parts: list[Axis] = []
        for axis in map(labels.flat, axes):
            parts += [axis] if have.issuperset(axis) or have.isdisjoint(axis) else [(a,) for a in axis]
        sizes = [(labels.size(part), have.issuperset(part)) for part in parts]
        node = self.reshape(node, [size if is_there else 1 for size, is_there in sizes])
        return self.call("expand", node, [-1 if is_there else self.size(size) for size, is_there in sizes])

    def laid_out_like(self, node: fx.Node, root: Value) -> fx.Node:
        """Later views may depend on the root's strides."""
        order = memory_order(root.example)
        if order is None or order == memory_order(example(node)):
            return node
        order = [axis for axis in range(len(root.shape)) if axis not in order] + order
        node = self.call("contiguous", self.call("permute", node, order))
        return self.call("permute", node, [order.index(axis) for axis in range(len(order))])

    def size(self, size: Size) -> fx.Node | int:
        """A symbolic size as a node, read from an input or built from the graph's symbols."""
        size = up_to_date(size)
        if isinstance(size, int | sympy.Integer):
            return int(size)
        inputs = [factor.value.node for factor in self._inputs if factor.value.node is not None]
        for node in (*inputs, *self._anchor.graph.find_nodes(op="placeholder")):
            value = example(node)
            if isinstance(value, torch.SymInt) and symbolic(value) == size:
                return node
            if isinstance(value, torch.Tensor) and size in shape_of(value):
                return self.call("size", node, shape_of(value).index(size))
        if isinstance(size, sympy.Pow) and size.exp.is_Integer and size.exp > 0:
            return self.call(operator.mul, self.size(size.base), self.size(size / size.base))
        if isinstance(size, sympy.Mul | sympy.Add):
            combine = operator.mul if isinstance(size, sympy.Mul) else operator.add
            return self.call(combine, *map(self.size, size.as_two_terms()))
        raise LookupError(f"no input has the size {size}")
