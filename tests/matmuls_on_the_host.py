"""A pytest plugin for `make sanitize`, which keeps torch's own matmuls off the GPU.

Under a filter for our kernels, racecheck crashes in cuBLAS's. With no filter it is many times slower.
"""

import functools

import torch
from torch.utils._pytree import tree_map_only

_LIBRARY = torch.library.Library("aten", "IMPL")


def _widened(tensor):
    return tensor.cpu().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.cpu()


def _on_the_host(product, *operands, out=None, **factors):
    result = product(*tree_map_only(torch.Tensor, _widened, operands), **factors)
    return result.to(operands[0]) if out is None else out.resize_(result.shape).copy_(result)


def _in_place(product, total, *operands, **factors):
    return _on_the_host(product, total, *operands, out=total, **factors)


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    for _overload in (_name, f"{_name}.out"):
        _LIBRARY.impl(_overload, functools.partial(_on_the_host, getattr(torch, _name)), "CUDA")
_LIBRARY.impl("_grouped_mm", functools.partial(_on_the_host, torch._grouped_mm), "CUDA")
_LIBRARY.impl("addmm_", functools.partial(_in_place, torch.addmm), "CUDA")
