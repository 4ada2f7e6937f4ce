"""`lora-fused demo`: one PEFT model under eager, Inductor and our backend."""

import copy
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from ._api import compile
from ._report import capture

_ADAPTERS = {"sql": 16, "chat": 8, "code": 4}
_BACKENDS = ("inductor", "lora_fused")
_ROWS, _TOKENS, _MIXES = 8, 4, 12


def add_random_adapters(model: Any, ranks: dict[str, int], **settings: Any) -> Any:
    """A PEFT model whose adapters change the result; PEFT's own start at zero."""
    settings = {"target_modules": "all-linear", "init_lora_weights": False, **settings}
    (first, config), *others = ((name, LoraConfig(r=rank, **settings)) for name, rank in ranks.items())
    model = get_peft_model(model, config, adapter_name=first)
    for name, config in others:
        model.add_adapter(name, config)
    # `add_adapter` does not keep adapters in float32, as `get_peft_model` and `load_adapter` do.
    for name, parameter in model.named_parameters():
        if "lora_" in name and parameter.dtype.itemsize < 4:
            parameter.data = parameter.data.float()
    return model.eval()


def sharing_weights(model: Any) -> Any:
    """A copy with adapters of its own."""
    own = {id(p): p for name, p in model.named_parameters() if "lora_" not in name}
    return copy.deepcopy(model, own)


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def load(name_or_path: str | None) -> Any:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    if name_or_path is not None:
        return AutoModelForCausalLM.from_pretrained(name_or_path, dtype=dtype).to(device)
    shape = LlamaConfig(
        vocab_size=512, hidden_size=512, intermediate_size=1408, num_hidden_layers=2, num_attention_heads=8
    )
    return AutoModelForCausalLM.from_config(shape, dtype=dtype).to(device)


def _milliseconds(steps: Sequence[Callable[[], torch.Tensor]]) -> list[float]:
    """Medians over rounds in which the steps take turns, so that noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(9):
        for step, own in zip(steps, samples, strict=True):
            start = time.perf_counter()
            for _ in range(5):
                logits = step()
            logits[0, 0, 0].item()  # waits for the GPU
            own.append((time.perf_counter() - start) / 5 * 1e3)
    return [statistics.median(own) for own in samples]


def _compare(
    title: str, models: dict[str, Any], inputs: dict[str, Any], routings: list[dict[str, Any]]
) -> None:
    """Each step takes the next routing. The first model's logits are the right ones."""
    print(f"\n== {title} ==\ncompiling twice...", flush=True)
    steps = [
        lambda model=model, turns=turns: model(**inputs, **next(turns)).logits
        for model, turns in zip(
            models.values(), itertools.tee(itertools.cycle(routings), len(models)), strict=True
        )
    ]
    with capture() as report:
        logits = [torch.cat([step().clone() for _ in routings]) for step in steps]
    print(report)
    print(f"\n{'':12}{'ms a step':>10}{'error against eager':>22}")
    for name, duration, own in zip(models, _milliseconds(steps), logits, strict=True):
        print(f"{name:12}{duration:10.2f}{relative_error(own, logits[0]):22.1e}")


@torch.no_grad()
def run(base: Any) -> None:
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
