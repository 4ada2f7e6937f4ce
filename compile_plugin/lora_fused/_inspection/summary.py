"""A report's sentences and folded rows, which the terminal and the page both show."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from lora_fused_patterns.driver import FAMILIES
from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.rewrite.rule import Rewrite

from .graphs import Check, Graph
from .interruptions import Interruption
from .names import count, fold, short_line

if TYPE_CHECKING:
    from .report import Report


class Finding(NamedTuple):
    title: str
    text: str
    mood: str  # "good", "bad" or "plain"


class Place(NamedTuple):
    rewrite: Rewrite
    excerpt: Excerpt
    check: Check | None
    graph: Graph


@dataclass
class Row:
    where: str
    places: list[Place]
    error: str
    has_failed: bool


@dataclass
class Note:
    """Something that was not fused."""

    title: str
    family: str
    reason: str
    advice: str = ""
    where: list[str] = field(default_factory=list)
    source_line: str = ""
    paths: list[str] = field(default_factory=list)  # in full, for a search


def headline(report: "Report") -> str:
    if not report.graphs:
        return "nothing was compiled"
    done = f"{count(len(report.rewrites), 'place')} rewritten and {len(report.declined)} declined"
    return f"{done} in {count(len(report.graphs), 'graph')}"


def findings(report: "Report") -> Iterator[Finding]:
    if coverage := report.coverage:
        mood = "bad" if coverage.missed else "good"
        yield Finding(
            "Coverage", f"{coverage.covered} of {count(coverage.layers, 'adapted layer')} fused", mood
        )
    checks, places = report.checks, count(len(report.rewrites), "place")
    if failed := sum(not check.passed for check in checks):
        yield Finding("Verified", f"a mismatch with the original at {failed} of {places}", "bad")
    elif checks:
        text = f"the same as the original at {len(checks)} of {places}; largest error {largest_error(checks)}"
        yield Finding("Verified", text, "good" if len(checks) == len(report.rewrites) else "plain")
    elif report.rewrites:
        yield Finding(
            "Verified", "no; options={'verify': True} compares each place with the original", "plain"
        )


def largest_error(checks: Sequence[Check]) -> str:
    if not checks:
        return ""
    gradients = [check.gradient_error for check in checks if check.gradient_error is not None]
    text = _figure(max(check.error for check in checks))
    return f"{text} (gradients {_figure(max(gradients))})" if gradients else text


def _figure(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def _grouped(entries: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return list(groups.values())


def _telling_line(rewrite: Rewrite) -> str:
    """An adapted layer's line is PEFT's, and the same for all."""
    return "" if rewrite.module_path and rewrite.family != "merge" else short_line(rewrite.source_line)


def rows(report: "Report") -> list[Row]:
    """By family, and then in the model's order."""
    places = [Place(*place, graph) for graph in report.graphs for place in graph._places()]
    order = {id(place): position for position, place in enumerate(places)}

    def kind(place: Place) -> Hashable:
        r, has_failed = place.rewrite, place.check is not None and not place.check.passed
        return r.family, r.op, r.implementation, r.detail, has_failed, _telling_line(r)

    found = []
    for group in _grouped(places, kind):
        for label, members in fold([place.rewrite.module_path for place in group]):
            own = [group[i] for i in members]
            checks = [place.check for place in own if place.check]
            line = _telling_line(own[0].rewrite)
            failed = any(not check.passed for check in checks)
            found.append(
                Row(
                    " ".join(filter(None, (label, line))) or "(no source)", own, largest_error(checks), failed
                )
            )
    return sorted(
        found, key=lambda row: (FAMILIES.index(row.places[0].rewrite.family), order[id(row.places[0])])
    )


def _labels(paths: Sequence[str]) -> list[str]:
    return [label for label, _ in fold(paths) if label]


def notes(report: "Report") -> Iterator[Note]:
    for group in _grouped(report.declined, lambda d: (d.family, d.reason, d.source_line)):
        first, paths = group[0], [declined.module_path for declined in group]
        line = ", ".join(filter(None, (short_line(first.source_line), first.node and f"node {first.node}")))
        yield Note(
            f"{first.family} declined", first.family, first.reason, first.advice, _labels(paths), line, paths
        )
    told = {declined.reason for declined in report.declined}
    missed = [each for each in (report.coverage.missed if report.coverage else ()) if each.reason not in told]
    for group in _grouped(missed, lambda each: each.reason):
        paths = [each.module_path for each in group]
        yield Note("not fused", "lora", group[0].reason, where=_labels(paths), paths=paths)
    yield from _interruptions(
        report.interruptions, hid_layers=not report.coverage or bool(report.coverage.missed)
    )


def _interruptions(entries: Sequence[Interruption], hid_layers: bool) -> Iterator[Note]:
    """One step that Dynamo cannot trace shows again in every function around it."""
    breaks = {each.reason for each in entries if each.kind == "graph break"}
    shown = [
        each for each in entries if each.kind != "not compiled" or (hid_layers and each.reason not in breaks)
    ]
    for group in _grouped(
        shown, lambda each: (each.kind, each.reason if each.kind == "not compiled" else each.source_line)
    ):
        first, times = group[0], sum(each.count for each in group)
        reason = (
            f"{first.reason} ({times} times)" if times > 1 and first.kind == "recompile" else first.reason
        )
        yield Note(first.kind, "", reason, first.advice, source_line=short_line(first.source_line))
