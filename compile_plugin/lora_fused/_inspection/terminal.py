"""A report in a terminal. Everything is `Text`, so that no name is read as markup."""

import io
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.text import Text

from . import summary
from .names import count, printable

if TYPE_CHECKING:
    from .report import Report

_STYLES = {"good": "green", "bad": "red", "plain": ""}
_MOST_INTERRUPTIONS = 8


def _line(*parts: str | tuple[str, str]) -> Text:
    styled = (part if isinstance(part, tuple) else (part, "") for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _rows(rows: list[summary.Row]) -> Iterator[Text]:
    """A table whose last column runs on, since wrapping would cut the names and reasons apart."""
    is_verified = any(row.error for row in rows)
    table = [("Where", "Places", "Op", "Runs as", *["Error"] * is_verified, "What was fused")]
    for row in rows:
        first = row.places[0].rewrite
        error = [f"{row.error} MISMATCH" if row.has_failed else row.error] * is_verified
        places = f"{len(row.places):>6}"
        table.append((printable(row.where), places, first.op, first.implementation, *error, first.detail))
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    styles = ["dim", *("red" if row.has_failed else "" for row in rows)]
    for (*cells, last), style in zip(table, styles, strict=True):
        yield _line(("  ".join(("", *map(set_cell_size, cells, widths), last)), style))


def _note(note: summary.Note) -> Iterator[Text]:
    yield _line((f"{note.title}: ", "bold yellow"), note.reason)
    for where in note.where:
        yield _line(("  in   ", "dim"), where)
    if note.source_line:
        yield _line(("  at   ", "dim"), note.source_line)
    if note.advice:
        yield _line(("  try  ", "dim"), note.advice)


def _sections(report: "Report") -> Iterator[RenderableType]:
    yield _line(("lora_fused: ", "bold"), summary.headline(report))
    for finding in summary.findings(report):
        yield _line(f"{finding.title}: ", (finding.text, _STYLES[finding.mood]))
    for family, rows in itertools.groupby(summary.rows(report), lambda row: row.places[0].rewrite.family):
        yield from ("", _line((family, "bold cyan"), f": {count(report.counts[family], 'place')}"))
        yield from _rows(list(rows))
    notes = list(summary.notes(report))
    of_dynamo = [note for note in notes if not note.family]
    for note in [note for note in notes if note.family] + of_dynamo[:_MOST_INTERRUPTIONS]:
        yield ""
        yield from _note(note)
    if hidden := len(of_dynamo[_MOST_INTERRUPTIONS:]):
        yield from ("", _line(f"and {hidden} more, in report.interruptions"))


def render(report: "Report") -> RenderableType:
    return Group(*_sections(report))


def as_text(report: "Report") -> str:
    """With no colours, since the string may go to a log."""
    written = io.StringIO()
    console = Console(file=written, color_system=None, force_jupyter=False, legacy_windows=False)
    console.print(render(report), soft_wrap=True)
    return "\n".join(line.rstrip() for line in written.getvalue().splitlines())
