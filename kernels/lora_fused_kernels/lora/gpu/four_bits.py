"""Reading 4-bit weights where they lie: a tile of a product for few tokens, and whole matrices for many."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...gpu.hardware import Hardware, ceil_div, table
from ...gpu.launching import Launcher, kinds_of, remembered
from ...gpu.tiles import pick, sibling_of
from .. import four_bits
from ..four_bits import CODES, FourBits

_LEAST_BLOCK, _NESTED_BLOCK = map(tl.constexpr, (four_bits.LEAST_BLOCK, four_bits.NESTED_BLOCK))
_SEGMENTS = 128  # of LEAST_BLOCK weights, that one program unpacks


def look_up_in_ptx(entries: Sequence[int]) -> str:
    """From four bytes in $4 to their pairs of 16-bit entries in $0 to $3.

    `prmt` picks four of eight bytes by four nibbles. So each byte of the entries takes three: one for the
    first eight entries, one for the last eight, and one to choose by each nibble's top bit.
    """
    planes = {"low": [entry & 255 for entry in entries], "high": [entry >> 8 for entry in entries]}
    steps = [
        ".reg .b32 index, side, early, late, low, high",
        "and.b32 index, $4, 0x77777777",
        "shr.u32 side, $4, 1",
        "lop3.b32 side, side, 0x44444444, 0x32103210, 0xea",  # (a & b) | c
    ]
    for out in (0, 2):
        steps += [f"shr.u32 {name}, {name}, 16" for name in ("index", "side") if out]
        for name, plane in planes.items():
            words = [int.from_bytes(plane[start : start + 4], "little") for start in range(0, 16, 4)]
            steps += [
                f"prmt.b32 early, {words[0]:#x}, {words[1]:#x}, index",
                f"prmt.b32 late, {words[2]:#x}, {words[3]:#x}, index",
                f"prmt.b32 {name}, early, late, side",
            ]
        steps += [f"prmt.b32 ${out}, low, high, 0x4051", f"prmt.b32 ${out + 1}, low, high, 0x6273"]
    return f"{{ {'; '.join(steps)}; }}"


@functools.cache
def _tables(codes: str, dtype: torch.dtype, runs_ptx: bool) -> tuple[Any, ...]:
    """One for each 16 bits of a code, the lowest first: its PTX, then its entries in four words."""
    tables = []
    for entries in torch.tensor(CODES[codes], dtype=dtype, device="cpu").view(torch.uint16).view(16, -1).T:
        words = entries.contiguous().view(torch.uint64).tolist()
        tables.append((look_up_in_ptx(entries.tolist()) if runs_ptx else "", *words))
    return tuple(tuple(map(tl.constexpr, each)) for each in tables)


@triton.jit
def _entries(indices: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    word = tl.full(indices.shape, TABLE[1], tl.uint64)
    for i in tl.static_range(1, 4):
        word = tl.where(indices >> 2 == i, tl.full((), TABLE[1 + i], tl.uint64), word)
    return (word >> ((indices & 3) * 16).to(tl.uint64)).to(tl.uint16)


@triton.jit
def _looked_up(packed: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """Two 16-bit entries for each byte, along the last axis."""
    if TABLE[0] == "":
        earlier, later = _entries(packed >> 4, TABLE), _entries(packed & 15, TABLE)
    else:
        pairs = tl.inline_asm_elementwise(TABLE[0], "=r,=r,=r,=r,r", [packed], tl.uint32, True, 4)
        earlier, later = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    return tl.interleave(earlier, later)


@triton.jit
def _fetch_scale(scales: tl.tuple, sibling: tl.tensor, block: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The loads that may miss the cache. Unless scales are nested, the factor is all of the scale."""
    if len(scales) == 1:
        factor = tl.load(pick(scales[0], sibling) + block, mask, 0.0)
        index = tl.zeros(factor.shape, tl.uint8)
    else:
        factor = tl.load(pick(scales[0], sibling) + block // _NESTED_BLOCK, mask, 0.0)
        index = tl.load(pick(scales[1], sibling) + block, mask, 0)
    return factor, index


@triton.jit
def _scale(scales: tl.tuple, sibling: tl.tensor, factor: tl.tensor, index: tl.tensor) -> tl.tensor:
    if len(scales) > 1:
        number = tl.load(pick(scales[2], sibling) + index.to(tl.int32))
        factor = number * factor + tl.load(pick(scales[3], sibling))
    return factor


@triton.jit
def packed_product(
    w_ptr: tl.tensor, scales: tl.tuple, sibling: tl.tensor, n: tl.tensor, n_mask: tl.tensor,
    x_rows: tl.tensor, x_stride_k: tl.tensor, t_mask: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`w @ x.T` in float32. Each warp takes steps of its own along K, which fills the chip with no atomics.

    A step lies within one block, so its scale multiplies the product, and only the codes are rounded.
    """
    BLOCK_SIZE: tl.constexpr = PACKING[0]
    STEP: tl.constexpr = PACKING[1]
    first = tl.arange(0, BLOCK_K // STEP)[:, None, None] * STEP
    row = n[None, :, None]
    w_tile = w_ptr + row * (K // 2) + first // 2 + tl.arange(0, STEP // 2)[None, None, :]
    x_tile = x_rows[None, None, :] + (first + tl.arange(0, STEP)[None, :, None]).to(tl.int64) * x_stride_k
    step, rows = row * (K // STEP) + first // STEP, n_mask[None, :, None]
    factor, index = _fetch_scale(scales, sibling, step // (BLOCK_SIZE // STEP), rows & (first < K))
    total = tl.zeros((BLOCK_K // STEP, n.shape[0], x_rows.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        scale = _scale(scales, sibling, factor, index)
        # Triton loads only a dot's operands ahead.
        step += BLOCK_K // STEP
        ahead = rows & (first < K - BLOCK_K - start)
        factor, index = _fetch_scale(scales, sibling, step // (BLOCK_SIZE // STEP), ahead)
        k_mask = (first < K - start) | (K % BLOCK_K == 0)
        codes = _looked_up(tl.load(w_tile, rows & k_mask, 0), PACKING[2])
        x = tl.load(x_tile, t_mask[None, None, :] & k_mask, 0.0)
        total += tl.dot(codes.to(x.dtype, bitcast=True), x) * scale
        w_tile += BLOCK_K // 2
        x_tile += tl.full((), BLOCK_K, tl.int64) * x_stride_k
    return tl.sum(total, 0)


@triton.jit
def lora_fused_unpack(
    w_ptrs: tl.tuple, scales: tl.tuple, out_ptrs: tl.tuple, SEGMENTS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TABLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """As bitsandbytes does it: a float32 code times its scale, rounded once."""
    sibling, tile = sibling_of(tl.program_id(0), SEGMENTS, len(w_ptrs), BLOCK)
    segment = (tile * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    mask = segment < pick(SEGMENTS, sibling)
    pairs = segment * (_LEAST_BLOCK // 2) + tl.arange(0, _LEAST_BLOCK // 2)[None, :]
    packed = tl.load(pick(w_ptrs, sibling) + pairs, mask, 0)
    bits = _looked_up(packed, TABLES[0]).to(tl.uint32) | _looked_up(packed, TABLES[1]).to(tl.uint32) << 16
    factor, index = _fetch_scale(scales, sibling, segment // (BLOCK_SIZE // _LEAST_BLOCK), mask)
    out = pick(out_ptrs, sibling) + segment * _LEAST_BLOCK + tl.arange(0, _LEAST_BLOCK)[None, :]
    tl.store(out, bits.to(tl.float32, bitcast=True) * _scale(scales, sibling, factor, index), mask)


def operands(weights: Sequence[Tensor], stored: FourBits) -> tuple[Any, Any]:
    """The weights as bytes, and a tuple of the siblings' tensors for each part of the scales."""
    parts = len(stored.block_scales) // len(weights)
    return (
        tuple([each if each.dtype == torch.uint8 else each.view(torch.uint8) for each in weights]),
        tuple([tuple(stored.block_scales[part::parts]) for part in range(parts)]),
    )


def packing(stored: FourBits, step: int, dtype: torch.dtype, card: Hardware) -> tuple[Any, ...]:
    """The constants of `packed_product`."""
    return tl.constexpr(stored.block_size), tl.constexpr(step), *_tables(stored.codes, dtype, card.runs_ptx)


def unpacked(weights: Sequence[Tensor], stored: FourBits, x: Tensor, card: Hardware) -> Sequence[Tensor]:
    """As matrices that multiply `x`."""
    depth, sizes = x.shape[1], [2 * each.nbytes for each in weights]

    def make() -> Launcher:
        segments = tuple(size // four_bits.LEAST_BLOCK for size in sizes)
        return Launcher(
            lora_fused_unpack, sum(ceil_div(count, _SEGMENTS) for count in segments), x.device,
            SEGMENTS=table(segments), BLOCK_SIZE=stored.block_size,
            TABLES=_tables(stored.codes, torch.float32, card.runs_ptx), BLOCK=_SEGMENTS,
        )  # fmt: skip

    outs = tuple([x.new_empty((size // depth, depth)) for size in sizes])
    kind = (
        unpacked,
        kinds_of((*weights, *stored.block_scales)),
        len(weights),
        x.device,
        x.dtype,
        *stored[:2],
    )
    remembered(kind, make)(*operands(weights, stored), outs)
    return outs
