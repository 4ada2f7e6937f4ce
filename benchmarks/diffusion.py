"""One denoising step of a Flux transformer, beside the same model with no LoRA."""

import functools
import random
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from torch import Tensor

import lora_fused
from lora_fused._cli.timing import relative_error

from .results import BASE, INDUCTOR, OURS, Inductors
from .timing import all_clocks
from .workers import Job, Variant

FLUX = {"num_layers": 2, "num_single_layers": 4}  # at FLUX.1's widths
IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
GAIN = 4  # on PEFT's random B, whose effect on this model would hardly stand out from bf16's rounding
# Attention and feed-forward linears.
TARGETS = r".*_blocks\.\d+\.(\S*(to_q|to_k|to_v|to_out\.0|add_out|proj|net\.2)|proj_(mlp|out))"


class Denoising(NamedTuple):
    rank: int
    stacked: int = 1
    prepared: bool = False
    reweighed_by: str = ""  # for each step
    max_adapters: int | None = None
    max_rank: int | None = None

    def __str__(self) -> str:
        room = f", room for {self.max_adapters} of rank {self.max_rank}" * bool(self.max_rank)
        how = "prepared" if self.prepared else "stock"
        strengths = f", new strengths by {self.reweighed_by}" * bool(self.reweighed_by)
        return f"Flux, {how}, {self.stacked} of rank {self.rank}{strengths}{room}"


def random_inputs(config: Any, device: str) -> dict[str, Tensor]:
    shapes = {
        "hidden_states": (1, IMAGE_TOKENS, config.in_channels),
        "encoder_hidden_states": (1, TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": (1, config.pooled_projection_dim),
        "img_ids": (IMAGE_TOKENS, 3),
        "txt_ids": (TEXT_TOKENS, 3),
    }
    inputs = {key: torch.randn(shape, device=device, dtype=torch.bfloat16) for key, shape in shapes.items()}
    # Flux multiplies it by 1000, and compilers skip that rounding. This product needs none.
    return inputs | {"timestep": torch.full((1,), 0.5, device=device, dtype=torch.bfloat16)}


def random_flux(device: str) -> Any:
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # float32 copies, in all processes at once, would fill the card
    try:
        with torch.device(device):
            return FluxTransformer2DModel(**FLUX).bfloat16().eval()
    finally:
        torch.set_default_dtype(torch.float32)


def _prepare(denoising: Denoising, name: str) -> list[Variant]:
    rank, model = denoising.rank, random_flux("cuda")
    inputs = random_inputs(model.config, "cuda")
    bare = model(**inputs).sample
    adapters = [f"style{i}" for i in range(0 if name == BASE else denoising.stacked)]
    for adapter in adapters:  # diffusers keeps them in the model's dtype
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=TARGETS, init_lora_weights=False)
        model.add_adapter(config, adapter)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.mul_(GAIN)

    def reweigh(how: str) -> dict[str, Any]:
        strengths = {adapter: random.uniform(0.7, 0.9) for adapter in adapters}
        if how == "set_adapters" and adapters:
            model.set_adapters(adapters, list(strengths.values()))
        return {"adapter_names": [strengths]} if how == "adapter_names" else {}

    reweigh("set_adapters")
    want = model(**inputs).sample
    if denoising.prepared and name == OURS:
        fast = lora_fused.compile(model, max_adapters=denoising.max_adapters, max_rank=denoising.max_rank)
    else:
        fast = torch.compile(model, backend=OURS if name == OURS else "inductor")
    as_set = (
        {"adapter_names": [dict.fromkeys(adapters, 1.0)]} if denoising.reweighed_by == "adapter_names" else {}
    )
    facts = {"error": relative_error(fast(**inputs, **as_set).sample, want)}
    # Against what the adapters change, or leaving them out could pass.
    if adapters and not facts["error"] < relative_error(bare, want) / 4:
        raise AssertionError(f"{denoising}: {name} is wrong: {facts}")

    def step() -> None:
        fast(**inputs, **reweigh(denoising.reweighed_by))

    return [Variant(str(denoising), name, lambda: all_clocks(step, 5, 1), facts)]


def _prepare_base(*workloads: Denoising) -> list[Variant]:
    (base,) = _prepare(workloads[0], BASE)
    return base.for_each(workloads)


STOCK = [Denoising(32), Denoising(128), Denoising(32, 3)]
PREPARED = [
    Denoising(32, 3, prepared=True),
    *(Denoising(32, 3, prepared=True, reweighed_by=how) for how in ("set_adapters", "adapter_names")),
    Denoising(16, prepared=True, max_adapters=8, max_rank=128),
]


def jobs(workloads: list[Denoising], inductors: Inductors) -> list[Job]:
    return [functools.partial(_prepare_base, *workloads)] + [
        functools.partial(_prepare, each, name)
        for each in workloads
        for name in (OURS, *[INDUCTOR] * (inductors.plain and not each.prepared))
    ]
