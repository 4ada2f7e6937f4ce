"""One compiled graph, as a report keeps it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.rewrite.rule import Rewrite

from .._compat import dynamo


@dataclass(frozen=True)
class Check:
    """One place, compared with the original. Errors are relative RMS differences."""

    family: str
    module_path: str
    source_line: str
    error: float
    gradient_error: float | None  # None where nothing trains
    passed: bool


@dataclass(frozen=True, eq=False)
class Graph:
    before: fx.GraphModule
    after: fx.GraphModule
    _excerpts: list[Excerpt] = field(default_factory=list, repr=False)
    _input_paths: dict[str, str] = field(default_factory=dict, repr=False)  # by the input's name
    _checks: dict[Excerpt, list[Check]] = field(default_factory=dict, repr=False)

    def _places(self) -> Iterator[tuple[Rewrite, Excerpt, Check | None]]:
        for excerpt in self._excerpts:
            checks = self._checks.get(excerpt)
            for i, rewrite in enumerate(excerpt.rewrites):
                yield rewrite, excerpt, checks[i] if checks else None


def snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that later edits leave alone, and that does not hold the inputs."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    dynamo.forget_real_inputs(twin.graph)
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, snapshot(child))
    return twin
