import json
import logging
import runpy

import pytest
import torch

from support import QUICK, assert_close, randn, run_python

APP = """
import torch

def layer(x, weights):
    y = x @ weights["w"] + x @ weights["a"] @ weights["b"]
    print("the app's own line")
    return y.relu()

weights = {"w": torch.randn(32, 32), "a": torch.randn(32, 4), "b": torch.randn(4, 32)}
fast = torch.compile(layer, backend="lora_fused", options={"lower": "aot_eager", "verify": True})
fast(torch.ones(5, 32), weights)
"""


def test_a_dump_and_a_trace_need_no_change_of_code(tmp_path):
    (folder := tmp_path / "dump/rank_3").mkdir(parents=True)
    for name in ("graph_7.after.py", "notes.py"):
        (folder / name).touch()
    done = run_python(APP, LORA_FUSED_DUMP=str(folder.parent), RANK="3", TORCH_TRACE=str(tmp_path / "trace"))
    assert done.stdout == "the app's own line\n" and "lora_fused" not in done.stderr, done.stderr
    graphs = {f"graph_{i}.{stage}.py" for i in (0, 1) for stage in ("before", "after")}
    assert {path.name for path in folder.iterdir()} == {
        *graphs,
        "notes.py",
        "report.html",
        "report.json",
        "report.txt",
    }
    data = json.loads((folder / "report.json").read_text())
    assert (data["counts"]["lora"], len(data["checks"]), data["interruptions"][0]["kind"]) == (
        1,
        1,
        "graph break",
    )

    inputs = {
        "x": randn(5, 32),
        "weights_w": randn(32, 32),
        "weights_a": randn(32, 4),
        "weights_b": randn(4, 32),
    }
    x, w, a, b = inputs.values()
    for stage in ("before", "after"):
        path = folder / f"graph_0.{stage}.py"
        assert ("torch.ops.lora_fused.project" in path.read_text()) == (stage == "after")
        assert_close(runpy.run_path(path)["forward"](**inputs), x @ w + x @ a @ b)

    (trace,) = (tmp_path / "trace").iterdir()
    assert all(text in trace.read_text() for text in ('"lora_fused_report"', "1 place rewritten"))


def compile_a_layer():
    x, a, b = randn(5, 32), randn(32, 4), randn(4, 32)
    assert_close(torch.compile(lambda x: x @ a @ b, backend="lora_fused", options=QUICK)(x), x @ a @ b)


def test_a_folder_that_cannot_be_made_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LORA_FUSED_DUMP", str(tmp_path / "file/dump"))
    with pytest.warns(UserWarning, match="cannot write to LORA_FUSED_DUMP"):
        compile_a_layer()


def test_the_log_has_each_place(monkeypatch):
    logger, records = logging.getLogger("lora_fused"), []
    monkeypatch.setattr(logger, "filters", [records.append])
    logger.setLevel(logging.DEBUG)
    try:
        compile_a_layer()
    finally:
        logger.setLevel(logging.NOTSET)
    assert [record.levelname for record in records] == ["INFO", "DEBUG"]
    assert "op='project'" in records[1].getMessage()
