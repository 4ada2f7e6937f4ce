"""What the XLA tests share."""

import contextlib
import time

import torch
import torch_xla
from torch.utils._pytree import tree_map_only
from torch_xla.debug import metrics

from graph_runs import no_compile

STRICT = {"strict": True}


def to_xla(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("xla").requires_grad_(t.requires_grad), tree)


def to_cpu(tree):
    torch_xla.sync()
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), tree)


@contextlib.contextmanager
def no_fallback():
    metrics.clear_all()
    yield
    torch_xla.sync(wait=True)
    deadline = time.monotonic() + 10
    while not metrics.metric_data("ExecuteTime"):  # another thread records it, after the results are ready
        assert time.monotonic() < deadline, "nothing ran on the device"
        time.sleep(0.01)
    assert not (fell_back := metrics.executed_fallback_ops()), f"ran on the CPU: {fell_back}"


@contextlib.contextmanager
def steady():
    """Nothing compiles, in Dynamo or in XLA, and nothing falls back to the CPU."""
    with no_compile(), no_fallback():
        yield
    assert not (compiles := metrics.metric_data("CompileTime")), f"XLA compiled {compiles[0]} programs"
