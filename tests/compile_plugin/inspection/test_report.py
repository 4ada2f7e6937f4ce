import gc
import json
import re
import weakref

import pytest
import torch

import lora_fused
from lora_fused._inspection.names import fold
from peft_models import MIX, adapted, llama, prompt
from support import OLDEST_TORCH, QUICK, called, fused_calls, randn


@torch.no_grad()
def test_the_report_names_each_place():
    report = lora_fused.explain(llama(layers=2), **prompt())
    assert report.counts == {"lora": 14, "embedding": 0, "merge": 0}
    first = report.rewrites[0]
    assert (first.family, first.op) == ("lora", "project")
    assert first.module_path == "base_model.model.model.layers.0.self_attn.q_proj"
    assert "peft/tuners/lora/layer.py:" in first.source_line
    assert re.search(r"layers\.0-1\.self_attn: q, k, v +6 +project .* 3 siblings\n", str(report))
    assert (called(report, "before").count("linear"), called(report, "after").count("linear")) == (43, 1)
    assert fused_calls(report) == 8


def test_a_near_miss_has_a_reason_and_a_line():
    report = lora_fused.explain(lambda x, a, b: (x @ a).tanh() @ b, randn(5, 32), randn(32, 4), randn(4, 32))
    (declined,) = report.declined
    assert (declined.family, declined.reason) == ("lora", "tanh lies between its two matmuls")
    assert declined.source_line.startswith(__file__) and "between A and B" in declined.advice
    assert all(text in str(report) for text in (declined.reason, declined.advice, "test_report.py:"))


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


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ([f"layers.{i}.attn.{p}_proj" for i in range(32) for p in "qkv"], ["layers.0-31.attn: q, k, v"]),
        ([f"layers.{i}.fc1" for i in (0, 1, 2, 5, 10, 11)], ["layers.0-2,5,10-11.fc1"]),
        (["h.0.q", "h.1.q", "h.1.v"], ["h.0-1.q", "h.1.v"]),
        (["h.0.e.0.w", "h.0.e.1.w", "h.1.e.0.w"], ["h.0.e.0-1.w", "h.1.e.0.w"]),
        (["b.0.to_out.0", "b.1.to_out.0", "head", ""], ["b.0-1.to_out.0", "head", ""]),
    ],
)
def test_folding_claims_no_layer_too_many(paths, labels):
    rows = fold(paths)
    assert [label for label, _ in rows] == labels
    assert sorted(i for _, members in rows for i in members) == list(range(len(paths)))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Stack(torch.nn.Module):
    """Its last block never runs."""

    def __init__(self, breaks):
        super().__init__()
        self.blocks, self.breaks = torch.nn.ModuleList(Block() for _ in range(4)), breaks

    def forward(self, x):
        for block in self.blocks[:3]:
            x = block(x)
            if self.breaks:
                print(end="")
        return x


@pytest.mark.parametrize("breaks", [False, True])
def test_coverage_counts_the_layers_that_ran_fused(breaks, no_grad):
    model = adapted(Stack(breaks), (4,), target_modules=["up", "down"])
    model.blocks[1].down.merge()
    with lora_fused.capture() as report:
        torch.compile(lambda x: model(x), backend="lora_fused", options=QUICK)(randn(5, 32))
    assert report.counts["lora"] == (3 if breaks else 5)  # after a break, blocks 0 and 2 share a graph
    assert (report.coverage.layers, report.coverage.covered) == (8, 5)
    missed = {each.module_path.partition("blocks.")[2]: each.reason for each in report.coverage.missed}
    assert missed.keys() == {"1.down", "3.up", "3.down"} and "merged" in missed["1.down"]
    assert missed["3.up"] == "it did not run in the calls that were compiled"
    assert "5 of 8 adapted layers" in str(report) and "blocks.3: up, down" in str(report)
    if not OLDEST_TORCH:  # there, Dynamo names only PEFT's context manager around the break
        lines = {each.source_line for each in report.interruptions if "print" in each.reason}
        assert any(line.startswith(__file__) for line in lines) == breaks


def test_recompiles_and_their_limit_are_told():
    fast = torch.compile(lambda x, word: x * len(word), backend="lora_fused", options=QUICK)
    with torch._dynamo.config.patch(recompile_limit=2), lora_fused.capture() as report:
        for word in ("a", "bb", "ccc"):
            fast(randn(2), word)
    lora_fused.explain(lambda x: print(end=""), randn(2))  # after the block
    assert [each.kind for each in report.interruptions] == ["recompile", "recompile limit"]
    assert "recompile: this check failed: word == 'a'" in str(report)


@torch.no_grad()
def test_json_holds_what_a_check_in_ci_needs(tmp_path):
    model = llama()
    model.get_base_model().model.layers[0].mlp.up_proj.lora_A.a0.register_forward_hook(
        lambda m, x, y: y.tanh()
    )
    with lora_fused.capture() as report:
        torch.compile(model, backend="lora_fused", options=QUICK | {"verify": True})(**prompt())
    report.save(tmp_path / "report.json")
    data = json.loads((tmp_path / "report.json").read_text())
    assert (data["format_version"], data["graphs"], data["counts"]["lora"]) == (1, 1, 6)
    missed = {
        "module_path": "base_model.model.model.layers.0.mlp.up_proj",
        "reason": report.declined[0].reason,
    }
    assert data["coverage"] == {"layers": 7, "covered": 6, "missed": [missed]}
    assert [check["passed"] for check in data["checks"]] == [True] * 6
    assert data["rewrites"][0] == vars(report.rewrites[0]) and data["declined"] == [vars(report.declined[0])]


def test_an_unknown_suffix_is_refused_and_the_file_kept(tmp_path):
    (path := tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(ValueError, match=r"\.html, \.json or \.txt"):
        lora_fused.Report().save(path)
    assert path.read_text() == "weights"


def test_a_name_does_not_speak_to_the_terminal(no_grad):
    name = "[bold]\x1b[2J\n:smile:"
    layers = adapted(torch.nn.ModuleDict({name: Block()}), (4,), target_modules=["up"]).get_base_model()
    text = str(lora_fused.explain(lambda x: layers[name](x), randn(5, 32)))
    assert "\x1b" not in text and "bold" in text and "\\n:smile:" in text


@pytest.mark.parametrize("prepared", [False, True])
def test_a_report_changes_no_result_and_keeps_no_weight(prepared, no_grad):
    def run(model, batch):
        torch.compiler.reset()
        if prepared:
            return lora_fused.compile(model, options=QUICK)(**batch, adapter_names=MIX).logits
        return torch.compile(model, backend="lora_fused", options=QUICK)(**batch).logits

    model, batch = llama((4, 8, 3)), prompt()
    with lora_fused.capture() as report:
        watched = run(model, batch)
    assert torch.equal(watched, run(model, batch))
    tensors = [weakref.ref(each) for each in (*model.parameters(), batch["input_ids"])]
    del model, batch
    torch.compiler.reset()
    gc.collect()
    assert not any(ref() is not None for ref in tensors)
    assert report.coverage.covered == 7 and "q_proj" in report._repr_html_()


def test_without_a_report_nothing_is_copied_or_wrapped(monkeypatch):
    from lora_fused import _backend
    from lora_fused._inspection import recording

    def lower(graph, inputs, options):
        lowered.append(graph.forward)
        return lowered[-1]

    def backend(graph, inputs):
        returned.append(_backend.backend(graph, inputs))
        return returned[-1]

    lowered, returned = [], []
    monkeypatch.setattr(_backend, "lower", lower)
    monkeypatch.setattr(recording, "snapshot", lambda module: pytest.fail("it copied the graph"))
    torch.compile(lambda x, a, b: x @ a @ b, backend=backend)(randn(5, 32), randn(32, 4), randn(4, 32))
    assert len(lowered) == 1 and returned[0] is lowered[0]
