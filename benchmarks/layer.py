"""One Llama-3-8B layer's seven projections, under CUDA-graph replay, beside vLLM's kernels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_fused._cli.timing import relative_error

from . import peers
from .results import BASE, INDUCTOR, OURS, TUNED_INDUCTOR
from .timing import captured, replay_ms
from .workers import Job, Variant

RANK, SCALE = 16, 2.0
COPIES = 4  # together larger than the L2 cache, as a model's layers are
GROUPS = {
    "qkv": (4096, (4096, 1024, 1024)),
    "o": (4096, (4096,)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}
# Rows, tokens in a row, adapters.
WORKLOADS = [(1, 1, 1), (32, 1, 8), (32, 1, 32), (256, 1, 8), (8, 1024, 8), (8192, 1, 8)]
SWEEP = [(4, 1, 4), (64, 1, 8), (128, 1, 8), (1024, 1, 8), (16, 1024, 8)]


class Group(NamedTuple):
    """Projections that share an input."""

    x: Tensor
    weights: list[Tensor]
    a: list[Tensor]
    b: list[Tensor]


def random_group(
    x: Tensor, widths: tuple[int, ...], adapters: int, dtype: torch.dtype = torch.bfloat16, rank: int = RANK
) -> Group:
    def matrix(*shape: int, dtype: torch.dtype) -> Tensor:
        return (torch.randn(shape, device=x.device) * shape[-1] ** -0.5).to(dtype)

    depth = x.shape[-1]
    return Group(
        x,
        [matrix(width, depth, dtype=x.dtype) for width in widths],
        [matrix(adapters, rank, depth, dtype=dtype) for _ in widths],
        [matrix(adapters, width, rank, dtype=dtype) for width in widths],
    )


def by_hand(groups: list[Group], ids: Tensor) -> list[Tensor]:
    """What each compiler is given."""
    return [
        F.linear(group.x, weight) + group.x @ a[ids].mT @ b[ids].mT * SCALE
        for group in groups
        for weight, a, b in zip(group.weights, group.a, group.b, strict=True)
    ]


def in_float32(group: Group, ids: Tensor) -> Tensor:
    """The first projection, one adapter at a time."""
    out = group.x.float() @ group.weights[0].float().T
    for slot in ids.unique():
        rows = ids == slot
        out[rows] += group.x[rows].float() @ group.a[0][slot].float().T @ group.b[0][slot].float().T * SCALE
    return out


def _vllm_steps(
    groups: list[Group], token_ids: Tensor, adapters: int
) -> dict[str, Callable[[], list[Tensor]]]:
    """vLLM merges sibling weights, and prepares its routing outside the step. Both are granted here."""
    vllm, tokens = peers.load_vllm(), len(token_ids)
    metadata = vllm.metadata.make(adapters, tokens, "cuda")
    metadata.prepare_tensors(token_ids.int())
    routing = metadata.meta_args(tokens, False)
    merged = [torch.cat(group.weights) for group in groups]
    side = torch.cuda.Stream()

    def shrink(x: Tensor, group: Group) -> Tensor:
        low = torch.empty(len(group.a), tokens, RANK, device="cuda")
        vllm.shrink(x, group.a, low, *routing, SCALE)
        return low

    def step(two_streams: bool) -> list[Tensor]:
        outs = []
        for group, weight in zip(groups, merged, strict=True):
            x, main = group.x.flatten(0, 1), torch.cuda.current_stream()
            if two_streams:
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    low = shrink(x, group)
                out = F.linear(x, weight)
                main.wait_stream(side)
            else:
                out, low = F.linear(x, weight), shrink(x, group)
            vllm.expand(low, group.b, out, *routing, offset_start=0, add_inputs=True)
            outs.append(out[:, : len(group.weights[0])])
        return outs

    def delta_on_the_side() -> list[Tensor]:
        outs = []
        vllm.settings.VLLM_LORA_ENABLE_DUAL_STREAM = True  # turns on its dependent launch
        for group, weight in zip(groups, merged, strict=True):
            x, main = group.x.flatten(0, 1), torch.cuda.current_stream()
            delta = x.new_empty(tokens, len(weight))
            side.wait_stream(main)
            with torch.cuda.stream(side):
                vllm.expand(shrink(x, group), group.b, delta, *routing, offset_start=0, add_inputs=False)
            out = F.linear(x, weight)
            main.wait_stream(side)
            outs.append(out.add_(delta)[:, : len(group.weights[0])])
        vllm.settings.VLLM_LORA_ENABLE_DUAL_STREAM = False
        return outs

    return {
        "vLLM": functools.partial(step, False),
        "vLLM, shrink on a second stream": functools.partial(step, True),
        "vLLM, both on a second stream": delta_on_the_side,
    }


def _prepare(rows: int, row_length: int, adapters: int, tuned: bool) -> list[Variant]:
    torch.manual_seed(0)
    inputs = {
        name: torch.randn(rows, row_length, depth, device="cuda").bfloat16()
        for name, (depth, _) in GROUPS.items()
    }
    groups = [
        random_group(inputs[name], widths, adapters)
        for _ in range(COPIES)
        for name, (_, widths) in GROUPS.items()
    ]
    # Each copy reads an input of its own, or a compiler could treat the copies as siblings.
    groups = [group._replace(x=group.x.clone()) for group in groups]
    ids = torch.randperm(rows, device="cuda") % adapters

    def compiled(**settings: Any) -> Callable[[], list[Tensor]]:
        return functools.partial(torch.compile(by_hand, dynamic=False, **settings), groups, ids)

    steps = {
        BASE: lambda: [F.linear(group.x, weight) for group in groups for weight in group.weights],
        OURS: compiled(backend="lora_fused"),
        INDUCTOR: compiled(),
    }
    if tuned:
        steps[TUNED_INDUCTOR] = compiled(options={"coordinate_descent_tuning": True})
    if peers.is_available("vllm"):
        steps |= _vllm_steps(groups, ids.repeat_interleave(row_length), adapters)

    tokens = f"{rows} x {row_length}" if row_length > 1 else rows
    workload, want = f"layer, tokens {tokens}, adapters {adapters}", in_float32(groups[0], ids)
    variants, pool = [], torch.cuda.graph_pool_handle()
    for name, step in steps.items():
        facts = {"error": relative_error(step()[0].view_as(want), want)}
        if name == BASE:
            facts = {}
        elif not facts["error"] < 1e-2:
            raise AssertionError(f"{workload}: {name} is wrong: {facts}")
        replay = captured(step, pool)
        variants.append(
            Variant(workload, name, lambda r=replay, keep=step: {"ms": replay_ms(r) / COPIES}, facts)
        )
    return variants


def jobs(workloads: list[tuple[int, int, int]], tuned: bool) -> list[Job]:
    return [functools.partial(_prepare, *workload, tuned) for workload in workloads]
