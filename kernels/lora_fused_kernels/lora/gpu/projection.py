"""A projection that does not train: choosing its launches, once for each kind of call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...gpu.hardware import Hardware, dot_precision, hardware
from ...gpu.launching import kinds_of, run_planned, within_limits
from ...library import without_autocast
from ..four_bits import FourBits
from ..grouped import by_grouped_mm
from ..problem import Projection
from . import by_library, tuning
from .few_tokens import FewTokens
from .four_bits import unpacked
from .many_tokens import ManyTokens
from .wide_adapter import Columns, Matrices


def project(p: Projection) -> list[Tensor]:
    if p.x.shape[0] == 0:
        return p.new_outputs()
    card = hardware(p.x.device)
    adapters = (*p.a, *p.b, *p.tables, *p.gates)
    tensors = (p.x, *p.weights, *p.biases, *p.addends, *adapters, p.slots, p.order, p.strengths)
    counts = len(p.weights), len(p.biases), len(p.a), len(p.block_scales)
    kind = (
        kinds_of((*tensors, p.run_ends, *p.block_scales)),
        counts,
        (*p.table_sizes, p.table_wide, p.table_narrow, p.codes, p.block_size),
        p.x.device,
        p.adapter_dtype,
        p.out_dtype,
        dot_precision(card, p.out_dtype),
    )
    return run_planned((project, kind), card, lambda card: _planned(p, card), lambda launches: launches(p))


def _with_a_plain_base(p: Projection, card: Hardware) -> Projection:
    if p.run_ends is not None:
        with without_autocast(p.x.device):
            return p.added_to([by_grouped_mm(p.x, bank, p.run_ends) for bank in p.weights])
    weights = unpacked(p.weights, p.four_bits, p.x, card)
    return p._replace(weights=weights, **FourBits()._asdict())


def _columns_of(p: Projection, card: Hardware) -> Columns:
    return Columns(Matrices.in_projection(p, is_a=True), len(p.x), p.slots, None, p.x.device, card)


def waits_for_the_host(p: Projection, mean_work: int) -> bool:
    is_plain = p.weights and not p.codes and p.slots is None and p.per_sibling == 1
    if not is_plain or any(type(size) is not int for each in (p.x, *p.a, *p.b) for size in each.shape):
        return False
    return tuning.waits_for_the_host(p, _columns_of(p, hardware(p.x.device)), mean_work)


def _planned(p: Projection, card: Hardware) -> Callable[[Projection], list[Tensor]]:
    if p.codes or p.run_ends is not None:
        if tuning.reads_base_as_stored(p, card):
            return FewTokens(p, tuning.plan_projection(p, card), card)
        launches = _planned(_with_a_plain_base(p, card), card)
        return lambda p: launches(_with_a_plain_base(p, card))
    way = tuning.choose_way(p, columns := _columns_of(p, card))
    if way is tuning.Way.LIBRARY:
        return by_library.project
    if way is tuning.Way.PACKED:
        return ManyTokens(p, columns)
    return FewTokens(p, tuning.plan_projection(p, card), card)


def build(p: Projection, device: torch.device) -> None:
    """Compile and load the kernels that `p`, given in meta tensors, will launch on `device`."""
    with torch.cuda.device(device):
        within_limits(hardware(device), lambda card: _planned(p, card)(p))
