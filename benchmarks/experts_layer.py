"""The adapters of one mixture's experts, under CUDA-graph replay, beside vLLM's fused MoE LoRA kernel.

Both sides add to the outputs of both projections, and have their routing prepared outside the step.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lora_fused._cli.timing import relative_error
from lora_fused_kernels.lora.gpu.projection import project
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.lora.table import Format, Table

from . import peers
from .results import OURS
from .timing import captured, leave_the_default_stream, replay_ms
from .workers import Job, Variant, on_its_own
from .workloads import MIXTURE

RANK = 16
COPIES = 4  # of the adapters, so that they do not stay in the L2 cache
# Tokens, width and depth of a tile, warps and stages: vLLM's defaults for few and many tokens, and for LoRA.
VLLM_TILES = [(16, 64, 128, 4, 4), (128, 128, 64, 8, 3), (64, 64, 32, 4, 3)]
Outputs = Callable[[], list[Tensor]]  # each [tokens * choices, width]


class Batch(NamedTuple):
    tokens: int
    adapters: int

    def __str__(self) -> str:
        return f"experts' adapters, tokens {self.tokens}, adapters {self.adapters}"


class Adapted(NamedTuple):
    """One projection. Its input has a row for each token, or for each choice."""

    x: Tensor
    base: Tensor
    a: Tensor  # [adapters, experts, rank, in]
    b: Tensor

    def by_choice(self) -> Tensor:
        return self.x.repeat_interleave(len(self.base) // len(self.x), 0)

    def expected(self, entries: Tensor) -> Tensor:
        x, out = self.by_choice().float(), self.base.float()
        for entry in entries.unique().tolist():
            a, b = (each.flatten(0, 1)[entry].float() for each in (self.a, self.b))
            out[entries == entry] += x[entries == entry] @ a.T @ b.T
        return out


def _ours(layers: list[Adapted], entries: Tensor, order: Tensor) -> Outputs:
    """In the order of the experts, as the base has its inputs and outputs."""
    calls = []
    for layer in layers:
        a, b, dtype = layer.a.flatten(0, 1), layer.b.flatten(0, 1), layer.a.dtype
        table = Table(len(a), Format(RANK, dtype, dtype), a.device)
        table.put(0, a, b, 1.0)
        p = Projection.of(
            x=layer.by_choice()[order], biases=[None], addends=[layer.base[order]], scales=[1.0],
            slots=entries[order].int(), adapter_dtype=dtype, out_dtype=dtype, tables=[table.tensor],
            table_sizes=[RANK, b.shape[1]], table_wide=dtype, table_narrow=dtype,
        )  # fmt: skip
        calls.append((p, table))
    return lambda: [project(p)[0] for p, _ in calls]


def _in_blocks(entries: Tensor, adapters: int, experts: int, block: int) -> list[Tensor]:
    """vLLM's routing. For each adapter: its choices in blocks of one expert, those experts, and a length."""
    blocks = -(-(len(entries) + experts * (block - 1)) // block)
    choices, owners = torch.full((adapters, blocks * block), len(entries)), torch.full((adapters, blocks), -1)
    lengths, on_host = [0] * adapters, entries.cpu()
    for entry in on_host.unique().tolist():
        (adapter, expert), own = divmod(entry, experts), (on_host == entry).nonzero()[:, 0]
        start = lengths[adapter]
        lengths[adapter] += len(own) + -len(own) % block
        choices[adapter, start : start + len(own)] = own
        owners[adapter, start // block : lengths[adapter] // block] = expert
    return [each.to(entries.device, torch.int32) for each in (choices, owners, torch.tensor(lengths))]


def _vllm(layers: list[Adapted], chosen: Tensor, ids: Tensor, tiles: tuple[int, ...]) -> Outputs:
    run, (adapters, experts, *_), (tokens, choices) = peers.load_vllm_moe(), layers[0].a.shape, chosen.shape
    block, width, depth, warps, stages = tiles
    routing = [None, chosen.flatten().int(), None]
    if 8 * chosen.numel() > experts * adapters:  # its own rule
        routing = _in_blocks((ids[:, None] * experts + chosen).flatten(), adapters, experts, block)
    active = torch.tensor([*range(adapters), -1], dtype=torch.int32, device=ids.device)
    shared = (
        torch.ones(chosen.shape, device=ids.device), *routing, ids.int(), RANK, choices, active,
        torch.tensor([adapters], dtype=torch.int32), torch.ones_like(active),
        *(block, RANK, depth, 1, warps, stages, 1), *(block, width, RANK, 1, warps, stages, 1),
    )  # fmt: skip
    outs = [layer.base.clone() for layer in layers]

    def step() -> list[Tensor]:
        for (x, _, a, b), out in zip(layers, outs, strict=True):
            run(out.view(tokens, choices, -1), x, [a], [b], *shared, mul_routed_weight=len(x) > tokens)
        return outs

    return step


def _prepare(batch: Batch, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> list[Variant]:
    leave_the_default_stream()
    torch.manual_seed(0)
    (tokens, adapters), experts, choices = batch, MIXTURE["num_experts"], MIXTURE["num_experts_per_tok"]
    hidden, inner = MIXTURE["hidden_size"], MIXTURE["moe_intermediate_size"]

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * scale).to(dtype)

    layers = [
        Adapted(
            random(rows, depth), random(tokens * choices, width),
            random(adapters, experts, RANK, depth, scale=depth**-0.5),
            random(adapters, experts, width, RANK, scale=RANK**-0.5),
        )
        for rows, depth, width in [(tokens, hidden, 2 * inner), (tokens * choices, inner, hidden)] * COPIES
    ]  # fmt: skip
    chosen = torch.rand(tokens, experts, device=device).topk(choices).indices
    ids = torch.arange(tokens, device=device) * adapters // tokens
    entries, order = (ids[:, None] * experts + chosen).flatten(), chosen.flatten().argsort(stable=True)
    wanted, variants = [layer.expected(entries) for layer in layers[:2]], []

    def add(name: str, make: Callable[[], Outputs], rows: Tensor | slice) -> None:
        with on_its_own(f"{batch}: {name}"):
            step = make()
            error = max(relative_error(got, want[rows]) for got, want in zip(step(), wanted, strict=False))
            if not error < 1e-2:
                raise AssertionError(f"{batch}: {name} is wrong, by {error}")
            replay = captured(step)
            sample = lambda keep=step: {"ms": replay_ms(replay) / COPIES}  # noqa: E731
            variants.append(Variant(str(batch), name, sample, {"error": error}))

    add(OURS, functools.partial(_ours, layers, entries, order), order)
    for tiles in VLLM_TILES if peers.is_available("vllm") else ():
        add(f"vLLM, tiles of {tiles[0]}", functools.partial(_vllm, layers, chosen, ids, tiles), slice(None))
    return variants


def jobs() -> list[Job]:
    return [
        functools.partial(_prepare, Batch(*each)) for each in ((1, 1), (32, 1), (32, 4), (4096, 1), (4096, 4))
    ]
