import pytest
import torch

import lora_fused
from lora_fused._cli import main
from peft_models import MIX, llama, prompt
from support import QUICK, called, fused_calls, randn


@torch.no_grad()
def test_the_report_names_each_place():
    report = lora_fused.explain(llama(layers=2), **prompt())
    assert report.counts == {"lora": 14, "embedding": 0, "merge": 0}
    first = report.rewrites[0]
    assert (first.family, first.op) == ("lora", "project")
    assert first.module_path == "base_model.model.model.layers.0.self_attn.q_proj"
    assert "peft/tuners/lora/layer.py:" in first.source_line
    assert "2 x base_model.model.model.layers.*.mlp.down_proj" in str(report)
    assert (called(report, "before").count("linear"), called(report, "after").count("linear")) == (43, 1)
    assert fused_calls(report) == 8


def test_a_near_miss_has_a_reason_and_a_line():
    report = lora_fused.explain(lambda x, a, b: (x @ a).tanh() @ b, randn(5, 32), randn(32, 4), randn(4, 32))
    (declined,) = report.declined
    assert (declined.family, declined.reason) == ("lora", "tanh lies between its two matmuls")
    assert declined.source_line.startswith(__file__) and declined.reason in str(report)


def test_explain_traces_anew_and_leaves_compiled_code_alone():
    def layer(x, a, b):
        return x @ a @ b

    inputs = randn(5, 32), randn(32, 4), randn(4, 32)
    fast = torch.compile(layer, backend="lora_fused", options=QUICK)
    fast(*inputs)
    for target in (layer, fast) * 6:
        assert lora_fused.explain(target, *inputs).counts["lora"] == 1
    with lora_fused.capture() as unchanged:
        fast(*inputs)
    with lora_fused.capture() as recompiled:
        fast(*(tensor.half() for tensor in inputs))
    assert (str(unchanged), recompiled.counts["lora"]) == ("lora_fused: nothing was compiled", 1)


@torch.no_grad()
def test_explain_takes_compiled_modules_and_graph_breaks():
    model, batch = llama((4, 8, 3)), prompt() | {"adapter_names": MIX}
    assert lora_fused.explain(torch.compile(model), **batch).counts["lora"] == 7
    model.compile()
    assert lora_fused.explain(model, **batch).counts["lora"] == 7


def test_captures_nest():
    with lora_fused.capture() as outer:
        inner = lora_fused.explain(lambda x, a, b: x @ a @ b, randn(5, 32), randn(32, 4), randn(4, 32))
        lora_fused.explain(lambda x: x + 1, randn(2))
    assert (len(outer.graphs), len(inner.graphs), outer.rewrites) == (2, 1, inner.rewrites)


def test_the_demo_runs_a_checkpoint(tmp_path, capsys):
    from peft_models import base_llama

    base_llama().save_pretrained(tmp_path)
    main(["demo", "--model", str(tmp_path)])
    lines = capsys.readouterr().out.splitlines()
    assert lines.count("lora_fused: 7 places rewritten and 0 declined in 1 graph") == 2
    errors = [float(line.split()[2]) for line in lines if line.startswith("lora_fused ")]
    assert len(errors) == 2 and max(errors) < 3e-2


def test_the_demo_names_a_folder_without_a_model(tmp_path):
    with pytest.raises(SystemExit, match="cannot load --model"):
        main(["demo", "--model", str(tmp_path)])
