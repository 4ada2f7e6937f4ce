"""The sizes of the wide adapter: all the adapters that a call uses, side by side along the rank."""

from torch import Tensor

GRANULE = 16  # each adapter takes a multiple of so many columns
STEP = 64  # columns that a GEMM takes at a time
TILE = 128  # tokens that share a range of columns
# Where a tile's tokens use unlike adapters, it multiplies by all between them. Past this, tokens are sorted.
MOST_MIXED = 1024
FIELDS = 4  # in a row of `places` or of `ranges` (`gpu/packing_kernels.py`)


def padded(rank: int) -> int:
    return (rank + GRANULE - 1) // GRANULE * GRANULE


def tiles_of_runs(tokens: int, runs: int, tile: int = TILE) -> int:
    """The most that these tokens can take, if each run of them starts a tile."""
    return runs + (tokens - runs) // tile


def new_layout(slots: Tensor, slot_count: int, tiles: int) -> tuple[Tensor, Tensor]:
    """Empty `places` and `ranges`."""
    return slots.new_empty((slot_count + 1, FIELDS)), slots.new_empty((tiles, FIELDS))
