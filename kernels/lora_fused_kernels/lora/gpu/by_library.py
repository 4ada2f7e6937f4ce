"""A projection as three library matmuls for each adapter. They suit a high rank in a small layer."""

import torch
from torch import Tensor

from ..problem import Projection


def suits(p: Projection) -> bool:
    is_plain = p.slots is None and bool(p.weights) and all(gate is None for gate in p.gates)
    return is_plain and {p.x.dtype, p.adapter_dtype, *p.stored_dtypes} == {p.out_dtype}


def project(p: Projection) -> list[Tensor]:
    """Each matmul is given its output, so autocast leaves it alone."""
    x, outs = p.x, p.new_outputs()
    for sibling, (out, weight, bias) in enumerate(zip(outs, p.weights, p.biases, strict=True)):
        products = []
        for entry in p.entries(sibling):
            low = torch.mm(x, p.a[entry].T, out=x.new_empty(len(x), len(p.a[entry])))
            products.append((low, p.b[entry].T, p.scales[entry]))
        # Last, the base hides reading the deltas. In float16 they could overflow alone.
        products.insert(0 if p.out_dtype == torch.float16 else len(products), (x, weight.T, 1.0))
        (left, right, scale), *others = products
        torch.addmm(
            out if bias is None else bias, left, right, beta=int(bias is not None), alpha=scale, out=out
        )
        for left, right, scale in others:
            out.addmm_(left, right, alpha=scale)
    return outs
