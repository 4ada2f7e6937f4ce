"""A table's adapters as one C++ call. Starting many small matmuls takes longer than their work."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from . import table
from .cpu import start_of
from .problem import Projection

_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16", torch.float16: "at::Half"}
_MOST_WORK = 2**21  # multiply-adds for each adapter in use; past this, the library's matmuls are faster
_WORK_FOR_A_THREAD = 2**19
_DEFINITIONS = "// The types and the table's fields are defined here."


def suits(p: Projection) -> bool:
    if not p.tables or p.slots is None:
        return False
    dtypes = {p.x.dtype, p.out_dtype, *p.stored_dtypes, *(each.dtype for each in p.addends)}
    is_plain = all(each is None for each in (*p.gates, *p.b_biases))
    work = _work(p, max(p.widths)) if is_plain and dtypes <= _TYPES.keys() else 0
    return 0 < work <= _MOST_WORK or 0 < work <= _MOST_WORK * len(p.slots.unique())


def _work(p: Projection, width: int) -> int:
    return p.x.shape[0] * p.stack * p.table_sizes[0] * (p.x.shape[1] + width)


@functools.cache
def _built(x: torch.dtype, wide: torch.dtype, narrow: torch.dtype) -> Callable[..., None]:
    """By Inductor, which has a compiler and a cache for its own CPU kernels."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    types = {"Input": x, "Wide": wide, "Narrow": narrow}
    names = ("A", "B", "RANK", "FORM", "SCALE", "FIELDS", "NARROW")
    definitions = [f"using {name} = {_TYPES[dtype]};" for name, dtype in types.items()]
    definitions += [f"constexpr int64_t {name} = {getattr(table, name)};" for name in names]
    source = Path(__file__).with_suffix(".cpp").read_text().replace(_DEFINITIONS, "\n".join(definitions))
    arguments = [
        "float*",
        "const Input*",
        "const int64_t*",
        "const int32_t*",
        "const float*",
        *["int64_t"] * 9,
    ]
    built: Callable[..., None] = CppPythonBindingsCodeCache.load_pybinding(arguments, source)
    return built


def project(p: Projection) -> list[Tensor]:
    assert p.slots is not None
    x, slots, kernel = p.x.contiguous(), p.slots.int().contiguous(), _built(p.x.dtype, *p.stored_dtypes)
    (tokens, depth), outs = x.shape, []
    sizes = tokens, tokens // len(slots), p.stack, p.slot_count, p.table_sizes[0], depth
    for sibling, width in enumerate(p.widths):
        out = start_of(p, sibling, torch.float32).contiguous()
        threads = min(torch.get_num_threads(), 1 + _work(p, width) // _WORK_FOR_A_THREAD)
        strengths = p.strengths
        if (scale := p.scales[sibling]) != 1:
            strengths = (
                x.new_full(slots.shape, scale, dtype=torch.float32)
                if strengths is None
                else strengths * scale
            )
        factors = (x, 0) if strengths is None else (strengths.contiguous(), 1)
        kernel(out, x, p.tables[sibling], slots, *factors, *sizes, width, threads)
        outs.append(out.to(p.out_dtype))
    return outs
