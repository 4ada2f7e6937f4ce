"""What a launch needs to know about the card."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..library import has_grouped_mm

TRITON_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
# Gluon is experimental, and changes from one release of Triton to the next.
GLUON_RELEASES = ("3.6.", "3.7.")


class Hardware(NamedTuple):
    processors: int
    shared_memory: int
    tf32: bool
    dependent_launch: bool
    selects_pointers: bool = True  # AMD's compiler fails on a choice between two tensors' pointers
    has_gluon_gemm: bool = False
    runs_ptx: bool = False
    has_grouped_mm: bool = False


class Tiles(NamedTuple):
    tokens: int
    width: int
    depth: int
    warps: int
    stages: int


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":  # Triton's interpreter
        return Hardware(8, 64 * 1024, tf32=False, dependent_launch=False)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Hardware(card.multi_processor_count, 64 * 1024, False, False, selects_pointers=False)
    shared = card.shared_memory_per_block_optin
    has_gemm = card.major == 9 and triton.__version__.startswith(GLUON_RELEASES)
    return Hardware(
        card.multi_processor_count, shared, card.major >= 8, card.major >= 9,
        has_gluon_gemm=has_gemm, runs_ptx=True, has_grouped_mm=has_grouped_mm(device),
    )  # fmt: skip


def fit(tiles: Tiles, bytes_per_depth: int, budget: int) -> Tiles:
    """Shorten the pipeline until its buffers fit in shared memory."""
    while tiles.depth * tiles.stages * bytes_per_depth > budget:
        if tiles.stages > 3 or (tiles.depth == 16 and tiles.stages > 1):
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.depth > 16:
            tiles = tiles._replace(depth=tiles.depth // 2)
        else:
            break
    return tiles


def suits_tma(tensor: torch.Tensor) -> bool:
    is_aligned = tensor.data_ptr() % 16 == tensor.stride(0) * tensor.itemsize % 16 == 0
    return is_aligned and tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1] and len(tensor) > 1


def dot_precision(card: Hardware, out_dtype: torch.dtype) -> str:
    """How float32 operands are multiplied: finely enough that the output's own rounding dominates."""
    if not card.tf32:
        return "ieee"
    if out_dtype == torch.float16:
        return "tf32x3"
    if out_dtype == torch.bfloat16 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "ieee"


@functools.cache
def table(values: tuple[int, ...]) -> tuple[Any, ...]:
    """Compile-time integers for `pick`. Equal ones shrink to one, which is less to compile."""
    return tuple(map(tl.constexpr, values[:1] if len(set(values)) == 1 else values))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def block_for(size: int) -> int:
    """The smallest tile side that holds `size` and that `tl.dot` takes."""
    return max(16, power_of_two(size))
