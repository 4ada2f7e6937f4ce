"""What the tests share. They run on the GPU when there is one."""

import copy
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from packaging.version import Version
from torch.utils._pytree import tree_leaves

import lora_fused

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
on_cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assertion would end the process")
QUICK = {"lower": "aot_eager", "strict": True}
LENIENT = {"lower": "aot_eager"}
OLDEST_TORCH = torch.__version__ < "2.10"


def is_older(package, release):
    return Version(metadata.version(package)) < Version(release)


needs_named_requests = pytest.mark.skipif(is_older("transformers", "5.27"), reason="needs transformers 5.27")


def needs_compiled_checkpoints():
    if OLDEST_TORCH:
        pytest.skip("torch 2.9 cannot trace side effects under a checkpoint")


def needs_stock_mixes_compiled_once():
    if OLDEST_TORCH:
        pytest.skip("torch 2.9 compiles a stock model again on each call with adapter_names")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def randint(low, high, *shape):
    return torch.randint(low, high, shape, device=DEVICE)


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def rms_error(got, want):
    return ((got.double() - want).square().mean() / want.square().mean().clamp(min=1e-30)).sqrt().item()


def assert_close(got, want, tolerance=1e-4):
    for mine, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        finite = theirs[theirs.isfinite()]
        scale = finite.abs().max().item() if finite.numel() else 1
        torch.testing.assert_close(mine, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def called(report, stage):
    """The names of the calls in every graph, "before" or "after", subgraphs included."""
    modules = [m for g in report.graphs for m in getattr(g, stage).modules() if hasattr(m, "graph")]
    nodes = [n for m in modules for n in m.graph.nodes if n.op.startswith("call")]
    ours = [str(n.target) if str(n.target).startswith("lora_fused.") else None for n in nodes]
    return [name or getattr(n.target, "__name__", n.target) for name, n in zip(ours, nodes, strict=True)]


def fused_calls(report, op="project|gather_matmul"):
    return sum(bool(re.match(rf"lora_fused\.({op})\.", name)) for name in called(report, "after"))


def matmuls_left(report):
    pattern = r"(linear|matmul|einsum|tensordot|sum|conv\dd|(add|b|badd)?b?mm_?)(\.\w+)?"
    return sum(bool(re.fullmatch(pattern, name)) for name in called(report, "after"))


def outcome(function, inputs, grad):
    """The outputs and their strides, then the inputs as the call left them, or their gradients."""
    inputs = [t.clone().requires_grad_(grad and t.is_floating_point()) for t in inputs]
    outputs = tree_leaves(function(*inputs))
    strides = [[s for s, n in zip(o.stride(), o.shape, strict=True) if n > 1] for o in outputs]
    if grad:
        sum((o.float() / 50).sin().sum() for o in outputs if o.requires_grad).backward()
        inputs = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs if t.requires_grad]
    return [t.detach() for t in outputs + inputs], strides


def compare(function, make_inputs, grad=False, tolerance=1e-4, options=QUICK, **settings):
    """Assert that compiled equals eager on two draws of the inputs, and return the report."""
    fast = torch.compile(function, backend="lora_fused", options=options, **settings)
    with lora_fused.capture() as report:
        for _ in range(2):
            inputs = make_inputs()
            (got, got_strides), (want, strides) = (outcome(f, inputs, grad) for f in (fast, function))
            assert_close(got, want, tolerance)
            assert got_strides == strides
    return report


def in_float64(model):
    return copy.deepcopy(model).double()


def repeatable(**settings):
    """Hypothesis' settings and seed: the same examples on every run, unless SEED names others."""
    import hypothesis  # the XLA and GPU environments may lack it

    ignored = list(hypothesis.HealthCheck)
    given = hypothesis.settings(deadline=None, database=None, suppress_health_check=ignored, **settings)
    return given, hypothesis.seed(int(os.environ.get("SEED", "0")))


def run_python(code, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
