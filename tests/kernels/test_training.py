"""The fused backward against float64. Without a GPU, the Triton kernels run in the interpreter."""

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from lora_fused_kernels.lora import training
from lora_problems import expected, projection, with_slots
from support import DEVICE, assert_close, needs_gpu, randn, rms_error

pytest.importorskip("triton")
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def outcome(run, p, frozen=()):
    """The outputs, and the gradients of all that is not frozen."""
    groups = {name: getattr(p, name) for name in ("weights", "biases", "addends", "a", "b", "gates")} | {
        "x": [p.x]
    }
    leaves = [
        t.requires_grad_()
        for name, own in groups.items()
        for t in own
        if t is not None and name not in frozen
    ]
    outs = run(p)
    grads = [
        torch.linspace(-9, 9, out.numel(), device=DEVICE).sin().view_as(out).to(p.out_dtype) for out in outs
    ]
    return [
        *outs,
        *torch.autograd.grad(outs, leaves, [g.to(out.dtype) for g, out in zip(grads, outs, strict=True)]),
    ]


def check(frozen=(), slots=(), **settings):
    p = projection(**{"tokens": 140, "row_length": 35, "widths": (40, 72), **settings})
    p = (with_slots(p, *slots) if slots else p)._replace(b_biases=[None] * len(p.a))
    if DEVICE == "cpu" and BF16 in (p.out_dtype, p.adapter_dtype):
        pytest.skip("the interpreter's bfloat16 is wrong")
    assert training.suits(p)
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, p)
    runs = (training.project, p), (expected, p), (lambda p: expected(p, torch.float64), wide)
    for got, eager, want in zip(*(outcome(*run, frozen) for run in runs), strict=True):
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
        floor = torch.finfo(p.out_dtype).eps * (8 if p.out_dtype == F32 else 0.5)
        assert not got.numel() or rms_error(got, want) <= max(2 * rms_error(eager, want), floor)


@pytest.mark.parametrize(
    ("dtype", "adapter_dtype"), [(F32, F32), (F16, F16), (F16, F32), (BF16, BF16), (BF16, F32)], ids=str
)
@pytest.mark.parametrize(("form", "ranks"), [("bank", (3, 3, 3)), ("dense", (17,))], ids=str)
def test_forms_and_dtypes(form, ranks, dtype, adapter_dtype):
    check(form=form, ranks=ranks, dtype=dtype, adapter_dtype=adapter_dtype, extras=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokens": 0, "form": "dense", "ranks": (2,)},
        {"tokens": 1, "row_length": 1, "form": "dense", "ranks": (1,), "start": None},
        {"tokens": 600, "row_length": 300, "widths": (24,), "depth": 200, "strided": True},
        {"form": "separate", "ranks": (64,), "start": "addend"},
        {"frozen": ("weights", "a"), "gate_shape": (3, 1), "extras": True},
        {"frozen": ("weights", "x", "b"), "widths": (8, 9, 10)},
        {"frozen": ("x", "a", "gates"), "gate_shape": (3, 1), "extras": True, "widths": (300, 9, 130)},
        {"frozen": ("x", "a", "b"), "extras": True},
        {"form": "dense", "ranks": (130, 3), "tokens": 35, "extras": True, "widths": (24, 9)},
        {"form": "separate", "ranks": (20, 3, 1), "widths": (24,)},
        {"ranks": (300,) * 2, "tokens": 70, "widths": (24,), "depth": 20},
        {"row_length": 1, "widths": (24,)},
        pytest.param(
            {"row_length": 1, "ranks": (2,) * 70, "tokens": 80, "widths": (24,), "depth": 20},
            marks=pytest.mark.slow,
        ),
        {"tokens": 384, "row_length": 128, "widths": (24,), "frozen": ("gates",), "extras": True},
    ],
    ids=[
        "no tokens",
        "one token",
        "long rows",
        "one of several",
        "frozen A",
        "frozen x and B",
        "only B",
        "only gates",
        "stacked",
        "separate",
        "rank 300",
        "by token",
        "by token among many",
        "whole tiles",
    ],
)
def test_sizes_and_frozen_parts(settings):
    check(**settings)


@pytest.fixture(params=["mixed", "sorted"])
def either_order(request, monkeypatch):
    if request.param == "sorted":
        monkeypatch.setattr(training, "MOST_MIXED", 0)


@pytest.mark.parametrize("row_length", [1, 3])
def test_sorted_runs_of_very_unlike_lengths(row_length, monkeypatch):
    """One fills two tiles and a part, one exactly one, one is empty, and some rows have no adapter."""
    monkeypatch.setattr(training, "MOST_MIXED", 0)
    slots = torch.tensor(
        [0] * (300 // row_length) + [2] * (128 // row_length) + [3] + [-1] * (140 // row_length)
    )
    slots = slots[torch.randperm(len(slots))].tolist()
    check(slots=slots, tokens=len(slots) * row_length, row_length=row_length, ranks=(20,) * 5, widths=(24,))


@pytest.mark.parametrize("row_length", [1, 15, 128])
@pytest.mark.usefixtures("either_order")
def test_a_nan_stays_with_its_adapter(row_length):
    p = with_slots(projection(tokens=4 * row_length, row_length=row_length, widths=(24,)), 0, 1, -1, 2)
    p.a[0][1], p.b[0][1] = torch.nan, torch.nan
    out, a_grad, b_grad, x_grad = outcome(training.project, p, frozen=("weights",))
    assert [each.view(4, -1).isnan().any(1).tolist() for each in (out, x_grad)] == [
        [False, True, False, False]
    ] * 2
    assert [each.flatten(1).isnan().any(1).tolist() for each in (a_grad, b_grad)] == [
        [False, True, False]
    ] * 2


def test_empty_routings_and_adapters_are_left_to_pytorch():
    p = projection()
    assert not training.suits(projection(tokens=0))
    assert not training.suits(p._replace(a=[a[:, :0] for a in p.a]))


@pytest.mark.usefixtures("either_order")
def test_a_row_without_an_adapter_keeps_its_addend():
    p = with_slots(projection(tokens=30, row_length=15, widths=(24,), start="addend"), 0, -1)
    p.x[15:] = torch.inf
    assert torch.equal(training.project(p)[0][15:], p.addends[0][15:])


def masks_shown(rates, x):
    """With identities as A and B, each sibling's output is its dropped input."""
    eye = torch.eye(x.shape[1], device=DEVICE)
    p = projection(form="dense", ranks=(1,), widths=(1,) * len(rates), start=None, scale=1.0)
    a = [eye.clone().requires_grad_() for _ in rates]
    return training.project(
        p._replace(x=x, a=a, b=[eye] * len(rates), scales=[1.0] * len(rates), dropouts=rates)
    ), a


def test_dropout():
    x, grad = (randn(300, 60).abs() + 1).requires_grad_(), randn(300, 60)
    torch.manual_seed(1)
    outs, a = masks_shown([0.25, 0.25, 0.0], x)
    first, second, _ = masks = [out != 0 for out in outs]
    assert abs(first.float().mean() - 0.75) < 0.015 and masks[2].all()
    for one, other in [
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[:, 8:], first[:, :-8]),
    ]:
        assert abs((one & other).float().mean() - 0.75**2) < 0.02  # independent
    want = [(x * mask / keep) @ own.T for mask, keep, own in zip(masks, (0.75, 0.75, 1), a, strict=True)]
    assert_close(*[(each, torch.autograd.grad(each, [x, *a], [grad] * 3)) for each in (outs, want)])

    assert not torch.equal(masks_shown([0.25, 0.25, 0.0], x)[0][0], outs[0])
    torch.manual_seed(1)
    out = checkpoint(lambda x: masks_shown([0.25, 0.25, 0.0], x)[0][0], x, use_reentrant=False)
    assert torch.equal(out, outs[0])
    assert_close(torch.autograd.grad(out, x, grad)[0], grad * first / 0.75)


def test_stacked_adapters_drop_out_apart():
    eye, p = torch.eye(32, device=DEVICE), projection(form="dense", ranks=(1, 1), widths=(1,), start=None)
    x = torch.ones(200, 32, device=DEVICE)
    (out,) = training.project(
        p._replace(x=x, a=[eye] * 2, b=[eye] * 2, scales=[0.5, 1.0], dropouts=[0.5] * 2)
    )
    assert out.unique().tolist() == [0, 1, 2, 3]


def test_only_the_input_and_the_rank_sized_product_are_saved():
    p, saved = projection(tokens=100, form="dense", ranks=(4,), widths=(40,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        training.project(p._replace(x=p.x.requires_grad_(), dropouts=[0.1]))
    assert {t.shape for t in saved if t is not p.x and 100 in t.shape} == {(1, 100, 16)}


@needs_gpu
@pytest.mark.parametrize(
    ("form", "ranks", "row_length"),
    [
        ("bank", (16,) * 4, 384),
        ("bank", (8,) * 4, 1),
        ("dense", (16,), 1),
        ("dense", (128, 24), 1),
        ("bank", (16,) * 80, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("rate", [0.0, 0.05])
def test_model_sized_launches_repeat_bit_for_bit(form, ranks, row_length, rate):
    settings = {"tokens": 1152, "row_length": row_length, "depth": 2048, "widths": (4096, 1000, 1024)}
    check(("weights",), form=form, ranks=ranks, dtype=BF16, **settings)
    p = projection(form=form, ranks=ranks, dtype=BF16, **settings)
    p = p._replace(dropouts=[rate] * len(p.a))
    outcomes = [(torch.manual_seed(0), outcome(training.project, p))[1] for _ in range(5)]
    assert all(all(map(torch.equal, outcomes[0], other)) for other in outcomes[1:])


def test_kernels_that_do_not_load_are_planned_again(monkeypatch):
    from triton.runtime.errors import OutOfResources

    from lora_fused_kernels.gpu import launching

    refused, launch = set(), launching.launch

    def launch_only_narrow_tiles(kernel, *args, **options):
        if "num_stages" in options and options["num_stages"] > 1:
            refused.add(kernel)
            raise OutOfResources(640, 512, "tensor memory")
        return launch(kernel, *args, **options)

    monkeypatch.setattr(launching, "launch", launch_only_narrow_tiles)
    monkeypatch.setattr(launching, "_remembered", {})
    check(dtype=F16, adapter_dtype=F32, extras=True)
    assert len(refused) >= 3
