"""Watching compiled graphs run: that they do, that none is new, and what CUDA graphs would record."""

import contextlib
import copy
from unittest import mock

import torch

import lora_fused
from lora_fused import _backend
from lora_fused._prepared.call.runner import Runner

_watchers = []


def watched_lowering(lower=_backend.lower):
    """For `conftest` to put in place of the backend's own."""

    def lower_and_watch(*args):
        compiled = lower(*args)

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
def no_compile():
    """No new graph is not enough, since there is none either once Dynamo has given up."""
    runs, run = [0], Runner.run

    def count(*_):
        runs[0] += 1

    def run_a_graph(*args):
        before, outputs = runs[0], run(*args)
        assert runs[0] > before, "a call ran no compiled graph"
        return outputs

    with lora_fused.capture() as report, _watching(count), mock.patch.object(Runner, "run", run_a_graph):
        yield
    assert not report.graphs, "it compiled"
    assert runs[0], "no compiled graph ran"
    assert "recompile limit" not in [each.kind for each in report.interruptions]


def _real_recordings():
    manager = torch._inductor.cudagraph_trees.get_manager(0, False) if torch.cuda.is_available() else None
    return manager and next(copy.copy(manager.graph_counter))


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

    with _watching(note):
        yield lambda: _real_recordings() if torch.cuda.is_available() else len(seen)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
