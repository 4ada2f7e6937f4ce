import gc
import os
import sys

import pytest
import torch

if torch.cuda.is_available():
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # or `from_pretrained` downloads code, and fails offline
else:
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already share the cores


def pytest_collection_finish():
    """Tracing makes many short-lived objects, and each full collection would walk all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    from graph_runs import watched_lowering  # not before TRITON_INTERPRET is set

    monkeypatch.setattr("lora_fused._backend.lower", watched_lowering())
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def kernels(monkeypatch):
    """On a CPU, it sends the ops to the real kernels in the interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return
    from lora_fused_kernels.lora.gpu.projection import project

    monkeypatch.setattr("lora_fused_kernels.lora.cpu.project", project)
    monkeypatch.setattr("lora_fused_kernels.lora.cpu_kernel.project", project)
    for name, module in list(sys.modules.items()):
        if name.startswith("lora_fused_kernels.") and hasattr(module, "uses_triton"):
            monkeypatch.setattr(module, "uses_triton", lambda *args: True)


@pytest.fixture(params=["default", "triton"])
def backend(request):
    if request.param == "triton":
        if torch.cuda.is_available():
            pytest.skip("Triton is the default here")
        request.getfixturevalue("kernels")
    return request.param
