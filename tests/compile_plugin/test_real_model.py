"""SmolLM2-135M-Instruct with two adapters that were trained, saved and loaded again."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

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


def losses_of(model, steps, rate):
    texts = [text for _, text in LESSONS.values()]
    batch = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt").to(DEVICE)
    labels, losses = batch.input_ids.masked_fill(batch.attention_mask == 0, -100), []
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for _ in range(steps):
        losses.append(model(**batch, labels=labels, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.slow
def test_a_4_bit_model_follows_eagers_loss_curve_and_tokens():
    needs_compiled_checkpoints()
    pytest.importorskip("bitsandbytes")
    layers, is_joined = 30 if DEVICE == "cuda" else 2, DEVICE == "cuda"

    def load():
        torch.manual_seed(0)
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )  # fmt: skip
        base = AutoModelForCausalLM.from_pretrained(
            NAME,
            dtype=torch.bfloat16,
            num_hidden_layers=layers,
            quantization_config=config,
            device_map=DEVICE,
        )
        return get_peft_model(
            base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        ).train()

    models = lora_fused.compile(load(), options=QUICK), load()
    start = AutoTokenizer.from_pretrained(NAME)("SELECT name", return_tensors="pt").to(DEVICE)
    with lora_fused.capture() as report:
        ours, eagers = (losses_of(model, 20, 1e-3 if is_joined else 5e-3) for model in models)
        tokens = [model.eval().generate(**start, max_new_tokens=6, do_sample=False) for model in models]
    assert report.counts["lora"] >= 2 * 7 * layers
    assert all(("with the 4-bit base" in each.detail) == is_joined for each in report.rewrites)
    assert eagers[-1] < eagers[0] / 4 and (ours - eagers).abs().max() < eagers[0] / 20
    assert torch.equal(*tokens)


@pytest.mark.slow
def test_thirty_steps_follow_eagers_loss_curve():
    needs_compiled_checkpoints()
    config = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    layers, rate = (30, 2e-4) if DEVICE == "cuda" else (8, 1e-3)
    fast, plain = twins(get_peft_model(load_base(layers), config).train())
    with lora_fused.capture() as report:
        curves = [losses_of(model, 30, rate) for model in (fast, plain)]
    assert report.counts["lora"] == 7 * layers and curves[1][-1] < curves[1][0] / 2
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
