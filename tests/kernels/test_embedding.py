"""The embedding ops against plain indexing, and their gradients against float64."""

import pytest
import torch
import torch.nn.functional as F

from lora_fused import ops
from lora_fused_kernels.embedding.gradient import share_gradient, sum_rows
from lora_fused_kernels.embedding.heads import routed_linear
from lora_fused_kernels.embedding.lookup import lookup
from support import DEVICE, assert_close, ints, needs_gpu, on_cpu_only, randint, randn, run_python


@pytest.mark.parametrize(
    ("shape", "width"), [((0,), 8), ((), 1), ((129,), 65), ((3, 1, 5), 576), ((2, 3), 4100)], ids=str
)
def test_any_width_and_shape(backend, shape, width):
    tokens, ids = randint(0, 7, *shape), randint(-1, 3, *shape).int()
    base, tables = randn(7, width).half(), randn(3, 7, width).half()
    want = torch.cat([tables, base[None]])[ids, tokens]
    assert torch.equal(ops.bgmv_embed(tokens, tables, base, ids), want)
    assert torch.equal(ops.embedding(base, tokens.int()), base[tokens])


@pytest.mark.parametrize("selects_pointers", [True, False], ids=["nvidia", "amd"])
def test_strides_dtypes_and_an_index_for_each_sequence(backend, selects_pointers, monkeypatch):
    kernels = pytest.importorskip("lora_fused_kernels.embedding.gpu.lookup")
    card = kernels.hardware(torch.device(DEVICE))._replace(selects_pointers=selects_pointers)
    monkeypatch.setattr(kernels, "hardware", lambda device: card)
    tokens, ids = randint(0, 7, 6, 4).T, ints(1, -1, 0, 2)[:, None]
    base, tables = randn(24, 7).T, randn(7, 3, 48).half().transpose(0, 1)[..., ::2]
    want = torch.cat([tables.float(), base[None]])[ids, tokens]
    assert torch.equal(ops.bgmv_embed(tokens, tables, base, ids), want)


@pytest.mark.parametrize("count", [1, 70, 2100])
def test_replaced_rows(backend, count):
    base, rows, tokens = randn(3000, 8), randn(count, 8), randint(0, 3000, 50)
    replaced = torch.randperm(3000, device=DEVICE)[:count]
    replaced[0] = replaced[-1] = tokens[0] = replaced[count // 2]
    want = base.clone()
    for place, row in zip(replaced.tolist(), rows, strict=True):
        want[place] = row
    assert torch.equal(lookup([base, rows], 1, tokens, None, replaced, None, base.dtype)[0], want[tokens])


def gradient_in_float64(grad, tokens, count, **options):
    table = torch.zeros(count, grad.shape[-1], dtype=torch.float64, requires_grad=True)
    F.embedding(tokens.cpu(), table, **options).backward(grad.double().cpu())
    return table.grad.to(DEVICE)


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 1, "scale_grad_by_freq": True}], ids=["plain", "both"]
)
@pytest.mark.parametrize(("shape", "width"), [((0,), 8), ((1,), 1), ((2, 16), 1100), ((1500,), 12)], ids=str)
def test_backward(backend, shape, width, options):
    tokens = (torch.rand(shape, device=DEVICE) ** 8 * 40).long()  # token 0 has most of them
    grad = randn(*shape, 2 * width)[..., ::2]
    want = gradient_in_float64(grad, tokens, 41, **options).float()
    assert_close(ops.embedding_backward(grad, tokens, 41, **options), want, 1e-5)


def test_backward_sums_in_float32(backend):
    grad = torch.ones(2100, 8, dtype=torch.float16, device=DEVICE)
    assert ops.embedding_backward(grad, ints(2).repeat(2100), 4)[:, 0].tolist() == [0, 0, 2100, 0]


def test_a_nan_stays_in_its_own_row_and_out_of_the_padding(backend):
    grad, tokens = randn(40, 8), torch.arange(40, device=DEVICE) // 10
    grad[[9, 20]] = torch.nan
    got = ops.embedding_backward(grad, tokens, 4, padding_idx=2)
    assert got.isnan().any(1).tolist() == [True, False, False, False] and not got[2].any()


def test_backward_repeats_bit_for_bit():
    grad, tokens = randn(9000, 96).bfloat16(), (torch.rand(9000, device=DEVICE) ** 8 * 500).long()
    first = ops.embedding_backward(grad, tokens, 500)
    assert_close(first, gradient_in_float64(grad, tokens, 500).bfloat16(), 4e-3)
    assert all(torch.equal(first, ops.embedding_backward(grad, tokens, 500)) for _ in range(20))


def test_gradients_of_first_and_second_order(backend):
    tokens, ids = randint(0, 7, 30), randint(-1, 2, 30)
    base, tables = randn(7, 8).double().requires_grad_(), randn(2, 7, 8).double().requires_grad_()

    def gradients(out):
        first = torch.autograd.grad(out.sin().sum(), (base, tables), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (base, tables))

    got = ops.bgmv_embed(tokens, tables, base, ids) * ops.embedding(base, tokens, 3)
    want = torch.cat([tables, base[None]])[ids, tokens] * F.embedding(tokens, base, 3)
    assert_close(gradients(got), gradients(want), 1e-12)


@pytest.mark.parametrize(
    ("rows", "length", "width", "biased"), [(5, 1, 3, True), (3, 100, 70, False), (70, 1, 20, True)]
)
def test_routed_linear(backend, rows, length, width, biased):
    x, slots = randn(rows * length, 40).half().requires_grad_(), randint(0, 3, rows).int()
    weights = [randn(width, 40).half().requires_grad_() for _ in range(3)]
    biases = [randn(width).half().requires_grad_() for _ in range(3 * biased)]
    unused = torch.full_like(weights[0], torch.nan)
    by_token = slots.repeat_interleave(length)
    want = (torch.stack(weights).double()[by_token] @ x.double()[..., None])[..., 0]
    want = (want + torch.stack(biases)[by_token] if biased else want).half()
    got = routed_linear(x, [*weights, unused], [*biases, unused[:, 0]] * biased, slots, x.dtype)
    grad, leaves = torch.randn_like(got), [x, *weights, *biases]
    assert_close(*[(out, torch.autograd.grad(out, leaves, grad)) for out in (got, want)], 4e-3)


@pytest.mark.parametrize(
    ("length", "width", "biased"), [(128, 256, False), (300, 520, True), (2100, 264, False)]
)
def test_routed_linear_by_long_rows(length, width, biased, monkeypatch):
    heads = pytest.importorskip("lora_fused_kernels.embedding.gpu.heads")
    if DEVICE != "cpu" and not heads.hardware(torch.device(DEVICE)).dependent_launch:
        pytest.skip("needs Hopper or later")
    monkeypatch.setattr(heads, "_has_long_rows", lambda *_: True)
    x, slots = randn(3 * length, 80).half()[:, :72], ints(2, 0, 2).int()
    weights = [
        randn(width, 72).half(),
        torch.full((width, 72), torch.nan, device=DEVICE).half(),
        randn(width, 72).half(),
    ]
    biases = [randn(width).half() for _ in range(3 * biased)]
    want = x.view(3, length, 72).double() @ torch.stack(weights)[slots].double().mT
    want = (want + torch.stack(biases)[slots, None] if biased else want).half()
    got = torch.full_like(want, torch.nan)
    heads.routed_linear(x, weights, biases, slots, None, got.flatten(0, 1))
    assert_close(got, want, 4e-3)


def test_opcheck():
    base, rows, x = (t.requires_grad_() for t in (randn(6, 8), randn(2, 8), randn(3, 8)))
    tokens, quick = ints(1, 5, 1), ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        lookup, ([base, rows], 1, tokens, None, ints(1, 2), None, x.dtype), test_utils=quick
    )
    torch.library.opcheck(sum_rows, (x, tokens.int(), tokens.int(), 6, x.dtype), test_utils=quick)
    torch.library.opcheck(share_gradient, (x, tokens, 6), test_utils=quick)
    torch.library.opcheck(routed_linear, (x, [rows], [], ints(0).int(), x.dtype), test_utils=quick)


def test_the_ops_compile_whole():
    def function(tokens, tables, base, ids):
        rows = ops.bgmv_embed(tokens, tables, base, ids) + ops.embedding(base, tokens)
        return ops.embedding_backward(rows, tokens, 7, 1, True)

    arguments = randint(0, 7, 9), randn(2, 7, 8), randn(7, 8), randint(-1, 2, 9)
    fast = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(fast(*arguments), function(*arguments))


TABLE, TOKENS = torch.ones(5, 8), torch.tensor([0, 4])


@on_cpu_only
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.embedding(TABLE, TOKENS - 1), IndexError, "out of range"),
        (lambda: ops.embedding(TABLE, TOKENS + 1), IndexError, "out of range"),
        (lambda: ops.embedding(TABLE[:0], TOKENS), IndexError, "out of range"),
        (lambda: ops.embedding(TABLE, TOKENS, sparse=True), ValueError, "sparse"),
        (lambda: ops.embedding(TABLE, TOKENS, None), TypeError, "padding_idx: expected an int"),
        (lambda: ops.embedding(TABLE[0], TOKENS), ValueError, r"weight: .*\[vocabulary, width\]"),
        (lambda: ops.embedding(TABLE, TOKENS.float()), TypeError, "indices: .*float32"),
        (lambda: ops.bgmv_embed(TOKENS + 1, TABLE[None], TABLE, TOKENS * 0 - 1), IndexError, "out of range"),
        (lambda: ops.bgmv_embed(TOKENS, TABLE[None], TABLE, TOKENS // 4), IndexError, "out of range"),
        (lambda: ops.bgmv_embed(TOKENS, TABLE[None], TABLE, TOKENS * 0 - 2), IndexError, "out of range"),
        (lambda: ops.bgmv_embed(TOKENS, TABLE[None, :4], TABLE, TOKENS), ValueError, r"\[adapters, 5, 8\]"),
        (lambda: ops.bgmv_embed(TOKENS, TABLE[None], TABLE, TOKENS[None]), ValueError, "token_indices"),
        (lambda: ops.embedding_backward(TABLE[:2], TOKENS, 4), IndexError, "token 4 is out of range"),
        (lambda: ops.embedding_backward(TABLE, TOKENS, 5), ValueError, r"grad_outputs: .*\[2, width\]"),
        (lambda: ops.embedding_backward(TABLE[:2], TOKENS, 5, sparse=True), ValueError, "sparse"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@needs_gpu
@pytest.mark.parametrize("token", [-1, 5])
def test_a_bad_token_asserts_on_the_device(token):
    result = run_python(
        "import torch; from lora_fused import ops; torch.set_default_device('cuda');"
        f"ops.embedding(torch.ones(5, 8), torch.tensor([0, {token}])).cpu()"
    )
    assert result.returncode != 0 and "lora_fused: a token" in result.stderr


@needs_gpu
def test_tables_past_32_bits():
    count, width = 2**19 + 3, 4096
    tables = torch.zeros(2, count, width, dtype=torch.bfloat16, device=DEVICE)
    tables[:, -1] = rows = randn(2, width).bfloat16()
    last = ints(count - 1, count - 1).int()
    assert torch.equal(ops.bgmv_embed(last, tables, tables[0], ints(-1, 1).int()), rows)
    del tables
    assert_close(ops.embedding_backward(rows, last, count)[-1], rows.sum(0))
