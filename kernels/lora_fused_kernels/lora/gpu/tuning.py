"""Which launches a call gets, and their tile sizes, from sweeps on an H100 and an H200 (`benchmarks/`)."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...gpu.hardware import Hardware, Tiles, block_for, ceil_div, dot_precision, fit, power_of_two
from ...routing import TILE_TOKENS
from ..columns import MOST_MIXED, TILE, tiles_of_runs
from ..grouped import suits_grouped_mm
from ..problem import Projection
from . import by_library
from .wide_adapter import Columns

GEMM_WIDTH = 256
SORTED_CHUNK = 1024  # tokens that are sorted by slot are seldom spread evenly, and one slot may have most
_DEEP = 2048  # past this, a sum takes longer than the launches around it
MOST_PARTS = 2**23  # numbers in the parts of a shrink
MOST_JOINT_RANK = 32  # past it, the parts of a backward shrink are as large as the gradient that they spare


class Plan(NamedTuple):
    adapters: Tiles
    ranks: int  # at a time
    programs: int  # about this many share the adapters' work
    splits: int  # K-parts of a shrink launched apart; 0 does it inside the delta kernel
    gemm: Tiles | None  # None leaves the base to cuBLAS


def _tiles_for_few_tokens(p: Projection, card: Hardware) -> Tiles | None:
    """Reading the weight is the whole cost."""
    block_t, depth = block_for(p.x.shape[0]), p.x.shape[1]
    waves = sum(p.widths) / 64 / card.processors  # of tiles that are 64 wide
    if waves < 0.25:
        return None if block_t > 32 and depth > _DEEP else Tiles(block_t, 16, 256, 2, 4)
    if waves <= 0.5:  # half the chip must keep the memory busy
        lone = most_groups(p) == 1 and block_t <= 32
        return Tiles(block_t, 64, 256, 4, 4) if lone and depth > 8192 else Tiles(block_t, 64, 128, 4, 6)
    if waves <= 2:
        return Tiles(block_t, 64, 128, 4, 6 if block_t == 16 else 5)
    return Tiles(block_t, 64, 128, 4, 5) if block_t == 16 else Tiles(block_t, 128, 64, 4, 5)


def _tiles_for_one_wave(p: Projection, card: Hardware) -> Tiles | None:
    """The smallest tiles that all run at once. Past that, and on deep sums, cuBLAS is faster."""
    tokens, depth = p.x.shape
    if tokens > 128 and depth > _DEEP and p.siblings == 1:
        return None
    choices = [(Tiles(64, 64, 128, 4, 5), 1)]
    if depth <= 4096:
        waves = 2 if depth <= _DEEP and p.siblings > 1 else 1  # a draw on the card, with fewer launches
        choices += [(Tiles(128, 64, 64, 4, 6), 1), (Tiles(128, 128, 64, 8, 6 if depth > _DEEP else 4), waves)]
    fitting = (tiles for tiles, waves in choices if gemm_programs(p, tiles) <= waves * card.processors)
    return next(fitting, None)


def _tiles_for_runs(tokens: int, runs: int) -> Tiles:
    """Most runs fit one tile, so that their weight is read once."""
    block_t = min(block_for(2 * tokens // runs), 128)
    return Tiles(block_t, 64, 128, 4, 5) if block_t <= 32 else Tiles(block_t, 128, 64, 8, 4)


def packed_step(p: Projection) -> int:
    """So many of a row's 4-bit weights share a scale, wherever they are."""
    return math.gcd(p.x.shape[1], p.block_size, 64)


def _tiles_for_four_bits(p: Projection, card: Hardware) -> Tiles:
    """Looking codes up is the cost, so tiles are small enough for each processor to hold several."""
    (tokens, depth), step = p.x.shape, packed_step(p)
    tiles = Tiles(min(max(power_of_two(tokens), 8), 32), 32, 4 * step, 1, 3)
    waves = gemm_programs(p, tiles) / card.processors
    if 16 < tokens <= 32 and waves > 0.5:  # a warp takes a step, so the fewer the tiles, the deeper
        steps, stages = (8, 2) if waves <= 1 else (4, 2) if waves <= 2 else (4, 3) if waves <= 4 else (2, 3)
        tiles = tiles._replace(depth=steps * step, stages=stages)
    elif waves < (4 if tiles.tokens == 8 else 1):
        tiles = tiles._replace(width=16)
    tiles = tiles._replace(depth=min(tiles.depth, step * power_of_two(depth // step)))
    tiles = fit(tiles, tiles.tokens * p.x.itemsize + tiles.width, card.shared_memory)
    return tiles._replace(depth=max(tiles.depth, step), warps=max(tiles.depth // step, 1))


def token_tiles(p: Projection, tiles: Tiles) -> int:
    tokens = p.x.shape[0]
    return tiles_of_runs(tokens, 1 if p.run_ends is None else min(len(p.run_ends), tokens), tiles.tokens)


def gemm_programs(p: Projection, tiles: Tiles) -> int:
    return token_tiles(p, tiles) * sum(ceil_div(width, tiles.width) for width in p.widths)


def reads_base_as_stored(p: Projection, card: Hardware) -> bool:
    """Otherwise 4-bit weights are unpacked first, and runs go to the library."""
    tokens, depth = p.x.shape
    if p.run_ends is not None:
        return tokens <= 16 * len(p.run_ends) or not (
            card.has_grouped_mm and all(map(suits_grouped_mm, p.weights))
        )
    has_fast_memory = card.shared_memory > 2**17  # true of the data centre's cards alone
    return tokens <= (64 if has_fast_memory else 256) or tokens * depth * sum(p.widths) <= 2**29


def _gemm_tiles(p: Projection, card: Hardware) -> Tiles | None:
    tokens, depth = p.x.shape
    if p.codes:
        return _tiles_for_four_bits(p, card)
    if p.run_ends is not None:
        tiles: Tiles | None = _tiles_for_runs(tokens, len(p.run_ends))
    elif not p.weights or p.x.dtype == torch.float32 or tokens > 1024:
        return None
    else:
        tiles = _tiles_for_few_tokens(p, card) if tokens <= 64 else _tiles_for_one_wave(p, card)
    if tiles is None:
        return None
    tiles = tiles._replace(depth=min(tiles.depth, block_for(depth)))
    return fit(tiles, (tiles.tokens + tiles.width) * p.x.itemsize, card.shared_memory)


def most_groups(p: Projection) -> int:
    return 1 if p.slots is None else min(p.slots.shape[0], p.slot_count**p.stack)


def _takes_three_products(p: Projection, card: Hardware) -> bool:
    """For each one, where adapters are read in place. Packing rounds them once instead."""
    return p.adapter_dtype == torch.float32 and dot_precision(card, p.out_dtype) == "tf32x3"


class _Share(NamedTuple):
    """How the adapters' work is cut up."""

    tiles: Tiles
    programs: int
    splits: int


def _share_of_many_groups(tokens: int, gemm: Tiles | None, card: Hardware) -> _Share:
    """They fill the chip by themselves, as experts do, so each makes its own shrink."""
    tiles = Tiles(16, 128, 128, 4, 3) if gemm else Tiles(16, 128, 128, 2, 6)
    tiles = tiles if tokens <= 512 else Tiles(TILE_TOKENS, 128, 128, 4, 4)
    return _Share(tiles, (2 if gemm else 4) * card.processors, 0)


def _share_before_the_library(p: Projection, block_t: int, card: Hardware) -> _Share:
    tokens, depth = p.x.shape
    is_large = tokens > (128 if max(depth, sum(p.widths)) > 8192 else 256)
    splits = 16 if tokens <= 256 and depth > 8192 and max(p.ranks) <= 16 else 8
    return _Share(Tiles(block_t, 128, 256, 4, 3), card.processors * (1 + is_large), splits)


def _share_beside_the_gemm(p: Projection, block_t: int, gemm: Tiles, card: Hardware) -> _Share:
    """They slow the GEMM where they crowd its processors, or take the shared memory that it needs."""
    tokens, depth = p.x.shape
    groups = most_groups(p) * ceil_div(tokens, block_t)
    programs = min(max(8 * groups * p.siblings, card.processors // 4), card.processors)
    if p.codes and block_t == 16 and gemm.width == 16:
        return _Share(Tiles(block_t, 128, 128, 4, 3), programs, 8)
    if p.codes and block_t > 16 and gemm.width > 16:
        if gemm.stages > 2:
            return _Share(Tiles(block_t, 128, 128, 4, 2), programs, 8)
        return _Share(Tiles(block_t, 256, 128, 4, 4), min(programs, card.processors // 2), 4)
    if tokens > 128 and depth > _DEEP and p.run_ends is None:
        if most_groups(p) > 1:
            return _Share(Tiles(block_t, 128, 128, 4, 3), 2 * card.processors, 8)
        programs = min(programs, max(card.processors - gemm_programs(p, gemm), card.processors // 4))
    if block_t == 16 and groups > 4 and depth < 4096 and p.run_ends is None:
        return _Share(Tiles(block_t, 256, 256, 8, 2), programs, 4)
    if groups == 1 or block_t == 16:
        return _Share(Tiles(block_t, 256, 256, 4, 3), programs, 8)
    return _Share(Tiles(block_t, 256, 128, 4, 4), programs, 4)


def _share(p: Projection, gemm: Tiles | None, card: Hardware) -> _Share:
    tokens, depth = p.x.shape
    block_t = min(block_for(tokens), TILE_TOKENS)
    if tokens > 2048:
        return _Share(Tiles(block_t, 128, 128, 4, 4), 1, 0)
    if most_groups(p) >= 128 and p.stack == 1 and depth <= _DEEP:
        return _share_of_many_groups(tokens, gemm, card)
    if gemm is None:
        share = _share_before_the_library(p, block_t, card)
    else:
        share = _share_beside_the_gemm(p, block_t, gemm, card)
    if tokens > 16 and _takes_three_products(p, card):  # which need the registers
        return _Share(Tiles(16, 128, 128, 4, 3), max(share.programs, card.processors // 2), 4)
    return share


def plan_projection(p: Projection, card: Hardware) -> Plan:
    depth, gemm = p.x.shape[1], _gemm_tiles(p, card)
    tiles, programs, splits = _share(p, gemm, card)
    block_r = block_for(max(p.ranks))
    is_one_block = p.stack == 1 and block_r <= 64
    if not is_one_block:
        block_r = min(block_r, 32 if splits > 4 else 64)  # all of a block's parts are in flight at once
        if gemm is not None:
            programs = min(programs * p.stack * ceil_div(max(p.ranks), block_r), 2 * card.processors)
    itemsize = max(dtype.itemsize for dtype in (p.adapter_dtype, p.x.dtype, *p.stored_dtypes))
    width = min(tiles.width, block_for(max(p.widths)), 4096 // block_r if is_one_block else 128)
    tiles = tiles._replace(width=width, depth=min(tiles.depth, block_for(depth)))
    tiles = fit(tiles, (tiles.tokens + block_r) * itemsize, card.shared_memory)
    splits = min(splits, ceil_div(depth, tiles.depth))
    return Plan(tiles, block_r, programs, splits if splits > 1 else int(not is_one_block), gemm)


def gemm_tiles(widths: Sequence[int], columns: Columns) -> tuple[int, int, int]:
    """Of the Hopper GEMM: tiles across, whole tiles, and halves, which a last wave takes if they all fit."""
    across = sum(ceil_div(width, GEMM_WIDTH) for width in widths)
    tiles, processors = ceil_div(columns.tokens, TILE) * across, columns.card.processors
    halved = tiles % processors if 2 * (tiles % processors) <= processors else 0
    return across, tiles - halved, 2 * halved


def gemm_pays(depth: int, widths: Sequence[int], columns: Columns) -> bool:
    """Over an expand and cuBLAS, which fills the chip better. Times are in one tile's multiply-adds."""
    (_, whole, halves), processors = gemm_tiles(widths, columns), columns.card.processors
    waves = ceil_div(whole, processors) + 0.55 * bool(halves)
    full_waves = columns.tokens * sum(widths) / (TILE * GEMM_WIDTH * processors)
    drift = 1.08 if depth > 16384 else 1  # over a long sum, tiles fall out of step and miss in L2
    output_pass = launch = 350
    apart = full_waves * (1.03 * depth + 2 * columns.own + output_pass) + launch * columns.siblings
    return columns.card.has_gluon_gemm and waves * (depth * drift + columns.own) < apart


class Way(enum.Enum):
    IN_PLACE = enum.auto()
    PACKED = enum.auto()
    LIBRARY = enum.auto()


def choose_way(p: Projection, columns: Columns) -> Way:
    """For a projection that does not train. Packing costs launches, which siblings and stacks share."""
    tokens, depth = p.x.shape
    is_too_wide = columns.capacity > tokens or (columns.is_mixed and columns.window > MOST_MIXED)
    if tokens <= 64 or p.x.stride(1) != 1 or (columns.is_routed and is_too_wide):
        return Way.IN_PLACE
    if tokens * columns.own < (2**15 if columns.is_routed else 2**14):
        return Way.IN_PLACE
    if _takes_three_products(p, columns.card):
        return Way.PACKED
    is_narrow, is_shared = columns.own <= 32, p.siblings * p.stack > 1
    if is_narrow and columns.is_mixed and not is_shared:
        return Way.IN_PLACE
    is_worth_it = is_shared or tokens * p.widths[0] >= (2**23 if is_narrow else 2**25)
    if is_worth_it and p.weights and gemm_pays(depth, p.widths, columns):
        return Way.PACKED
    if is_narrow:
        return Way.PACKED if is_worth_it and tokens > 1024 else Way.IN_PLACE
    if p.stack == 1 and by_library.suits(p):
        return Way.LIBRARY
    return Way.PACKED if is_worth_it or tokens > 512 else Way.IN_PLACE


def waits_for_the_host(p: Projection, columns: Columns, mean_work: int) -> bool:
    """For one adapter on a plain base: whether Inductor's kernels would end before the host has started ours.

    Other layers hide the host's time, so this goes by the multiply-adds of the graph's average base.
    """
    (tokens, depth), width, card = p.x.shape, sum(p.widths), columns.card
    is_in_place = choose_way(p, columns) is Way.IN_PLACE
    if tokens <= 64 or (is_in_place and p.siblings > 1):
        return False
    rank_cost, output_pass = (15, 1000) if p.adapter_dtype == torch.float32 else (1.5, 400)
    adapters = rank_cost * columns.own * (p.siblings * depth + width) + output_pass * width
    per_microsecond = card.processors * (2.3e6 if card.has_grouped_mm else 1e6)
    return mean_work * (1 + adapters / (depth * width)) < (110 if is_in_place else 220) * per_microsecond


class TilePlan(NamedTuple):
    tiles: Tiles
    programs: int  # about this many share the work


def plan_shrink(columns: Columns, joined: int, input_size: int, matrix_size: int, drops: bool) -> TilePlan:
    """The tiles' width is along the rank. Tokens with unlike adapters need several adapters' columns."""
    adapters = 4 if columns.is_mixed and not columns.is_sorted else 1
    block_r = min(block_for(min(columns.capacity, columns.own * adapters) * joined), 128)
    if drops:
        tiles, waves = Tiles(64, block_r, 64, 4, 4), 4 if block_r <= 32 else 2
    elif block_r * matrix_size <= 128:
        tiles, waves = Tiles(64, block_r, 128, 4, 5), 1
    else:
        tiles, waves = Tiles(128, block_r, 64, 8, 4 if block_r == 128 else 5), 1
    tiles = fit(tiles, tiles.tokens * input_size + block_r * matrix_size, columns.card.shared_memory)
    return TilePlan(tiles, waves * columns.card.processors)


def plan_expand(columns: Columns, size: int, drops: bool) -> Tiles:
    """The tiles' depth is along the rank."""
    tiles = Tiles(64, 128, min(block_for(columns.own), 64), 4, 1 if drops else 2)
    if size > 2 and columns.own > 32 and not drops:
        tiles = Tiles(128, 128, 32, 8, 3)
    return fit(tiles, (tiles.tokens + tiles.width) * size, columns.card.shared_memory)


def has_short_rows(columns: Columns) -> bool:
    return columns.is_routed and columns.row_length < 256


def plan_gradient(
    columns: Columns, width: int, input_size: int, size: int, drops: bool, shrinks: bool
) -> TilePlan:
    """The tiles' depth is along the rank, and the loop along their tokens."""
    block_r = min(block_for(columns.room), 128 if size == 2 else 64)
    if drops or size > 2:
        block_t, block_n, stages, waves = 64, 64, 4, 4
    elif shrinks:  # the wider its tiles, the fewer its parts
        block_t, block_n, stages, waves = (
            (64, 512, 3, 1) if width > 16384 and block_r == 16 else (64, 256, 4, 1)
        )
    elif block_r == 64 or has_short_rows(columns):
        block_t, block_n, stages, waves = 128, 64, 3, 2
    elif block_r == 128 or columns.is_routed:
        block_t, block_n, stages, waves = 64, 128, 4, 1
    else:
        block_t, block_n, stages, waves = 64, 128, 3, 2
    per_token = block_n * max(input_size, size) + block_r * size
    looped = Tiles(0, block_n, block_t, 8 if block_n == 512 else 4, stages)
    looped = fit(looped, per_token, columns.card.shared_memory)
    return TilePlan(looped._replace(tokens=looped.depth, depth=block_r), waves * columns.card.processors)


def gather_tiles(tokens: int, width: int, depth: int, itemsize: int, card: Hardware) -> Tiles:
    block_t = min(block_for(tokens), TILE_TOKENS)
    block_k = min(block_for(depth), 512 if tokens <= 1024 else 128)
    block_n = min(block_for(width), 16 if depth > width else max(32, min(128, 4096 // block_k)))
    if depth > width and tokens > 1024:
        block_n = min(block_for(width), 64)  # x is then worth reading only once
    tiles = Tiles(block_t, block_n, block_k, 4, 4 if depth > block_k else 1)
    return fit(tiles, (block_t + block_n) * itemsize, card.shared_memory)
