"""A graph as Python for people to read: one call a line, with its type and its module.

fx's own code has Dynamo's mangled names, and frees values on lines that an edit elsewhere would change.
"""

import keyword
import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from lora_fused_patterns.rewrite.graphs import parts_of
from lora_fused_patterns.rewrite.rule import module_path
from lora_fused_patterns.torch_internals import example, registered_name, symbolic

from .graphs import Graph
from .names import printable, short_path

_HEADER = ["import operator", "", "import torch", "import torch.nn.functional as F"]
_HOMES = {"operator": operator, "torch": torch, "F": F}
_INFIX = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.matmul: "@",
    operator.floordiv: "//", operator.mod: "%", operator.and_: "&", operator.or_: "|", operator.eq: "==",
    operator.ne: "!=", operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip


def type_of(value: Any) -> str:
    """Such as "bf16[8, s0, 576]". Empty for what is not made of tensors."""
    if isinstance(value, list | tuple):
        return ", ".join(filter(None, map(type_of, value)))
    if not isinstance(value, Tensor):
        return ""
    dtype = str(value.dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")
    return f"{dtype}[{', '.join(str(symbolic(size)) for size in value.shape)}]"


def function_name(target: Any) -> str:
    if registered := registered_name(target):
        return f"torch.ops.{registered}"
    name = getattr(target, "__name__", type(target).__name__)
    home = next((home for home, module in _HOMES.items() if vars(module).get(name) is target), None)
    home = home or getattr(target, "__module__", None) or "builtins"
    return ".".join(map(_identifier, f"{home}.{name}".removeprefix("builtins.").split(".")))


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]+", "_", text) or "_"
    return f"_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name


class Listing:
    """Graphs that share their nodes' names. `paths` gives some inputs better ones."""

    def __init__(self, graphs: Iterable[fx.Graph], paths: Mapping[str, str]) -> None:
        taken = {node.name for graph in graphs for node in graph.nodes} | set(_HOMES)
        self._names = {}
        for name, path in paths.items():
            better = _identifier(path).strip("_") if path else name
            while better != name and (
                better in taken or not better.isidentifier() or keyword.iskeyword(better)
            ):
                better = f"_{better}"
            taken.add(better)
            self._names[name] = better

    def function(self, name: str, graph: fx.Graph) -> Iterator[str]:
        yield from ("", "", f"def {_identifier(name)}(")
        yield from (f"    {self._typed(node)}," for node in graph.find_nodes(op="placeholder"))
        yield "):"
        for node in (node for node in graph.nodes if node.op != "placeholder"):
            path = printable(short_path(module_path(node))) if node.op != "output" else ""
            yield f"    {self.statement(node)}" + (f"  # {path}" if path else "")

    def statement(self, node: fx.Node) -> str:
        if node.op == "output":
            return f"return {self._value(node.args[0])}"
        if node.target is operator.setitem:
            return f"{self._subscript(*node.args[:2])} = {self._value(node.args[2])}"
        is_named = node.users or example(node) is not None
        return f"{self._typed(node)} = {self._call(node)}" if is_named else self._call(node)

    def _typed(self, node: fx.Node) -> str:
        kind = type_of(example(node))
        return f'{self._value(node)}: "{kind}"' if kind else self._value(node)

    def _call(self, node: fx.Node) -> str:
        args, target = node.args, node.target
        if node.op == "get_attr":
            return _identifier(str(target))
        if target is operator.getitem:
            return self._subscript(*args)
        if target is getattr and len(args) == 2:
            return f"{self._value(args[0])}.{_identifier(str(args[1]))}"
        if node.op == "call_function" and target in _INFIX:
            return f" {_INFIX[target]} ".join(map(self._value, args))
        if node.op == "call_method":
            callee, args = f"{self._value(args[0])}.{target}", args[1:]
        else:
            callee = _identifier(target) if isinstance(target, str) else function_name(target)
        named = (f"{_identifier(key)}={self._value(value)}" for key, value in node.kwargs.items())
        return f"{callee}({', '.join((*map(self._value, args), *named))})"

    def _subscript(self, target: Any, index: Any) -> str:
        def entry(each: Any) -> str:
            if not isinstance(each, slice):
                return self._value(each)
            bounds = ("" if end is None else self._value(end) for end in (each.start, each.stop, each.step))
            return ":".join(bounds).removesuffix(":")

        entries = index if isinstance(index, tuple) and index else (index,)
        return f"{self._value(target)}[{', '.join(map(entry, entries))}]"

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._names.get(value.name, value.name)
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._value(k)}: {self._value(v)}' for k, v in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self._value((value.start, value.stop, value.step))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or isinstance(value, bool | int | float | torch.dtype | torch.memory_format):
            return str(value)
        return "..." if value is ... else repr(str(value))


def of_graph(graph: Graph) -> tuple[list[str], list[str]]:
    """The lines of two Python files: before and after."""
    stages = [parts_of(module) for module in (graph.before, graph.after)]
    paths = {name: short_path(path) for name, path in graph._input_paths.items()}
    listing = Listing((part.graph for parts in stages for part in parts.values()), paths)
    before, after = (
        _HEADER
        + [
            line
            for name, part in parts.items()
            for line in listing.function(name.rpartition(".")[2] or "forward", part.graph)
        ]
        for parts in stages
    )
    return before, after
