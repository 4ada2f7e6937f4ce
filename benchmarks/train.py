"""A training step, forward and backward, beside the frozen base model."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_fused
from lora_fused._cli.timing import relative_error

from .results import BASE, INDUCTOR, OURS, Inductors
from .timing import all_clocks
from .workers import Job, Variant
from .workloads import NF4, Workload, random_models


class Training(NamedTuple):
    rows: int
    row_length: int
    adapters: int
    dropout: float = 0.0
    rank: int = 16
    experts: bool = False
    packed: bool = False
    quantised: str = ""
    device: str = "cuda"

    def __str__(self) -> str:
        dropout = f", dropout {self.dropout}" * bool(self.dropout)
        rank, model = (
            f", rank {self.rank}" * (self.rank != 16),
            "experts, " * self.experts + f"{self.quantised}, " * bool(self.quantised),
        )
        batch = f"{self.rows} x {self.row_length}" + " packed" * self.packed
        return f"{model}train, {batch}, adapters {self.adapters}{dropout}{rank}"

    @property
    def is_prepared(self) -> bool:
        return self.adapters > 1 or self.experts


def _prepare(training: Training, name: str) -> list[Variant]:
    workload = Workload(**training._asdict())
    base, adapted = random_models(workload)
    tokens, names = torch.randint(1000, training[:2], device=training.device), workload.mix()
    # The base has nothing to train, so in every variant the gradient flows to the input embeddings.
    embeddings = base.get_input_embeddings()(tokens).requires_grad_()
    base.requires_grad_(False)
    trained = [p.requires_grad_() for key, p in adapted.named_parameters() if "lora_" in key]

    lengths, packing, labels = workload.lengths(), workload.packing(), tokens
    if packing:  # nothing predicts a sequence's first token
        labels = tokens.masked_fill(packing["position_ids"] == 0, -100)

    @torch.enable_grad()
    def step(model: Any, **routing: Any) -> None:
        with torch.autocast(training.device, torch.bfloat16):
            loss = model(inputs_embeds=embeddings, labels=labels, use_cache=False, **packing, **routing).loss
        loss.backward()

    @torch.enable_grad()
    def step_on_one(start: int, end: int) -> None:
        """A sequence's share of the batch's loss."""
        own = {"inputs_embeds": embeddings, "labels": tokens}
        with torch.autocast(training.device, torch.bfloat16):
            loss = adapted(
                **{k: v.flatten(0, 1)[None, start:end] for k, v in own.items()}, use_cache=False
            ).loss
        (loss * (end - start - 1) / (sum(lengths) - len(lengths))).backward()

    def gradients() -> Tensor:
        found = torch.cat([p.grad.flatten() for p in trained if p.grad is not None])
        adapted.zero_grad()
        return found

    routing = {"adapter_names": names} if training.adapters > 1 and name != BASE else {}
    model, facts = (base if name == BASE else adapted).train(), {}

    def eager_gradients() -> Tensor:
        spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
        for adapter, span in zip(names, spans, strict=True):  # one at a time, since PEFT trains on no mix
            adapted.set_adapter(adapter)
            step_on_one(*span)
        for parameter in trained:
            parameter.requires_grad_()
        return gradients()

    if name != BASE:
        want = eager_gradients()
        # With dropout, two of eager's own steps differ too. The tests check the masks exactly.
        tolerance = 0.1 + (1.2 * relative_error(eager_gradients(), want) if training.dropout else 0)
        torch.cuda.empty_cache()  # the other processes need the room while this one compiles
    fast = (
        lora_fused.compile(model)
        if training.is_prepared and name != BASE
        else torch.compile(model, backend=OURS if name == OURS else "inductor")
    )
    step(fast, **routing)
    if name != BASE:
        facts["error"] = relative_error(gradients(), want)
        if not facts["error"] < tolerance:
            raise AssertionError(f"{training}: {name} is wrong: {facts}")
        del want

    def timed() -> None:
        embeddings.grad = None
        for parameter in trained:
            parameter.grad = None
        step(fast, **routing)

    def sample() -> dict[str, float]:
        torch.cuda.reset_peak_memory_stats()
        times = all_clocks(timed, 4, 1)
        torch.cuda.empty_cache()  # the other variants' processes need the room
        return times | {"peak_gib": torch.cuda.max_memory_allocated() / 2**30}

    return [Variant(str(training), name, sample, facts)]


def _prepare_base(*trainings: Training) -> list[Variant]:
    (base,) = _prepare(trainings[0], BASE)
    return base.for_each(trainings)


USUAL = [Training(2, 2048, 1), Training(2, 2048, 1, 0.05), Training(4, 1024, 4)]
RANKS = [Training(2, 2048, 1, rank=rank) for rank in (64, 128)]
EXPERTS = [Training(2, 2048, 1, experts=True)]
FOUR_BITS = [Training(2, 2048, 1, quantised=NF4)]
PACKED = [Training(1, 4096, 4, packed=True)]


def jobs(trainings: list[Training], inductors: Inductors) -> list[Job]:
    alike = itertools.groupby(trainings, lambda each: each._replace(adapters=0, dropout=0.0, rank=0))
    return [functools.partial(_prepare_base, *group) for _, group in alike] + [
        functools.partial(_prepare, each, name)
        for each in trainings
        for name in (OURS, *[INDUCTOR] * (inductors.plain and not each.is_prepared))
    ]
