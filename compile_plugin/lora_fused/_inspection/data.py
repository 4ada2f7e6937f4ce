"""A report as JSON. A later release may add keys; anything else raises `format_version`."""

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .report import Report

FORMAT_VERSION = 1


def _record(entry: Any) -> dict[str, Any]:
    """JSON has no infinity, so an unbounded error is null."""
    fields = dataclasses.asdict(entry)
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in fields.items()}


def render(report: "Report") -> str:
    coverage = report.coverage
    lists = ("rewrites", "declined", "checks", "interruptions")
    content = {
        "format_version": FORMAT_VERSION,
        "graphs": len(report.graphs),
        "counts": report.counts,
        "coverage": coverage and _record(coverage),
        **{name: list(map(_record, getattr(report, name))) for name in lists},
    }
    return json.dumps(content, indent=1) + "\n"
