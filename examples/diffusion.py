"""Draw one prompt with each of several LoRAs, and with none, in one batch.

    python examples/diffusion.py PIPELINE PROMPT LORA [LORA ...]

PIPELINE and each LORA are a name on the Hugging Face Hub or a folder. The images go to the current folder.
"""

import argparse

import torch
from diffusers import DiffusionPipeline

import lora_fused

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("pipeline")
parser.add_argument("prompt")
parser.add_argument("loras", nargs="+")
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
pipe = DiffusionPipeline.from_pretrained(arguments.pipeline, torch_dtype=dtype).to(device)
pipe = lora_fused.compile(pipe)

names = ["__base__"]
for i, path in enumerate(arguments.loras):
    pipe.load_lora_weights(path, adapter_name=f"lora_{i}")
    names.append(f"lora_{i}")

generators = [torch.Generator().manual_seed(0) for _ in names]  # so that only the LoRA differs
images = pipe([arguments.prompt] * len(names), adapter_names=names, generator=generators).images
for name, image in zip(names, images, strict=True):
    image.save(f"{name}.png")
