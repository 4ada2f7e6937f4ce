"""The ways to run a projection, and its check against float64."""

import pytest
import torch

from lora_fused_kernels.lora import projection as op
from lora_problems import by_address, expected, projection, with_slots
from support import DEVICE, rms_error


def in_place(p):
    """The launches for few tokens, however many there are."""
    launches = pytest.importorskip("lora_fused_kernels.lora.gpu.projection")
    card = launches.hardware(p.x.device)
    return launches.FewTokens(p, launches.tuning.plan_projection(p, card), card)(p)


def on_triton(p):
    return pytest.importorskip("lora_fused_kernels.lora.gpu.projection").project(p)


def packed(p):
    """The launches for many tokens, however few there are."""
    launches = pytest.importorskip("lora_fused_kernels.lora.gpu.projection")
    if not len(p.x):
        return p.new_outputs()
    p, card = p._replace(x=p.x.contiguous()), launches.hardware(p.x.device)
    columns = launches.Columns(
        launches.Matrices.in_projection(p, True), len(p.x), p.slots, None, p.x.device, card
    )
    return launches.ManyTokens(p, columns)(p)


def through_the_op(p):
    return op.project(*p)


def decomposed(p):
    return [out.detach() for out in op.project(*p._replace(x=p.x.clone().requires_grad_()))]


everywhere = pytest.mark.parametrize("run", [on_triton, packed, through_the_op, decomposed])


def check(run, slots=None, stored=None, stack=0, **settings):
    """`stored` puts the adapters into tables, and each row then uses up to `stack` of them."""
    p = projection(**settings)
    if slots is not None:
        p = with_slots(p, *slots)
    if run in (on_triton, in_place, packed):
        p = p._replace(b_biases=[None] * len(p.a))  # the op adds these itself
        if DEVICE == "cpu" and torch.bfloat16 in (p.out_dtype, p.adapter_dtype):
            pytest.skip("the interpreter's bfloat16 is wrong")
    if stack:
        choices = torch.rand(len(p.slots), p.slot_count + 1, device=DEVICE).argsort()[:, :stack].int() - 1
        strengths = torch.randint(4, choices.shape, device=DEVICE) * 0.3
        p = p._replace(slots=choices, order=None, strengths=strengths, gates=[None] * len(p.gates))
    p, given, _tables = by_address(p, *stored) if stored else (p, p, None)
    outs = run(given)
    for got, eager, want in zip(outs, expected(p), expected(p, torch.float64), strict=True):
        assert (got.shape, got.dtype, got.is_contiguous()) == (want.shape, p.out_dtype, True)
        if got.numel():
            floor = torch.finfo(p.out_dtype).eps * (8 if p.out_dtype == torch.float32 else 0.5)
            assert rms_error(got, want) <= max(2 * rms_error(eager, want), floor)
