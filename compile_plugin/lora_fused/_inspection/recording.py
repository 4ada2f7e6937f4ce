"""One compile, told to whoever asks: open reports, a dump, the log, torch's trace, and `verify`."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from lora_fused_patterns.driver import Outcome
from lora_fused_patterns.rewrite.rule import Declined, dotted

from .._compat import dynamo
from .._compat.dynamo import Compiled
from .._diagnosis import running_model
from .._options import Options
from . import dump
from .graphs import Graph, snapshot
from .report import Report, open_reports
from .verification import Verifier

_log = logging.getLogger("lora_fused")
_Watcher = Callable[[Sequence[Any]], None]


def listening_reports() -> list[Report]:
    return [*open_reports(), *([dumping.report] if (dumping := dump.current()) else [])]


class Recording:
    """Made before the rewrite. If nobody asks, it copies nothing and leaves the compiled function bare."""

    def __init__(self, graph: fx.GraphModule, options: Options) -> None:
        self._module, self._options, self._reports = graph, options, listening_reports()
        self.is_wanted = bool(self._reports or options.verify or dynamo.is_tracing_for_tlparse())
        self._before = snapshot(graph) if self.is_wanted else None
        self._graph: Graph | None = None

    def rewritten(self, outcome: Outcome) -> None:
        if self._before is not None:
            inputs = self._module.graph.find_nodes(op="placeholder")
            paths = {node.name: dotted(dynamo.source_of(node)) for node in inputs}
            self._graph = Graph(self._before, snapshot(self._module), outcome.excerpts, paths)
            model = running_model()
            self._models = [model] if model is not None else dynamo.traced_modules(self._module.graph)

    def lowered(self, compiled: Compiled, outcome: Outcome, unseen: Sequence[Declined]) -> Compiled:
        """Only now is it told: lowering may make Dynamo start again, and the graph is then never used."""
        _log.info("%d places rewritten, %d declined", len(outcome.rewrites), len(outcome.declined))
        for entry in (*outcome.rewrites, *outcome.declined, *unseen):
            _log.debug("%s", entry)
        if (graph := self._graph) is None:
            return compiled
        watchers: list[_Watcher] = []
        for report in self._reports:
            report.rewrites += outcome.rewrites
            report.declined += [*outcome.declined, *(each for each in unseen if each not in report.declined)]
            report.graphs.append(graph)
            report._log.catch_up()
            inputs = list(graph._input_paths.values())
            if count := report._tally.see(self._models, outcome.rewrites, inputs, self._options.disable):
                watchers.append(_while_listening(report, count))
        if dynamo.is_tracing_for_tlparse():
            dump.to_torch_trace(Report(outcome.rewrites, [*outcome.declined, *unseen], [graph]))
        if dumping := dump.current():
            dumping.write()
        if self._options.verify and outcome.rewrites:
            watchers.append(Verifier(graph))
        return _watched(compiled, watchers) if watchers else compiled


def _while_listening(report: Report, watcher: _Watcher) -> _Watcher:
    key = report._tally  # the compiled function outlives the report, and must not hold its graphs
    return lambda args: watcher(args) if any(key is each._tally for each in listening_reports()) else None


def _watched(compiled: Compiled, watchers: Sequence[_Watcher]) -> Compiled:
    def call(*args: Any) -> Any:
        for watcher in watchers:
            watcher(args)
        return compiled(*args)

    return call
