"""The grouped form as TPU kernels. Each tile's slot is prefetched, so only adapters in use are read."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ...xla.routing import for_each_token
from .forms import Form
from .tiles import Tiles

_LANES = 128
# With both sides this long, two buffers of each block take 10 MB of the 16 that a kernel may use.
_WIDEST_BLOCK = 1024


def _block(size: int) -> int:
    """A block's last side must be whole lanes, or the whole axis."""
    return next((side for side in range(_WIDEST_BLOCK, 0, -_LANES) if size % side == 0), size)


def _tiles(slots: Array, tokens: int, count: int) -> tuple[Tiles, int]:
    length = max(16, min(128, pl.next_power_of_2(-(-tokens // count))))  # a register has 16 bf16 rows
    return Tiles(for_each_token(slots, tokens), count, length), length


def _dot(left: Array, right: Array, axis: int) -> Array:
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot_general(left, right, (((axis,), (axis,)), ((), ())), precision, jnp.float32)


def _multiply_tile(slots: Any, used: Any, x: Any, matrix: Any, out: Any) -> None:
    tile, step = pl.program_id(1), pl.program_id(2)

    @pl.when(step == 0)
    def _() -> None:
        out[...] = jnp.zeros_like(out)

    @pl.when(tile < used[0])
    def _() -> None:
        out[...] += _dot(x[...], matrix[...], 1)


def _sum_tile(slots: Any, used: Any, grad: Any, x: Any, out: Any) -> None:
    """An adapter's tiles follow each other, so its block of the sum stays on the chip meanwhile."""
    tile = pl.program_id(2)

    @pl.when((tile == 0) | (slots[tile] != slots[jnp.maximum(tile - 1, 0)]))
    def _() -> None:
        out[...] = jnp.zeros_like(out)

    @pl.when(tile < used[0])
    def _() -> None:
        out[...] += _dot(grad[...], x[...], 0)


def _launch(kernel: Any, tiles: Tiles, operands: list[Array], shape: tuple[int, ...], **grid: Any) -> Array:
    launch = functools.partial(
        pl.pallas_call,
        kernel,
        jax.ShapeDtypeStruct(shape, jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=2, **grid),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        name=f"lora_fused{kernel.__name__}",
    )
    # A TPU has no float16.
    operands = [each.astype(jnp.float32) if each.dtype == jnp.float16 else each for each in operands]
    return lax.platform_dependent(
        tiles.slots, tiles.used[None], *operands, tpu=launch(), default=launch(interpret=True)
    )


def _product(x: Array, bank: Array, slots: Array) -> Array:
    (outputs, inputs), (tiles, length) = bank.shape[1:], _tiles(slots, len(x), len(bank))
    block_out, block_in, grouped = _block(outputs), _block(inputs), tiles.group(x)

    def matrix(o: Any, tile: Any, i: Any, slots: Any, used: Any) -> Any:
        return slots[tile], o, jnp.where(tile < used[0], i, inputs // block_in - 1)

    out = _launch(
        _multiply_tile,
        tiles,
        [grouped, bank],
        (len(grouped), outputs),
        grid=(outputs // block_out, len(tiles.slots), inputs // block_in),
        in_specs=[
            pl.BlockSpec((length, block_in), lambda o, tile, i, *_: (tile, i)),
            pl.BlockSpec((None, block_out, block_in), matrix),
        ],
        out_specs=pl.BlockSpec((length, block_out), lambda o, tile, i, *_: (tile, o)),
    )
    return tiles.ungroup(out)


def _gradient(grad: Array, x: Array, slots: Array, count: int) -> Array:
    outputs, inputs, (tiles, length) = grad.shape[1], x.shape[1], _tiles(slots, len(x), count)
    block_out, block_in = _block(outputs), _block(inputs)
    out = _launch(
        _sum_tile,
        tiles,
        [tiles.group(grad), tiles.group(x)],
        (count, outputs, inputs),
        grid=(outputs // block_out, inputs // block_in, len(tiles.slots)),
        in_specs=[
            pl.BlockSpec((length, block_out), lambda o, i, tile, *_: (tile, o)),
            pl.BlockSpec((length, block_in), lambda o, i, tile, *_: (tile, i)),
        ],
        out_specs=pl.BlockSpec((None, block_out, block_in), lambda o, i, tile, slots, _: (slots[tile], o, i)),
    )
    # No tile writes the blocks of an adapter without tokens.
    return jnp.where(tiles.sizes[:, None, None] > 0, out, 0)


PALLAS = Form(_product, _gradient)
