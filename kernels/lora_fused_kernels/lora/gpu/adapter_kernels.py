"""The adapters' part of a fused projection: `scale * (x @ a.T) @ b.T` for all siblings in one launch.

Both kernels run `workers` programs for each tile of tokens and each sibling. Tuples hold an item for each
adapter of each sibling, or for each sibling's bank. STACK adapters apply to a token at once.

With WIDE and NARROW, `a_ptrs` are the siblings' tables, which give each slot's matrices, rank and scale.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...gpu.tiles import pick, product_tile, route_tile
from .. import table

_A, _B, _RANK, _FORM, _SCALE, _FIELDS = map(
    tl.constexpr, (table.A, table.B, table.RANK, table.FORM, table.SCALE, table.FIELDS)
)
_RAGGED, _NARROW, _ALIGNMENT = map(tl.constexpr, (table.RAGGED, table.NARROW, table.ALIGNMENT))


@triton.jit
def _field(tables: tl.tuple, entry: tl.tensor, slot: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(pick(tables, entry) + slot * _FIELDS + FIELD, slot >= 0, 0)


@triton.jit
def _locate(sibling: tl.tensor, slot: tl.tensor, PER_SIBLING: tl.constexpr, STACK: tl.constexpr) -> tl.tensor:
    """The first tuple item that a slot uses."""
    entry = sibling * PER_SIBLING
    if PER_SIBLING > STACK:
        entry += tl.maximum(slot, 0)
    return entry


@triton.jit
def _shrink(
    x_rows: tl.tensor,
    x_stride_k: tl.tensor,
    mine: tl.tensor,
    a_ptrs: tl.tuple,
    entry: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    A_STRIDES: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    r = tl.arange(0, BLOCK_R).to(tl.int64)
    if WIDE is None:
        a_ptr = pick(a_ptrs, entry) + slot.to(tl.int64) * pick(A_STRIDES[0], entry)
        a_rows = a_ptr + r * pick(A_STRIDES[1], entry)
        low = product_tile(
            x_rows, x_stride_k, mine, a_rows, pick(A_STRIDES[2], entry), r < pick(RANKS, entry),
            start, tl.where(slot >= 0, stop, start), K, BLOCK_K, DTYPE, PRECISION,
        )  # fmt: skip
    else:
        address, rank = _field(a_ptrs, entry, slot, _A), _field(a_ptrs, entry, slot, _RANK)
        own_form = _field(a_ptrs, entry, slot, _FORM) & _NARROW
        low = tl.zeros((x_rows.shape[0], BLOCK_R), tl.float32)
        for form in tl.static_range(0, 1 if WIDE == NARROW else 2 * _NARROW, _NARROW):
            stored = tl.multiple_of(address.to(tl.pointer_type(NARROW if form else WIDE)), _ALIGNMENT)
            # An empty loop for the other form: with an `if` here, Triton 3.6 crashes on the gate's mask.
            low += product_tile(
                x_rows, x_stride_k, mine, stored + r * K, 1, r < rank,
                start, tl.where((own_form == form) & (rank > 0), stop, start), K, BLOCK_K, DTYPE, PRECISION,
            )  # fmt: skip
    return low


@triton.jit
def _stored_b(
    address: tl.tensor,
    rank: tl.tensor,
    n: tl.tensor,
    n_mask: tl.tensor,
    BLOCK_R: tl.constexpr,
    STORED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[rank, columns] of a B that a table points to."""
    run: tl.constexpr = 1 if RAGGED else _ALIGNMENT * 8 // STORED.primitive_bitwidth
    rank = rank // run * run  # no change, but the compiler then loads a run at a time
    r = tl.arange(0, BLOCK_R)[:, None]
    b_ptr = tl.multiple_of(address.to(tl.pointer_type(STORED)), _ALIGNMENT)
    return tl.load(b_ptr + n[None, :] * rank + r, (r < rank) & n_mask[None, :], 0.0)


@triton.jit(do_not_specialize=["tokens", "row_length", "slot_count", "workers"])
def lora_fused_shrink(
    x_ptr: tl.tensor,
    a_ptrs: tl.tuple,
    parts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    x_stride_t: tl.tensor,
    x_stride_k: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    slot_count: tl.tensor,
    workers: tl.tensor,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    A_STRIDES: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    SIBLINGS: tl.constexpr,
    STACK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """parts[token, sibling, layer, split] = one K-part of `x @ a.T`: a full chip, with no atomics."""
    if OVERLAP:
        gdc_wait()  # what follows reads x without waiting, so x must be whole before it may start
        gdc_launch_dependents()
    program = tl.program_id(0)
    sibling, worker, tile = program % SIBLINGS, program // SIBLINGS % workers, program // SIBLINGS // workers
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, tile, tokens, row_length, slot_count, BLOCK_T
    )
    steps: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    for item in range(worker, groups * STACK * SPLITS, workers):
        part = item % (STACK * SPLITS)
        mine = group == item // (STACK * SPLITS)
        slot = tl.max(tl.where(mine, slots, -1))
        entry = _locate(sibling, slot, len(a_ptrs) // SIBLINGS, STACK) + part // SPLITS
        start, stop = part % SPLITS * steps // SPLITS, (part % SPLITS + 1) * steps // SPLITS
        low = _shrink(
            x_ptr + token * x_stride_t, x_stride_k, mine, a_ptrs, entry, slot, start, stop,
            K, RANKS, A_STRIDES, WIDE, NARROW, BLOCK_R, BLOCK_K, DTYPE, PRECISION,
        )  # fmt: skip
        rows = parts_ptr + ((token * SIBLINGS + sibling) * STACK * SPLITS + part) * BLOCK_R
        tl.store(rows[:, None] + tl.arange(0, BLOCK_R)[None, :], low, mine[:, None])


@triton.jit
def _expand(
    lows: tl.tuple,
    b_ptrs: tl.tuple,
    b_bias_ptrs: tl.tuple,
    scales: tl.tuple,
    first: tl.tensor,
    slot: tl.tensor,
    n: tl.tensor,
    n_mask: tl.tensor,
    RANKS: tl.constexpr,
    B_STRIDES: tl.constexpr,
    HAS_B_BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The columns `n` of each rank-sized product times its B, summed."""
    r = tl.arange(0, lows[0].shape[1]).to(tl.int64)
    total = tl.zeros((lows[0].shape[0], n.shape[0]), tl.float32)
    for layer in tl.static_range(len(lows)):
        entry = first + layer
        b_ptr = pick(b_ptrs, entry) + slot.to(tl.int64) * pick(B_STRIDES[0], entry)
        b_tile = b_ptr + n[None, :] * pick(B_STRIDES[1], entry)
        b_mask = (r < pick(RANKS, entry))[:, None] & n_mask[None, :] & (slot >= 0)
        b = tl.load(b_tile + r[:, None] * pick(B_STRIDES[2], entry), b_mask, 0.0)
        total = tl.dot(lows[layer], b.to(lows[layer].dtype), total, input_precision=PRECISION)
        if b_bias_ptrs is not None:
            has_b_bias = (pick(HAS_B_BIAS, entry) != 0) & (slot >= 0)
            b_bias = tl.load(pick(b_bias_ptrs, entry) + n, n_mask & has_b_bias, 0.0)
            total += tl.where(has_b_bias, b_bias.to(tl.float32) * pick(scales, entry), 0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["tokens", "row_length", "gate_row_length", "slot_count", "workers"])
def lora_fused_delta(
    x_ptr: tl.tensor,
    a_ptrs: tl.tuple,
    parts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    order_ptr: tl.tensor,
    x_stride_t: tl.tensor,
    x_stride_k: tl.tensor,
    tokens: tl.tensor,
    row_length: tl.tensor,
    slot_count: tl.tensor,
    workers: tl.tensor,
    b_ptrs: tl.tuple,
    scales: tl.tuple,
    gate_ptrs: tl.tuple,
    gate_row_length: tl.tensor,
    b_bias_ptrs: tl.tuple,
    bias_ptrs: tl.tuple,
    addend_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    A_STRIDES: tl.constexpr,
    WIDE: tl.constexpr,
    NARROW: tl.constexpr,
    B_STRIDES: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    HAS_GATE: tl.constexpr,
    HAS_B_BIAS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    WIDTHS: tl.constexpr,
    SIBLINGS: tl.constexpr,
    STACK: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DTYPE: tl.constexpr,
    EXPAND_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = addend + bias + the adapters' product. It sums `parts`, or does the shrink itself without it.

    Each group has dots of its own and stores only its own rows, which keeps a NaN to the rows that use it.
    """
    if OVERLAP:
        if parts_ptr is None:
            gdc_wait()
        gdc_launch_dependents()
    program = tl.program_id(0)
    sibling, worker, tile = program % SIBLINGS, program // SIBLINGS % workers, program // SIBLINGS // workers
    token, slots, group, groups = route_tile(
        slots_ptr, order_ptr, tile, tokens, row_length, slot_count, BLOCK_T
    )
    width = pick(WIDTHS, sibling)
    steps = (width + BLOCK_N - 1) // BLOCK_N
    shares = tl.maximum(workers // groups, 1)
    r = tl.arange(0, BLOCK_R).to(tl.int64)
    for item in range(worker, groups * shares, workers):
        mine = group == item // shares
        slot = tl.max(tl.where(mine, slots, -1))
        first = _locate(sibling, slot, len(a_ptrs) // SIBLINGS, STACK)
        start, stop = item % shares * steps // shares, (item % shares + 1) * steps // shares
        if WIDE is not None:
            address, rank = _field(a_ptrs, first, slot, _B), _field(a_ptrs, first, slot, _RANK).to(tl.int32)
            own_form = _field(a_ptrs, first, slot, _FORM)
            own_scale = _field(a_ptrs, first, slot, _SCALE).to(tl.float64, bitcast=True).to(tl.float32)
        if OVERLAP and parts_ptr is not None:
            gdc_wait()
        lows: tl.tuple = ()
        for layer in tl.static_range(STACK):
            entry = first + layer
            if parts_ptr is None:
                low = _shrink(
                    x_ptr + token * x_stride_t, x_stride_k, mine, a_ptrs, entry, slot,
                    0, (K + BLOCK_K - 1) // BLOCK_K,
                    K, RANKS, A_STRIDES, WIDE, NARROW, BLOCK_R, BLOCK_K, DTYPE, PRECISION,
                )  # fmt: skip
            else:
                rows = parts_ptr + ((token * SIBLINGS + sibling) * STACK + layer) * SPLITS * BLOCK_R
                low = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
                for split in tl.static_range(SPLITS):
                    low += tl.load(rows[:, None] + split * BLOCK_R + r[None, :], mine[:, None], 0.0)
            used = mine[:, None] & (r < pick(RANKS, entry))[None, :] & (slot >= 0)
            if WIDE is not None:
                used &= (r < rank)[None, :]
                low *= own_scale
            if gate_ptrs is not None:
                gate_ptr = pick(gate_ptrs, entry) + slot.to(tl.int64) * pick(GATE_STRIDES[0], entry)
                gate_rows = gate_ptr + token // gate_row_length * pick(GATE_STRIDES[1], entry)
                gate_tile = gate_rows[:, None] + r[None, :] * pick(GATE_STRIDES[2], entry)
                gate = tl.load(gate_tile, used & (pick(HAS_GATE, entry) != 0), 1.0)
                low = tl.where(gate == 0, 0.0, low * gate)
            low = tl.where(used, low * pick(scales, entry), 0.0)
            lows += (low.to(EXPAND_DTYPE),)

        for form in tl.static_range(1 if WIDE is None else _NARROW if WIDE == NARROW else 2 * _NARROW):
            if WIDE is None or own_form == form:
                for step in range(start, stop):
                    n = (step * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
                    n_mask = n < width
                    if WIDE is None:
                        total = _expand(
                            lows, b_ptrs, b_bias_ptrs, scales, first, slot, n, n_mask,
                            RANKS, B_STRIDES, HAS_B_BIAS, PRECISION,
                        )  # fmt: skip
                    else:
                        b = _stored_b(
                            address, rank, n, n_mask,
                            BLOCK_R, NARROW if _NARROW & form else WIDE, _RAGGED & form,
                        )  # fmt: skip
                        total = tl.dot(lows[0], b.to(EXPAND_DTYPE), input_precision=PRECISION)
                    if bias_ptrs is not None:
                        has_bias = n_mask & (pick(HAS_BIAS, sibling) != 0)
                        total += tl.load(pick(bias_ptrs, sibling) + n, has_bias, 0.0).to(tl.float32)[None, :]
                    offsets = token[:, None] * width + n[None, :]
                    out_mask = mine[:, None] & n_mask[None, :]
                    if addend_ptrs is not None:
                        total += tl.load(pick(addend_ptrs, sibling) + offsets, out_mask, 0.0).to(tl.float32)
                    tl.store(pick(out_ptrs, sibling) + offsets, total, out_mask)
