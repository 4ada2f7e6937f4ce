"""Serve requests that each name their own adapter, with transformers' continuous batching.

    python examples/serving.py MODEL ADAPTER [ADAPTER ...]

Each is a name on the Hugging Face Hub or a folder.
"""

import argparse

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import lora_fused

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("adapters", nargs="+")
arguments = parser.parse_args()

base = AutoModelForCausalLM.from_pretrained(arguments.model, device_map="auto")
paths = {f"adapter_{i}": path for i, path in enumerate(arguments.adapters)}
model = PeftModel.from_pretrained(base, paths["adapter_0"], adapter_name="adapter_0")
model = lora_fused.prepare(model, max_adapters=len(paths))
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
prompt = tokenizer.encode("The best way to learn is")

with model.continuous_batching_context_manager(
    GenerationConfig(max_new_tokens=20), continuous_batching_config=ContinuousBatchingConfig(num_blocks=64)
) as manager:
    requests = {manager.add_request(prompt, adapter_name="__base__"): "__base__"}
    for name, path in paths.items():
        if name not in model.peft_config:
            model.load_adapter(path, adapter_name=name)  # while the others are served
        requests[manager.add_request(prompt, adapter_name=name)] = name
    for _ in requests:
        result = manager.get_result()
        print(f"{requests[result.request_id]}: {result.error or tokenizer.decode(result.generated_tokens)!r}")
