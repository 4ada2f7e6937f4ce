"""Building kernels for a card that is not here, in a process where they are not the interpreter's."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from machine_code import overwrites_an_operand, sass_of

# Backend, architecture, warp size, shared memory for one block in KiB.
TARGETS = {
    "sm_80": ("cuda", 80, 32, 163),
    "sm_86": ("cuda", 86, 32, 99),
    "sm_89": ("cuda", 89, 32, 99),
    "sm_90": ("cuda", 90, 32, 227),
    "sm_100": ("cuda", 100, 32, 227),
    "sm_120": ("cuda", 120, 32, 99),
    "gfx942": ("hip", "gfx942", 64, 64),
}
TENSOR_MEMORY = 512  # columns


class Build(NamedTuple):
    kernel: str
    shared_memory: int
    tensor_memory: int
    has_binary: bool
    races: bool

    def fits(self, target):
        return self.shared_memory <= TARGETS[target][3] * 1024 and self.tensor_memory <= TENSOR_MEMORY


def pretend(target):
    """From here on a launch only builds, and raises where the card would. Returns the list of builds."""
    import triton
    from triton.backends.compiler import GPUTarget

    from lora_fused_kernels.embedding.gpu import heads, lookup
    from lora_fused_kernels.gpu.hardware import GLUON_RELEASES, Hardware
    from lora_fused_kernels.lora.gpu import gather_matmul, projection, training

    backend, architecture, warp, shared = TARGETS[target]
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget(backend, architecture, warp)
    triton.runtime.driver.set_active(driver)
    nvidia = backend == "cuda"
    has_gemm = architecture == 90 and triton.__version__.startswith(GLUON_RELEASES)
    card = Hardware(132, shared * 1024, nvidia, nvidia and architecture >= 90, nvidia, has_gemm, nvidia)
    for module in (heads, lookup, gather_matmul, projection, training):
        module.hardware = lambda device: card
    builds = []
    warnings.filterwarnings("error", module="triton")  # users would see it at their first call
    torch.Tensor.addmm_ = lambda out, *_: out  # slow on a CPU, and no result is read

    def launcher(kernel, grid):
        def build(*args, **options):
            built = kernel.warmup(*args, grid=grid, **options)
            sizes = built.metadata.shared, getattr(built.metadata, "tmem_size", None) or 0
            races = "wgmma" in built.asm.get("ptx", "") and overwrites_an_operand(sass_of(built))
            builds.append(Build(built.name, *sizes, bool(built.kernel), races))
            if not builds[-1].fits(target):
                raise triton.runtime.OutOfResources(sizes, (card.shared_memory, TENSOR_MEMORY), built.name)

        return build

    triton.runtime.JITFunction.__getitem__ = launcher
    return builds


def builds_of(script, target):
    """The script takes the target's name, and prints its builds as JSON."""
    pytest.importorskip("triton")
    search_path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": search_path}
    result = subprocess.run([sys.executable, script, target], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [Build(*each) for each in json.loads(result.stdout.splitlines()[-1])]
