"""The callable behind `backend="lora_fused"`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from lora_fused_patterns import torch_internals
from lora_fused_patterns.driver import Outcome, rewrite
from lora_fused_patterns.torch_internals import Compiled

from . import _report
from ._diagnosis import Diagnosis
from ._lowering import lower
from ._options import Options, parse_options
from ._recompiles import MixWatch

_log = logging.getLogger("lora_fused")
_diagnosis = Diagnosis()


def rewrite_and_lower(
    graph: fx.GraphModule, options: Options, finish: Callable[[], Compiled]
) -> tuple[Compiled, Outcome]:
    reports = _report.open_reports()
    before = _report.snapshot(graph) if reports else None
    outcome = rewrite(graph, options.disable, options.strict)
    unseen = [] if "lora" in options.disable else _diagnosis.explain(graph, outcome)
    after = _report.snapshot(graph) if reports else None
    compiled = finish()
    # Only now: lowering may make Dynamo start the trace again, and this graph is then never used.
    _log.info("%d places rewritten, %d declined", len(outcome.rewrites), len(outcome.declined))
    if before is not None and after is not None:
        for report in reports:
            report.rewrites += outcome.rewrites
            report.declined += [*outcome.declined, *(each for each in unseen if each not in report.declined)]
            report.graphs.append(_report.Graph(before, after))
    return compiled, outcome


class _Backend:
    __name__ = "lora_fused"

    def __init__(self) -> None:
        self._used_cuda_graphs = False
        self._mixes = MixWatch()

    def __call__(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Compiled:
        parsed = parse_options(mode, options)
        self._used_cuda_graphs |= bool(parsed.inductor.get("triton.cudagraphs"))
        compiled, outcome = rewrite_and_lower(graph, parsed, lambda: lower(graph, inputs, parsed))
        self._mixes.see(outcome)
        return compiled

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._mixes = MixWatch()
        if self._used_cuda_graphs:
            torch_internals.reset_cuda_graphs()


backend = _Backend()
