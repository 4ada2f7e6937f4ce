"""`project`: sibling base projections and their adapters as one op. `Projection` gives its meaning."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..library import (
    DECOMPOSED,
    GROUPED,
    JAX,
    SHARDED,
    TRAINING,
    TRITON,
    define_composite,
    define_opaque,
    is_dtensor,
    uses_triton,
    without_autocast,
)
from ..routing import group_rows, worth_grouping
from ..xla.ops import define_in_jax
from . import cpu, cpu_kernel, reference, training
from .gather_matmul import gather_matmul
from .problem import ARGUMENTS, Projection


def implementation(p: Projection, needs_grad: bool, mean_work: int = 0) -> str:
    """Under Inductor without CUDA graphs, `mean_work` has the multiply-adds of the graph's average base."""
    if is_dtensor(p.x):
        from . import sharding

        return SHARDED if sharding.has_rule(p) else DECOMPOSED
    if p.x.device.type == "xla":
        return DECOMPOSED if any(p.dropouts) else JAX  # torch_xla draws the masks
    on_triton = uses_triton(p.x.device, p.x.dtype, *p.stored_dtypes, p.adapter_dtype, p.out_dtype)
    if p.tables:
        return TRITON if on_triton else GROUPED
    # A reentrant checkpoint's first pass needs no gradient, but must drop what its second does.
    if needs_grad or any(p.dropouts):
        return TRAINING if on_triton and training.suits(p.without_b_biases()) else DECOMPOSED
    if on_triton:
        return DECOMPOSED if mean_work and _on_gpu().waits_for_the_host(p, mean_work) else TRITON
    return GROUPED if p.x.device.type == "cpu" and p.slots is not None else DECOMPOSED


@functools.cache
def _on_gpu() -> ModuleType:
    from .gpu import projection

    return projection


def _project_kernel(*args: Any, has_a_compiler: bool = False) -> list[Tensor]:
    p = Projection(*args)
    if not p.x.is_cpu:
        return _on_gpu().project(p)  # its matmuls are given their outputs, so autocast leaves them alone
    with without_autocast(p.x.device):
        return cpu_kernel.project(p) if has_a_compiler and cpu_kernel.suits(p) else cpu.project(p)


project_kernel = define_opaque(
    f"project_kernel({ARGUMENTS}) -> Tensor[]",
    _project_kernel,
    lambda *args: Projection(*args).new_outputs(),
)
project_kernel.directly = functools.partial(_project_kernel, has_a_compiler=True)  # since Inductor calls it


def _new_deltas(x: Tensor, a: Any, b: Any, *args: Any) -> list[Tensor]:
    return [x.new_empty((x.shape[0], own.shape[-2]), dtype=torch.float32) for own in b[:: args[-2]]]


_deltas_in_jax = define_in_jax(
    "xla_deltas",
    "Tensor x, Tensor[] a, Tensor[] b, float[] scales, Tensor?[] gates, Tensor?[] b_biases, Tensor? slots, "
    "int per_sibling, ScalarType dtype",
    "lora.xla.projection:deltas",
    _new_deltas,
)


def _project(*args: Any, mean_work: int = 0) -> list[Tensor]:
    p = Projection(*args)
    operands = (p.x, *p.weights, *p.biases, *p.addends, *p.a, *p.b, *p.gates, *p.b_biases)
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    how = implementation(p, needs_grad, mean_work)
    if how == SHARDED:
        from . import sharding

        return sharding.project(p, lambda local: _project(*local))
    if how == TRAINING:
        with without_autocast(p.x.device):
            return reference.add_b_biases(p, training.project(p.without_b_biases()))
    if how == TRITON:
        return reference.add_b_biases(p, project_kernel(*p.without_b_biases()))
    if how == JAX:
        with without_autocast(p.x.device):
            deltas = _deltas_in_jax(
                p.x, p.a, p.b, p.scales, p.gates, p.b_biases, p.slots, p.per_sibling, p.adapter_dtype
            )
            return reference.add_to_bases(p, deltas)
    if how == GROUPED:
        outs: list[Tensor] = project_kernel(*p)
        return outs

    def apply_bank(x: Tensor, bank: Tensor) -> Tensor:
        dtype = p.adapter_dtype
        out: Tensor = gather_matmul(x, bank, p.slots, p.order, None, 1.0, 0, bank.shape[1], dtype, dtype)
        return out

    with without_autocast(p.x.device):
        return reference.project(p, apply_bank)


project = define_composite(f"project({ARGUMENTS}, *, int mean_work=0) -> Tensor[]", _project)


def _add_adapters(
    total: Tensor, x: Tensor, table: Tensor, slots: Tensor, weights: Tensor | None, dtype: torch.dtype,
    rank: int, wide: torch.dtype, narrow: torch.dtype,
) -> Tensor:  # fmt: skip
    """`total` plus each row's adapters from a table, times their weights. No gradient passes through it.

    `total` and `x` are [rows, tokens, features], and the adapters are multiplied in `dtype`.
    `slots` and `weights` are [rows], or [rows, stack].
    """
    rows, length, width = total.shape
    slots = slots.int().contiguous()
    p = Projection.of(
        x=x.flatten(0, 1),
        biases=[None],
        addends=[total.flatten(0, 1)],
        scales=[1.0],
        slots=slots,
        order=group_rows(slots) if slots.dim() == 1 and worth_grouping(rows, length) else None,
        strengths=None if weights is None else weights.float().contiguous(),
        adapter_dtype=dtype,
        out_dtype=total.dtype,
        tables=[table],
        table_sizes=[rank, width],
        table_wide=wide,
        table_narrow=narrow,
    )
    out: Tensor = project_kernel(*p)[0]
    return out.view(total.shape)


# A prepared layer calls it. The pass then joins it with its base and its siblings.
add_adapters = define_composite(
    "add_adapters(Tensor total, Tensor x, Tensor table, Tensor slots, Tensor? weights, ScalarType dtype, "
    "int rank, ScalarType wide, ScalarType narrow) -> Tensor",
    _add_adapters,
)


def _project_known_groups(*args: Any) -> list[Tensor]:
    p = Projection(*args[:-2])
    with without_autocast(p.x.device):
        return reference.project_known_groups(p, *args[-2:])


# On a CPU, compiled code calls many small matmuls sooner than a loop in Python does.
project_known_groups = define_composite(
    f"project.known_groups({ARGUMENTS}, Tensor positions, int[] group_rows) -> Tensor[]",
    _project_known_groups,
)
