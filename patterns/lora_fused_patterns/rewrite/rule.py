"""What a rule gives the driver, and what the driver reports."""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch import fx

from ..reasons import Reason
from ..view.canonical import Value
from ..view.graph_view import GraphView
from .builder import Builder
from .region import Region


@dataclass(frozen=True)
class Rewrite:
    """One place that was rewritten. `detail` says what was fused there, and what was not."""

    family: str
    op: str
    implementation: str
    module_path: str
    source_line: str
    detail: str


@dataclass(frozen=True)
class Declined:
    """One place that came close and was left as it was. `node` names the step that is in the way."""

    family: str
    reason: str
    module_path: str
    source_line: str
    advice: str = ""
    node: str = ""


@dataclass(frozen=True)
class Emitted:
    """Without an op it is a further result of the place before it."""

    node: fx.Node
    op: str = ""
    implementation: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Match:
    """`emit` builds a replacement for each of the region's roots."""

    region: Region
    emit: Callable[[Builder], Sequence[Emitted]]
    fixed_routing: frozenset[Hashable] = frozenset()  # which adapter serves which rows, if that is constant


@dataclass
class Findings:
    matches: list[Match] = field(default_factory=list)
    misses: list[tuple[Value, Reason]] = field(default_factory=list)


# Told of an exception at a value. It raises it again, or returns so that the rule goes on elsewhere.
OnFailure = Callable[[Value, Exception], None]
Rule = Callable[[GraphView, OnFailure], Findings]

_PLUMBING = re.compile(
    r"^[LG]\['(self|fn|args)'\](\[0\](?=\.))?|(\.__dict__\['|\.)_(modules|parameters|buffers)\b('\])?"
)
_SUBSCRIPT = re.compile(r"(?:^[LG])?\['?([^\]']*)'?\]")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def module_path(node: fx.Node) -> str:
    """The innermost module, as `named_modules` would name it below the traced frame."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    return dotted(list(stack.values())[-1][0])


def dotted(expression: str) -> str:
    """Dynamo's way to an object, as its author would write it."""
    return _SUBSCRIPT.sub(r".\1", _PLUMBING.sub("", expression)).lstrip(".")


def source_line(node: fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""
