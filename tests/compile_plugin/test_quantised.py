"""QLoRA, with the real libraries: the adapters are fused, and the base is left alone."""

import pytest
import torch
import transformers

import lora_fused
from peft_models import adapted, base_llama, prompt
from support import DEVICE, QUICK, assert_close


def quantised(library, folder):
    if library == "bitsandbytes":
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    else:
        config = transformers.TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    base_llama().save_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE
    )
    return adapted(
        base, (4, 8), task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"]
    ).train()


@pytest.mark.parametrize("prepared", [False, True], ids=["stock", "prepared"])
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_training(library, prepared, tmp_path):
    model, batch = quantised(library, tmp_path), prompt()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def outcome(run, **routing):
        loss = run(**batch, **routing, labels=batch["input_ids"]).loss
        return loss, torch.autograd.grad(loss, trained)

    want = outcome(model)
    with lora_fused.capture() as report:
        if prepared:
            assert_close(outcome(lora_fused.compile(model, options=QUICK), adapter_names=["a0"] * 5), want)
        else:
            assert_close(outcome(torch.compile(model, backend="lora_fused", options=QUICK)), want)
    assert len(report.graphs) == 1 and report.counts["lora"] == 3, report
    assert all("alone" in rewrite.detail for rewrite in report.rewrites)
