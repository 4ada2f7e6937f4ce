"""Look-ups in tables of Llama-3's size, their gradient, and saved heads."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lora_fused import ops
from lora_fused_kernels.embedding.heads import routed_linear

from . import peers
from .results import EAGER, OURS, Inductors
from .streaming import OP, spelled, turns_for, variants
from .workers import Job, Variant

VOCAB, WIDTH, ADAPTERS, REPLACED = 128256, 4096, 8, 16
ROW_BYTES = 2 * WIDTH
FLAG_GEMS = "FlagGems"


def _table(*shape: int) -> Tensor:
    return torch.randn(*shape, WIDTH, device="cuda", dtype=torch.bfloat16)


def _ints(low: int, high: int, count: int) -> Tensor:
    return torch.randint(low, high, (count,), device="cuda")


def _flag_gems_lookup(tokens: Tensor, table: Tensor) -> Tensor:
    return peers.load_flag_gems().embedding(table, tokens)


def _with_peer(function: Callable[..., Tensor], inductors: Inductors) -> dict[str, Callable[..., Tensor]]:
    peer = {FLAG_GEMS: functools.partial(function, embedding=_flag_gems_lookup)}
    return spelled(function, inductors) | (peer if peers.is_available("flag_gems") else {})


def table_for_each_adapter(
    tokens: Tensor, tables: Tensor, base: Tensor, ids: Tensor, embedding: Callable = F.embedding
) -> Tensor:
    own = embedding(tokens + ids.clamp(min=0) * VOCAB, tables.view(-1, WIDTH))
    return torch.where(ids[:, None] < 0, embedding(tokens, base), own)


def replaced_rows(
    tokens: Tensor, base: Tensor, index: Tensor, rows: Tensor, embedding: Callable = F.embedding
) -> Tensor:
    return embedding(tokens, base.index_copy(0, index, rows))


def _tables(count: int, inductors: Inductors) -> list[Variant]:
    base, tables, moved = _table(VOCAB), _table(ADAPTERS, VOCAB), 2 * count * ROW_BYTES
    inputs = [
        (_ints(0, VOCAB, count), tables, base, _ints(-1, ADAPTERS, count)) for _ in range(turns_for(moved))
    ]
    steps = _with_peer(table_for_each_adapter, inductors) | {OP: ops.bgmv_embed}
    workload = f"a table for each of {ADAPTERS} adapters, tokens {count}"
    return variants(workload, moved, inputs, steps, [table_for_each_adapter(*inputs[0])])


def _replaced(count: int, inductors: Inductors) -> list[Variant]:
    base, rows, moved = _table(VOCAB), _table(REPLACED), 2 * count * ROW_BYTES
    index = torch.randperm(VOCAB, device="cuda")[:REPLACED]
    inputs = [(_ints(0, VOCAB, count), base, index, rows) for _ in range(turns_for(moved))]
    for tokens, *_ in inputs:
        tokens[:4] = index[:4]
    workload = f"{REPLACED} replaced rows, tokens {count}"
    return variants(
        workload, moved, inputs, _with_peer(replaced_rows, inductors), [replaced_rows(*inputs[0])]
    )


def _backward(count: int, is_zipf: bool, inductors: Inductors) -> list[Variant]:
    """Each compiler's own backward of a plain `F.embedding`."""
    table, frequencies = _table(VOCAB).requires_grad_(), 1 / torch.arange(1, VOCAB + 1, device="cuda")
    token_of_rank, moved = torch.randperm(VOCAB, device="cuda"), (count + VOCAB) * ROW_BYTES
    ranks = [torch.multinomial(frequencies, count, True) * is_zipf for _ in range(turns_for(moved))]
    inputs = [(_table(count), token_of_rank[each]) for each in ranks]

    def backward_of(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        with torch.enable_grad():
            nodes = {tokens: (out := forward(tokens, table), out.grad_fn) for _, tokens in inputs}
        # The node itself, since autograd's engine would run it on the forward's stream, outside the capture.
        return lambda grad, tokens: next(g for g in nodes[tokens][1].apply(grad) if g is not None)

    def eager(grad: Tensor, tokens: Tensor) -> Tensor:
        return torch.ops.aten.embedding_dense_backward(grad, tokens, VOCAB, -1, False)

    compiled = spelled(lambda tokens, table: F.embedding(tokens, table), inductors)
    steps = {name: eager if name == EAGER else backward_of(forward) for name, forward in compiled.items()}
    steps[OP] = lambda grad, tokens: ops.embedding_backward(grad, tokens, VOCAB)
    if peers.is_available("flag_gems"):
        steps[FLAG_GEMS] = lambda grad, tokens: peers.load_flag_gems().embedding_backward(grad, tokens, VOCAB)
    workload = f"backward, tokens {count}, {'Zipf' if is_zipf else 'all the same'}"
    return variants(workload, moved, inputs, steps, [eager(inputs[0][0].float(), inputs[0][1])])


def _saved_heads(rows: int, length: int, inductors: Inductors) -> list[Variant]:
    """Two of eight heads are in use. Eager is told which rows have which, as PEFT is."""
    heads, slots = list(_table(ADAPTERS, VOCAB // 4)), torch.arange(rows, device="cuda") * 2 // rows
    moved = 2 * heads[0].nbytes + rows * length * (ROW_BYTES + 2 * len(heads[0]))
    inputs = [(_table(rows * length), first) for first in (0, 2)]
    slots_from = {first: (slots + first).int() for _, first in inputs}

    def eager(x: Tensor, first: int) -> list[Tensor]:
        return [F.linear(half, heads[first + i]) for i, half in enumerate(x.chunk(2))]

    steps = {
        OURS: lambda x, first: routed_linear(x, heads, [], slots_from[first], x.dtype).chunk(2),
        EAGER: eager,
    }
    return variants(
        f"2 of {ADAPTERS} saved heads, tokens {rows} x {length}", moved, inputs, steps, eager(*inputs[0])
    )


def jobs(inductors: Inductors) -> list[Job]:
    return [
        functools.partial(_tables, 8192, inductors),
        *(functools.partial(_replaced, count, inductors) for count in (8192, 32)),
        *(functools.partial(_saved_heads, *shape, inductors) for shape in ((32, 1), (4, 1024))),
    ]


def backward_jobs(inductors: Inductors) -> list[Job]:
    """Apart from the others, since together they need over 80 GB."""
    return [functools.partial(_backward, 8192, is_zipf, inductors) for is_zipf in (True, False)]
