"""Fixed tile sizes for inference, from sweeps on an H100 and an H200 (`benchmarks/tune.py`)."""

from typing import NamedTuple

import torch

from ...gpu.hardware import Hardware, Tiles, block_for, ceil_div, fit
from ...routing import TILE_TOKENS
from ..problem import Projection


class Plan(NamedTuple):
    adapters: Tiles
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
        lone = _most_groups(p) == 1 and block_t <= 32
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


def _most_groups(p: Projection) -> int:
    return 1 if p.slots is None else min(p.slots.shape[0], p.slot_count)


def plan_projection(p: Projection, card: Hardware) -> Plan:
    tokens, depth = p.x.shape
    block_t, gemm = min(block_for(tokens), TILE_TOKENS), _gemm_tiles(p, card)
    if tokens > 2048:
        tiles, programs, splits = Tiles(block_t, 128, 128, 4, 4), 1, 0
    elif gemm is None:
        tiles, programs, splits = Tiles(block_t, 256, 256, 4, 3), card.processors * (1 + (tokens > 256)), 8
    else:
        # These run beside the GEMM, and slow it where they crowd its processors.
        groups = _most_groups(p) * ceil_div(tokens, block_t)
        programs = min(max(8 * groups * p.siblings, card.processors // 4), card.processors)
        deep = groups == 1 or block_t == 16
        tiles, splits = (Tiles(block_t, 256, 256, 4, 3), 8) if deep else (Tiles(block_t, 256, 128, 4, 4), 4)

    block_r = block_for(max(p.ranks))
    itemsize = max(dtype.itemsize for dtype in (p.adapter_dtype, p.x.dtype, *p.stored_dtypes))
    ranks_at_once = block_r * (p.per_sibling if p.slots is None else 1)
    width = min(tiles.width, block_for(max(p.widths)), max(16, block_for(4096 // ranks_at_once)))
    tiles = tiles._replace(width=width, depth=min(tiles.depth, block_for(depth)))
    tiles = fit(tiles, (block_t + block_r) * itemsize, card.shared_memory)
    splits = min(splits, ceil_div(depth, tiles.depth))
    return Plan(tiles, programs, splits if splits > 1 else 0, gemm)


def gather_tiles(tokens: int, width: int, depth: int, itemsize: int, card: Hardware) -> Tiles:
    block_t = min(block_for(tokens), TILE_TOKENS)
    block_k = min(block_for(depth), 512 if tokens <= 1024 else 128)
    block_n = min(block_for(width), 16 if depth > width else max(32, min(128, 4096 // block_k)))
    if depth > width and tokens > 1024:
        block_n = min(block_for(width), 64)  # x is then worth reading only once
    tiles = Tiles(block_t, block_n, block_k, 4, 4 if depth > block_k else 1)
    return fit(tiles, (block_t + block_n) * itemsize, card.shared_memory)
