"""Which kernels are built while a graph is lowered."""

import pytest
import torch

import lora_fused
from lora_fused_kernels.library import TRAINING, TRITON
from peft_models import adapted, twins
from support import assert_close, randn

gpu = pytest.importorskip("lora_fused_kernels.lora.gpu.projection")


@pytest.fixture
def built(monkeypatch):
    """The widths of each projection that is built ahead."""
    widths = []
    monkeypatch.setattr("lora_fused_kernels.lora.projection.uses_triton", lambda *_: True)
    monkeypatch.setattr("lora_fused_kernels.lora.cpu.project", gpu.project)  # in the interpreter
    monkeypatch.setattr(gpu, "build", lambda p, device: widths.append(p.widths))
    with torch._inductor.config.patch(compile_threads=2):
        yield widths


@pytest.mark.parametrize(("trains", "implementation", "builds"), [(False, TRITON, 1), (True, TRAINING, 0)])
def test_only_inference_builds_the_inference_kernels(trains, implementation, builds, built):
    def layer(x, weight, a, b):
        return x @ weight.T + x @ a.T @ b.T

    inputs = randn(5, 32), randn(24, 32), randn(4, 32).requires_grad_(trains), randn(24, 4)
    with lora_fused.capture() as report:
        got = torch.compile(layer, backend="lora_fused", options={"lower": "aot_eager"})(*inputs)
    assert_close(got, layer(*inputs))
    assert [rewrite.implementation for rewrite in report.rewrites] == [implementation]
    assert built == [(24,)] * builds


def test_sizes_that_have_become_symbolic(built, kernels, no_grad):
    """Behind graph breaks, all layers share one frame, whose numbers Dynamo then makes symbolic."""

    class Breaking(torch.nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    base = torch.nn.Sequential(Breaking(32, 48), Breaking(48, 16), Breaking(16, 24))
    (fast, plain), x = twins(adapted(base, (4,), target_modules=["0", "1", "2"])), randn(5, 32)
    assert_close(fast(x), plain(x))
    assert built[:2] == [(48,), (16,)]
