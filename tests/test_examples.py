"""The README's snippets and the examples that take a model, on a tiny one."""

import copy
import functools
import re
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
from lora_fused._cli.stand_ins import add_random_adapters
from lora_fused._compat import inductor
from peft_models import alone, base_llama, small
from support import DEVICE, assert_close, needs_named_requests, randint

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:lora_fused")]
ROOT = Path(__file__).parents[1]
PROMPT = "The best way to learn is"


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.fixture
def base(tmp_path):
    words = [*map(str, range(125)), *PROMPT.split()]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0").save_pretrained(
        tmp_path / "base"
    )
    model = base_llama(initializer_range=0.2)
    model.save_pretrained(tmp_path / "base")
    return model


@pytest.fixture
def unlowered(monkeypatch):
    if DEVICE == "cpu":  # Inductor would take minutes
        monkeypatch.setattr(inductor, "run_inductor", lambda graph, *_, **__: graph.forward)


@pytest.fixture
def readme(tmp_path, monkeypatch, unlowered):
    """Runs the snippet under a job's title, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run_snippet(job, **names):
        text = (ROOT / "README.md").read_text().partition(f"\n**{job}")[2]
        names |= {"torch": torch, "transformers": transformers, "lora_fused": lora_fused}
        with lora_fused.capture() as names["report"]:
            exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
        return names

    return run_snippet


@pytest.fixture
def stock(base):
    model = add_random_adapters(base, {"sql": 4, "chat": 4}, task_type="CAUSAL_LM", target_modules=["v_proj"])
    return model.to(DEVICE)


def test_readme_forward(readme, stock):
    batch = {"input_ids": randint(1, 131, 3, 4)}
    done = readme("A forward pass", peft_model=stock, batch=batch)
    assert_close(done["logits"], stock(**batch).logits)
    assert done["report"].counts["lora"] == 1


def test_readme_generate(readme, stock):
    stock.save_pretrained("adapters")
    batch, model = {"input_ids": randint(1, 131, 3, 4)}, copy.deepcopy(stock)
    model.delete_adapter("chat")
    done = readme("`generate()`", peft_model=model, batch=batch)
    want = stock.generate(**batch, adapter_names=["sql", "chat", "__base__"], max_new_tokens=8)
    assert torch.equal(done["tokens"], want) and done["report"].counts["lora"] == 2


@needs_named_requests
def test_readme_serving(readme, stock, monkeypatch):
    paging = transformers.ContinuousBatchingConfig  # by default it takes most of the memory
    monkeypatch.setattr(
        paging, "__init__", functools.partialmethod(paging.__init__, num_blocks=8, max_batch_tokens=16)
    )
    config = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    done = readme(
        "Serving", peft_model=copy.deepcopy(stock), prompts=[[5, 6, 7]] * 2, generation_config=config
    )
    batch = torch.tensor([[5, 6, 7]] * 2, device=DEVICE)
    want = stock.generate(input_ids=batch, adapter_names=["sql", "__base__"], max_new_tokens=4)
    assert [each.generated_tokens for each in done["results"].values()] == want[:, 3:].tolist()


def test_readme_training(readme, stock):
    arguments = transformers.TrainingArguments("out", max_steps=2, use_cpu=DEVICE == "cpu")
    data, model = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8, copy.deepcopy(stock)
    done = readme("Training", peft_model=model, arguments=arguments, data=data)
    transformers.Trainer(stock, arguments, train_dataset=data).train()
    assert_close(list(model.parameters()), list(stock.parameters()), 1e-5)
    assert done["report"].counts["lora"] == 1


def test_readme_diffusion(readme):
    pipelines = pytest.importorskip("tiny_pipelines")
    tiny = pipelines.Tiny(pipelines.sdxl)
    type(tiny.stock).save_lora_weights("adapters/ink", {key[5:]: each for key, each in tiny.lora(4).items()})
    done = readme("Diffusion", pipe=tiny.stock)
    assert len(done["images"]) == 2 and done["report"].counts["lora"] == 8


def test_mixed_batch(base, unlowered, tmp_path, monkeypatch, capsys):
    plain = small((4, 8), base).cpu()
    plain.save_pretrained(tmp_path)
    run("mixed_batch.py", monkeypatch, tmp_path / "base", tmp_path / "a0", tmp_path / "a1")
    lines, tokenizer = capsys.readouterr().out, transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    for shown, name in (("__base__", "__base__"), ("first", "a0"), ("second", "a1")):
        tokens = alone(plain, name).generate(input_ids=torch.arange(125, 131)[None], max_new_tokens=20)
        assert f"{shown}: {tokenizer.decode(tokens[0], skip_special_tokens=True)!r}" in lines
    assert lines.endswith("graphs compiled: 0\n\n")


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
