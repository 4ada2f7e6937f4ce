"""From each state's owner to each owner's states, in their own order: a counting sort in two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import ceil_div
from ...gpu.launching import launch
from ...routing import ERROR, route

_CHUNK = 512
_BINS = 256
_BLOCK = 16
# Counting grows with the states times the owners. Past these, a radix sort's several launches cost less.
_MOST_PAIRS = 2**28
_MOST_STATES = 2**16


@triton.jit
def _owners(owners_ptr: tl.tensor, state: tl.tensor, states: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """Forced into range, so that a bad one strays nowhere before its assertion ends the work."""
    owner = tl.load(owners_ptr + state, state < states, 0)
    return tl.where(state < states, tl.minimum(tl.maximum(owner, 0), segments - 1), segments).to(tl.int32)


@triton.jit(do_not_specialize=["states", "segments"])
def lora_fused_count_owners(
    owners_ptr: tl.tensor,
    below_ptr: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """below[chunk, o]: how many of the chunk's states have an owner below o."""
    blocks = segments // BLOCK + 1
    chunk, bound = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    owner = _owners(owners_ptr, chunk * CHUNK + tl.arange(0, CHUNK), states, segments)
    own = owner - tl.program_id(0) % blocks * BLOCK
    counts = tl.histogram(own, BLOCK, (own >= 0) & (own < BLOCK))
    below = tl.sum((own < 0).to(tl.int32)) + tl.cumsum(counts) - counts
    tl.store(below_ptr + chunk * (segments + 1) + bound, below, bound <= segments)


@triton.jit
def _over_chunks(
    below_ptr: tl.tensor,
    bound: tl.tensor,
    own_chunk: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The states with an owner below `bound`, and those with that owner in the chunks before `own_chunk`."""
    counts = tl.zeros((bound.shape[0], 32), tl.int32)
    for first in range(0, tl.cdiv(states, CHUNK), 32):
        chunk = first + tl.arange(0, 32)[None, :]
        column = bound[:, None] + (chunk < own_chunk).to(tl.int32)
        counts += tl.load(
            below_ptr + chunk * (segments + 1) + column, (chunk * CHUNK < states) & (column <= segments), 0
        )
    return tl.sum(counts, 1)


# Without debug=True, the assertion compiles to nothing.
@triton.jit(debug=True, do_not_specialize=["states", "segments"])
def lora_fused_place_states(
    owners_ptr: tl.tensor,
    below_ptr: tl.tensor,
    order_ptr: tl.tensor,
    indptr_ptr: tl.tensor,
    states: tl.tensor,
    segments: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first programs sort the states, and the others write the bounds."""
    first = tl.program_id(0) * BLOCK
    if first < states:
        state, chunk = first + tl.arange(0, BLOCK), first // CHUNK
        given = tl.load(owners_ptr + state, state < states, 0)
        tl.device_assert((given >= 0) & (given < segments), "lora_fused: owner out of range")
        owner, other = _owners(owners_ptr, state, states, segments), chunk * CHUNK + tl.arange(0, CHUNK)
        same = _owners(owners_ptr, other, states, segments)[None, :] == owner[:, None]
        ahead = tl.sum((same & (other[None, :] < state[:, None])).to(tl.int32), 1)
        target = ahead + _over_chunks(below_ptr, owner, chunk, states, segments, CHUNK)
        tl.store(order_ptr + target, state, state < states)
    else:
        bound = first - tl.cdiv(states, BLOCK) * BLOCK + tl.arange(0, BLOCK)
        tl.store(
            indptr_ptr + bound, _over_chunks(below_ptr, bound, 0, states, segments, CHUNK), bound <= segments
        )


def group_by_owner(owners: Tensor, segments: int) -> tuple[Tensor, Tensor]:
    """`indptr`, and the order of the states that it cuts up."""
    states, device = len(owners), owners.device
    if states > _MOST_STATES or states * segments > _MOST_PAIRS:
        keys, order = route(owners, None, segments, ERROR, "owner").sort(stable=True)
        return torch.searchsorted(keys, torch.arange(segments + 1, dtype=keys.dtype, device=device)), order
    chunks, blocks, owners = ceil_div(states, _CHUNK), segments // _BINS + 1, owners.contiguous()
    below, order, indptr = (
        owners.new_empty(size, dtype=torch.int32) for size in (chunks * (segments + 1), states, segments + 1)
    )
    launch(lora_fused_count_owners, chunks * blocks, device, owners, below, states, segments, _CHUNK, _BINS)
    launch(
        lora_fused_place_states, ceil_div(states, _BLOCK) + segments // _BLOCK + 1, device,
        owners, below, order, indptr, states, segments, _CHUNK, _BLOCK,
        num_warps=2, sanitize_overflow=False,
    )  # fmt: skip
    return indptr, order
