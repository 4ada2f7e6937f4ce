"""Train adapters of several ranks on the same texts in one run, on packed rows.

    python examples/sweep.py MODEL TEXTS OUTPUT

MODEL is a name on the Hugging Face Hub or a folder, and TEXTS is a file with a text on each line.
"""

import argparse
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import lora_fused

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("model", "texts", "output"):
    parser.add_argument(name)
arguments = parser.parse_args()

configs = {f"rank_{r}": LoraConfig(r=r, target_modules="all-linear", task_type="CAUSAL_LM") for r in (4, 16)}
first, *others = configs
model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model), configs[first], first)
for name in others:
    model.add_adapter(name, configs[name])
model.base_model.set_adapter(list(configs))  # PEFT makes only the active adapters require grad
model = lora_fused.compile(model)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
texts = filter(str.strip, Path(arguments.texts).read_text(encoding="utf-8-sig").splitlines())
rows = [{"input_ids": tokenizer.encode(text), "adapter_names": name} for text in texts for name in configs]
pack = DataCollatorWithFlattening()


def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
    return {**pack(batch), "use_cache": False, "adapter_names": [row["adapter_names"] for row in batch]}


settings = TrainingArguments(arguments.output, num_train_epochs=1, remove_unused_columns=False)
Trainer(model, settings, data_collator=collate, train_dataset=rows).train()
model.save_pretrained(arguments.output)  # a folder for each adapter
