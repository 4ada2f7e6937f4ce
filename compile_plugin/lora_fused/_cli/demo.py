"""`lora-fused demo`: one PEFT model under eager, Inductor and our backend."""

import argparse
import itertools
import random
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from .._api import compile
from .._inspection.report import capture
from .console import failing_as, show_table, working_on
from .loading import device_and_dtype
from .stand_ins import add_random_adapters, sharing_weights
from .timing import milliseconds, relative_error

_ADAPTERS = {"sql": 16, "chat": 8, "code": 4}
_BACKENDS = ("inductor", "lora_fused")
_ROWS, _TOKENS, _MIXES = 8, 4, 12


def _load(name_or_path: str | None) -> Any:
    torch.manual_seed(0)
    device, dtype = device_and_dtype()
    if name_or_path is not None:
        with failing_as(f"cannot load --model {name_or_path!r}"):
            settings = {"dtype": dtype, "trust_remote_code": False}
            return AutoModelForCausalLM.from_pretrained(name_or_path, **settings).to(device)
    shape = LlamaConfig(
        vocab_size=512, hidden_size=512, intermediate_size=1408, num_hidden_layers=2, num_attention_heads=8
    )
    return AutoModelForCausalLM.from_config(shape, dtype=dtype).to(device)


def _compare(
    title: str, models: dict[str, Any], inputs: dict[str, Any], routings: list[dict[str, Any]]
) -> None:
    """Each step takes the next routing. The first model's logits are right, and the last one is ours."""
    print(f"\n== {title} ==", flush=True)
    steps = [
        lambda model=model, turns=turns: model(**inputs, **next(turns)).logits
        for model, turns in zip(
            models.values(), itertools.tee(itertools.cycle(routings), len(models)), strict=True
        )
    ]
    logits = []
    for name, step in zip(models, steps, strict=True):
        with working_on(f"Warming up {name}"), capture() as report:
            logits.append(torch.cat([step().clone() for _ in routings]))
    print(f"{report}\n")
    rows = zip(models, milliseconds(steps), logits, strict=True)
    show_table(
        ("", "ms a step", "error against eager"),
        ((name, f"{duration:.2f}", f"{relative_error(own, logits[0]):.1e}") for name, duration, own in rows),
        has_figures=True,
    )


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    base = _load(arguments.model)
    device = base.device.type
    name = base.name_or_path or "A small random Llama"
    print(f"{name} on {device}, with random adapters of ranks {_ADAPTERS}")
    model = add_random_adapters(base, _ADAPTERS)
    vocabulary = model.get_input_embeddings().num_embeddings
    inputs = {"input_ids": torch.randint(vocabulary, (_ROWS, _TOKENS), device=device), "use_cache": False}
    mode = "reduce-overhead" if device == "cuda" else None

    compiled = {backend: torch.compile(model, backend=backend, mode=mode) for backend in _BACKENDS}
    _compare("torch.compile(model): one adapter", {"eager": model, **compiled}, inputs, [{}])

    compiled = {backend: compile(sharing_weights(model), backend=backend, mode=mode) for backend in _BACKENDS}
    mixes = [random.Random(seed).choices([*_ADAPTERS, "__base__"], k=_ROWS) for seed in range(_MIXES)]
    title = f"lora_fused.compile(model): {_MIXES} mixes in turn, such as {', '.join(mixes[0])}"
    _compare(title, {"eager": model, **compiled}, inputs, [{"adapter_names": mix} for mix in mixes])
