import json
import re
import shutil
import sys

import pytest
import torch
import transformers

from lora_fused._cli import main
from lora_fused_kernels.lora import reference
from peft_models import adapted, base_llama, saved_adapter
from support import on_cpu_only


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    base_llama().save_pretrained(root / "base")
    saved_adapter(root / "all", 4).rename(root / "sql")
    saved_adapter(root / "some", 8, target_modules=["q_proj", "v_proj"]).rename(root / "chat v1.0")
    saved_adapter(root / "deep", 4, layers=2).rename(root / "deeper")
    adapted(base_llama(head_dim=16), (4,)).save_pretrained(root / "wide")
    adapted(torch.nn.Sequential(torch.nn.Linear(4, 4)), (2,), target_modules=["0"]).save_pretrained(
        root / "mlp"
    )
    for name, file in (("cut", "adapter_model.safetensors"), ("garbled", "adapter_config.json")):
        path = shutil.copytree(root / "sql", root / name) / file
        path.write_bytes(path.read_bytes()[:100])
    (shutil.copytree(root / "sql", root / "bare") / "adapter_model.safetensors").unlink()
    path = shutil.copytree(root / "sql", root / "quoted") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"r": "4"}))
    return root


@pytest.fixture(autouse=True)
def in_the_folder(files, monkeypatch):
    monkeypatch.chdir(files)


def test_explain_a_mix(capsys, tmp_path):
    html, data = tmp_path / "out.html", tmp_path / "out.json"
    main(
        ["explain", "base", "--adapter", "sql", "--adapter", "chat v1.0", f"--html={html}", f"--json={data}"]
    )
    out, progress = capsys.readouterr()
    assert "7 of 7 adapted layers" in out and "the original at 7 of 7 places" in out and "Tracing" in progress
    assert "a bank of adapters" in out and "chat v1.0" in html.read_text()
    assert json.loads(data.read_text())["coverage"]["covered"] == 7


def test_explain_an_adapter_that_names_its_base_and_brings_a_head(capsys, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    model.resize_token_embeddings(140, mean_resizing=False)
    model = adapted(
        model, (4,), task_type="SEQ_CLS", target_modules=["q_proj"], modules_to_save=["embed_tokens"]
    )
    model.save_pretrained(tmp_path)
    main(["explain", str(tmp_path / "a0"), "--no-verify"])
    out = capsys.readouterr().out
    assert "1 of 1 adapted layer fused" in out and "Verified: no" in out


@on_cpu_only
def test_a_mismatch_is_saved_and_fails(monkeypatch, tmp_path):
    right = reference.project
    monkeypatch.setattr(reference, "project", lambda *args: [out * 1.01 for out in right(*args)])
    with pytest.raises(SystemExit, match=r"verify: the lora rewrite at \S*q_proj"):
        main(["explain", "base", "--json", str(tmp_path / "out.json")])
    assert not any(check["passed"] for check in json.loads((tmp_path / "out.json").read_text())["checks"])
    with pytest.raises(SystemExit, match="one adapter fails on cpu"):
        main(["doctor"])


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("./nowhere", "model folder './nowhere' does not exist"),
        (".", "has no config.json"),
        ("base --adapter /no/where", "adapter folder '/no/where' does not exist"),
        ("base --adapter base", "has no adapter_config.json"),
        ("base --adapter sql/adapter_config.json", "is a file; give its folder"),
        ("base --adapter bare", "has no adapter_model.safetensors"),
        ("base --adapter cut", "adapter 'cut': its weights: "),
        ("base --adapter garbled", "adapter 'garbled': adapter_config.json: expected JSON"),
        ("base --adapter quoted", "r: expected an integer, got '4'"),
        (
            "base --adapter wide/a0",
            r"does not fit 'base': \S+q_proj.lora_B.weight is \[64, 4\], not \[48, 4\]",
        ),
        (
            "base --adapter sql --adapter deeper",
            r"'deeper' does not fit 'base'.* no place for \S+layers\.1\.",
        ),
        ("base --adapter mlp/a0", "does not fit 'base'"),
        ("base --html nowhere/out.html", "its folder does not exist"),
    ],
)
def test_bad_input_gets_one_line(arguments, says):
    with pytest.raises(SystemExit, match=says) as stop:
        main(["explain", *arguments.split()])
    assert stop.value.code.startswith("lora-fused: ") and "\n" not in stop.value.code


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "custom").mkdir()
    (folder / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}')
    (folder / "own.py").write_text("raise RuntimeError('its code ran')")
    with pytest.raises(SystemExit, match="--trust-remote-code runs it"):
        main(["explain", str(folder)])
    with pytest.raises(SystemExit, match="its code ran"):
        main(["explain", str(folder), "--trust-remote-code"])


@pytest.fixture
def without_code_generation(monkeypatch):
    """Inductor would take a minute to build each command's models, and has tests of its own."""
    from torch._inductor import compile_fx

    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, *args, **kwargs: graph.forward)


def errors_of_ours(out):
    return [float(error) for error in re.findall(r"^lora_fused .* (\S+e\S+) *$", out, re.MULTILINE)]


def test_bench_times_four_forms(capsys, without_code_generation):
    main(["bench", "base", "--adapter", "sql", "--adapter", "chat v1.0", "--rows", "3"])
    out = capsys.readouterr().out
    rows = re.findall(r"^(\S.*?) +\d+\.\d\d +\d+\.\d\d", out, re.MULTILINE)
    assert rows == ["PEFT, eager", "base, Inductor", "PEFT, Inductor", "lora_fused"]
    assert "7 places rewritten" in out and errors_of_ours(out)[0] < 3e-2


def test_a_base_in_4_bits(capsys, without_code_generation, tmp_path):
    pytest.importorskip("bitsandbytes")
    # On a CPU with AVX-512 BF16, bitsandbytes takes only widths that are whole blocks.
    base = base_llama(hidden_size=64, intermediate_size=128)
    base.save_pretrained(tmp_path / "base")
    adapted(base, (4,), task_type="CAUSAL_LM").save_pretrained(tmp_path)
    arguments = [str(tmp_path / "base"), "--adapter", str(tmp_path / "a0"), "--load-in-4bit"]
    main(["explain", *arguments])
    out = capsys.readouterr().out
    assert "NF4 and" in out and "the original at 7 of 7 places" in out and "with the base" not in out
    main(["bench", *arguments])
    assert errors_of_ours(capsys.readouterr().out)[0] < 3e-2


def test_4_bits_without_bitsandbytes(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(SystemExit, match="--load-in-4bit needs bitsandbytes"):
        main(["explain", "base", "--load-in-4bit"])


def test_doctor_tries_each_family(capsys):
    main(["doctor"])
    out = capsys.readouterr().out
    assert torch.__version__ in out and re.search("cpu +a mix +grouped matmuls", out)
    assert "not rewritten" not in out and out.endswith("No problems found.\n")


def test_the_demo_runs_a_checkpoint(capsys, without_code_generation):
    main(["demo", "--model", "base"])
    out = capsys.readouterr().out
    assert out.count("lora_fused: 7 places rewritten and 0 declined in 1 graph") == 2
    assert len(errors := errors_of_ours(out)) == 2 and max(errors) < 3e-2


def test_the_demo_names_a_folder_without_a_model():
    with pytest.raises(SystemExit, match="cannot load --model"):
        main(["demo", "--model", "."])
