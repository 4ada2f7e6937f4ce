"""One layer's projections away from the usual shapes, beside Inductor, with and without CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layer import COPIES, SCALE, random_group
from .results import BASE, INDUCTOR, OURS, Inductors
from .timing import Step, captured, device_ms, replay_ms, wall_ms
from .workers import Job, Variant, medians, on_its_own

Groups = list[tuple[int, tuple[int, ...]]]  # the width of an input, and of each projection that reads it


def _decoder(hidden: int, queries: int, keys: int, mlp: int) -> Groups:
    return [(hidden, (queries, keys, keys)), (queries, (hidden,)), (hidden, (mlp, mlp)), (mlp, (hidden,))]


DECODERS = {
    "Llama-3-8B": _decoder(4096, 4096, 1024, 14336),
    "Llama-3.2-1B": _decoder(2048, 2048, 512, 8192),
    "Qwen2.5-7B": _decoder(3584, 3584, 512, 18944),
    "Gemma-2-9B": _decoder(3584, 4096, 2048, 14336),
    "SmolLM2-135M": _decoder(576, 576, 192, 1536),
}
WITH_BIASES: dict[str, Groups] = {
    "Flux": [(3072, (3072, 3072, 3072, 12288)), (15360, (3072,))],  # a single-stream block
    "SDXL": [
        (1280, (1280, 1280, 1280)), (1280, (1280,)),  # self-attention
        (1280, (1280,)), (2048, (1280, 1280)), (1280, (1280,)),  # cross-attention
        (1280, (10240,)), (5120, (1280,)),
    ],
    "BERT": [(768, (768, 768, 768)), (768, (768,)), (768, (3072,)), (3072, (768,))],
}  # fmt: skip
TOKENS = (4, 64, 128, 1024)
_HUGE = 8192  # tokens from which the processes have no room to keep their activations side by side
_CHECKED_AT_ONCE = 2048


class Shape(NamedTuple):
    adapters: int  # several are banks that tokens choose from, as in the layer section
    model: str = "Llama-3-8B"
    rank: int = 16
    dtype: torch.dtype = torch.bfloat16  # of the adapters
    stack: int = 1  # adapters that are active together
    base_dtype: torch.dtype = torch.bfloat16
    q_and_v: bool = False
    skewed: bool = False
    consumed: bool = False  # each output feeds an activation, into which a compiler may fuse the sum
    copies: int = COPIES
    device: str = "cuda"

    def __str__(self) -> str:
        rest = ", q and v only" * self.q_and_v + ", skewed" * self.skewed
        adapters = f"adapters {self.adapters}"
        if self.consumed:
            adapters = f"stack {self.stack}, {self.dtype} on {self.base_dtype}".replace("torch.", "")
        return f"{'CPU, ' * (self.device == 'cpu')}{self.model}, rank {self.rank}, {adapters}{rest}"

    def groups(self) -> Groups:
        return (DECODERS | WITH_BIASES)[self.model]

    def turns(self, tokens: int) -> int:
        if self.device == "cpu":
            return 5
        if not self.consumed:
            return 3
        return 2 if tokens <= 512 else 1

    def ids(self, tokens: int) -> Tensor | None:
        """Skewed, each adapter has a third as many tokens as the one before it."""
        if self.skewed:
            return torch.multinomial(3.0 ** -torch.arange(self.adapters, device=self.device), tokens, True)
        return torch.randperm(tokens, device=self.device) % self.adapters if self.adapters > 1 else None


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapters: list[tuple[Tensor, Tensor]]  # each one's A and B; or one pair of banks


Layer = list[list[Projection]]  # by input


def _random_layer(shape: Shape) -> Layer:
    layer, slots = [], shape.adapters * shape.stack
    for depth, widths in shape.groups():
        like = torch.empty(depth, dtype=shape.base_dtype, device=shape.device)
        group, siblings = random_group(like, widths, slots, shape.dtype, shape.rank), []
        for weight, a, b in zip(group.weights, group.a, group.b, strict=True):
            bias = torch.randn_like(weight[:, 0]) if shape.model in WITH_BIASES else None
            pairs = [(a, b)] if shape.adapters > 1 else [(a[i].clone(), b[i].clone()) for i in range(slots)]
            is_adapted = not shape.q_and_v or (not layer and len(siblings) != 1)
            siblings.append(Projection(weight, bias, pairs * is_adapted))
        layer.append(siblings)
    return layer


def projections(layer: Layer, inputs: Sequence[Tensor], ids: Tensor | None, consumed: bool) -> list[Tensor]:
    """What each compiler is given. Without `ids`, it is stock PEFT's arithmetic."""
    outs = []
    for x, siblings in zip(inputs, layer, strict=True):
        for weight, bias, adapters in siblings:
            out = F.linear(x, weight, bias)
            for a, b in adapters:
                if ids is None:
                    out = out + F.linear(F.linear(x.to(a.dtype), a), b) * SCALE
                else:
                    out = out + x @ a[ids].mT @ b[ids].mT * SCALE
            out = out.to(x.dtype)
            outs.append(F.silu(out) if consumed else out)
    return outs


def _in_float32(projection: Projection, x: Tensor, ids: Tensor | None) -> Tensor:
    x = x.float()
    out = x @ projection.weight.float().T + (0 if projection.bias is None else projection.bias)
    for a, b in projection.adapters:
        if ids is None:
            out += x @ a.float().T @ b.float().T * SCALE
            continue
        for slot in range(len(a)):
            out[ids == slot] += x[ids == slot] @ a[slot].float().T @ b[slot].float().T * SCALE
    return out


def _error(
    outs: list[Tensor], layer: Layer, inputs: list[Tensor], ids: Tensor | None, consumed: bool
) -> float:
    """The worst of any projection's, on any stretch of tokens."""
    errors, each = [], [(own, x) for x, siblings in zip(inputs, layer, strict=True) for own in siblings]
    for out, (projection, x) in zip(outs, each, strict=True):
        for start in range(0, len(x), _CHECKED_AT_ONCE):
            rows = slice(start, start + _CHECKED_AT_ONCE)
            want = _in_float32(projection, x[rows], None if ids is None else ids[rows])
            want = F.silu(want) if consumed else want
            errors.append((want - out[rows]).norm() / want.norm())
    return float(torch.stack(errors).max())


def _sample(step: Step, replay: Step | None, copies: int, frees: bool = False) -> dict[str, float]:
    if replay is None:
        return {"ms": wall_ms(step, 1, "cpu") / copies}
    figures = {"ms": wall_ms(step, 1, "cuda") / copies, "device_ms": replay_ms(replay, 1) / copies}
    if frees:  # Inductor's gathers would crowd the other processes out
        torch.cuda.empty_cache()
    return figures


def _in_one_visit(steps: dict[str, Step]) -> dict[str, dict[str, float]]:
    """The steps take turns now, while no other process runs, and their graphs and memory then go."""
    pool = torch.cuda.graph_pool_handle()
    replays = {name: captured(step, pool) for name, step in steps.items()}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in steps}
    for turn in range(6):
        for name in list(steps)[:: -1 if turn % 2 else 1]:
            ms = wall_ms(steps[name], 1, "cuda", warm=False)
            samples[name].append({"ms": ms, "device_ms": device_ms(replays[name], 1, warm=False)})
    del replays
    torch.cuda.empty_cache()
    return {name: medians(own[1:]) for name, own in samples.items()}  # the first turn allocates


def _variants(shape: Shape, tokens: int, layers: list[Layer], inductors: Inductors) -> list[Variant]:
    inputs = [
        torch.randn(tokens, 1, depth, dtype=shape.base_dtype, device=shape.device)
        for depth, _ in shape.groups()
    ]
    ids, workload, is_huge = shape.ids(tokens), f"{shape}, tokens {tokens}", tokens >= _HUGE
    layers = layers[:1] if is_huge else layers  # its activations alone flush the L2 cache
    bare = [[[each._replace(adapters=[]) for each in siblings] for siblings in layer] for layer in layers]
    compiled = functools.partial(torch.compile, projections, dynamic=False, fullgraph=True)
    forms = {BASE: projections, OURS: compiled(backend="lora_fused", options={"strict": True})}
    if inductors.plain:
        forms[INDUCTOR] = compiled()

    def run(form: Callable[..., list[Tensor]], own: list[Layer]) -> None:
        for layer in own:
            form(layer, inputs, ids, shape.consumed)

    steps: dict[str, Step] = {}
    visit = functools.cache(functools.partial(_in_one_visit, steps))
    variants, pool = [], torch.cuda.graph_pool_handle() if shape.device == "cuda" else None
    for name, form in forms.items():
        own = bare if name == BASE else layers
        error = _error(form(own[0], inputs, ids, shape.consumed), own[0], inputs, ids, shape.consumed)
        torch.cuda.empty_cache()  # before the next compile, which takes long
        if not error < (1e-4 if shape.base_dtype == shape.dtype == torch.float32 else 1e-2):
            raise AssertionError(f"{workload}: {name} is wrong, by {error}")
        steps[name] = step = functools.partial(run, form, own)
        if is_huge:
            sample = functools.partial(lambda name: visit()[name], name)
        else:
            step()
            replay = captured(step, pool) if shape.device == "cuda" else None
            frees = ids is not None and name == INDUCTOR and tokens > 256
            sample = functools.partial(_sample, step, replay, len(own), frees)
        variants.append(Variant(workload, name, sample, {"error": error}, shape.turns(tokens), profiled=step))
    return variants


def _prepare(shape: Shape, token_counts: Sequence[int], *, inductors: Inductors, first: int) -> list[Variant]:
    torch.manual_seed(0)
    if shape.device == "cpu":
        torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 2 * len(token_counts)
    layers = [_random_layer(shape) for _ in range(shape.copies)]
    found: dict[int, list[Variant]] = {}
    for tokens in [*token_counts[first:], *token_counts[:first]]:
        with on_its_own(f"{shape}, tokens {tokens}"):
            found[tokens] = _variants(shape, tokens, layers, inductors)
        torch.cuda.empty_cache()
    return [variant for tokens in sorted(found) for variant in found[tokens]]


def _one_and_eight(**settings: Any) -> list[Shape]:
    """One adapter is float32, as PEFT keeps it."""
    return [Shape(1, dtype=torch.float32, **settings), Shape(8, **settings)]


WIDTHS = [
    *(shape for model in DECODERS for shape in _one_and_eight(model=model)),
    *_one_and_eight(q_and_v=True),
    Shape(8, skewed=True),
]
# A section of their own, since Inductor's gathers at high ranks fill much of a card.
RANKS = [shape for rank in (8, 64, 128) for shape in _one_and_eight(rank=rank)]


def jobs(shapes: Sequence[Shape], inductors: Inductors, token_counts: Sequence[int] = TOKENS) -> list[Job]:
    """Each starts at another token count, so that they do not all need their most memory at once."""
    return [
        functools.partial(_prepare, shape, token_counts, inductors=inductors, first=i % len(token_counts))
        for i, shape in enumerate(shapes)
    ]
