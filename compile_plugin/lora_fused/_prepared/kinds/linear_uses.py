"""Reading a module's source, to see whether adapting one `F.linear` is the same as adapting its weight."""

import ast
import functools
import inspect
import textwrap
from typing import Any

from torch import nn

CASTS = ("to", "type", "float")
_TRAITS = ("dtype", "device", "shape")


def _attribute(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else None


def _is_the_module(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "super"
    return isinstance(node, ast.Name) and node.id == "self"


def _ends_in_linear(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> bool:
    while _attribute(parents[node]) in CASTS and isinstance(parents[parents[node]], ast.Call):
        node = parents[parents[node]]
    user = parents[node]
    if not isinstance(user, ast.Call):
        return _attribute(user) in _TRAITS
    return ast.unparse(user.func).endswith(("F.linear", "functional.linear")) and user.args[1:2] == [node]


def _parents_in(function: Any) -> dict[ast.AST, ast.AST] | None:
    """Each node's in a plain method's syntax tree."""
    if not inspect.isfunction(function) or [*inspect.signature(function).parameters][:1] != ["self"]:
        return None
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


@functools.cache
def is_only_a_linear_weight(kind: Any, name: str) -> bool:
    """Whether `forward` and the methods that it calls only cast this parameter and give it to `F.linear`."""
    classes, methods = [own for own in kind.__mro__ if own is not nn.Module], ["forward"]
    for method in methods:
        definitions = [_parents_in(vars(own)[method]) for own in classes if method in vars(own)]
        if not definitions or None in definitions:
            return False
        for parents in filter(None, definitions):
            for read in (parents[node] for node in parents if _is_the_module(node)):
                # Whatever is handed the module itself could read the parameter unseen.
                if (attribute := _attribute(read)) is None or attribute.startswith("_param"):
                    return False
                if attribute == name and not _ends_in_linear(read, parents):
                    return False
                if attribute not in methods and hasattr(kind, attribute):
                    methods.append(attribute)
    return True
