"""Reading the start of a sum as its base: a plain matmul, 4-bit weights, or a weight for each run."""

from dataclasses import replace

import torch

from lora_fused_kernels.library import HALF_DTYPES, TRITON, implementation_on
from lora_fused_kernels.lora.four_bits import LEAST_BLOCK

from ..torch_internals import is_readable
from ..view.canonical import Cast, StoredLinear, Value, widens
from ..view.factors import Factor, Network
from .sums import AdaptedSum
from .terms import Bias, ResultAxes, Term, read_term


def join_base(site: AdaptedSum, start: Factor) -> None:
    frame = site.frame
    base = (
        read_term(frame, replace(start, shared=False), 1)
        if start.value.contracts
        else _read_stored_base(frame, start, site.terms[0])
    )
    if isinstance(base, str):
        site.note = base
    elif base is None or base.selector or base.masks or base.gates or base.scale != 1:
        site.note = "the base is not a plain matmul"
    elif not all(is_readable(factor.value.example) for factor in base.inputs()):
        site.note = "the base weight is a tensor subclass"
    elif start.shared:
        site.note = "the base output is also used elsewhere"
    elif base.x_key(frame) != site.terms[0].x_key(frame):
        site.note = "the base has another input"
    elif not _dtypes_agree(base, site):
        site.note = "the base has another dtype"
        if isinstance(frame.root.op, Cast):
            site.terms.clear()  # without the cast, the sum may still take its base along
    else:
        site.base = base


def _dtypes_agree(base: Term, site: AdaptedSum) -> bool:
    """The op rounds its sum to the base's dtype. Under autocast, QLoRA adds bfloat16 terms in float32."""
    root, terms = site.frame.root.dtype, {term.dtype for term in (base, *site.terms)}
    is_widened = base.stored and root == torch.float32 and terms == {torch.bfloat16}
    takes_x = widens(base.x.value.dtype, base.dtype) or base.dtype == site.terms[0].dtype
    return bool(base.dtype == root or is_widened) and takes_x


def _read_stored_base(frame: ResultAxes, start: Factor, adapter: Term) -> Term | str | None:
    """Or why such a base stays apart."""
    labels, net = frame.labels, Network(frame.labels, frame.root.epoch)
    trail = net.trail(replace(start, shared=False))
    out, op = trail[-1], trail[-1].value.op
    if not isinstance(op, StoredLinear) or not net.is_open_to(out):
        return None
    tokens, features = labels.flat(*out.axes[:-1]), labels.flat(out.axes[-1])
    if tokens != labels.flat(frame.tokens) or features != labels.flat(frame.features):
        return None
    depth = labels.new(op.x.shape[-1])
    x = net.strip(out.input(op.x, (*out.axes[:-1], depth)), (out.value.dtype,))
    # A float32 product between two casts, as bitsandbytes makes by default, is a half-precision one.
    dtype = min(reversed([each.value.dtype for each in trail]), key=lambda each: each.itemsize)
    if cause := _why_apart(op, trail, x, dtype, adapter):
        return cause

    def whole(value: Value) -> Factor:
        return out.input(value, tuple(map(labels.new, value.shape)))

    bias = Bias(net.strip(out.input(op.bias, out.axes[-1:])), 1.0, (), 0) if op.bias else None
    matrices = [whole(each) for each in (op.weight, op.run_ends, *op.block_scales) if each]
    wrapping = (op.wrapper, *op.wrapper.users) if op.wrapper else ()
    opened = [*trail, *net.opened, *map(whole, wrapping)]
    return Term(x, depth, matrices, bias=bias, dtype=dtype, opened=opened, last_matmul=out.value, stored=op)


def _why_apart(
    op: StoredLinear, trail: list[Factor], x: Factor, dtype: torch.dtype, adapter: Term
) -> str | None:
    out, kind = trail[-1].value, "a 4-bit base" if op.codes else "a base of experts"
    if implementation_on(out.device, "", dtype) != TRITON:
        return f"{kind} is fused only on a GPU"
    if dtype not in HALF_DTYPES:
        return f"{kind} is fused only in bfloat16 and float16"
    is_narrowed = out.dtype != dtype and x.value.dtype != dtype
    if is_narrowed or not all(widens(dtype, each.value.dtype) for each in trail):
        return "the base has another dtype"
    if trail[-1].shared:
        return "the base output is also used elsewhere"
    if op.run_ends:
        return (
            None
            if adapter.table and op.weight.dtype == dtype
            else "a base of experts is fused only in inference"
        )
    if not isinstance(depth := op.x.shape[-1], int) or depth % LEAST_BLOCK or op.block_size % LEAST_BLOCK:
        return f"the 4-bit base's input width is no multiple of {LEAST_BLOCK}"
    return None
