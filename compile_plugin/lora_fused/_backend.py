"""The callable behind `backend="lora_fused"`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from lora_fused_patterns.driver import Outcome, rewrite

from ._compat import cuda_graphs
from ._compat.dynamo import Compiled
from ._diagnosis import Diagnosis
from ._inspection.recording import Recording
from ._lowering import lower
from ._options import CUDA_GRAPHS, Options, parse_options
from ._progress import told_if_slow
from ._recompiles import MixWatch, guard_on_mixes

_diagnosis = Diagnosis()


def rewrite_and_lower(
    graph: fx.GraphModule, options: Options, finish: Callable[[], Compiled]
) -> tuple[Compiled, Outcome]:
    guard_on_mixes()
    recording = Recording(graph, options)
    outcome = rewrite(graph, options.disable, options.strict, recording.is_wanted, options.pays_for_launches)
    unseen = _diagnosis.explain(graph, outcome, options)
    recording.rewritten(outcome)
    return recording.lowered(finish(), outcome, unseen), outcome


class Backend:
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
        self._used_cuda_graphs |= bool(parsed.inductor.get(CUDA_GRAPHS))
        with told_if_slow():
            compiled, outcome = rewrite_and_lower(graph, parsed, lambda: self.finish(graph, inputs, parsed))
        self._mixes.see(outcome)
        return compiled

    def finish(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Compiled:
        """What becomes of a rewritten graph."""
        return lower(graph, inputs, options)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        self._mixes = MixWatch()
        if self._used_cuda_graphs:
            cuda_graphs.reset_cuda_graphs()


backend = Backend()
