"""The fused projection against float64. Without a GPU, the Triton kernels run in the interpreter."""

import pytest
import torch

from lora_fused_kernels.lora import projection as op
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.routing import group_rows
from lora_problems import expected, projection, with_slots
from lora_runs import check, everywhere, in_place, on_triton, packed, through_the_op
from support import DEVICE, assert_close, needs_gpu, randn

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@everywhere
@pytest.mark.parametrize(
    ("dtype", "adapter_dtype"), [(F32, F32), (F16, F16), (F16, F32), (BF16, BF16), (BF16, F32)], ids=str
)
@pytest.mark.parametrize(
    ("form", "ranks"), [("bank", (3, 3, 3)), ("separate", (1, 12, 3)), ("dense", (8, 3))], ids=str
)
def test_forms_and_dtypes(run, form, ranks, dtype, adapter_dtype):
    check(run, form=form, ranks=ranks, dtype=dtype, adapter_dtype=adapter_dtype, extras=True)


@everywhere
@pytest.mark.parametrize(
    "settings",
    [
        *({"tokens": tokens, "widths": (24,)} for tokens in (0, 1, 127, 128, 129)),
        {"tokens": 2100, "row_length": 700, "widths": (24,), "depth": 32},
        {"tokens": 45, "row_length": 5, "extras": True},
        {"gate_shape": (3, 1), "extras": True},
        {"gate_shape": (3, 3), "extras": True, "tokens": 12},
        {"gate_shape": (3, 1), "extras": True, "tokens": 90},
        {"tokens": 5, "depth": 3424, "widths": (576,)},
        {"tokens": 5, "depth": 576, "widths": (3424, 1), "form": "dense", "ranks": (16, 4)},
        {"tokens": 9, "form": "separate", "ranks": (1, 3, 12, 129), "widths": (65,)},
        {"tokens": 9, "ranks": (256,), "widths": (65,)},
        {"tokens": 20, "ranks": (2,) * 256, "widths": (24,)},
        {"strided": True, "extras": True},
        {"strided": True, "start": "addend", "form": "separate"},
        {"start": None},
        {"scale": 1000.0, "adapter_dtype": F32},
    ],
    ids=lambda settings: ",".join(f"{key}={str(value)[:16]}" for key, value in settings.items()),
)
def test_sizes_and_layouts(run, settings):
    check(run, dtype=F16, **settings)


@pytest.mark.parametrize("run", [on_triton, packed, through_the_op])
@pytest.mark.parametrize(
    ("dtype", "wide", "narrow"),
    [(F32, F32, F32), (F16, F16, F16), (F16, F32, F16), (BF16, BF16, BF16), (BF16, F32, BF16)],
    ids=str,
)
@pytest.mark.parametrize(
    "settings",
    [{"extras": True}, {"tokens": 2100, "row_length": 300, "widths": (24,), "start": "addend"}],
    ids=["few tokens", "many"],
)
def test_adapters_by_address_in_any_rank_and_dtype(run, settings, dtype, wide, narrow):
    stored = (16, 8, 3, 1, 0, 20), narrow
    check(run, stored=stored, ranks=(20,) * 6, dtype=dtype, adapter_dtype=wide, **settings)


@pytest.mark.parametrize("narrow", [F32, F16], ids=str)
def test_adapters_by_address_that_are_alike(narrow):
    check(through_the_op, stored=((2, 2, 2), narrow, [2.0]), dtype=F16, adapter_dtype=F32, extras=True)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("slots", [(2, 0, 1, 0, 2), (2, 1, 1, 2, 1), (2, 0, 0, 2, 0)], ids=str)
def test_a_few_tokens_that_all_have_an_adapter(slots, dtype):
    check(through_the_op, slots, tokens=5, dtype=dtype, adapter_dtype=F32, extras=True, gate_shape=(3, 1))


@pytest.mark.parametrize(("columns", "tile"), [(16, (64, 64)), (32, (128, 64)), (64, (128, 128)), (80, None)])
def test_the_base_grows_its_tiles_with_the_work_and_then_goes_to_cublas(columns, tile):
    tuning = pytest.importorskip("lora_fused_kernels.lora.gpu.tuning")
    card = pytest.importorskip("lora_fused_kernels.gpu.hardware").hardware(torch.device(DEVICE))
    settings = {"tokens": 129, "row_length": 43, "widths": (columns * card.processors - 3,), "dtype": F16}
    gemm = tuning.plan_projection(projection(**settings), card).gemm
    assert (gemm and (gemm.tokens, gemm.width)) == tile
    check(on_triton, **settings)


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_one_high_rank_adapter_in_a_small_layer_goes_to_the_library(dtype, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("lora_fused_kernels.gpu.launching.launch", None)
    p = projection(tokens=300, form="dense", ranks=(64,), widths=(24,), extras=True, dtype=dtype)
    p = p._replace(gates=[None], b_biases=[None])
    assert_close(on_triton(p), expected(p), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("run", [in_place, packed, through_the_op])
@pytest.mark.parametrize(
    "settings",
    [
        {"ranks": (512, 512)},
        {"ranks": (200, 1, 70), "form": "dense", "extras": True},
        {"ranks": (130,) * 4, "stored": ((130, 8, 0, 33), F16), "adapter_dtype": F32},
        {"ranks": (40,) * 4, "stored": ((40, 8, 0, 3), F16), "adapter_dtype": F32, "stack": 3},
        {"ranks": (8,) * 3, "stored": ((8, 8, 8),), "stack": 2, "row_length": 6, "start": "addend"},
    ],
    ids=["rank 512", "unlike ranks at once", "unlike ranks by address", "stacks", "one stack for all"],
)
def test_any_rank_and_any_stack(run, settings):
    check(run, tokens=6, depth=40, widths=(24, 9), dtype=F16, **settings)


@everywhere
@pytest.mark.parametrize("form", ["bank", "separate"])
def test_a_nan_stays_in_its_adapter_and_its_row(run, form):
    p = projection(form=form, widths=(24,), dtype=F16)
    (want,) = expected(p)
    for matrices in (p.a, p.b):
        (matrices[0][1] if p.banked else matrices[1]).fill_(torch.nan)
    p.x[0] = torch.nan
    broken = p.slots == 1
    broken[0] = True
    (got,) = run(p)
    assert got[broken].isnan().all()
    assert_close(got[~broken], want[~broken], 5e-3)


@pytest.mark.parametrize("run", [in_place, packed])
@pytest.mark.parametrize("row_length", [1, 128])
def test_one_infinity_in_b_reaches_only_its_own_outputs(run, row_length):
    p = projection(tokens=3 * row_length, row_length=row_length, depth=64, widths=(24, 40), dtype=F16)
    p = with_slots(p, 0, 1, 2)
    p.b[1][1, 7, 2] = torch.inf
    for got, want in zip(run(p), expected(p), strict=True):
        assert torch.equal(got.isfinite(), want.isfinite())
        assert_close(got[want.isfinite()], want[want.isfinite()], 5e-3)


@pytest.mark.parametrize("rank", [16, 40, 64, 80])
def test_a_nan_does_not_reach_the_rows_of_the_adapter_packed_before_it(rank, monkeypatch):
    monkeypatch.setattr(
        "lora_fused_kernels.lora.gpu.tuning.gemm_pays", lambda _, __, c: c.card.has_gluon_gemm
    )
    p = projection(tokens=384, row_length=128, depth=64, widths=(24,), ranks=(rank,) * 3, dtype=F16)
    p = with_slots(p, 0, 1, -1)
    p.b[0][1] = torch.nan
    assert packed(p)[0].isnan().view(3, -1).float().mean(1).tolist() == [0, 1, 0]


@everywhere
def test_a_delta_beyond_float16_that_the_base_cancels(run):
    p = projection(tokens=2, depth=16, widths=(16,), form="dense", ranks=(1,), dtype=F16, adapter_dtype=F32)
    for tensor, value in ((p.x, 1), (p.weights[0], -2500), (p.a[0], 100), (p.b[0], 100)):
        tensor.fill_(value)
    assert run(p)[0].unique().tolist() == [40000]


def test_launches_are_reused_only_for_their_own_kind():
    p = projection(tokens=8, depth=64, widths=(32,), dtype=F16)
    unaligned = randn(p.x.numel() + 1, dtype=F16)[1:].view_as(p.x)
    for changes in (
        {},
        {"x": -p.x, "scales": [3.0], "slots": p.slots.flip(0)},
        {"x": unaligned},
        {"x": p.x.T.contiguous().T},
        {"biases": [randn(32, dtype=F16)]},
        {"weights": [], "addends": [randn(8, 32, dtype=F16)]},
    ) * 2:
        assert_close(on_triton(p._replace(**changes)), expected(p._replace(**changes)), 5e-3)


def test_a_slot_out_of_range_reads_nothing():
    p = projection(widths=(24,))
    wild = torch.where(p.slots < 0, 2**30, p.slots).int()
    assert_close(on_triton(p._replace(slots=wild)), expected(p))


@pytest.mark.parametrize("form", ["bank", "separate"])
def test_opcheck(form):
    p = projection(form=form, extras=True)
    torch.library.opcheck(op.project_kernel, p)
    torch.library.opcheck(op.project, p._replace(x=p.x.requires_grad_(), a=[a.requires_grad_() for a in p.a]))


@needs_gpu
@pytest.mark.parametrize("adapter_dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("tokens", [1, 32, 64, 100, 200, 700, 4000])
def test_model_sized_launches_repeat_bit_for_bit(tokens, adapter_dtype):
    settings = {"depth": 4096, "widths": (4096, 1024, 1024), "dtype": BF16}
    settings["ranks"] = (32 if tokens == 1 else 16,) * 8
    check(on_triton, tokens=tokens, adapter_dtype=adapter_dtype, scale=4.0, **settings)
    stored = (16, 16, 8, 8, 5, 3, 0, 12), BF16
    check(on_triton, tokens=tokens, adapter_dtype=adapter_dtype, stored=stored, **settings)
    p = projection(tokens=tokens, adapter_dtype=adapter_dtype, **settings)
    # Fresh inputs in reused memory: a kernel that ran ahead of its producer would read the last ones.
    inputs = [p.x * 2, p.x * -1]
    want = [on_triton(p._replace(x=x)) for x in inputs]
    for turn in range(100):
        assert all(map(torch.equal, on_triton(p._replace(x=inputs[turn % 2] * 1)), want[turn % 2]))


@pytest.fixture
def dirty_memory():
    """Whatever a kernel reads that none has written is then a NaN."""
    torch.cuda.empty_cache()
    blocks = [torch.full((size,), -1, dtype=torch.int8, device=DEVICE) for size in [2**19] * 32 + [2**28]]
    del blocks


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "adapter_dtype"), [(BF16, BF16), (BF16, F32), (F16, F16), (F16, F32)], ids=str
)
@pytest.mark.parametrize(
    "settings",
    [
        {"form": "dense", "ranks": (16,), "widths": (2056,), "tokens": 2200, "scale": 1000.0},
        {"form": "dense", "ranks": (100, 3, 32), "tokens": 2500, "extras": True, "row_length": 500},
        {"ranks": (24,) * 5, "tokens": 2304, "row_length": 384},
        {"ranks": (80,) * 5, "tokens": 2304, "row_length": 256, "stored": ((80, 3, 0, 16, 33),)},
        {"form": "separate", "ranks": (16, 4, 70), "tokens": 2300, "row_length": 230, "extras": True},
        {"ranks": (16,) * 8, "tokens": 1300, "widths": (264, 8)},
        {
            "ranks": (40,) * 6,
            "tokens": 1500,
            "row_length": 750,
            "stored": ((40, 3, 0, 16, 33, 8),),
            "stack": 3,
        },
    ],
    ids=["large scale", "stacked", "whole tiles", "by address", "rows across tiles", "by token", "stacks"],
)
def test_the_expand_inside_the_gemm(settings, dtype, adapter_dtype, dirty_memory, monkeypatch):
    from lora_fused_kernels.gpu.hardware import hardware

    if not hardware(torch.device(DEVICE)).has_gluon_gemm:
        pytest.skip("needs Hopper")
    monkeypatch.setattr("lora_fused_kernels.lora.gpu.tuning.gemm_pays", lambda *_: True)
    monkeypatch.setattr("lora_fused_kernels.lora.gpu.many_tokens.Expand._around_library", None)
    check(
        packed,
        dtype=dtype,
        adapter_dtype=adapter_dtype,
        **{"depth": 200, "widths": (1032, 264, 512), **settings},
    )


@needs_gpu
@pytest.mark.parametrize("tokens", [48, 4800])
def test_graph_replay_follows_new_slots(tokens):
    p = projection(tokens=tokens, depth=1024, widths=(2048, 512), dtype=BF16)
    p.slots.zero_()
    on_triton(p._replace(order=group_rows(p.slots)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = on_triton(p._replace(order=group_rows(p.slots)))
    p.slots.copy_(torch.arange(tokens) % 4 - 1)
    graph.replay()
    assert_close(outs, expected(p), 2e-2)


@needs_gpu
def test_offsets_past_32_bits():
    p = projection(tokens=174764, row_length=43691, depth=16, widths=(12288,), start=None, dtype=F16)
    p.slots[-1] = 1
    tail = p._replace(x=p.x[-3:], slots=p.slots[-1:])
    assert_close(on_triton(p._replace(order=None))[0][-3:], expected(tail)[0], 5e-3)


@needs_gpu
def test_bfloat16_adapters_mostly_give_eagers_bits():
    x, w, a, b = (randn(*shape, dtype=BF16) for shape in ((8, 64), (96, 64), (4, 64), (96, 4)))
    p = Projection(x, [w], [None], [], [a], [b], [2.0], [None], [None], None, None, BF16, BF16)
    (got,) = through_the_op(p)
    assert (got == x @ w.T + x @ a.T @ b.T * 2).float().mean() > 0.95
