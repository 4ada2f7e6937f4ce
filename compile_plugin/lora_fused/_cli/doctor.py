"""`lora-fused doctor`: what is installed, and a small verified run of each family on each device."""

import argparse
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata

import torch
from torch import Tensor

from lora_fused_kernels.xla import setup

from .._inspection.explain import trace_into
from .._inspection.report import capture
from .._inspection.summary import largest_error
from .console import CommandError, one_line, show_table, working_on

_PACKAGES = ("lora-fused", "torch", "triton", "peft", "transformers", "torch_xla", "jax")


def _version(package: str) -> str | None:
    try:
        return str(torch.__version__) if package == "torch" else metadata.version(package)  # with its build
    except metadata.PackageNotFoundError:
        return None


def _one_adapter(x: Tensor, w: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    return x @ w + x @ a[0].T @ b[0].T


def _mixed(x: Tensor, w: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    return x @ w + torch.einsum("bsr,bor->bso", torch.einsum("bsi,bri->bsr", x, a[ids]), b[ids])


def _replaced_rows(x: Tensor, w: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    return torch.nn.functional.embedding(ids, w.index_copy(0, ids[:1], a[0, :1]))


def _merge(x: Tensor, w: Tensor, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    return (a[..., :1].float().softmax(1) * b.mT).sum(1)


_CASES = {
    "one adapter": _one_adapter,
    "a mix": _mixed,
    "a mix, training": _mixed,
    "embedding": _replaced_rows,
    "merge": _merge,
}


def _try(case: Callable[..., Tensor], device: str, trains: bool) -> tuple[str, str]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    shapes = (4, 16, 64), (64, 64), (3, 8, 64), (3, 64, 8)
    floats = [torch.randn(shape, dtype=dtype).to(device).requires_grad_(trains) for shape in shapes]
    with capture() as report:
        trace_into(report, case, (*floats, torch.tensor([2, 0, 1, 2], device=device)), {}, verify=True)
    if not report.rewrites:
        return "not rewritten", "; ".join(declined.reason for declined in report.declined)
    return report.rewrites[0].implementation, largest_error(report.checks)


def _devices() -> Iterator[tuple[str, str]]:
    yield "cpu", f"{platform.machine()}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{card.name}, {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    if _version("torch_xla"):
        yield "xla", f"PJRT_DEVICE={os.environ.get('PJRT_DEVICE', '')}"


def run(arguments: argparse.Namespace) -> None:
    compiler = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++") or shutil.which("cl")
    devices, faults = dict(_devices()), []
    versions = [(name, _version(name) or "not installed") for name in _PACKAGES]
    facts = [("Python", platform.python_version()), *versions, ("C++ compiler", compiler or "not found")]
    show_table(("", ""), [*facts, *devices.items()])
    if not compiler:
        faults.append("Inductor needs a C++ compiler: install g++, or set CXX")
    if "lora_fused" not in torch.compiler.list_backends():
        faults.append("torch.compile does not know the backend: install lora-fused with pip")

    rows = []
    with working_on("Trying the kernels"):
        for device in devices:
            for name, case in _CASES.items():
                try:
                    if device == "xla":
                        setup.require()
                    rows.append((device, name, *_try(case, device, "training" in name)))
                except Exception as error:
                    rows.append((device, name, "failed", one_line(str(error))))
                    faults.append(f"{name} fails on {device}: {error}")
    print()
    show_table(("Device", "Work", "Runs as", "Error against eager"), rows)
    if faults:
        raise CommandError(faults[0])
    print("\nNo problems found.")
