"""transformers' continuous batching, with an adapter for each request, and equal settings for both sides."""

import functools
import logging
import random
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import lora_fused
from lora_fused._cli.stand_ins import sharing_weights

from .results import BASE, OURS
from .timing import wall_ms
from .workers import Job, Variant
from .workloads import Workload, random_models

# Without flash attention, a step attends to all its keys through one mask. So padding them costs time.
_GRAPHS = {"use_cuda_graph": True, "q_padding_interval_size": 256, "kv_padding_interval_size": 4096}
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "CUDA graphs": _GRAPHS,
    "CUDA graphs, async": _GRAPHS | {"use_async_batching": True},
    "CUDA graphs, async, compile": _GRAPHS | {"use_async_batching": True, "default_compile_level": 1},
}
# The requests, with their longest prompt; the new tokens; and the settings.
GPU = Workload(64, 256, 8, small=True), 64, [*SETTINGS][1:]
CPU = Workload(16, 64, 8, "cpu"), 16, ["defaults"]
SHORTEST_PROMPT = 16
# Or else the first process would take all of the card for its cache. No prompt fills a page to share.
PAGING = {"num_blocks": 128, "page_size": 256, "max_batch_tokens": 1024}
SETTLING = 3  # more calls, in which each size is recorded for each of two sets of buffers


def _shortfall(stock: Any, prompt: list[int], new: list[int], name: str) -> float:
    """How far below stock PEFT's best logit our tokens lie, against the gap from there to the mean logit.

    Random weights leave near ties, so the tokens themselves may differ. A wrong adapter gives about 1.
    """
    tokens = torch.tensor([prompt + new], device=stock.device)
    logits = stock(input_ids=tokens[:, :-1], adapter_names=[name], logits_to_keep=len(new)).logits[0].float()
    best, ours = logits.amax(1), logits.gather(1, tokens[0, -len(new) :, None])[:, 0]
    return float((best - ours).sum() / (best - logits.mean(1)).sum())


def _prepare(workload: Workload, new_tokens: int, setting: str, name: str) -> list[Variant]:
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # it warns of each kept manager
    base, stock = random_models(workload)
    model, draw = base if name == BASE else lora_fused.compile(sharing_weights(stock)), random.Random(0)
    lengths = [draw.randrange(SHORTEST_PROMPT, workload.row_length) for _ in range(workload.rows)]
    prompts, mix = [draw.choices(range(1000), k=length) for length in lengths], workload.mix(shuffled=True)
    routing = {} if name == BASE else {"adapter_names": mix}

    def generate() -> list[list[int]]:
        greedy = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
        paging = ContinuousBatchingConfig(**PAGING, **SETTINGS[setting])
        # A new manager would spend most of the call on its cache and its graphs.
        results = model.generate_batch(prompts, greedy, paging, persistent_manager=True, **routing)
        tokens = [each.generated_tokens for each in results.values()]
        if list(map(len, tokens)) != [new_tokens] * len(prompts):  # it only logs a failure
            raise AssertionError(f"{name}: generate_batch left requests unfinished")
        return tokens

    title = "CPU, " * (workload.device == "cpu") + "Qwen3-0.6B, " * workload.small
    title += f"generate_batch, requests {workload.rows}, adapters {workload.adapters}, "
    title += f"{new_tokens} new tokens, {setting}"
    for _ in range(SETTLING if SETTINGS[setting] else 0):
        generate()
    tokens, facts = generate(), {}
    if name == OURS:
        facts["error"] = max(map(functools.partial(_shortfall, stock), prompts, tokens, mix))
        if not facts["error"] < workload.tolerance():
            raise AssertionError(f"{title} is wrong: {facts}")
    return [Variant(title, name, lambda: {"ms": wall_ms(generate, 1, workload.device, warm=False)}, facts)]


def jobs(workload: Workload, new_tokens: int, settings: list[str]) -> list[Job]:
    return [
        functools.partial(_prepare, workload, new_tokens, setting, name)
        for setting in settings
        for name in (OURS, BASE)
    ]
