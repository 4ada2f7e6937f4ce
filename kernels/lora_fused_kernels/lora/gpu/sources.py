"""Reading adapters where they lie: as separate matrices, as banks, or through tables of addresses.

A tuple has an item for each adapter of each sibling, or for each sibling's bank or table. WIDE and NARROW are
a table's two dtypes, and None otherwise.
"""

import triton
import triton.language as tl

from ...gpu.tiles import pick
from .. import table

A, B, RANK, FORM, _SCALE, _FIELDS = map(
    tl.constexpr, (table.A, table.B, table.RANK, table.FORM, table.SCALE, table.FIELDS)
)
IS_RAGGED, IS_NARROW, ALIGNMENT = map(tl.constexpr, (table.RAGGED, table.NARROW, table.ALIGNMENT))
_PREFETCH = tl.constexpr(
    "{ .reg .pred asks; mov.u32 $0, %tid.x; setp.eq.u32 asks, $0, 0; setp.gt.and.s32 asks, $2, 0, asks; "
    "@asks cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def field(tables: tl.tuple, entry: tl.tensor, slot: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(pick(tables, entry) + slot * _FIELDS + FIELD, slot >= 0, 0)


@triton.jit
def entry_of(sibling: tl.tensor, slot: tl.tensor, PER_SIBLING: tl.constexpr) -> tl.tensor:
    """The tuples' item for a slot. Adapters that all tokens use count as slots 0, 1, ..."""
    entry = sibling * PER_SIBLING
    if PER_SIBLING > 1:
        entry += tl.maximum(slot, 0)
    return entry


@triton.jit
def rank_of(
    sources: tl.tuple, ranks: tl.tuple, entry: tl.tensor, slot: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    """0 for no slot."""
    if WIDE is None:
        rank = tl.where(slot >= 0, pick(ranks, entry), 0)
    else:
        rank = field(sources, entry, slot, RANK).to(tl.int32)
    return rank


@triton.jit
def scale_of(
    sources: tl.tuple, scales: tl.tuple, entry: tl.tensor, slot: tl.tensor, WIDE: tl.constexpr
) -> tl.tensor:
    scale = pick(scales, entry)
    if WIDE is not None:
        scale *= field(sources, entry, slot, _SCALE).to(tl.float64, bitcast=True).to(tl.float32)
    return scale


@triton.jit
def strided_tile(
    sources: tl.tuple, strides: tl.tuple, entry: tl.tensor, slot: tl.tensor, n: tl.tensor, r: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """`strides` are by slot, by column and by rank."""
    matrix = pick(sources, entry) + tl.cast(slot, tl.int64) * pick(strides[0], entry)
    offsets = n.to(tl.int64) * pick(strides[1], entry) + r.to(tl.int64) * pick(strides[2], entry)
    return tl.load(matrix + offsets, mask, 0.0)


@triton.jit
def addressed_tile(
    address: tl.tensor, rank: tl.tensor, width: tl.tensor, n: tl.tensor, r: tl.tensor, IS_A: tl.constexpr,
    STORED: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    run: tl.constexpr = 1 if RAGGED or IS_A else ALIGNMENT * 8 // STORED.primitive_bitwidth
    rank = rank // run * run  # no change, but the compiler then loads a run at a time
    matrix = tl.multiple_of(address.to(tl.pointer_type(STORED)), ALIGNMENT)
    offsets = r.to(tl.int64) * width + n if IS_A else n.to(tl.int64) * rank + r
    return tl.load(matrix + offsets, (r < rank) & (n < width), 0.0)


@triton.jit
def matrix_tile(
    sources: tl.tuple, strides: tl.tuple, entry: tl.tensor, slot: tl.tensor, rank: tl.tensor,
    width: tl.tensor, n: tl.tensor, r: tl.tensor, IS_A: tl.constexpr, WIDE: tl.constexpr,
    NARROW: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An A or a B at the columns `n` and the ranks `r`, which broadcast. It is zero past its edges."""
    if WIDE is None:
        tile = strided_tile(sources, strides, entry, slot, n, r, (r < rank) & (n < width)).to(DTYPE)
    else:
        address = field(sources, entry, slot, A if IS_A else B)
        own_form = field(sources, entry, slot, FORM) & (IS_NARROW if IS_A else IS_NARROW | IS_RAGGED)
        tile = tl.zeros((n + r).shape, DTYPE)
        for form in tl.static_range(0, IS_NARROW if WIDE == NARROW else 2 * IS_NARROW, 2 if IS_A else 1):
            if own_form == form:
                tile = addressed_tile(
                    address, rank, width, n, r, IS_A, NARROW if IS_NARROW & form else WIDE, IS_RAGGED & form
                ).to(DTYPE)
    return tile


@triton.jit
def gated(
    low: tl.tensor, gate_ptrs: tl.tuple, strides: tl.tuple, entry: tl.tensor, slot: tl.tensor,
    row: tl.tensor, r: tl.tensor, used: tl.tensor, HAS_GATE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A zero in the gate also shuts out a NaN."""
    has_gate = used & (pick(HAS_GATE, entry) != 0)
    gate = tl.where(has_gate, strided_tile(gate_ptrs, strides, entry, slot, row, r, has_gate), 1.0)
    return tl.where(gate == 0, 0.0, low * gate)


@triton.jit
def prefetch_rows(
    address: tl.tensor, form: tl.tensor, rank: tl.tensor, first: tl.tensor, stop: tl.tensor,
    WIDE: tl.constexpr, NARROW: tl.constexpr,
) -> None:  # fmt: skip
    """Has those rows of a table's B brought to the L2 cache, from Hopper on. `first` is a multiple of 16."""
    is_narrow = (form & IS_NARROW) != 0
    row = rank * tl.where(is_narrow, NARROW.primitive_bitwidth // 8, WIDE.primitive_bitwidth // 8)
    size = (stop - first) * row // ALIGNMENT * ALIGNMENT
    tl.inline_asm_elementwise(
        _PREFETCH, "=&r,l,r", [address + first * row, size.to(tl.int32)], tl.int32, False, 1
    )
