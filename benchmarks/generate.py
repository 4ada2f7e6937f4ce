"""A whole `generate()`, with a new mix for each call."""

import functools
from typing import Any

import torch

import lora_fused
from lora_fused._cli.stand_ins import sharing_weights
from lora_fused._cli.timing import relative_error

from .model import EAGER
from .results import BASE, OURS
from .timing import wall_ms
from .workers import Job, Variant
from .workloads import Workload, random_models

NEW_TOKENS = 128
WORKLOAD = Workload(32, 64, 8, prepared=True)


def _prepare(workload: Workload, new_tokens: int) -> list[Variant]:
    base, stock = random_models(workload)
    ours = lora_fused.compile(sharing_weights(stock))
    prompts = torch.randint(1000, (workload.rows, workload.row_length), device=workload.device)

    def generate(model: Any, **settings: Any) -> Any:
        own = {"adapter_names": workload.mix(shuffled=True)}
        if model is base:
            own = {"cache_implementation": "static"}  # which transformers compiles, under CUDA graphs
        settings = {"max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0, **own, **settings}
        return model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **settings)

    for model in (base, base, ours):
        generate(model)
    # Random weights leave near ties, so stock PEFT checks our logits on our tokens.
    mix = workload.mix(shuffled=True)
    got = generate(ours, adapter_names=mix, return_dict_in_generate=True, output_logits=True)
    want = stock(input_ids=got.sequences[:, :-1], adapter_names=mix).logits[:, -new_tokens:]
    error = relative_error(torch.stack(got.logits, 1), want)
    if not error < workload.tolerance():
        raise AssertionError(f"generate() is wrong: error {error}")
    generate(stock, max_new_tokens=2)

    def sample(model: Any) -> dict[str, float]:
        return {"ms": wall_ms(functools.partial(generate, model), 1, workload.device, warm=False)}

    title = f"generate, rows {workload.rows}, adapters {workload.adapters}, {new_tokens} new tokens"
    return [
        Variant(title, OURS, functools.partial(sample, ours), {"error": error}),
        Variant(title, BASE, functools.partial(sample, base)),
        Variant(title, EAGER, functools.cache(functools.partial(sample, stock))),  # once: it takes long
    ]


def jobs() -> list[Job]:
    return [functools.partial(_prepare, WORKLOAD, NEW_TOKENS)]
