"""A training step, forward and backward, beside the frozen base model."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lora_fused
from lora_fused._cli.timing import relative_error

from .results import BASE, INDUCTOR, OURS
from .timing import wall_ms
from .workers import Job, Variant
from .workloads import Workload, random_models


class Training(NamedTuple):
    rows: int
    row_length: int
    adapters: int
    dropout: float = 0.0
    rank: int = 16
    experts: bool = False
    device: str = "cuda"

    def __str__(self) -> str:
        dropout = f", dropout {self.dropout}" * bool(self.dropout)
        rank, model = f", rank {self.rank}" * (self.rank != 16), "experts, " * self.experts
        return f"{model}train, {self.rows} x {self.row_length}, adapters {self.adapters}{dropout}{rank}"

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

    @torch.enable_grad()
    def step(model: Any, rows: slice = slice(None), **routing: Any) -> Tensor:
        with torch.autocast(training.device, torch.bfloat16):
            loss = model(inputs_embeds=embeddings[rows], labels=tokens[rows], use_cache=False, **routing).loss
        loss.backward()
        return loss

    def gradients() -> Tensor:
        found = torch.cat([p.grad.flatten() for p in trained if p.grad is not None])
        adapted.zero_grad()
        return found

    routing = {"adapter_names": names} if training.adapters > 1 and name != BASE else {}
    model, facts = (base if name == BASE else adapted).train(), {}

    def eager_gradients() -> Tensor:
        for row, adapter in enumerate(names):  # one at a time, since PEFT trains on no mix
            adapted.set_adapter(adapter)
            step(adapted, slice(row, row + 1))
        for parameter in trained:
            parameter.requires_grad_()
        return gradients() / len(names)

    if name != BASE:
        want = eager_gradients()
        # With dropout, two of eager's own steps differ too. The tests check the masks exactly.
        tolerance = 0.1 + 1.2 * relative_error(eager_gradients(), want)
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
        ms = wall_ms(timed, 4, "cuda")
        torch.cuda.empty_cache()  # the other variants' processes need the room
        return {"ms": ms, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}

    return [Variant(str(training), name, sample, facts)]


USUAL = [Training(2, 2048, 1), Training(2, 2048, 1, 0.05), Training(4, 1024, 4)]
RANKS = [Training(2, 2048, 1, rank=rank) for rank in (64, 128)]
EXPERTS = [Training(2, 2048, 1, experts=True)]


def jobs(trainings: list[Training]) -> list[Job]:
    return [
        functools.partial(_prepare, each, name)
        for each in trainings
        for name in (BASE, OURS, *[INDUCTOR] * (not each.is_prepared))
    ]
