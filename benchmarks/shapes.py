"""One layer's projections away from the usual shapes, beside Inductor, with and without CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_fused._cli.timing import relative_error

from .layer import COPIES, SCALE, Group, in_float32, random_group
from .results import BASE, INDUCTOR, OURS
from .timing import Step, captured, replay_ms, wall_ms
from .workers import Job, Variant

# The hidden size, the queries' width, the keys' width and the MLP's.
MODELS = {
    "Llama-3-8B": (4096, 4096, 1024, 14336),
    "Llama-3.2-1B": (2048, 2048, 512, 8192),
    "Qwen2.5-7B": (3584, 3584, 512, 18944),
    "Gemma-2-9B": (3584, 4096, 2048, 14336),
    "SmolLM2-135M": (576, 576, 192, 1536),
}
TOKENS = (4, 64, 128, 1024)


class Shape(NamedTuple):
    adapters: int  # one is float32, as PEFT keeps it; several are bf16 banks, as in the layer section
    model: str = "Llama-3-8B"
    rank: int = 16
    q_and_v: bool = False
    skewed: bool = False

    def __str__(self) -> str:
        rest = ", q and v only" * self.q_and_v + ", skewed" * self.skewed
        return f"{self.model}, rank {self.rank}, adapters {self.adapters}{rest}"

    def groups(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        hidden, queries, keys, mlp = MODELS[self.model]
        return {
            "qkv": (hidden, (queries, keys, keys)),
            "o": (queries, (hidden,)),
            "gate_up": (hidden, (mlp, mlp)),
            "down": (mlp, (hidden,)),
        }

    def ids(self, tokens: int) -> Tensor:
        """Skewed, each adapter has a third as many tokens as the one before it."""
        if self.skewed:
            return torch.multinomial(3.0 ** -torch.arange(self.adapters, device="cuda"), tokens, True)
        return torch.randperm(tokens, device="cuda") % self.adapters

    def dtype(self) -> torch.dtype:
        return torch.float32 if self.adapters == 1 else torch.bfloat16


def projections(groups: Sequence[Group], ids: Tensor | None, adapted: Sequence[int]) -> list[Tensor]:
    """What each compiler is given. `adapted` numbers the projections that have adapters."""
    outs: list[Tensor] = []
    for group in groups:
        for weight, a, b in zip(group.weights, group.a, group.b, strict=True):
            out = F.linear(group.x, weight)
            if len(outs) in adapted and ids is None:
                out = (out + F.linear(F.linear(group.x.to(a.dtype), a), b) * SCALE).to(out.dtype)
            elif len(outs) in adapted:
                out = out + group.x @ a[ids].mT @ b[ids].mT * SCALE
            outs.append(out)
    return outs


def _sample(step: Step, replay: Step, is_large: bool) -> dict[str, float]:
    figures = {"ms": wall_ms(step, 1, "cuda") / COPIES, "device_ms": replay_ms(replay, 1) / COPIES}
    if is_large:  # Inductor's gathers would crowd the other processes out
        torch.cuda.empty_cache()
    return figures


def _variants(shape: Shape, tokens: int, layers: list[list[Group]]) -> list[Variant]:
    inputs = [torch.randn(tokens, 1, depth, device="cuda").bfloat16() for depth, _ in shape.groups().values()]
    layers = [[group._replace(x=x) for group, x in zip(own, inputs, strict=True)] for own in layers]
    ids = shape.ids(tokens)
    want = in_float32(layers[0][0], ids)
    if shape.adapters == 1:
        layers = [[g._replace(a=[a[0] for a in g.a], b=[b[0] for b in g.b]) for g in own] for own in layers]
    adapted = (0, 2) if shape.q_and_v else tuple(range(7))
    compiled = functools.partial(torch.compile, projections, dynamic=False, fullgraph=True)
    forms: dict[str, Callable[..., list[Tensor]]] = {
        BASE: lambda groups, ids, _: projections(groups, ids, ()),
        OURS: compiled(backend="lora_fused", options={"strict": True}),
        INDUCTOR: compiled(),
    }
    variants, pool, workload = [], torch.cuda.graph_pool_handle(), f"{shape}, tokens {tokens}"
    for name, form in forms.items():

        def step(form: Callable[..., list[Tensor]] = form) -> list[Tensor]:
            return [form(own, ids if shape.adapters > 1 else None, adapted)[0] for own in layers]

        facts = {"error": relative_error(step()[0], want)}
        if name != BASE and not facts["error"] < 1e-2:
            raise AssertionError(f"{workload}: {name} is wrong: {facts}")

        sample = functools.partial(_sample, step, captured(step, pool), name == INDUCTOR and tokens > 256)
        variants.append(Variant(workload, name, sample, {} if name == BASE else facts, turns=3))
    return variants


def _prepare(shape: Shape, token_counts: Sequence[int]) -> list[Variant]:
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 2 * len(token_counts)
    layers = [
        [
            random_group(
                torch.empty(depth, device="cuda").bfloat16(),
                widths,
                shape.adapters,
                shape.dtype(),
                shape.rank,
            )
            for depth, widths in shape.groups().values()
        ]
        for _ in range(COPIES)
    ]
    return [variant for tokens in token_counts for variant in _variants(shape, tokens, layers)]


WIDTHS = [
    *(Shape(adapters, model) for model in MODELS for adapters in (1, 8)),
    *(Shape(adapters, q_and_v=True) for adapters in (1, 8)),
    Shape(8, skewed=True),
]
# A section of their own, since Inductor's gathers at high ranks fill much of a card.
RANKS = [Shape(adapters, rank=rank) for rank in (8, 64, 128) for adapters in (1, 8)]


def jobs(shapes: Sequence[Shape]) -> list[Job]:
    return [functools.partial(_prepare, shape, TOKENS) for shape in shapes]
