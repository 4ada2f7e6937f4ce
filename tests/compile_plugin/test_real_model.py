"""SmolLM2-135M-Instruct with two adapters that were trained, saved and loaded again."""

import os

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_fused
from support import DEVICE, QUICK, assert_close

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "sql": (8, "SELECT name FROM users WHERE age > 30;"),
    "french": (4, "Bonjour, comment allez-vous ?"),
}


def load_base():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)


def train_and_save(tokenizer, rank, text, folder):
    model = get_peft_model(
        load_base(), LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
    for _ in range(3):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model")
def test_trained_adapters_give_eagers_logits(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for name, (rank, text) in LESSONS.items():
        train_and_save(tokenizer, rank, text, tmp_path / name)
    model = PeftModel.from_pretrained(load_base(), tmp_path / "sql", adapter_name="sql")
    model.load_adapter(tmp_path / "french", adapter_name="french")
    batch = tokenizer(["SELECT name FROM", "Bonjour, comment", "Hello"], padding=True, return_tensors="pt")
    batch = {**batch.to(DEVICE), "use_cache": False}
    fast = torch.compile(model.eval(), backend="lora_fused", options=QUICK)

    with torch.no_grad():
        plain = model(**batch, adapter_names=["__base__"] * 3).logits
        for routing in ({}, {"adapter_names": ["sql", "french", "__base__"]}):
            want = model(**batch, **routing).logits
            with lora_fused.capture() as report:
                assert_close(fast(**batch, **routing).logits, want)
            assert report.counts["lora"] == 210
            assert (want - plain)[:2].abs().amax((1, 2)).min() > 1  # the adapters did learn
