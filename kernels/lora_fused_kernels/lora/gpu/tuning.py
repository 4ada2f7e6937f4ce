"""Which launches a call gets, and their fixed tile sizes, from sweeps on an H100 and an H200 (`benchmarks/tune.py`)."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from ...gpu.hardware import Hardware, Tiles, block_for, ceil_div, fit
from ...routing import TILE_TOKENS
from ..columns import MOST_MIXED
from ..problem import Projection
from .wide_adapter import Columns

if TYPE_CHECKING:
    from .many_tokens import Base

MOST_PARTS = 2**23  # numbers in the parts of a shrink
MOST_JOINT_RANK = 32  # past it, the parts of a backward shrink are as large as the gradient that they spare


class Plan(NamedTuple):
    adapters: Tiles
    ranks: int  # at a time
    programs: int  # about this many share the adapters' work
    splits: int  # K-parts of a shrink launched apart; 0 does it inside the delta kernel
    gemm: Tiles | None  # None leaves the base to cuBLAS


def _tiles_for_few_tokens(p: Projection, card: Hardware) -> Tiles:
    """Reading the weight is the whole cost."""
    block_t, depth = block_for(p.x.shape[0]), p.x.shape[1]
    waves = sum(p.widths) / 64 / card.processors  # of tiles that are 64 wide
    if waves < 0.25:
        return Tiles(block_t, 16, 256, 2, 4)
    if waves <= 0.5:  # half the chip must keep the memory busy
        lone = most_groups(p) == 1 and block_t <= 32
        return Tiles(block_t, 64, 256, 4, 4) if lone and depth > 8192 else Tiles(block_t, 64, 128, 4, 6)
    if waves <= 2:
        return Tiles(block_t, 64, 128, 4, 6 if block_t == 16 else 5)
    return Tiles(block_t, 64, 128, 4, 5) if block_t == 16 else Tiles(block_t, 128, 64, 4, 5)


def _tiles_for_one_wave(p: Projection, card: Hardware) -> Tiles | None:
    """The smallest tiles that all run at once. Past that, and on deep sums, cuBLAS is faster."""
    depth = p.x.shape[1]
    choices = [(Tiles(64, 64, 128, 4, 5), 1)]
    if depth <= 4096:
        waves = 2 if depth <= 2048 and p.siblings > 1 else 1  # a draw on the card, with fewer launches
        choices += [(Tiles(128, 64, 64, 4, 6), 1), (Tiles(128, 128, 64, 8, 4), waves)]
    fitting = (tiles for tiles, waves in choices if gemm_programs(p, tiles) <= waves * card.processors)
    return next(fitting, None)


def gemm_programs(p: Projection, tiles: Tiles) -> int:
    return ceil_div(p.x.shape[0], tiles.tokens) * sum(ceil_div(width, tiles.width) for width in p.widths)


def _gemm_tiles(p: Projection, card: Hardware) -> Tiles | None:
    tokens, depth = p.x.shape
    if not p.weights or p.x.dtype == torch.float32 or tokens > 1024:
        return None
    tiles = _tiles_for_few_tokens(p, card) if tokens <= 64 else _tiles_for_one_wave(p, card)
    if tiles is None:
        return None
    tiles = tiles._replace(depth=min(tiles.depth, block_for(depth)))
    return fit(tiles, (tiles.tokens + tiles.width) * p.x.itemsize, card.shared_memory)


def most_groups(p: Projection) -> int:
    return 1 if p.slots is None else min(p.slots.shape[0], p.slot_count**p.stack)


def plan_projection(p: Projection, card: Hardware) -> Plan:
    tokens, depth = p.x.shape
    block_t, gemm = min(block_for(tokens), TILE_TOKENS), _gemm_tiles(p, card)
    if tokens > 2048:
        tiles, programs, splits = Tiles(block_t, 128, 128, 4, 4), 1, 0
    elif gemm is None:
        tiles, programs, splits = Tiles(block_t, 256, 256, 4, 3), card.processors * (1 + (tokens > 256)), 8
    else:
        # These run beside the GEMM, and slow it where they crowd its processors.
        groups = most_groups(p) * ceil_div(tokens, block_t)
        programs = min(max(8 * groups * p.siblings, card.processors // 4), card.processors)
        deep = groups == 1 or block_t == 16
        tiles, splits = (Tiles(block_t, 256, 256, 4, 3), 8) if deep else (Tiles(block_t, 256, 128, 4, 4), 4)

    block_r = block_for(max(p.ranks))
    is_one_block = p.stack == 1 and block_r <= (32 if p.tables else 64)
    if not is_one_block:
        block_r = min(block_r, 32)
        if gemm is not None:
            programs = min(programs * p.stack * ceil_div(max(p.ranks), block_r), 2 * card.processors)
    itemsize = max(dtype.itemsize for dtype in (p.adapter_dtype, p.x.dtype, *p.stored_dtypes))
    width = min(tiles.width, block_for(max(p.widths)), 4096 // block_r)
    tiles = tiles._replace(width=width, depth=min(tiles.depth, block_for(depth)))
    tiles = fit(tiles, (block_t + block_r) * itemsize, card.shared_memory)
    splits = min(splits, ceil_div(depth, tiles.depth))
    return Plan(tiles, block_r, programs, splits if splits > 1 else int(not is_one_block), gemm)


def packing_pays(p: Projection, columns: Columns) -> bool:
    """Whether the tokens are many enough to repay copying their adapters."""
    if p.x.stride(1) != 1 or (columns.is_mixed and columns.window > MOST_MIXED):
        return False
    if columns.is_routed and columns.capacity > columns.tokens:
        return False
    return columns.tokens > 1024 or (columns.tokens > 128 and columns.tokens * columns.own >= 2**15)


def gemm_pays(base: "Base", columns: Columns) -> bool:
    return True


class TilePlan(NamedTuple):
    tiles: Tiles
    programs: int  # about this many share the work


def plan_shrink(columns: Columns, joined: int, input_size: int, matrix_size: int, drops: bool) -> TilePlan:
    """The tiles' width is along the rank."""
    block_r = min(block_for(columns.own * joined), 128)
    tiles = Tiles(64, block_r, 64 if drops else 128, 4, 4) if block_r <= 64 else Tiles(128, 128, 64, 8, 4)
    tiles = fit(tiles, tiles.tokens * input_size + block_r * matrix_size, columns.card.shared_memory)
    return TilePlan(tiles, 2 * columns.card.processors)


def plan_expand(columns: Columns, size: int, drops: bool) -> TilePlan:
    """The tiles' depth is along the rank."""
    tiles = Tiles(64, 64 if drops else 128, min(block_for(columns.own), 64), 4, 2)
    return TilePlan(fit(tiles, (tiles.tokens + tiles.width) * size, columns.card.shared_memory), 0)


def plan_gradient(columns: Columns, input_size: int, size: int, drops: bool, shrinks: bool) -> TilePlan:
    """The tiles' depth is along the rank, and the loop along their tokens."""
    block_r = min(block_for(columns.room), 128 if size == 2 else 64)
    block_n = 256 if shrinks and size == 2 else 64 if drops or size > 2 else 128
    looped = Tiles(block_r, block_n, 64, 8 if block_r * block_n > 8192 else 4, 4)
    looped = fit(looped, block_n * max(input_size, size) + block_r * size, columns.card.shared_memory)
    return TilePlan(looped._replace(tokens=looped.depth, depth=block_r), 2 * columns.card.processors)


def gather_tiles(tokens: int, width: int, depth: int, itemsize: int, card: Hardware) -> Tiles:
    block_t = min(block_for(tokens), TILE_TOKENS)
    block_k = min(block_for(depth), 512 if tokens <= 1024 else 128)
    block_n = min(block_for(width), 16 if depth > width else max(32, min(128, 4096 // block_k)))
    if depth > width and tokens > 1024:
        block_n = min(block_for(width), 64)  # x is then worth reading only once
    tiles = Tiles(block_t, block_n, block_k, 4, 4 if depth > block_k else 1)
    return fit(tiles, (block_t + block_n) * itemsize, card.shared_memory)
