"""Whether the kernels run where a region does."""

import torch

from lora_fused_kernels.library import uses_triton

from .. import reasons
from ..reasons import Reason
from .region import Region


def why_no_kernel(region: Region, *dtypes: torch.dtype) -> Reason | None:
    """`dtypes` are those for which a GPU has no fallback."""
    root = region.roots[0]
    device = root.device
    if device.type == "xla":
        values = (*region.values(), *(factor.value for factor in region.inputs))
        if any(value.dtype == torch.float64 and value.shape for value in values):
            return reasons.FLOAT64_ON_XLA
        return None
    if device.type == "cpu" or uses_triton(device, *dtypes):
        return None
    return reasons.no_kernel(device, root.dtype if dtypes else None)
