"""Watching compiled graphs run: that they do, that none is new, and what CUDA graphs would record."""

import contextlib
import copy
from unittest import mock

import torch

import lora_fused
from lora_fused import _backend
from lora_fused._compat import cuda_graphs
from lora_fused._prepared.call import runner
from lora_fused._prepared.call.runner import Purpose, Runner
from lora_fused._prepared.steps.recordings import Recording

_watchers = []


def watched_lowering(lower=_backend.lower):
    """For `conftest` to put in place of the backend's own."""

    def lower_and_watch(*args, **kwargs):
        compiled = lower(*args, **kwargs)

        def run(*inputs):
            for watcher in _watchers:
                watcher(compiled, inputs)
            return compiled(*inputs)

        return run

    return lower_and_watch


@contextlib.contextmanager
def _watching(watcher):
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@contextlib.contextmanager
def calls_of(owner, name, watcher=lambda *_: None):
    """Gives a list with an item for each call. Unlike a mock, it keeps no argument alive."""
    calls, plain = [], getattr(owner, name)

    def watched(*args, **kwargs):
        calls.append(watcher(*args))
        return plain(*args, **kwargs)

    with mock.patch.object(owner, name, watched):
        yield calls


@contextlib.contextmanager
def no_compile():
    """No new graph is not enough, since there is none either once Dynamo has given up."""
    runs, run = [0], Runner.run

    def count(*_):
        runs[0] += 1

    def run_a_graph(*args):
        before, outputs = runs[0], run(*args)
        assert runs[0] > before, "a call ran no compiled graph"
        return outputs

    with (
        lora_fused.capture() as report,
        _watching(count),
        calls_of(Recording, "run", count),
        mock.patch.object(Runner, "run", run_a_graph),
    ):
        yield
    assert not report.graphs, "it compiled"
    assert runs[0], "no compiled graph ran"
    assert "recompile limit" not in [each.kind for each in report.interruptions]


def _real_recordings():
    manager = torch._inductor.cudagraph_trees.get_manager(0, False) if torch.cuda.is_available() else None
    return next(copy.copy(manager.graph_counter)) if manager else 0


@contextlib.contextmanager
def recordings():
    """Gives a function that counts them.

    torch records a graph again for new integers, and for new addresses of the inputs that it reads in place.
    Without a GPU, that is counted for every graph that runs.
    """
    seen, skips = {}, torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

    def note(graph, inputs):
        kept = [
            each
            for each in inputs
            if isinstance(each, torch.nn.Parameter) or hasattr(each, "_dynamo_static_input_type")
        ]
        key = graph, *(each.data_ptr() for each in kept), *(each for each in inputs if isinstance(each, int))
        seen[key] = [each.detach() for each in kept]  # so that no address is used again

    with _watching(note), calls_of(cuda_graphs, "record") as steps:
        yield lambda: _real_recordings() + len(steps) if torch.cuda.is_available() else len(seen)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


class _GraphOnACpu:
    """As a CUDA graph, it reads the memory that it was recorded with, and spoils the outputs of its pool."""

    def __init__(self, function, inputs, other):
        self._function, self.outputs = function, []
        self._inputs = [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]
        self._pool = [] if other is None else other._pool

    def replay(self):
        results = self._function(*self._inputs)
        with torch.inference_mode(False), torch.no_grad():
            if not self.outputs:
                self.outputs += [torch.empty_like(each) for each in results]
                self._pool += self.outputs
            for output in self._pool:
                output.zero_()
            for output, result in zip(self.outputs, results, strict=True):
                output.copy_(result)


@contextlib.contextmanager
def recorded_steps():
    """Gives a list with an item for each step that `generate` records, on a CPU too."""

    def record(function, inputs, device, other):
        graph = _GraphOnACpu(function, inputs, other)
        return graph, graph.outputs

    with contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            for owner, name, stand_in in (
                (cuda_graphs, "record", record),
                (cuda_graphs, "can_record_on", lambda device: True),
                (runner, "_allow_graphs_on_this_thread", lambda device: None),
                (Runner, "uses_graphs", lambda self, purpose: purpose is Purpose.STEP),
            ):
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield stack.enter_context(calls_of(cuda_graphs, "record"))
