"""One step of a whole model with adapters, beside the same model with none."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import StaticCache

import lora_fused
from lora_fused._cli.stand_ins import sharing_weights
from lora_fused._cli.timing import relative_error

from .results import BASE, EAGER, INDUCTOR, NO_TOKENS, OURS, TUNED_INDUCTOR, Inductors
from .timing import Step, all_clocks, wall_ms
from .workers import Job, Variant
from .workloads import INT8, NF4, TORCHAO, Workload, random_models, with_adapters

CACHE_LENGTH = 256


def _settings(workload: Workload, name: str) -> dict[str, Any]:
    options = workload._replace(tuned=workload.tuned or name == TUNED_INDUCTOR).options()
    return {"backend": OURS if name in (OURS, NO_TOKENS) else "inductor", "options": options}


def _compiled(workload: Workload, name: str, model: Any) -> Any:
    if name == EAGER:
        return model
    if workload.prepared and name != BASE:
        return lora_fused.compile(
            sharing_weights(model), max_rank=workload.max_rank, **_settings(workload, name)
        )
    return torch.compile(model, **_settings(workload, name))


def _seconds(step: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    step().sum().item()
    return time.perf_counter() - start


def _eager_logits(
    model: Any, inputs: dict[str, Any], routing: dict[str, Any], one_by_one: bool
) -> torch.Tensor:
    if not routing or not one_by_one:
        return model(**inputs, **routing).logits[:, -1].clone()
    alone = {}  # PEFT refuses to mix DoRA adapters, and those on experts
    for name in set(routing["adapter_names"]):
        model.set_adapter(name)
        inputs["past_key_values"].reset()
        alone[name] = _eager_logits(model, inputs, {}, False)
    return torch.stack([alone[name][row] for row, name in enumerate(routing["adapter_names"])])


def _logits_unpacked(model: Any, sequences: Sequence[torch.Tensor], routing: dict[str, Any]) -> torch.Tensor:
    """Those of each sequence's last token, from a call of its own."""
    mixes = [{key: [names[i]] for key, names in routing.items()} for i in range(len(sequences))]
    calls = zip(sequences, mixes, strict=True)
    return torch.cat(
        [_eager_logits(model, {"input_ids": ids, "use_cache": False}, mix, False) for ids, mix in calls]
    )


def _variants(workload: Workload, name: str, model: Any, is_cold: bool) -> list[Variant]:
    rows, length, device = workload.rows, workload.row_length, workload.device
    inputs: dict[str, Any] = {"input_ids": torch.randint(1000, (rows, length), device=device)}
    cache = StaticCache(model.config, max_cache_len=CACHE_LENGTH)
    inputs |= {"past_key_values": cache, "use_cache": True} if length == 1 else {"use_cache": False}
    inputs |= workload.packing()
    ends = [end - 1 for end in itertools.accumulate(workload.lengths())]
    routings: list[dict[str, Any]] = [{}]
    if name != BASE and workload.adapters > 1:
        routings = [{"adapter_names": workload.mix(workload.prepared)} for _ in range(64)]
    inner_inputs: dict[str, Any] = {}
    with model.base_model.register_forward_pre_hook(
        lambda _, args, kwargs: inner_inputs.update(kwargs), with_kwargs=True
    ):
        if workload.packed:
            want = _logits_unpacked(model, inputs["input_ids"].split(workload.lengths(), 1), routings[-1])
        else:
            want = _eager_logits(model, inputs, routings[-1], one_by_one=workload.dora or workload.experts)
    torch.cuda.empty_cache()  # the other processes need the room while this one compiles
    fast, turns = _compiled(workload, name, model), itertools.cycle(routings)

    def first_step(routing: dict[str, Any] = routings[0]) -> torch.Tensor:
        cache.reset()
        return fast(**inputs, **routing).logits.flatten(0, 1)[ends]

    facts = {"cold_compile_s": _seconds(first_step)}
    if not is_cold or name == EAGER:
        facts.clear()
    elif workload.whole:
        torch.compiler.reset()  # the caches on disk stay
        facts["warm_compile_s"] = _seconds(first_step)
    first_step()  # records the CUDA graph, which the checked step then replays with another mix
    facts["error"] = relative_error(first_step(routings[-1]), want)
    if not facts["error"] < workload.tolerance():
        raise AssertionError(f"{workload}: {name} is wrong: {facts}")

    def sample(step: Step = lambda: fast(**inputs, **next(turns))) -> dict[str, float]:
        cache.reset()
        return all_clocks(step, 25, 5) if workload.on_graphs else {"ms": wall_ms(step, 3, device)}

    variants = [Variant(str(workload), name, sample, facts)]
    if routings[0] and workload.on_graphs and not workload.prepared:
        # PEFT walks the whole model to set a mix up: on each plain call, but once for all of `generate`.
        inner = torch.compile(model.base_model, **_settings(workload, name))

        def sample_with_mix_held() -> dict[str, float]:
            with model._enable_peft_forward_hooks(**routings[0]):
                return sample(lambda: inner(**inner_inputs))

        sample_with_mix_held()
        variants.append(Variant(str(workload), f"{name}, mix set once", sample_with_mix_held))
    return variants


def _prepare(workload: Workload, names: Sequence[str]) -> list[Variant]:
    base, adapted = random_models(workload)
    models = {name: base if name == BASE else adapted for name in names}
    if NO_TOKENS in names:
        models[NO_TOKENS] = with_adapters(base, workload._replace(trainable_tokens=0))
    return [v for name, model in models.items() for v in _variants(workload, name, model, name == names[0])]


def _prepare_base(*workloads: Workload) -> list[Variant]:
    (base,) = _prepare(_without_adapters(workloads[0]), [BASE])
    return base.for_each(workloads)


def _without_adapters(workload: Workload) -> Workload:
    """With the one that every workload has, which the base does not use. A quantised model's base is bf16."""
    kept = ("rows", "row_length", "device", "tuned", "whole", "experts", "packed", "small")
    return Workload(adapters=1, **{key: getattr(workload, key) for key in kept})


def _shares_its_base(workload: Workload) -> bool:
    return workload.device == "cuda" and not workload.trainable_tokens


def _processes(workload: Workload, tuned: bool) -> list[tuple[str, ...]]:
    """A process holds a model, so variants share one unless their compile is timed or slow."""
    if workload.trainable_tokens:
        rival = TUNED_INDUCTOR if tuned else INDUCTOR
        return [(OURS, NO_TOKENS), *[(rival,)] * (not workload.prepared)]
    if workload.device == "cpu":
        return [(OURS, BASE, EAGER)] if workload.prepared else [(OURS, BASE), (INDUCTOR,)]
    if not workload.prepared:
        return [(OURS,), (INDUCTOR,)] if not workload.tuned or workload.adapters > 1 else [(OURS, INDUCTOR)]
    is_usual = workload.bf16_adapters in (0, workload.adapters) and not (workload.dora or workload.max_rank)
    is_large = workload.whole or workload.experts or workload.packed
    return [(OURS, *[TUNED_INDUCTOR] * (tuned and is_usual and not is_large))]


def jobs(workloads: Sequence[Workload], inductors: Inductors) -> list[Job]:
    again = [
        each._replace(tuned=True)
        for each in workloads
        if inductors.tuned and not (each.prepared or each.trainable_tokens)
    ]
    alike: dict[Workload, list[Workload]] = {}
    for workload in filter(_shares_its_base, [*workloads, *again]):
        alike.setdefault(_without_adapters(workload), []).append(workload)
    return [functools.partial(_prepare_base, *group) for group in alike.values()] + [
        functools.partial(_prepare, workload, kept)
        for workload in [*workloads, *again]
        for names in _processes(workload, inductors.tuned)
        if (kept := tuple(name for name in names if inductors.plain or name != INDUCTOR))
    ]


DECODE = [Workload(1, 1, 1), Workload(32, 1, 1)]
MIX = [Workload(32, 1, 8)]
PREFILL = [Workload(8, 1024, 1)]
PREFILL_RANKS = [Workload(8, 1024, 1, rank=128), Workload(8, 1024, 8, prepared=True, rank=64)]
PACKED = [Workload(1, 8192, 8, prepared=True, packed=True)]
EXPERTS = [Workload(*shape, prepared=True, experts=True) for shape in ((32, 1, 1), (32, 1, 4), (4, 1024, 1))]
FOUR_BITS = [
    *(Workload(rows, 1, 1, quantised=NF4) for rows in (8, 1)),
    Workload(32, 1, 8, prepared=True, quantised=NF4),
]
EIGHT_BITS = [Workload(8, 1, 1, quantised=how) for how in (INT8, TORCHAO)]
CPU = [Workload(16, 1, 1, "cpu"), Workload(16, 1, 8, "cpu")]
PREPARED = [
    Workload(32, 1, 8, prepared=True, bf16_adapters=8),
    Workload(32, 1, 8, prepared=True, bf16_adapters=128, unused_adapters=120),
    Workload(32, 1, 8, prepared=True),
    Workload(32, 1, 8, prepared=True, bf16_adapters=1),
    Workload(32, 1, 8, prepared=True, max_rank=32),
    Workload(8, 1024, 8, prepared=True),
]
TOKENS = [Workload(32, 1, 1, trainable_tokens=16), Workload(32, 1, 8, prepared=True, trainable_tokens=16)]
DORA = [Workload(32, 1, adapters, prepared=True, dora=True) for adapters in (1, 8)]
PREPARED_CPU = [Workload(16, 1, 8, "cpu", prepared=True)]
WHOLE = [Workload(32, 1, 8, prepared=True, whole=True)]
