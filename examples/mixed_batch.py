"""Generate with another adapter for each row, and load one more while serving.

    python examples/mixed_batch.py MODEL FIRST_ADAPTER SECOND_ADAPTER

Each is a name on the Hugging Face Hub or a folder.
"""

import argparse

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_fused

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("model", "first_adapter", "second_adapter"):
    parser.add_argument(name)
arguments = parser.parse_args()

base = AutoModelForCausalLM.from_pretrained(arguments.model, device_map="auto")
model = PeftModel.from_pretrained(base, arguments.first_adapter, adapter_name="first")
model = lora_fused.compile(model, max_adapters=8, max_rank=32)

tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
batch = tokenizer(["The best way to learn is"] * 2, padding=True, return_tensors="pt").to(base.device)


def show(mix: list[str]) -> None:
    with lora_fused.capture() as report:
        tokens = model.generate(**batch, adapter_names=mix, max_new_tokens=20)
    for name, text in zip(mix, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True):
        print(f"{name}: {text!r}")
    print(f"graphs compiled: {len(report.graphs)}\n")


show(["first", "__base__"])
model.load_adapter(arguments.second_adapter, adapter_name="second")
show(["second", "first"])
