"""Merges of attention states with 32 heads of 128 in bf16, and base-2 sums in float32."""

import functools
import math

import torch
from torch import Tensor

from lora_fused import ops

from . import peers
from .results import Inductors
from .streaming import OP, Function, spelled, turns_for, variants
from .workers import Job, Variant

HEADS, WIDTH = 32, 128
STATE_BYTES = HEADS * (2 * WIDTH + 4)
FLASHINFER = "FlashInfer, Triton"
State = tuple[Tensor, Tensor]


def random_states(*shape: int) -> State:
    v = torch.randn(*shape, HEADS, WIDTH, device="cuda", dtype=torch.bfloat16)
    return v, torch.randn(*shape, HEADS, device="cuda") * 3


def two(va: Tensor, sa: Tensor, vb: Tensor, sb: Tensor) -> State:
    top = torch.maximum(sa, sb)
    wa, wb = (sa - top).exp2(), (sb - top).exp2()
    v = (va * wa[..., None] + vb * wb[..., None]) / (wa + wb)[..., None]
    return v.to(va.dtype), top + (wa + wb).log2()


def chained(*states: Tensor) -> State:
    merged = states[:2]
    for i in range(2, len(states), 2):
        merged = two(*merged, *states[i : i + 2])
    return merged


def stacked(v: Tensor, s: Tensor) -> State:
    top = s.amax(1, keepdim=True)
    weights = (s - top).exp2()
    total = weights.sum(1)
    return ((v * weights[..., None]).sum(1) / total[..., None]).to(v.dtype), top[:, 0] + total.log2()


def scattered(v: Tensor, s: Tensor, owners: Tensor, tokens: int) -> State:
    top = s.new_full((tokens, HEADS), -math.inf).scatter_reduce(0, owners[:, None].expand_as(s), s, "amax")
    weights = (s - top[owners]).exp2()
    total = torch.zeros_like(top).index_add(0, owners, weights)
    summed = s.new_zeros(tokens, HEADS, WIDTH).index_add(0, owners, v * weights[..., None])
    return (summed / total[..., None]).to(v.dtype), top + total.log2()


def _flashinfer(name: str) -> dict[str, Function]:
    runs_here = peers.is_available("flashinfer") and torch.cuda.get_device_capability()[0] == 9
    if not runs_here:
        return {}

    def step(*inputs: Tensor) -> State:
        with torch.device("cuda"):  # it makes one output on the default device
            return getattr(peers.load_flashinfer(), name)(*inputs)

    return {FLASHINFER: step}


def _vllm(inputs: list[tuple[Tensor, ...]]) -> dict[str, Function]:
    """It takes natural sums with the heads first, and is given them so."""
    if not peers.is_available("vllm"):
        return {}
    merge = peers.load_vllm().merge
    natural = {s: (s * math.log(2)).T.contiguous() for each in inputs for s in each[1::2]}

    def step(va: Tensor, sa: Tensor, vb: Tensor, sb: Tensor) -> State:
        v, s = torch.empty_like(va), torch.empty_like(natural[sa])
        merge(v, va, natural[sa], vb, natural[sb], s)
        return (v, s) if torch.cuda.is_current_stream_capturing() else (v, s.T / math.log(2))

    return {"vLLM": step}


def _separate(count: int, tokens: int, inductors: Inductors) -> list[Variant]:
    moved = (count + 1) * tokens * STATE_BYTES
    inputs = [sum((random_states(tokens) for _ in range(count)), ()) for _ in range(turns_for(moved))]
    steps = spelled(chained, inductors)
    if count == 2:
        steps |= {OP: ops.merge_state} | _vllm(inputs) | _flashinfer("merge_state")
    workload = f"{count} {'states' if count == 2 else 'chained states'}, tokens {tokens}"
    return variants(workload, moved, inputs, steps, chained(*(each.double() for each in inputs[0])))


def _stacked(count: int, tokens: int, inductors: Inductors) -> list[Variant]:
    moved = (count + 1) * tokens * STATE_BYTES
    inputs = [random_states(tokens, count) for _ in range(turns_for(moved))]
    steps = spelled(stacked, inductors) | {OP: ops.merge_states} | _flashinfer("merge_states")
    want = stacked(*(each.double() for each in inputs[0]))
    return variants(f"{count} states, tokens {tokens}", moved, inputs, steps, want)


def _ragged(tokens: int, inductors: Inductors) -> list[Variant]:
    torch.manual_seed(0)
    counts = torch.randint(1, 16, (tokens,), device="cuda")
    in_order, indptr = torch.repeat_interleave(counts), torch.cat([counts[:1] * 0, counts.cumsum(0)]).int()
    moved, name = (len(in_order) + tokens) * STATE_BYTES, f"1 to 15 states, tokens {tokens}"
    states = [random_states(len(in_order)) for _ in range(turns_for(moved))]

    def reference(owners: Tensor) -> State:
        return scattered(*(each.double() for each in states[0]), owners, tokens)

    steps = {OP: ops.variable_length_merge_states} | _flashinfer("variable_length_merge_states")
    found = variants(
        f"{name}, indptr", moved, [(*each, indptr) for each in states], steps, reference(in_order)
    )
    owners = in_order[torch.randperm(len(in_order), device="cuda")]
    inputs = [(*each, owners, tokens) for each in states]
    return found + variants(
        f"{name}, scattered", moved, inputs, spelled(scattered, inductors), reference(owners)
    )


def jobs(inductors: Inductors) -> list[Job]:
    return [
        *(functools.partial(_separate, *shape, inductors) for shape in ((2, 8192), (2, 64), (4, 2048))),
        *(functools.partial(_stacked, *shape, inductors) for shape in ((8, 2048), (16, 64))),
        functools.partial(_ragged, 2048, inductors),
    ]
