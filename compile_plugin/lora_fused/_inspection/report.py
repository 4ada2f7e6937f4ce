"""What was rewritten, what was not, and how to start recording it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lora_fused_patterns.driver import FAMILIES
from lora_fused_patterns.rewrite.rule import Declined, Rewrite

from .coverage import Coverage, Tally
from .graphs import Check, Graph
from .interruptions import Interruption, InterruptionLog


@dataclass(eq=False, repr=False)
class Report:
    """Made by `capture()` and `explain()`. Print it for a summary, or save it as a page or as data."""

    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    graphs: list[Graph] = field(default_factory=list)
    _subject: str = field(default="", init=False)  # what was run, where we know it
    _tally: Tally = field(default_factory=Tally, init=False)
    _log: InterruptionLog = field(default_factory=InterruptionLog, init=False)

    @property
    def counts(self) -> dict[str, int]:
        """The places rewritten, by family. One adapted layer is one place."""
        return {family: sum(r.family == family for r in self.rewrites) for family in FAMILIES}

    @property
    def checks(self) -> list[Check]:
        """What the `verify` option found, for each place that has run."""
        return [check for graph in self.graphs for own in graph._checks.values() for check in own]

    @property
    def coverage(self) -> Coverage | None:
        """How many of a PEFT model's adapted layers were rewritten. None if there was no such model."""
        return self._tally.coverage(self.declined, self.interruptions)

    @property
    def interruptions(self) -> list[Interruption]:
        """Dynamo's graph breaks and recompiles, and the functions that it gave up on."""
        return self._log.entries()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page (.html), data (.json) or the printed summary (.txt)."""
        from . import data, page

        target = Path(path)
        render = {".html": page.render, ".htm": page.render, ".json": data.render, ".txt": "{}\n".format}
        if target.suffix.lower() not in render:
            raise ValueError(f"path: expected a name ending in .html, .json or .txt, got {str(path)!r}")
        text = render[target.suffix.lower()](self)
        target.write_text(text, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        from . import terminal

        return terminal.as_text(self)

    def __rich__(self) -> Any:
        from . import terminal

        return terminal.render(self)

    def _repr_html_(self) -> str:
        from . import page

        return page.inline(self)


_open_reports: list[Report] = []


def open_reports() -> list[Report]:
    return list(_open_reports)


@contextlib.contextmanager
def capture() -> Iterator[Report]:
    """Record whatever the backend newly compiles inside the block, on any thread."""
    report = Report()
    with report._log.listening():
        _open_reports.append(report)
        try:
            yield report
        finally:
            _open_reports.remove(report)
