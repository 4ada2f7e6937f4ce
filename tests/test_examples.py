"""The examples that take a model, on a tiny one."""

import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file

import lora_fused
from peft_models import alone, base_llama, small
from support import needs_named_requests

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lora_fused")]
PROMPT = "The best way to learn is"


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")


@pytest.fixture
def base(tmp_path):
    words = [*map(str, range(125)), *PROMPT.split()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    model = base_llama(initializer_range=0.2)
    model.save_pretrained(tmp_path / "base")
    return model


@needs_named_requests
def test_serving(base, tmp_path, monkeypatch, capsys):
    plain = small((4, 8), base).cpu()
    plain.save_pretrained(tmp_path)
    run("serving.py", monkeypatch, tmp_path / "base", tmp_path / "a0", tmp_path / "a1")
    lines, tokenizer = capsys.readouterr().out, transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    for shown, name in (("__base__", "__base__"), ("adapter_0", "a0"), ("adapter_1", "a1")):
        tokens = alone(plain, name).generate(input_ids=torch.arange(125, 131)[None], max_new_tokens=20)
        assert f"{shown}: {tokenizer.decode(tokens[0, 6:])!r}" in lines


def test_sweep(base, tmp_path, monkeypatch):
    (tmp_path / "texts").write_text(f"{PROMPT}\n\n5 6 7\n" * 4)
    with lora_fused.capture() as report:
        run("sweep.py", monkeypatch, tmp_path / "base", tmp_path / "texts", tmp_path / "out")
    assert report.coverage.covered == 7
    trained = PeftModel.from_pretrained(base, tmp_path / "out/rank_4")
    trained.load_adapter(tmp_path / "out/rank_16", "wide")
    assert all(weight.any() for name, weight in trained.named_parameters() if "lora_B" in name)


def test_diffusion(tmp_path, monkeypatch):
    pipelines = pytest.importorskip("tiny_pipelines")
    tiny = pipelines.Tiny(pipelines.sdxl)
    tiny.stock.save_pretrained(tmp_path / "pipe")
    save_file(tiny.lora(4), tmp_path / "ink.safetensors")
    monkeypatch.chdir(tmp_path)
    with lora_fused.capture() as report:
        run("diffusion.py", monkeypatch, "pipe", "1 2", "ink.safetensors")
    assert report.counts["lora"] == 8
    assert Path("__base__.png").read_bytes() != Path("lora_0.png").read_bytes()
