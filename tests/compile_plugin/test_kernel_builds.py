"""Which kernels are built while a graph is lowered."""

import pytest
import torch

import lora_fused
from lora_fused_kernels.library import TRAINING, TRITON
from support import assert_close, randn

gpu = pytest.importorskip("lora_fused_kernels.lora.gpu.projection")


@pytest.mark.parametrize(("trains", "implementation", "builds"), [(False, TRITON, 1), (True, TRAINING, 0)])
def test_only_inference_builds_the_inference_kernels(trains, implementation, builds, monkeypatch):
    def adapted(x, weight, a, b):
        return x @ weight.T + x @ a.T @ b.T

    built = []
    monkeypatch.setattr("lora_fused_kernels.lora.projection.uses_triton", lambda *_: True)
    monkeypatch.setattr("lora_fused_kernels.lora.cpu.project", gpu.project)  # in the interpreter
    monkeypatch.setattr(gpu, "build", lambda p, device: built.append(p.widths))
    inputs = randn(5, 32), randn(24, 32), randn(4, 32).requires_grad_(trains), randn(24, 4)
    with lora_fused.capture() as report, torch._inductor.config.patch(compile_threads=2):
        got = torch.compile(adapted, backend="lora_fused", options={"lower": "aot_eager"})(*inputs)
    assert_close(got, adapted(*inputs))
    assert [rewrite.implementation for rewrite in report.rewrites] == [implementation]
    assert built == [(24,)] * builds
