"""One Llama-3-8B layer's seven projections, under CUDA-graph replay, beside SGLang's and vLLM's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_fused._cli.timing import relative_error

from . import peers, sglang_lora
from .results import BASE, INDUCTOR, OURS, TUNED_INDUCTOR, Inductors
from .timing import Step, captured, leave_the_default_stream, replay_ms
from .workers import Job, Variant, on_its_own

SGLANG, BEST_SGLANG = "SGLang", "SGLang, best plan for each group"
RANK, SCALE = 16, 2.0
COPIES = 4  # together larger than the L2 cache, as a model's layers are
GROUPS = {
    "qkv": (4096, (4096, 1024, 1024)),
    "o": (4096, (4096,)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}


class Batch(NamedTuple):
    rows: int
    row_length: int
    adapters: int
    runs: int | None = None  # of neighbouring rows with one adapter; by default the rows are shuffled

    def __str__(self) -> str:
        tokens = f"{self.rows} x {self.row_length}" if self.row_length > 1 else self.rows
        return f"layer, tokens {tokens}, adapters {self.adapters}" + f", in {self.runs} runs" * bool(
            self.runs
        )

    def ids(self, device: str) -> Tensor:
        if self.runs:
            return torch.arange(self.rows, device=device) * self.runs // self.rows % self.adapters
        return torch.randperm(self.rows, device=device) % self.adapters


WORKLOADS = [
    Batch(*each) for each in ((1, 1, 1), (32, 1, 8), (32, 1, 32), (256, 1, 8), (8, 1024, 8), (8192, 1, 8))
]
SWEEP = [Batch(*each) for each in ((4, 1, 4), (64, 1, 8), (128, 1, 8), (1024, 1, 8), (16, 1024, 8))]
RIVALS = [
    Batch(1, 1, 1),
    *(Batch(tokens, 1, 8, runs=32) for tokens in (32, 256, 8192)),
    *(Batch(tokens, 1, 8) for tokens in (256, 8192)),
]
Outputs = Callable[[], list[Tensor]]  # a step, which returns every projection's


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


def _error(outs: Sequence[Tensor], groups: Sequence[Group], ids: Tensor) -> float:
    """The worst of the projections' errors against float32, one adapter at a time."""
    each = [(g.x, *own) for g in groups for own in zip(g.weights, g.a, g.b, strict=True)]
    errors = []
    for out, (x, weight, a, b) in zip(outs, each, strict=True):
        for slot in ids.unique().tolist():
            own = x[ids == slot].float()
            want = own @ weight.float().T + own @ a[slot].float().T @ b[slot].float().T * SCALE
            errors.append(relative_error(out.view(*x.shape[:2], -1)[ids == slot], want))
    return float(torch.tensor(errors).max())


def _vllm_steps(
    groups: list[Group], merged: list[Tensor], token_ids: Tensor, adapters: int
) -> dict[str, Outputs]:
    """vLLM merges sibling weights, and prepares its routing outside the step. Both are granted here."""
    vllm, tokens = peers.load_vllm(), len(token_ids)
    metadata = vllm.metadata.make(adapters, tokens, "cuda")
    metadata.prepare_tensors(token_ids.int())
    routing = metadata.meta_args(tokens, False)
    side = torch.cuda.Stream()

    def shrink(x: Tensor, group: Group) -> Tensor:
        low = torch.empty(len(group.a), tokens, RANK, device="cuda")
        vllm.shrink(x, group.a, low, *routing, SCALE)
        return low

    def step(two_streams: bool) -> list[Tensor]:
        outs: list[Tensor] = []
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
            outs += out.split(list(map(len, group.weights)), 1)
        return outs

    def delta_on_the_side() -> list[Tensor]:
        outs: list[Tensor] = []
        vllm.settings.VLLM_LORA_ENABLE_DUAL_STREAM = True  # turns on its dependent launch
        for group, weight in zip(groups, merged, strict=True):
            x, main = group.x.flatten(0, 1), torch.cuda.current_stream()
            delta = x.new_empty(tokens, len(weight))
            side.wait_stream(main)
            with torch.cuda.stream(side):
                vllm.expand(shrink(x, group), group.b, delta, *routing, offset_start=0, add_inputs=False)
            out = F.linear(x, weight)
            main.wait_stream(side)
            outs += out.add_(delta).split(list(map(len, group.weights)), 1)
        vllm.settings.VLLM_LORA_ENABLE_DUAL_STREAM = False
        return outs

    return {
        "vLLM": functools.partial(step, False),
        "vLLM, shrink on a second stream": functools.partial(step, True),
        "vLLM, both on a second stream": delta_on_the_side,
    }


def _prepare(batch: Batch, inductors: Inductors, device: str = "cuda") -> list[Variant]:
    leave_the_default_stream()
    torch.manual_seed(0)
    rows, row_length, adapters, _ = batch
    inputs = {
        name: torch.randn(rows, row_length, depth, device=device).bfloat16()
        for name, (depth, _) in GROUPS.items()
    }
    groups = [
        random_group(inputs[name], widths, adapters)
        for _ in range(COPIES)
        for name, (_, widths) in GROUPS.items()
    ]
    # Each copy reads an input of its own, or a compiler could treat the copies as siblings.
    groups = [group._replace(x=group.x.clone()) for group in groups]
    ids, pool = batch.ids(device), torch.cuda.graph_pool_handle()
    variants: list[Variant] = []

    def checked_replay(name: str, step: Outputs) -> tuple[Step, dict[str, float]]:
        """What the graph wrote is checked, since a peer's streams may race only there."""
        outs: list[Tensor] = []
        for _ in range(2):
            step()
        replay = captured(lambda: outs.extend(step()), pool)
        if name == BASE:
            return replay, {}
        replay()
        error = _error(outs[-len(outs) // COPIES :], groups[-len(GROUPS) :], ids)
        if not error < 1e-2:
            raise AssertionError(f"{batch}: {name} is wrong, by {error}")
        return replay, {"error": error}

    def add(name: str, step: Outputs) -> None:
        with on_its_own(f"{batch}: {name}"):
            replay, facts = checked_replay(name, step)
            variants.append(
                Variant(str(batch), name, lambda keep=step: {"ms": replay_ms(replay) / COPIES}, facts)
            )
        torch.cuda.empty_cache()

    def compiled(**settings: Any) -> Outputs:
        return functools.partial(torch.compile(by_hand, dynamic=False, **settings), groups, ids)

    add(BASE, lambda: [F.linear(group.x, weight) for group in groups for weight in group.weights])
    add(OURS, compiled(backend="lora_fused"))
    if inductors.plain:
        add(INDUCTOR, compiled())
    if inductors.tuned:
        add(TUNED_INDUCTOR, compiled(options={"coordinate_descent_tuning": True}))
    merged, token_ids = [torch.cat(group.weights) for group in groups], ids.repeat_interleave(row_length)
    if peers.is_available("vllm"):
        with on_its_own(f"{batch}: vLLM"):
            for name, step in _vllm_steps(groups, merged, token_ids, adapters).items():
                add(name, step)
    if peers.is_available("sglang"):
        with on_its_own(f"{batch}: {BEST_SGLANG}"):
            laid_out = [
                sglang_lora.Projections(g.x, w, g.a, g.b) for g, w in zip(groups, merged, strict=True)
            ]
            sglang = sglang_lora.Layers(laid_out, token_ids, SCALE)
            add(SGLANG, sglang.shipped())
            winners = sglang.contest(pool)

            @functools.cache
            def best() -> tuple[Step, dict[str, float]]:
                """Chosen in the first round of timing, when the other processes are idle."""
                found = checked_replay(BEST_SGLANG, winners())
                torch.cuda.empty_cache()
                return found

            variants.append(
                Variant(str(batch), BEST_SGLANG, lambda: {"ms": replay_ms(best()[0]) / COPIES} | best()[1])
            )
    return variants


def jobs(batches: list[Batch], inductors: Inductors) -> list[Job]:
    return [functools.partial(_prepare, batch, inductors) for batch in batches]
