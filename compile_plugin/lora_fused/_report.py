"""What was rewritten, and what was not."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import fx

from lora_fused_patterns.driver import FAMILIES
from lora_fused_patterns.rule import Declined, Rewrite


@dataclass(frozen=True)
class Graph:
    before: fx.GraphModule
    after: fx.GraphModule


@dataclass(eq=False, repr=False)
class Report:
    """Made by `capture()` and `explain()`. Print it for a summary."""

    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """The places rewritten, by family. One adapted layer is one place."""
        return {family: sum(r.family == family for r in self.rewrites) for family in FAMILIES}

    def __repr__(self) -> str:
        if not self.graphs:
            return "lora_fused: nothing was compiled"
        lines = [
            f"lora_fused: {_count(len(self.rewrites), 'place')} rewritten and {len(self.declined)} declined "
            f"in {_count(len(self.graphs), 'graph')}"
        ]
        lines += _section(
            (f"{r.family} -> {r.op} [{r.implementation}]: {r.detail}", r) for r in self.rewrites
        )
        lines += _section((f"{d.family} declined: {d.reason}", d) for d in self.declined)
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _section(entries: Iterable[tuple[str, Rewrite | Declined]]) -> list[str]:
    """Places under their headings, with repeated layers folded into one line."""
    places: dict[str, dict[tuple[str, str], int]] = defaultdict(lambda: defaultdict(int))
    for heading, entry in entries:
        path = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.module_path)
        places[heading][path, entry.source_line.rpartition("site-packages/")[2]] += 1
    lines = []
    for heading, counts in places.items():
        lines += ["", heading]
        lines += [f"  {n:>4} x {'  '.join(filter(None, place))}" for place, n in counts.items()]
    return lines


_open_reports: list[Report] = []


def open_reports() -> list[Report]:
    return list(_open_reports)


@contextlib.contextmanager
def capture() -> Iterator[Report]:
    """Record whatever the backend newly compiles inside the block, on any thread."""
    report = Report()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)


def snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that later edits leave alone. It shares the tensors."""
    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, snapshot(child))
    return twin
