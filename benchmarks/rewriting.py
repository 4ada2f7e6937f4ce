"""The time that the pass takes, on narrow models of two depths. It does not depend on the width."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from transformers import AutoModelForCausalLM, LlamaConfig

import lora_fused
from lora_fused._cli.stand_ins import add_random_adapters
from lora_fused._inspection.graphs import snapshot
from lora_fused_patterns.driver import rewrite

from .results import OURS
from .workers import Job, Variant

DEPTHS = (8, 80)


def _traced(layers: int, prepared: bool) -> fx.GraphModule:
    shape = LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=layers, num_attention_heads=4
    )
    model = add_random_adapters(AutoModelForCausalLM.from_config(shape), {"sql": 4, "chat": 4})
    inputs: dict[str, Any] = {"input_ids": torch.randint(128, (2, 4)), "use_cache": False}
    graphs = []

    def keep(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
        graphs.append(snapshot(graph))
        return graph.forward

    if prepared:
        lora_fused.compile(model, backend=keep, fullgraph=True)(**inputs, adapter_names=["sql", "chat"])
    else:
        torch.compile(model, backend=keep, fullgraph=True)(**inputs)
    return graphs[0]


def _compare(layers: int, prepared: bool) -> list[Variant]:
    traced = _traced(layers, prepared)

    def sample() -> dict[str, float]:
        graph, start = snapshot(traced), time.perf_counter()
        places = len(rewrite(graph, strict=True).rewrites)
        if places != 7 * layers:
            raise AssertionError(f"{places} places in {layers} layers")
        return {"ms": (time.perf_counter() - start) * 1e3}

    kind = "prepared, a mix" if prepared else "stock, one adapter"
    return [Variant(f"the pass, {kind}, {layers} layers, {len(traced.graph.nodes)} nodes", OURS, sample)]


def jobs() -> list[Job]:
    return [functools.partial(_compare, layers, prepared) for prepared in (False, True) for layers in DEPTHS]
