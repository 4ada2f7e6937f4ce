"""The C++ kernel that reads tables, against float64."""

import pytest
import torch

import lora_fused
from lora_fused_kernels.lora import cpu_kernel
from lora_problems import by_address, projection, with_slots
from lora_runs import check
from peft_models import logits, small, twins
from support import assert_close, on_cpu_only

pytestmark = on_cpu_only
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def in_cpp(p):
    assert cpu_kernel.suits(p)
    return cpu_kernel.project(p)


@pytest.mark.parametrize(
    ("dtype", "narrow"),
    [(F32, None), *(pytest.param(t, t, marks=pytest.mark.slow) for t in (BF16, F16))],
    ids=str,
)
@pytest.mark.parametrize(
    "settings",
    [
        {"tokens": 1, "depth": 3, "widths": (7,)},
        {"tokens": 21, "row_length": 3, "depth": 37, "widths": (21, 64, 17)},
        {"tokens": 12, "row_length": 2, "depth": 64, "widths": (48,), "start": "addend", "stack": 3},
        {"tokens": 40, "depth": 300, "widths": (500,), "start": None},
    ],
    ids=["tiny", "siblings", "stacks", "on threads"],
)
def test_ranks_sizes_and_dtypes(settings, dtype, narrow, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    stored = (33, 0, 16, 5), narrow
    check(in_cpp, stored=stored, ranks=(33,) * 4, dtype=dtype, adapter_dtype=F32, **settings)


def test_a_nan_stays_with_its_adapter():
    p = with_slots(projection(tokens=3, widths=(20,), ranks=(5, 5)), 0, 1, -1)
    p.a[0][1], p.b[0][1] = torch.nan, torch.nan
    _, p, _tables = by_address(p, (5, 5))
    assert in_cpp(p)[0].isnan().float().mean(1).tolist() == [0, 1, 0]


@pytest.mark.parametrize(("lower", "is_used"), [("inductor", True), ("aot_eager", False)])
def test_only_inductors_code_needs_the_compiler(lower, is_used, monkeypatch):
    calls, project = [], cpu_kernel.project
    monkeypatch.setattr(cpu_kernel, "project", lambda p: calls.append(p) or project(p))
    fast, plain = twins(small(), options={"lower": lower})
    with lora_fused.capture() as report:
        assert_close(logits(fast), logits(plain))
    assert report.counts["lora"] and bool(calls) == is_used
