"""A projection that does not train: choosing its launches, once for each kind of call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...gpu.hardware import Hardware, dot_precision, hardware
from ...gpu.launching import kinds_of, run_planned, within_limits
from ..problem import Projection
from . import by_library, tuning
from .few_tokens import FewTokens
from .many_tokens import ManyTokens
from .wide_adapter import Columns, Matrices


def project(p: Projection) -> list[Tensor]:
    if p.x.shape[0] == 0:
        return p.new_outputs()
    card = hardware(p.x.device)
    adapters = (*p.a, *p.b, *p.tables, *p.gates)
    tensors = (p.x, *p.weights, *p.biases, *p.addends, *adapters, p.slots, p.order, p.strengths)
    counts = len(p.weights), len(p.biases), len(p.a)
    kind = (
        kinds_of(tensors),
        counts,
        (*p.table_sizes, p.table_wide, p.table_narrow),
        p.x.device,
        p.adapter_dtype,
        p.out_dtype,
        dot_precision(card, p.out_dtype),
    )
    return run_planned((project, kind), card, lambda card: _planned(p, card), lambda launches: launches(p))


def _planned(p: Projection, card: Hardware) -> Callable[[Projection], list[Tensor]]:
    columns = Columns(Matrices.in_projection(p, is_a=True), len(p.x), p.slots, None, p.x.device, card)
    way = tuning.choose_way(p, columns)
    if way is tuning.Way.LIBRARY:
        return by_library.project
    if way is tuning.Way.PACKED:
        return ManyTokens(p, columns)
    return FewTokens(p, tuning.plan_projection(p, card), card)


def build(p: Projection, device: torch.device) -> None:
    """Compile and load the kernels that `p`, given in meta tensors, will launch on `device`."""
    with torch.cuda.device(device):
        within_limits(hardware(device), lambda card: _planned(p, card)(p))
