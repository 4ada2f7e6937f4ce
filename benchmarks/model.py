"""Whole models with stock PEFT adapters, beside the same model with no adapter."""

import copy
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

from lora_fused._demo import add_random_adapters, relative_error

from .results import BASE, OURS
from .timing import Step, device_ms, wall_ms
from .workers import Job, Variant

INDUCTOR = "Inductor"
CACHE_LENGTH = 256
SHAPES = {
    "cuda": {  # a quarter of Llama-3-8B
        "num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32064,
    },
    "cpu": {  # SmolLM2-135M
        "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True,
    },
}  # fmt: skip


class Workload(NamedTuple):
    rows: int
    row_length: int  # 1 is decode
    adapters: int
    device: str = "cuda"
    tuned: bool = False

    def __str__(self) -> str:
        kind = (
            f"Decode, rows {self.rows}"
            if self.row_length == 1
            else f"Prefill, {self.rows} x {self.row_length}"
        )
        return f"{'CPU: ' * (self.device == 'cpu')}{kind}, adapters {self.adapters}{', tuned' * self.tuned}"

    def options(self) -> dict[str, bool]:
        """What "reduce-overhead" sets for decode, and what "max-autotune" adds that matters."""
        cuda_graphs = self.device == "cuda" and self.row_length == 1
        return {"triton.cudagraphs": cuda_graphs, "coordinate_descent_tuning": self.tuned}


def random_models(workload: Workload) -> tuple[Any, Any]:
    """The base model, and a PEFT model on the same weights."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if workload.device == "cuda" else torch.float32
    with torch.device(workload.device):
        base = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPES[workload.device]), dtype=dtype).eval()
        twin = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()})
        ranks = {f"task{i}": 16 for i in range(workload.adapters)}
        return base, add_random_adapters(twin, ranks, lora_alpha=32, task_type="CAUSAL_LM")


def _variants(workload: Workload, name: str, model: Any, is_cold: bool) -> list[Variant]:
    rows, length, device = workload.rows, workload.row_length, workload.device
    inputs: dict[str, Any] = {
        "input_ids": torch.randint(1000, (rows, length), device=device),
        "use_cache": False,
    }
    cache = StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    if length == 1:
        inputs |= {"past_key_values": cache, "use_cache": True}
    if name != BASE and workload.adapters > 1:
        inputs["adapter_names"] = [f"task{row % workload.adapters}" for row in range(rows)]
    inner_inputs: dict[str, Any] = {}
    with model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: inner_inputs.update(kwargs), with_kwargs=True
    ):
        want = model(**inputs).logits[:, -1].clone()
    settings = {"backend": OURS if name == OURS else "inductor", "options": workload.options()}
    fast = torch.compile(model, **settings)

    def step() -> torch.Tensor:
        return fast(**inputs).logits

    def first_step() -> torch.Tensor:
        cache.reset()
        return step()[:, -1].clone()

    start = time.perf_counter()
    first_step().sum().item()
    facts = {"cold_compile_s": time.perf_counter() - start} if is_cold else {}
    for _ in range(3):  # the last is a CUDA graph's replay
        facts["error"] = relative_error(first_step(), want)
    if not facts["error"] < (5e-2 if device == "cuda" else 1e-4):
        raise AssertionError(f"{workload}: {name} is wrong: {facts}")

    on_graphs = workload.options()["triton.cudagraphs"]

    def sample(step: Step = step) -> dict[str, float]:
        cache.reset()
        ms = wall_ms(step, 25 if on_graphs else 3, device)
        return {"ms": ms, "device_ms": device_ms(step, 5, ms)} if on_graphs else {"ms": ms}

    variants = [Variant(str(workload), name, sample, facts)]
    if "adapter_names" in inputs and on_graphs:
        # PEFT walks the whole model to set a mix up: on each plain call, but once for all of `generate`.
        inner = torch.compile(model.base_model, **settings)

        def sample_with_mix_held() -> dict[str, float]:
            with model._enable_peft_forward_hooks(adapter_names=inputs["adapter_names"]):
                return sample(lambda: inner(**inner_inputs))

        sample_with_mix_held()
        variants.append(Variant(str(workload), f"{name}, mix set once", sample_with_mix_held))
    return variants


def _prepare(workload: Workload, names: Sequence[str]) -> list[Variant]:
    if workload.device == "cpu":
        torch.set_num_threads(1)
    base, adapted = random_models(workload)
    models = {name: base if name == BASE else adapted for name in names}
    return [v for name, model in models.items() for v in _variants(workload, name, model, name == names[0])]


def jobs(workloads: Sequence[Workload], tuned: bool) -> list[Job]:
    """A process holds a model, so the tuned variants share one unless Inductor has a slow mix to compile."""
    out: list[Job] = []
    for workload in [*workloads, *(each._replace(tuned=True) for each in workloads if tuned)]:
        apart = not workload.tuned or workload.adapters > 1
        for names in [(OURS, BASE), (INDUCTOR,)] if apart else [(OURS, BASE, INDUCTOR)]:
            out.append(functools.partial(_prepare, workload, names))
    return out


DECODE = [Workload(1, 1, 1), Workload(32, 1, 1), Workload(32, 1, 8)]
PREFILL = [Workload(8, 1024, 1)]
CPU = [Workload(16, 1, 1, "cpu"), Workload(16, 1, 8, "cpu")]
