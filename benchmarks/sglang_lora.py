"""SGLang's `triton_v2` dense LoRA, granted merged sibling weights and routing prepared outside the step."""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import peers
from .timing import Step, captured, replay_ms

_LARGEST_DECODE = 256  # tokens; at that size its plans for prefill are tried too
Plan = tuple[Any, Any]  # a runner, and one of its plans


class Projections:
    """Sibling projections, laid out as SGLang keeps them."""

    def __init__(self, x: Tensor, merged: Tensor, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self.x, self.merged, self.a, self.b = x.flatten(0, -2), merged, torch.cat([*a], 1), torch.cat([*b], 1)
        self.widths = tuple(each.shape[1] for each in b)
        self.kind = (x.shape[-1], self.widths)

    def run(self, runner: Any, plan: Any) -> Sequence[Tensor]:
        base = functools.partial(F.linear, self.x, self.merged)
        offsets = (0, *itertools.accumulate(self.widths))
        return runner.apply(self.x, base, plan, a=self.a, b=self.b, offsets=offsets).split(self.widths, 1)


class Layers:
    """It keeps its routes and scratch memory by stream, so warm up and capture on one."""

    def __init__(self, groups: Sequence[Projections], token_ids: Tensor, scale: float) -> None:
        sglang, tokens, device = peers.load_sglang(), len(token_ids), token_ids.device
        adapters, _, rank = groups[0].b.shape
        phases = [sglang.phase.DECODE] * (tokens <= _LARGEST_DECODE)
        phases += [sglang.phase.PREFILL] * (tokens >= _LARGEST_DECODE)
        self._groups = groups
        self._plans: dict[object, list[Plan]] = {group.kind: [] for group in groups}  # the shipped one first
        for phase in phases:
            runner = sglang.runner(sglang.workspace(), max_loras=adapters, device=device)
            runner.begin_batch(
                token_slots=token_ids.int(),
                lora_ranks=torch.full((adapters,), rank, dtype=torch.int32, device=device),
                scalings=torch.full((adapters,), scale, device=device),
                num_tokens=tokens,
                phase=phase,
                graph_mode=True,
            )
            for depth, widths in dict.fromkeys(group.kind for group in groups):
                shipped = runner.plan_for(sglang.kind.LINEAR, rank, depth, sum(widths), num_tokens=tokens)
                overlaps = dict.fromkeys([shipped.overlap, *sglang.overlap])
                plans = [(runner, dataclasses.replace(shipped, overlap=each)) for each in overlaps]
                self._plans[depth, widths] += plans

    def _step(self, plans: dict[object, Plan]) -> Callable[[], list[Tensor]]:
        groups = [group for group in self._groups if group.kind in plans]
        return lambda: [out for group in groups for out in group.run(*plans[group.kind])]

    def shipped(self) -> Callable[[], list[Tensor]]:
        return self._step({kind: plans[0] for kind, plans in self._plans.items()})

    def contest(self, pool: Any) -> Callable[[], Callable[[], list[Tensor]]]:
        """Warms every plan up. Call the result on an idle GPU, for a step with each group's fastest."""
        replays: dict[object, list[Step]] = {kind: [] for kind in self._plans}
        for kind, plans in self._plans.items():
            for plan in plans:
                step = self._step({kind: plan})
                step()
                replays[kind].append(captured(step, pool))

        def fastest(kind: object) -> Plan:
            rounds = [[replay_ms(replay, 1) for replay in replays[kind]] for _ in range(5)]
            times = [statistics.median(own) for own in zip(*rounds, strict=True)]
            return self._plans[kind][times.index(min(times))]

        return lambda: self._step({kind: fastest(kind) for kind in replays})
