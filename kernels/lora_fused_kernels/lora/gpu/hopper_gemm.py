"""A GEMM for Hopper whose last steps are the wide adapter's expand. All our Gluon code is in this file.

Forward, each sibling has an output: `x @ w.T + low @ b.T + bias`. Backward, they share one: the sum of `grad
@ w + low @ a`. A program stays on its processor. One warp has TMA fill a ring of stages, and two warpgroups
multiply half of a tile's tokens each. TMA reads zeros past a tensor's edge, and writes nothing there.
"""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...gpu.hardware import TRITON_DTYPES, block_for
from ...gpu.tiles import pick, sibling_of, take_turn
from ..columns import STEP, TILE
from .operands import filled
from .packing_kernels import FIELDS, HIGH, LOW
from .tuning import GEMM_WIDTH, gemm_tiles
from .wide_adapter import Columns

# A tile is two halves wide, or one where that fills the last wave better. It is stored a slice at a time.
_TILE, _HALF, _DEPTH, _SLICE = map(gl.constexpr, (TILE, GEMM_WIDTH // 2, STEP, 64))
_STAGES, _BAND = gl.constexpr(4), gl.constexpr(16)


@gluon.jit
def _corner(item: gl.tensor, counts: tl.tuple, widths: tl.tuple, HALVES: gl.constexpr) -> tl.tuple:
    """A tile's sibling, first token and first column. A band of rows is done at a time, to stay in L2."""
    tokens, across, whole = counts
    tile = item if HALVES == 2 else whole + item // 2
    top, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(gl.cdiv(tokens, _TILE) - top, _BAND)
    sibling, column = sibling_of(within // height, widths, len(widths), 2 * _HALF)
    return sibling, (top + within % height) * _TILE, (column * 2 + item % (3 - HALVES)) * _HALF


@gluon.jit
def _items(counts: tl.tuple, HALVES: gl.constexpr) -> gl.tensor:
    tokens, across, whole = counts
    return whole if HALVES == 2 else 2 * (gl.cdiv(tokens, _TILE) * across - whole)


@gluon.jit
def _columns(ranges_ptr: gl.tensor, token: gl.tensor, window: gl.tensor) -> tl.tuple:
    """The first of the wide adapter's columns that a tile needs, and their number."""
    if ranges_ptr is None:
        first, count = gl.to_tensor(0), window
    else:
        first = gl.load(ranges_ptr + token // _TILE * FIELDS + LOW)
        count = gl.load(ranges_ptr + token // _TILE * FIELDS + HIGH) - first
    return first, count


@gluon.jit
def _fill(
    ring: tl.tuple, step: gl.tensor, left: tma.tensor_descriptor, right: tma.tensor_descriptor,
    token: gl.tensor, column: gl.tensor, left_start: gl.tensor, right_start: gl.tensor, depth: gl.tensor,
    HALVES: gl.constexpr, BACKWARD: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    lefts, rights, emptied, loaded = ring
    for k in range(0, depth, left.block_shape[1]):
        stage = step % _STAGES
        mbarrier.wait(emptied.index(stage), (step // _STAGES & 1) ^ 1)
        barrier = loaded.index(stage)
        mbarrier.expect(barrier, left.block_type.nbytes + HALVES * right.block_type.nbytes)
        target = lefts.index(stage)._reinterpret(left.dtype, left.block_shape, left.layout)
        tma.async_copy_global_to_shared(left, [token, left_start + k], barrier, target)
        halves = rights.index(stage)._reinterpret(
            right.dtype, [2, right.block_shape[0], right.block_shape[1]], right.layout
        )
        for half in gl.static_range(HALVES):
            n = column + half * _HALF
            if BACKWARD:
                tma.async_copy_global_to_shared(right, [right_start + k, n], barrier, halves.index(half))
            else:
                tma.async_copy_global_to_shared(right, [n, right_start + k], barrier, halves.index(half))
        step += 1
    return step


@gluon.jit
def _load(
    ring: tl.tuple, inputs: tl.tuple, weights: tl.tuple, lows: tma.tensor_descriptor,
    packed: tma.tensor_descriptor, ranges_ptr: gl.tensor, counts: tl.tuple, widths: tl.tuple,
    offsets: tl.tuple, BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    step, window = 0, lows.shape[1]
    for halves in gl.static_range(2, 0, -1):
        for item in range(gl.program_id(0), _items(counts, halves), gl.num_programs(0)):
            sibling, token, column = _corner(item, counts, widths, halves)
            first, count = _columns(ranges_ptr, token, window)
            for i in gl.static_range(len(weights)):
                x = inputs[i if BACKWARD else 0]
                depth = x.shape[1] if BACKWARD else gl.where(sibling == i, x.shape[1], 0)
                step = _fill(ring, step, x, weights[i], token, column, 0, 0, depth, halves, BACKWARD)
            for i in gl.static_range(len(inputs)):
                row, wide = (sibling + i) * counts[0] + token, pick(offsets, sibling + i) + column
                step = _fill(
                    ring, step, lows, packed, row, wide, first % window, first, count, halves, BACKWARD
                )


@gluon.jit
def _accumulate(
    total: gl.tensor, ring: tl.tuple, step: gl.tensor, steps: gl.tensor, left: tma.tensor_descriptor,
    right: tma.tensor_descriptor, PART: gl.constexpr, BACKWARD: gl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`left` and `right` only describe what the next `steps` stages hold."""
    lefts, rights, emptied, loaded = ring
    width: gl.constexpr = total.shape[1]
    depth: gl.constexpr = left.block_shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, width, 256 // left.dtype.primitive_bitwidth]
    )
    running = hopper.warpgroup_mma_init(gl.convert_layout(total, layout, assert_trivial=True))
    for k in range(steps):
        stage = step % _STAGES
        mbarrier.wait(loaded.index(stage), step // _STAGES & 1)
        a = lefts.index(stage)._reinterpret(left.dtype, [2, _TILE // 2, depth], left.layout).index(PART)
        if BACKWARD:
            b = rights.index(stage)._reinterpret(right.dtype, [depth, width], right.layout)
        else:
            b = rights.index(stage)._reinterpret(right.dtype, [width, depth], right.layout).permute((1, 0))
        running = hopper.warpgroup_mma(a, b, running, is_async=True)
        running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (running,)))
        mbarrier.arrive(emptied.index((step + _STAGES - 1) % _STAGES), pred=k > 0)
        step += 1
    result = hopper.warpgroup_mma_wait(0, (running,))
    mbarrier.arrive(emptied.index((step + _STAGES - 1) % _STAGES), pred=steps > 0)
    return gl.convert_layout(result, total.type.layout, assert_trivial=True), step


@gluon.jit
def _slices(tile: gl.tensor) -> tl.tuple:
    if tile.shape[1] == _SLICE:
        slices = (tile,)
    else:
        left, right = gl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))
        slices = _slices(left) + _slices(right)
    return slices


@gluon.jit
def _multiply_tiles(
    step: gl.tensor, ring: tl.tuple, staging: gl.shared_memory_descriptor, inputs: tl.tuple,
    weight: tma.tensor_descriptor, lows: tma.tensor_descriptor, packed: tma.tensor_descriptor, outs: tl.tuple,
    ranges_ptr: gl.tensor, bias_ptrs: tl.tuple, counts: tl.tuple, widths: tl.tuple, HAS_BIAS: gl.constexpr,
    PART: gl.constexpr, HALVES: gl.constexpr, BACKWARD: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALVES * _HALF, 16])
    base_steps = 0
    for i in gl.static_range(len(inputs)):
        base_steps += gl.cdiv(inputs[i].shape[1], _DEPTH)
    for item in range(gl.program_id(0), _items(counts, HALVES), gl.num_programs(0)):
        sibling, token, column = _corner(item, counts, widths, HALVES)
        _, count = _columns(ranges_ptr, token, lows.shape[1])
        if HAS_BIAS:
            n = column + gl.arange(0, HALVES * _HALF, gl.SliceLayout(0, layout))
            has_bias = (n < pick(widths, sibling)) & ((HAS_BIAS >> sibling & 1) != 0)
            bias = gl.load(pick(bias_ptrs, sibling) + n, has_bias, 0.0)
        total = gl.zeros((_TILE // 2, HALVES * _HALF), gl.float32, layout)
        total, step = _accumulate(total, ring, step, base_steps, inputs[0], weight, PART, BACKWARD)
        steps = gl.cdiv(count, lows.block_shape[1]) * len(inputs)
        total, step = _accumulate(total, ring, step, steps, lows, packed, PART, BACKWARD)
        if HAS_BIAS:
            total += bias.to(gl.float32)[None, :]
        slices = _slices(total.to(weight.dtype))
        for i in gl.static_range(len(slices)):
            buffer = staging.index(PART * 2 + i % 2)
            tma.store_wait(1)
            buffer.store(slices[i])
            hopper.fence_async_shared()
            for j in gl.static_range(len(outs)):
                if sibling == j:
                    corner = [token + PART * (_TILE // 2), column + i * _SLICE]
                    tma.async_copy_shared_to_global(outs[j], corner, buffer)
    return step


@gluon.jit
def _multiply(
    ring: tl.tuple, staging: gl.shared_memory_descriptor, inputs: tl.tuple, weight: tma.tensor_descriptor,
    lows: tma.tensor_descriptor, packed: tma.tensor_descriptor, outs: tl.tuple, ranges_ptr: gl.tensor,
    bias_ptrs: tl.tuple, counts: tl.tuple, widths: tl.tuple, HAS_BIAS: gl.constexpr, PART: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> None:  # fmt: skip
    step = 0
    for halves in gl.static_range(2, 0, -1):
        step = _multiply_tiles(
            step, ring, staging, inputs, weight, lows, packed, outs, ranges_ptr, bias_ptrs, counts, widths,
            HAS_BIAS, PART, halves, BACKWARD,
        )  # fmt: skip
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens", "across", "whole"])
def lora_fused_hopper_gemm(
    shared: tma.tensor_descriptor, own_0: tma.tensor_descriptor, own_1: tma.tensor_descriptor,
    own_2: tma.tensor_descriptor, weight_0: tma.tensor_descriptor, weight_1: tma.tensor_descriptor,
    weight_2: tma.tensor_descriptor, lows: tma.tensor_descriptor, packed: tma.tensor_descriptor,
    ranges_ptr: gl.tensor, bias_ptrs: tl.tuple, widths: tl.tuple, offsets: tl.tuple, tokens: gl.tensor,
    across: gl.tensor, whole: gl.tensor, HAS_BIAS: gl.constexpr, BACKWARD: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """`shared` is x or its gradient, and `own` each sibling's output or its gradient.

    They are arguments of their own because Triton launches no descriptor that is inside a tuple.
    """
    own: tl.tuple = (own_0,)
    weights: tl.tuple = (weight_0,)
    if own_1 is not None:
        own += (own_1,)
        weights += (weight_1,)
    if own_2 is not None:
        own += (own_2,)
        weights += (weight_2,)
    inputs, outs = own if BACKWARD else (shared,), (shared,) if BACKWARD else own
    layout: gl.constexpr = inputs[0].layout
    lefts = gl.allocate_shared_memory(shared.dtype, [_STAGES, _TILE, _DEPTH], layout)
    rights = gl.allocate_shared_memory(shared.dtype, [_STAGES, 2 * _HALF, _DEPTH], layout)
    staging = gl.allocate_shared_memory(shared.dtype, [4, _TILE // 2, _SLICE], outs[0].layout)
    emptied = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    loaded = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(_STAGES):
        mbarrier.init(emptied.index(stage), count=2)
        mbarrier.init(loaded.index(stage), count=1)
    take_turn(OVERLAP)
    ring, counts = (lefts, rights, emptied, loaded), (tokens, across, whole)
    gl.warp_specialize(
        [
            (_multiply, (
                ring, staging, inputs, weight_0, lows, packed, outs, ranges_ptr, bias_ptrs, counts, widths,
                HAS_BIAS, gl.constexpr(0), BACKWARD,
            )),
            (_multiply, (
                ring, staging, inputs, weight_0, lows, packed, outs, ranges_ptr, bias_ptrs, counts, widths,
                HAS_BIAS, gl.constexpr(1), BACKWARD,
            )),
            (_load, (ring, inputs, weights, lows, packed, ranges_ptr, counts, widths, offsets, BACKWARD)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


def _fields(tensor: Tensor, rows: int, length: int) -> dict[str, Any]:
    """Of a descriptor for tensors like this one, checked by Triton."""
    layout = gl.NVMMASharedLayout.get_default_for([rows, length], TRITON_DTYPES[tensor.dtype])
    return vars(TensorDescriptor.from_tensor(tensor, [rows, length], layout)) | {"base": None}


def _described(tensor: Tensor | None, fields: dict[str, Any]) -> TensorDescriptor | None:
    """Triton's checks of nine descriptors take as long as a small GEMM."""
    if tensor is None:
        return None
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=tensor)
    return descriptor


class Gemm:
    """The launch for outputs of these widths. The adapters' matrices are packed at `offsets`."""

    def __init__(
        self, widths: tuple[int, ...], offsets: tuple[int, ...], biases: Sequence[Tensor | None],
        is_backward: bool, columns: Columns,
    ) -> None:  # fmt: skip
        across, whole, halves = gemm_tiles(widths, columns)
        self._numbers, self._is_backward = (widths, offsets, columns.tokens, across, whole), is_backward
        self._fields: list[dict[str, Any]] = []
        self._launcher = columns.launcher(
            lora_fused_hopper_gemm, min(whole + halves, columns.card.processors), num_warps=4,
            HAS_BIAS=sum((bias is not None) << i for i, bias in enumerate(biases)), BACKWARD=is_backward,
        )  # fmt: skip

    def _boxes(self, lows: Tensor) -> list[tuple[int, int]]:
        """What TMA copies at a time, for each of the kernel's descriptors."""
        # A narrow adapter takes a shorter step. One in TF32 has half the columns in a step's bytes.
        short, half = min(block_for(lows.shape[2]), 2 * STEP // lows.itemsize), _HALF.value
        read, written = (TILE, STEP), (TILE // 2, _SLICE.value)
        if self._is_backward:
            return [written, *[read] * 3, *[(STEP, half)] * 3, (TILE, short), (short, half)]
        return [read, *[written] * 3, *[(half, STEP)] * 3, (TILE, short), (half, short)]

    def __call__(
        self, inputs: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None],
        lows: Tensor, packed: Tensor, ranges: Tensor | None, outs: Sequence[Tensor],
    ) -> None:  # fmt: skip
        shared, own = (outs[0], inputs) if self._is_backward else (inputs[0], outs)
        absent = [None] * (3 - len(weights))
        tensors = (shared, *own, *absent, *weights, *absent, lows.flatten(0, 1), packed)
        if not self._fields:
            pairs = zip(tensors, self._boxes(lows), strict=True)
            self._fields = [{} if each is None else _fields(each, *box) for each, box in pairs]
        self._launcher(
            *map(_described, tensors, self._fields), ranges, filled(biases, dense=True), *self._numbers
        )
