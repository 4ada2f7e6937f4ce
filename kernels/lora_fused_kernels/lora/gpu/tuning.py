"""Tile sizes, from sweeps on an H100 (`python -m benchmarks.tune`). Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from ..problem import Projection
from ..routing import TILE_TOKENS
from .hardware import Hardware, block_for, ceil_div


class Tiles(NamedTuple):
    tokens: int
    width: int
    depth: int
    warps: int
    stages: int


class Plan(NamedTuple):
    adapters: Tiles
    programs: int  # at least about this many share the adapters' work
    splits: int  # K-parts of a shrink launched apart; 0 does it inside the delta kernel
    gemm: Tiles | None  # None leaves the base to cuBLAS


def _fit(tiles: Tiles, bytes_per_depth: int, budget: int) -> Tiles:
    """Shorten the pipeline until its buffers fit in shared memory."""
    while tiles.depth * tiles.stages * bytes_per_depth > budget:
        if tiles.stages > 3 or (tiles.depth == 16 and tiles.stages > 1):
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.depth > 16:
            tiles = tiles._replace(depth=tiles.depth // 2)
        else:
            break
    return tiles


def _gemm_tiles(p: Projection, card: Hardware) -> Tiles | None:
    tokens, depth = p.x.shape
    if not p.weights or p.x.dtype == torch.float32 or tokens > 64:
        return None
    block_t, columns = block_for(tokens), sum(p.widths)
    if columns < 16 * card.processors:
        tiles = Tiles(block_t, 16, 256, 2, 4)
    elif columns > 128 * card.processors and block_t > 16:
        tiles = Tiles(block_t, 128, 64, 4, 5)
    elif columns > 32 * card.processors and block_t > 16:
        tiles = Tiles(block_t, 64, 128, 4, 4)
    elif depth > 2 * columns and block_t == 16:
        tiles = Tiles(block_t, 64, 256, 4, 4)
    else:
        tiles = Tiles(block_t, 64, 128, 4, 6)
    tiles = tiles._replace(depth=min(tiles.depth, block_for(depth)))
    return _fit(tiles, (tiles.tokens + tiles.width) * p.x.itemsize, card.shared_memory)


def plan_projection(p: Projection, card: Hardware) -> Plan:
    tokens, depth = p.x.shape
    block_t = min(block_for(tokens), TILE_TOKENS)
    if tokens > 2048:
        tiles, programs, splits = Tiles(block_t, 128, 128, 4, 4), 1, 0
    elif tokens > 64:
        tiles, programs, splits = Tiles(block_t, 256, 256, 4, 3), 2 * card.processors, 4
    elif p.slots is None or p.slots.shape[0] == 1:
        tiles, programs, splits = Tiles(block_t, 256, 256, 4, 3), card.processors // 4, 8
    else:
        tiles, programs, splits = Tiles(block_t, 256, 128, 4, 4), card.processors, 4

    block_r = block_for(max(a.shape[-2] for a in p.a))
    itemsize = max(p.adapter_dtype.itemsize, p.x.itemsize, p.a[0].itemsize, p.b[0].itemsize)
    ranks_at_once = block_r * (p.per_sibling if p.slots is None else 1)
    width = min(tiles.width, block_for(max(p.widths)), max(16, block_for(4096 // ranks_at_once)))
    tiles = tiles._replace(width=width, depth=min(tiles.depth, block_for(depth)))
    tiles = _fit(tiles, (block_t + block_r) * itemsize, card.shared_memory)
    splits = min(splits, ceil_div(depth, tiles.depth))
    return Plan(tiles, programs, splits if splits > 1 else 0, _gemm_tiles(p, card))


def gather_tiles(tokens: int, width: int, depth: int, itemsize: int, card: Hardware) -> Tiles:
    block_t = min(block_for(tokens), TILE_TOKENS)
    block_k = min(block_for(depth), 512 if tokens <= 1024 else 128)
    block_n = min(block_for(width), 16 if depth > width else max(32, min(128, 4096 // block_k)))
    if depth > width and tokens > 1024:
        block_n = min(block_for(width), 64)  # x is then worth reading only once
    tiles = Tiles(block_t, block_n, block_k, 4, 4 if depth > block_k else 1)
    return _fit(tiles, (block_t + block_n) * itemsize, card.shared_memory)
