"""The entry point, its options and its caches."""

import gc
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import compile_fx as inductor
from torch._inductor.utils import run_and_get_code

import lora_fused
import lora_fused_kernels
from lora_fused_patterns.driver import rewrite
from lora_fused_patterns.lora import rule
from support import DEVICE, assert_close, compare, ints, needs_gpu, outcome, randn, run_python


def layer(x, w, a, b):
    return F.linear(x, w) + F.linear(F.linear(x, a), b) * 2


def two_layers(x, w, a, b):
    return layer(x, w, a, b), layer(x.sin(), w, a, b)


def draw():
    return randn(6, 40), randn(24, 40), randn(3, 40), randn(24, 3)


@needs_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_are_built_on_other_threads_while_the_graph_is_lowered(dynamic, monkeypatch, tmp_path):
    import triton

    builders = []

    def listener(*, metadata, cache_hit, **_):
        if metadata["name"].startswith("lora_fused_") and not cache_hit:
            builders.append(threading.current_thread())

    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    depth = 1040 + 16 * dynamic  # that no other test has built
    shapes = (6, depth), (24, depth), (3, depth), (24, 3)
    with torch._inductor.config.patch(compile_threads=2):
        compare(
            layer, lambda: [randn(*s, dtype=torch.bfloat16) for s in shapes], tolerance=2e-2, dynamic=dynamic
        )
    assert len(builders) == 3 and threading.current_thread() not in builders


@pytest.mark.parametrize("mode", list(torch._inductor.list_mode_options()))
def test_every_inductor_mode(mode, monkeypatch):
    seen = {}
    compile_fx = inductor.compile_fx

    def spy(*args, **kwargs):
        seen.update(kwargs.get("config_patches") or {})
        return compile_fx(*args, **kwargs)

    monkeypatch.setattr(inductor, "compile_fx", spy)
    inputs = draw()
    with lora_fused.capture() as report:
        assert_close(torch.compile(layer, backend="lora_fused", mode=mode)(*inputs), layer(*inputs))
    assert report.counts["lora"] == 1
    assert seen.items() >= torch._inductor.list_mode_options(mode).items()


def test_inductors_options_are_passed_on_and_override_the_mode():
    seen = []
    options = {
        "mode": "reduce-overhead",
        "triton.cudagraphs": False,
        "post_grad_custom_pre_pass": lambda graph: seen.append(torch._inductor.config.triton.cudagraphs),
    }
    assert compare(layer, draw, options=options).counts["lora"] == 1
    assert seen == [False]


def test_disable():
    assert compare(layer, draw, options={"disable": ["lora"], "lower": "aot_eager"}).counts["lora"] == 0
    assert compare(layer, draw, options={"disable": ["merge"], "lower": "aot_eager"}).counts["lora"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stricter": True}, "unknown option 'stricter'; the nearest valid one is 'strict'"),
        ({"max_autotun": True}, "nearest valid one is 'max_autotune'"),
        ({"max_autotune": "yes"}, "option 'max_autotune': expected a bool"),
        ({"lower": "tvm"}, "option 'lower': expected one of 'inductor'"),
        ({"mode": "fast"}, "mode: expected one of .*'reduce-overhead'"),
        ({"disable": "lora"}, "option 'disable': expected a list"),
        ({"disable": ["loras"]}, "option 'disable': expected one of 'lora'"),
        ({"strict": 1}, "option 'strict': expected a bool"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(layer, backend="lora_fused", options=options)(*draw())


def test_nothing_to_match_compiles_as_under_inductor():
    def mlp(x, w):
        return F.linear(F.linear(x, w).relu_(), w.T).softmax(-1)

    inputs, codes = draw()[:2], []
    for backend in ("inductor", "lora_fused"):
        torch.compiler.reset()
        with torch._inductor.config.patch(force_disable_caches=True):
            (code,) = run_and_get_code(torch.compile(mlp, backend=backend), *inputs)[1]
        codes.append([line for line in code.splitlines() if not line.lstrip().startswith("#")])
    assert codes[0] == codes[1]


def routed(x, w, a, b, ids):
    return F.linear(x, w) + x @ a[ids].mT @ b[ids].mT * 2


def draw_routed():
    return randn(3, 20, 40), randn(24, 40), randn(4, 3, 40), randn(4, 24, 3), ints(3, 0, -1)


def test_a_wrapper_that_would_crash_is_turned_off(no_grad):
    inputs, compiled = (
        draw_routed(),
        torch.compile(routed, backend="lora_fused", options={"cpp_wrapper": True}),
    )
    with pytest.warns(UserWarning, match="turned cpp_wrapper off"), lora_fused.capture() as report:
        assert_close(compiled(*inputs), routed(*inputs))
    assert report.counts["lora"] == 1


@pytest.mark.parametrize("trains", [False, True])
def test_generated_code_calls_kernels_without_the_dispatcher(backend, trains):
    inputs = draw_routed()
    with torch._inductor.config.patch(force_disable_caches=True):
        got, codes = run_and_get_code(outcome, torch.compile(routed, backend="lora_fused"), inputs, trains)
    assert_close(got[0], outcome(routed, inputs, trains)[0])
    calls = re.findall(
        r"^ +buf\d+ = torch.ops.lora_fused.(\w+).default(.directly)?\(", "\n".join(codes), re.M
    )
    on_triton = backend == "triton" or DEVICE == "cuda"
    assert calls and all(bool(directly) == (on_triton or op == "project_kernel") for op, directly in calls)


@pytest.mark.parametrize("stage", ["read_adapted_sum", "emit_projection"])
def test_a_failing_rule_costs_one_rewrite_and_one_warning(stage, monkeypatch):
    original, failures = getattr(rule, stage), []

    def fail_once(*args):
        result = original(*args)
        if not failures:
            failures.append(True)
            raise KeyError("boom")
        return result

    monkeypatch.setattr(rule, stage, fail_once)
    with pytest.warns(UserWarning, match="lora_fused left .*boom") as warnings:
        report = compare(two_layers, draw, options={"lower": "aot_eager"})
    assert sum("boom" in str(warning.message) for warning in warnings) == 1
    assert report.counts["lora"] >= 1 and ["boom" in each.reason for each in report.declined] == [True]

    failures.clear()
    with pytest.raises(RuntimeError, match="boom"):
        compare(two_layers, draw)


PROGRAM = """
import sys, torch
assert "lora_fused" not in sys.modules
layer = torch.compile(lambda x, a, b: x @ a @ b, backend="lora_fused")
import lora_fused
with lora_fused.capture() as report:
    out = layer(torch.ones(2, 8), torch.ones(8, 2), torch.ones(2, 8))
hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
print(int(out[0, 0]), report.counts["lora"], hits, torch.compiler.config.cache_key_tag)
"""


@pytest.mark.slow
def test_a_warm_cache_still_reports_and_an_upgrade_invalidates_it(tmp_path):
    edited = shutil.copytree(Path(lora_fused_kernels.__file__).parent, tmp_path / "site/lora_fused_kernels")

    def run(tag="mine"):
        program = f"import sys; sys.path.insert(0, {str(edited.parent)!r})" + PROGRAM
        result = run_python(
            program, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"), TORCH_COMPILE_CACHE_KEY_TAG=tag
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    assert run() == ["16", "1", "0", "mine"]
    assert run() == ["16", "1", "1", "mine"]
    assert run("other") == ["16", "1", "0", "other"]
    source = edited / "lora/reference.py"
    source.write_text(source.read_text().replace("delta * p.scales[entry]", "delta * p.scales[entry] * 3"))
    assert run() == ["48", "1", "0", "mine"]


def test_it_needs_neither_triton_nor_peft():
    blocked = "import sys; sys.modules.update(triton=None, peft=None, transformers=None)"
    program = """
import torch
fast = torch.compile(lambda x, bank, ids: bank[ids] @ x, backend="lora_fused", options={"strict": True})
print(int(fast(torch.ones(2, 8, 1), torch.ones(3, 4, 8), torch.tensor([0, 2])).sum()))
"""
    result = run_python(blocked + program, CUDA_VISIBLE_DEVICES="")
    assert result.stdout.split() == ["64"], result.stderr


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_the_pass_leaves_the_garbage_collector_as_it_was(switch):
    switch()
    try:
        rewrite(torch.fx.symbolic_trace(torch.nn.ReLU()))
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "settings", "implementation"),
    [
        (128, {}, "decomposed"),
        (8, {}, "triton"),
        (128, {"mode": "reduce-overhead"}, "triton"),
        (128, {"dynamic": True}, "triton"),
    ],
)
def test_small_layers_go_to_inductor_where_launches_cost(kernels, no_grad, tokens, settings, implementation):
    def layer(x, weight, a, b):
        return x @ weight.T + x @ a.T @ b.T

    inputs = [randn(*shape) for shape in ((tokens, 64), (48, 64), (8, 64), (48, 8))]
    with lora_fused.capture() as report:
        assert_close(torch.compile(layer, backend="lora_fused", **settings)(*inputs), layer(*inputs))
    assert [each.implementation for each in report.rewrites] == [implementation]
