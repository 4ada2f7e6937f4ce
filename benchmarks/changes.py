"""The host's time to take in one change to a prepared model. It does not depend on the model's width."""

import functools
import itertools
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lora_fused
from lora_fused._cli.timing import relative_error

from .results import OURS
from .workers import Job, Variant
from .workloads import Workload, with_adapters

LAYERS, ADAPTERS = 32, 16
UNCHANGED = "lora_fused, no change"


def _prepare() -> list[Variant]:
    shape = LlamaConfig(
        vocab_size=128, hidden_size=32, intermediate_size=32, num_hidden_layers=LAYERS, num_attention_heads=2
    )
    model = with_adapters(AutoModelForCausalLM.from_config(shape), Workload(1, 1, ADAPTERS, "cpu"))
    core, turns, tokens = lora_fused.prepare(model).get_base_model(), itertools.count(1), torch.tensor([[5]])
    started = []
    core.model.register_forward_pre_hook(lambda *_: started.append(time.perf_counter()))
    changes = {
        UNCHANGED: lambda: None,
        f"{OURS}, one scale": lambda: core.model.layers[0].mlp.up_proj.set_scale(
            "task0", 1 + next(turns) % 5
        ),
        f"{OURS}, set_adapter": lambda: model.set_adapter(f"task{next(turns) % ADAPTERS}"),
    }

    def sample(change: Callable[[], None]) -> dict[str, float]:
        """From the call to the start of the model's own work."""
        change()
        started.clear()
        start, got = time.perf_counter(), model(input_ids=tokens).logits
        want = core.lm_head(core.model(tokens)[0])  # called on their own, the layers are plain PEFT
        if not relative_error(got, want) < 1e-4:
            raise AssertionError("the change was missed")
        return {"ms": (started[0] - start) * 1e3}

    title = f"before a call, {7 * LAYERS} layers, {ADAPTERS} adapters"
    return [
        Variant(title, name, functools.partial(sample, change), turns=3) for name, change in changes.items()
    ]


def jobs() -> list[Job]:
    return [functools.partial(_prepare)]
