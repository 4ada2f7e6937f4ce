"""A whole `generate()`, with a new mix for each call. The first call's time is its cold compile."""

import functools
from typing import Any, NamedTuple

import torch
from transformers import CompileConfig

import lora_fused
from lora_fused._cli.stand_ins import sharing_weights
from lora_fused._cli.timing import relative_error

from .results import BASE, EAGER, OURS
from .timing import wall_ms
from .workers import Job, Variant
from .workloads import Workload, random_models


class Generation(NamedTuple):
    prompts: Workload
    new_tokens: int = 128
    top_p: float | None = None  # or else it is greedy
    with_stock: bool = False  # which takes minutes on a deep model

    def __str__(self) -> str:
        own = self.prompts
        model = "CPU, " * (own.device == "cpu") + "Qwen3-0.6B, " * own.small
        sizes = f"rows {own.rows}, adapters {own.adapters}, {self.new_tokens} new tokens"
        return f"{model}generate, {sizes}" + f", top-p {self.top_p}" * bool(self.top_p)


GPU = [
    Generation(Workload(8, 64, 8, small=True)),
    Generation(Workload(1, 64, 1, unused_adapters=7, small=True), top_p=0.9),
    Generation(Workload(32, 64, 8), with_stock=True),
]
CPU = [
    Generation(Workload(8, 64, 8, "cpu"), 32),
    Generation(Workload(1, 64, 1, "cpu", unused_adapters=7, small=True), 32, top_p=0.9),
]


def _as_transformers_compiles(device: str) -> dict[str, Any]:
    """With a static cache it compiles the steps, under CUDA graphs. On a CPU it has to be made to."""
    config = CompileConfig()
    config._compile_all_devices = device == "cpu"
    return {"cache_implementation": "static", "compile_config": config}


def _prepare(generation: Generation, name: str) -> list[Variant]:
    workload, title = generation.prompts, str(generation)
    base, stock = random_models(workload)
    timed = base if name == BASE else lora_fused.compile(sharing_weights(stock))
    prompts = torch.randint(1000, (workload.rows, workload.row_length), device=workload.device)
    usual = {"max_new_tokens": generation.new_tokens, "eos_token_id": None, "pad_token_id": 0}
    usual |= {"do_sample": True, "top_p": generation.top_p} if generation.top_p else {}
    compiled = _as_transformers_compiles(workload.device)

    def generate(model: Any, **settings: Any) -> Any:
        own = compiled if model is base else {"adapter_names": workload.mix(shuffled=True)}
        mask = torch.ones_like(prompts)
        return model.generate(input_ids=prompts, attention_mask=mask, **usual | own | settings)

    def sample(model: Any) -> dict[str, float]:
        return {"ms": wall_ms(functools.partial(generate, model), 1, workload.device, warm=False)}

    facts = {"cold_compile_s": sample(timed)["ms"] / 1e3}
    variants = [Variant(title, name, functools.partial(sample, timed), facts)]
    if name == BASE:
        generate(base)
        return variants
    # Random weights leave near ties, so stock PEFT checks our logits on our tokens.
    mix = workload.mix(shuffled=True)
    got = generate(timed, adapter_names=mix, return_dict_in_generate=True, output_logits=True)
    want = stock(input_ids=got.sequences[:, :-1], adapter_names=mix, logits_to_keep=generation.new_tokens)
    facts["error"] = relative_error(torch.stack(got.logits, 1), want.logits)
    if not facts["error"] < workload.tolerance():
        raise AssertionError(f"{title} is wrong: {facts}")
    if generation.with_stock:
        generate(stock, max_new_tokens=2)
        variants.append(Variant(title, EAGER, functools.cache(functools.partial(sample, stock))))  # once
    return variants


def jobs(generations: list[Generation]) -> list[Job]:
    return [functools.partial(_prepare, each, name) for each in generations for name in (OURS, BASE)]
