"""SmolLM2-135M-Instruct with two adapters that were trained, saved and loaded again."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_fused
from peft_models import twins
from support import DEVICE, QUICK, assert_close, needs_compiled_checkpoints

pytestmark = pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIX = ["sql", "french", "__base__"]
LESSONS = {
    "sql": (8, "SELECT name FROM users WHERE age > 30;"),
    "french": (4, "Bonjour, comment allez-vous ?"),
}


def load_base(layers):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, num_hidden_layers=layers).to(
        DEVICE
    )


def train_and_save(base, tokenizer, rank, text, folder):
    model = get_peft_model(base, LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
    for _ in range(max(3, 36 // base.config.num_hidden_layers)):  # a cut model has more to learn
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.fixture(scope="module", params=[3, pytest.param(30, marks=pytest.mark.slow)], ids="{} layers".format)
def trained(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("adapters"), AutoTokenizer.from_pretrained(NAME)
    for name, (rank, text) in LESSONS.items():
        train_and_save(load_base(request.param), tokenizer, rank, text, folder / name)
    model = PeftModel.from_pretrained(load_base(request.param), folder / "sql", adapter_name="sql")
    model.load_adapter(folder / "french", adapter_name="french")
    prompts = ["SELECT name FROM", "Bonjour, comment", "Hello"]
    return model.eval(), tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(DEVICE)


def test_trained_adapters_give_eagers_logits(trained, no_grad):
    model, batch = trained[0], {**trained[1], "use_cache": False}
    fast = torch.compile(model, backend="lora_fused", options=QUICK)
    plain = model(**batch, adapter_names=["__base__"] * 3).logits
    for routing in ({}, {"adapter_names": MIX}):
        want = model(**batch, **routing).logits
        with lora_fused.capture() as report:
            assert_close(fast(**batch, **routing).logits, want)
        assert report.counts["lora"] == 7 * model.config.num_hidden_layers
        assert (want - plain)[:2].abs().amax((1, 2)).min() > 1  # the adapters did learn


@pytest.mark.slow
def test_thirty_steps_follow_eagers_loss_curve():
    needs_compiled_checkpoints()
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    fast, plain = twins(get_peft_model(load_base(30), config).train())
    texts = [text for _, text in LESSONS.values()]
    batch = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt").to(DEVICE)
    labels, curves = batch.input_ids.masked_fill(batch.attention_mask == 0, -100), []
    with lora_fused.capture() as report:
        for model in (fast, plain):
            model.gradient_checkpointing_enable()
            optimizer, losses = (
                torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4),
                [],
            )
            for _ in range(30):
                losses.append(model(**batch, labels=labels, use_cache=False).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            curves.append(torch.stack(losses).detach())
    assert report.counts["lora"] == 210 and curves[1][-1] < curves[1][0] / 2
    assert_close(*curves, 2e-3)


def test_changing_mixes_generate_plain_pefts_tokens(trained):
    (fast, plain), texts = twins(trained[0]), set()
    with lora_fused.capture() as report:
        for turn in range(3):
            call = {**trained[1], "adapter_names": MIX[turn:] + MIX[:turn], "max_new_tokens": 12}
            tokens = fast.generate(**call, do_sample=False)
            assert torch.equal(tokens, plain.generate(**call, do_sample=False))
            texts.add(str(tokens.tolist()))
    places = 7 * plain.config.num_hidden_layers
    assert (len(report.graphs), report.counts["lora"]) == (2, 2 * places)  # the prompt and a step
    assert len(texts) == 3
