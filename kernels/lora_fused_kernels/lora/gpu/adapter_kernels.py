"""The adapters' part of a projection of few tokens: `scale * (x @ a.T) @ b.T`, from where they lie.

Both kernels run `workers` programs for each tile of tokens and each sibling. A token has `stack` adapters,
its layers. With ONE_BLOCK it has one, whose rank fits BLOCK_R. Otherwise the work follows the ranks in use.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...gpu.tiles import pick, product_tile, route_tile, slot_at, take_turn
from . import sources
from .sources import addressed_tile, entry_of, field, gated, matrix_tile, rank_of, scale_of, strided_tile

_COUNTS = ["tokens", "row_length", "stack", "slot_count", "workers"]


@triton.jit
def _slot_of(
    slots_ptr: tl.tensor, first_slots: tl.tensor, row: tl.tensor, mine: tl.tensor, layer: tl.tensor,
    stack: tl.tensor, slot_count: tl.tensor, ONE_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of one group's layer."""
    if ONE_BLOCK:
        slot = tl.max(tl.where(mine, first_slots, -1))
    elif slots_ptr is None:
        slot = tl.cast(layer, tl.int32)
    else:
        slot = slot_at(slots_ptr, tl.max(tl.where(mine, row, 0)) * stack + layer, True, slot_count)
    return slot


@triton.jit
def _shrink(
    x_rows: tl.tensor, x_stride_k: tl.tensor, mine: tl.tensor, a_ptrs: tl.tuple, entry: tl.tensor,
    slot: tl.tensor, rank: tl.tensor, r: tl.tensor, start: tl.tensor, stop: tl.tensor, K: tl.constexpr,
    A_STRIDES: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr, BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if WIDE is None:
        a_ptr = pick(a_ptrs, entry) + slot.to(tl.int64) * pick(A_STRIDES[0], entry)
        a_rows = a_ptr + r.to(tl.int64) * pick(A_STRIDES[1], entry)
        low = product_tile(
            x_rows, x_stride_k, mine, a_rows, pick(A_STRIDES[2], entry), r < rank,
            start, tl.where(rank > 0, stop, start), K, BLOCK_K, DTYPE, PRECISION,
        )  # fmt: skip
    else:
        address = field(a_ptrs, entry, slot, sources.A)
        own_form = field(a_ptrs, entry, slot, sources.FORM) & sources.IS_NARROW
        low = tl.zeros((x_rows.shape[0], r.shape[0]), tl.float32)
        for form in tl.static_range(0, 1 if WIDE == NARROW else 2 * sources.IS_NARROW, sources.IS_NARROW):
            stored = tl.multiple_of(address.to(tl.pointer_type(NARROW if form else WIDE)), sources.ALIGNMENT)
            # An empty loop for the other form: with an `if` here, Triton 3.6 crashes on the gate's mask.
            low += product_tile(
                x_rows, x_stride_k, mine, stored + r.to(tl.int64) * K, 1, r < rank,
                start, tl.where((own_form == form) & (rank > 0), stop, start), K, BLOCK_K, DTYPE, PRECISION,
            )  # fmt: skip
    return low


@triton.jit(do_not_specialize=[*_COUNTS, "lanes"])
def lora_fused_shrink(
    x_ptr: tl.tensor, a_ptrs: tl.tuple, parts_ptr: tl.tensor, slots_ptr: tl.tensor, order_ptr: tl.tensor,
    x_stride_t: tl.tensor, x_stride_k: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, workers: tl.tensor, lanes: tl.tensor,
    K: tl.constexpr, RANKS: tl.constexpr, A_STRIDES: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr,
    SIBLINGS: tl.constexpr, ONE_BLOCK: tl.constexpr, ROOM: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """parts[token, sibling, layer, split, :ROOM] = one K-part of `x @ a.T`: a full chip, with no atomics.

    A group's layers and blocks of ranks are dealt out to `lanes` programs.
    """
    take_turn(OVERLAP)  # what follows reads x without waiting, so x must be whole before it may start
    if ONE_BLOCK:
        stack, lanes = 1, 1
    program = tl.program_id(0)
    sibling, worker, tile = program % SIBLINGS, program // SIBLINGS % workers, program // SIBLINGS // workers
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, tile, tokens, row_length, slot_count, BLOCK_T, stack
    )
    steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    for item in range(worker, groups * SPLITS * lanes, workers):
        split, mine, lane = item % SPLITS, group == item // SPLITS % groups, item // SPLITS // groups
        for layer in range(stack):
            slot = _slot_of(slots_ptr, slots, token // row_length, mine, layer, stack, slot_count, ONE_BLOCK)
            entry = entry_of(sibling, slot, len(a_ptrs) // SIBLINGS)
            rank = rank_of(a_ptrs, RANKS, entry, slot, WIDE)
            rows = parts_ptr + (((token * SIBLINGS + sibling) * stack + layer) * SPLITS + split) * ROOM
            for block in range((lane + layer) % lanes, 1 if ONE_BLOCK else tl.cdiv(rank, BLOCK_R), lanes):
                r = block * BLOCK_R + tl.arange(0, BLOCK_R)
                low = _shrink(
                    x_ptr + token * x_stride_t, x_stride_k, mine, a_ptrs, entry, slot, rank, r,
                    split * steps // SPLITS, (split + 1) * steps // SPLITS,
                    K, A_STRIDES, WIDE, NARROW, BLOCK_K, DTYPE, PRECISION,
                )  # fmt: skip
                tl.store(rows[:, None] + r[None, :], low, mine[:, None])


@triton.jit
def _sum_of_parts(
    rows: tl.tensor, mine: tl.tensor, r: tl.tensor, ROOM: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    low = tl.zeros((rows.shape[0], r.shape[0]), tl.float32)
    for split in tl.static_range(SPLITS):
        low += tl.load(rows[:, None] + split * ROOM + r[None, :], mine[:, None], 0.0)
    return low


@triton.jit
def _weighed(
    low: tl.tensor, used: tl.tensor, scale: tl.tensor, strengths_ptr: tl.tensor, index: tl.tensor,
    mine: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if strengths_ptr is not None:
        strength = tl.load(strengths_ptr + index, mine, 0.0)[:, None]
        low = tl.where(strength == 0, 0.0, low * strength)
    return tl.where(used, low * scale, 0.0)


@triton.jit
def _store(
    total: tl.tensor, token: tl.tensor, mine: tl.tensor, n: tl.tensor, width: tl.tensor, sibling: tl.tensor,
    bias_ptrs: tl.tuple, addend_ptrs: tl.tuple, out_ptrs: tl.tuple, HAS_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask = token[:, None] * width + n, mine[:, None] & (n < width)
    if bias_ptrs is not None:
        has_bias = (n < width) & (pick(HAS_BIAS, sibling) != 0)
        total += tl.load(pick(bias_ptrs, sibling) + n, has_bias, 0.0).to(tl.float32)
    if addend_ptrs is not None:
        total += tl.load(pick(addend_ptrs, sibling) + offsets, mask, 0.0).to(tl.float32)
    tl.store(pick(out_ptrs, sibling) + offsets, total, mask)


@triton.jit(do_not_specialize=[*_COUNTS, "gate_row_length"])
def lora_fused_delta(
    x_ptr: tl.tensor, a_ptrs: tl.tuple, parts_ptr: tl.tensor, slots_ptr: tl.tensor, order_ptr: tl.tensor,
    x_stride_t: tl.tensor, x_stride_k: tl.tensor, tokens: tl.tensor, row_length: tl.tensor, stack: tl.tensor,
    slot_count: tl.tensor, workers: tl.tensor, b_ptrs: tl.tuple, scales: tl.tuple, strengths_ptr: tl.tensor,
    gate_ptrs: tl.tuple, gate_row_length: tl.tensor, bias_ptrs: tl.tuple, addend_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    K: tl.constexpr, RANKS: tl.constexpr, A_STRIDES: tl.constexpr, WIDE: tl.constexpr, NARROW: tl.constexpr,
    B_STRIDES: tl.constexpr, GATE_STRIDES: tl.constexpr, HAS_GATE: tl.constexpr, HAS_BIAS: tl.constexpr,
    WIDTHS: tl.constexpr, SIBLINGS: tl.constexpr, ONE_BLOCK: tl.constexpr, ROOM: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, EXPAND_DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """out = addend + bias + the adapters' product. It sums `parts`; one block can do its own shrink instead.

    Each group has dots of its own and stores only its own rows, which keeps a NaN to the rows that use it.
    """
    if OVERLAP:
        if parts_ptr is None:
            gdc_wait()
        gdc_launch_dependents()
    if ONE_BLOCK:
        stack = 1
    program = tl.program_id(0)
    sibling, worker, tile = program % SIBLINGS, program // SIBLINGS % workers, program // SIBLINGS // workers
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, tile, tokens, row_length, slot_count, BLOCK_T, stack
    )
    width, row, gate_row = pick(WIDTHS, sibling), token // row_length, (token // gate_row_length)[:, None]
    steps = (width + BLOCK_N - 1) // BLOCK_N
    shares = tl.maximum(workers // groups, 1)
    for item in range(worker, groups * shares, workers):
        mine = group == item // shares
        start, stop = item % shares * steps // shares, (item % shares + 1) * steps // shares
        if ONE_BLOCK:  # the rank-sized product stays in registers, and B is loaded ahead
            slot = _slot_of(slots_ptr, slots, row, mine, 0, stack, slot_count, ONE_BLOCK)
            entry, r = entry_of(sibling, slot, len(a_ptrs) // SIBLINGS), tl.arange(0, BLOCK_R)
            rank = rank_of(a_ptrs, RANKS, entry, slot, WIDE)
            scale = scale_of(a_ptrs, scales, entry, slot, WIDE)
            if WIDE is not None:
                address = field(a_ptrs, entry, slot, sources.B)
                own_form = field(a_ptrs, entry, slot, sources.FORM)
            if parts_ptr is None:
                low = _shrink(
                    x_ptr + token * x_stride_t, x_stride_k, mine, a_ptrs, entry, slot, rank, r,
                    0, (K + BLOCK_K - 1) // BLOCK_K, K, A_STRIDES, WIDE, NARROW, BLOCK_K, DTYPE, PRECISION,
                )  # fmt: skip
            else:
                if OVERLAP:
                    if WIDE is not None:
                        first, last = start * BLOCK_N, tl.minimum(stop * BLOCK_N, width)
                        sources.prefetch_rows(address, own_form, rank, first, last, WIDE, NARROW)
                    gdc_wait()
                rows = parts_ptr + (token * SIBLINGS + sibling) * SPLITS * ROOM
                low = _sum_of_parts(rows, mine, r, ROOM, SPLITS)
            used = mine[:, None] & (r < rank)[None, :]
            if gate_ptrs is not None:
                low = gated(low, gate_ptrs, GATE_STRIDES, entry, slot, gate_row, r[None, :], used, HAS_GATE)
            held = _weighed(low, used, scale, strengths_ptr, row, mine).to(EXPAND_DTYPE)
            forms: tl.constexpr = 1 if WIDE is None else sources.IS_NARROW * (1 if WIDE == NARROW else 2)
            # Unless it is given a number of stages, Triton loads ahead only what a dot reads.
            stages: tl.constexpr = 3 if addend_ptrs is not None and parts_ptr is None else None
            for form in tl.static_range(forms):
                if WIDE is None or own_form == form:
                    for step in tl.range(start, stop, num_stages=stages):
                        n = step * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
                        if WIDE is None:
                            mask = (r[:, None] < rank) & (n < width)
                            b = strided_tile(b_ptrs, B_STRIDES, entry, slot, n, r[:, None], mask)
                        else:
                            b = addressed_tile(
                                address, rank, width, n, r[:, None], False,
                                NARROW if sources.IS_NARROW & form else WIDE, sources.IS_RAGGED & form,
                            )  # fmt: skip
                        total = tl.dot(held, b.to(EXPAND_DTYPE), input_precision=PRECISION)
                        _store(
                            total, token, mine, n, width, sibling, bias_ptrs, addend_ptrs, out_ptrs, HAS_BIAS
                        )
        else:
            if OVERLAP:
                gdc_wait()
            for step in range(start, stop):
                n = step * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
                total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
                for layer in range(stack):
                    slot = _slot_of(slots_ptr, slots, row, mine, layer, stack, slot_count, ONE_BLOCK)
                    entry = entry_of(sibling, slot, len(a_ptrs) // SIBLINGS)
                    rank = rank_of(a_ptrs, RANKS, entry, slot, WIDE)
                    scale = scale_of(a_ptrs, scales, entry, slot, WIDE)
                    rows = parts_ptr + ((token * SIBLINGS + sibling) * stack + layer) * SPLITS * ROOM
                    for block in range(tl.cdiv(rank, BLOCK_R)):
                        r = block * BLOCK_R + tl.arange(0, BLOCK_R)
                        b = matrix_tile(
                            b_ptrs, B_STRIDES, entry, slot, rank, width, n, r[:, None],
                            False, WIDE, NARROW, EXPAND_DTYPE,
                        )  # fmt: skip
                        low, used = _sum_of_parts(rows, mine, r, ROOM, SPLITS), mine[:, None] & (r < rank)
                        if gate_ptrs is not None:
                            low = gated(
                                low,
                                gate_ptrs,
                                GATE_STRIDES,
                                entry,
                                slot,
                                gate_row,
                                r[None, :],
                                used,
                                HAS_GATE,
                            )
                        low = _weighed(low, used, scale, strengths_ptr, row * stack + layer, mine)
                        total = tl.dot(low.to(EXPAND_DTYPE), b, total, input_precision=PRECISION)
                _store(total, token, mine, n, width, sibling, bias_ptrs, addend_ptrs, out_ptrs, HAS_BIAS)
