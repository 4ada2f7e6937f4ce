"""A report as one HTML file. Its script gets the report as JSON, and writes all of it as text."""

import base64
import dataclasses
import difflib
import hashlib
import html
import json
import weakref
from importlib import resources
from string import Template
from typing import TYPE_CHECKING, Any

from lora_fused_kernels import library
from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.rewrite.graphs import parts_of

from . import drawing, listing, summary
from .graphs import Graph
from .names import count, short_line, short_path

if TYPE_CHECKING:
    from .report import Report

_OPS = {
    "project": "One op adds the adapters to their base projections; siblings are layers that share an input.",
    "gather_matmul": "One op multiplies each row by its own matrix, with no copy of the matrices.",
    "lookup": "One op reads each row from the table that holds it, with no copy of a table.",
    "merge": "One op merges the attention states, and reads each once.",
}
_IMPLEMENTATIONS = {
    library.TRITON: "It runs as Triton kernels.",
    library.TRAINING: "It runs as Triton kernels, forward and backward.",
    library.GROUPED: "Rows are grouped by adapter, and each group gets its own matmuls.",
    library.PLAIN: "It runs as a few PyTorch calls; its Triton kernel needs a GPU.",
    library.SHARDED: "Each rank runs it on its own shards.",
    library.JAX: "It runs as a JAX function that XLA compiles.",
    library.DECOMPOSED: "No kernel of ours suits this case, so the compiler gets it as plain PyTorch.",
}
# A dump renders the page again after each compile.
_rendered: weakref.WeakKeyDictionary[Graph, tuple[dict[Excerpt, Any], list[str]]] = (
    weakref.WeakKeyDictionary()
)


def _drawings_and_diff(graph: Graph) -> tuple[dict[Excerpt, Any], list[str]]:
    if graph not in _rendered:
        drawings = {excerpt: drawing.describe(excerpt, graph._input_paths) for excerpt in graph._excerpts}
        _rendered[graph] = drawings, list(difflib.unified_diff(*listing.of_graph(graph), lineterm=""))[2:]
    return _rendered[graph]


def _content(report: "Report") -> dict[str, Any]:
    rendered = [_drawings_and_diff(graph) for graph in report.graphs]
    drawings = {excerpt: drawn for own, _ in rendered for excerpt, drawn in own.items()}
    numbers = {excerpt: number for number, excerpt in enumerate(drawings)}

    def place(each: summary.Place) -> dict[str, Any]:
        graph = f" (graph {report.graphs.index(each.graph)})" if len(report.graphs) > 1 else ""
        return {
            "name": (short_path(each.rewrite.module_path) or short_line(each.rewrite.source_line)) + graph,
            "path": each.rewrite.module_path,
            "line": short_line(each.rewrite.source_line),
            "error": summary.largest_error([each.check] if each.check else []),
            "drawing": numbers[each.excerpt],
        }

    def row(each: summary.Row) -> dict[str, Any]:
        first = each.places[0].rewrite
        return {
            **{key: getattr(first, key) for key in ("family", "op", "implementation", "detail")},
            **{"where": each.where, "error": each.error, "failed": each.has_failed},
            "meaning": f"{_OPS.get(first.op, '')} {_IMPLEMENTATIONS.get(first.implementation, '')}",
            "places": list(map(place, each.places)),
        }

    return {
        "subject": report._subject,
        "headline": summary.headline(report),
        "findings": [finding._asdict() for finding in summary.findings(report)],
        "counts": report.counts,
        "rows": list(map(row, summary.rows(report))),
        "notes": list(map(dataclasses.asdict, summary.notes(report))),
        "drawings": list(drawings.values()),
        "graphs": [
            {"title": f"Graph {number}: {_calls(graph)}", "diff": diff}
            for number, (graph, (_, diff)) in enumerate(zip(report.graphs, rendered, strict=True))
        ],
    }


def _calls(graph: Graph) -> str:
    before, after = (
        sum(node.op.startswith("call") for part in parts_of(module).values() for node in part.graph.nodes)
        for module in (graph.before, graph.after)
    )
    return f"{count(before, 'call')} before, {after} after" if graph._excerpts else "unchanged"


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")


def render(report: "Report") -> str:
    script = _asset("graph.js") + _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no "<", nothing in it can end its element.
        content=json.dumps(_content(report), separators=(",", ":")).replace("<", "\\u003c"),
    )


def inline(report: "Report") -> str:
    """In a frame, so that the notebook and the page leave each other alone."""
    return (
        f'<iframe title="lora_fused report" sandbox="allow-scripts" srcdoc="{html.escape(render(report))}" '
        'style="width: 100%; height: 720px; border: 1px solid #8884; resize: vertical"></iframe>'
    )
