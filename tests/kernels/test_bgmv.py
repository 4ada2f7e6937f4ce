"""The public ops against a float64 gather."""

import pytest
import torch
import torch.nn.functional as F

from lora_fused import ops
from lora_fused_kernels import routing
from lora_fused_kernels.lora import gather_matmul
from support import DEVICE, assert_close, ints, needs_gpu, randint, randn, run_python

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def product(x, bank, ids):
    return torch.where(ids[:, None] >= 0, (bank.double()[ids] @ x.double()[:, :, None])[:, :, 0], 0)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("tokens", "width", "rank"), [(0, 64, 8), (1, 65, 1), (127, 576, 3), (129, 96, 12), (5, 3424, 129)]
)
def test_shrink_and_expand(backend, tokens, width, rank, dtype):
    if backend == "triton" and dtype == torch.bfloat16:
        pytest.skip("the interpreter's bfloat16 is wrong")
    x, a = randn(width, tokens, dtype=dtype).T, randn(3, rank, width, dtype=dtype)
    b, y = randn(3, 1, rank, 50, dtype=dtype).mT, randn(tokens, 140, dtype=dtype)[:, ::2]
    ids, tolerance = randint(-1, 3, 2 * tokens)[::2], TOLERANCE[dtype]

    low = ops.bgmv_shrink(x, a, ids, 0.125)
    assert_close(low, (product(x, a, ids) / 8).to(dtype), tolerance)
    delta = product(low, b[:, 0], ids)
    for got, want in [
        (ops.bgmv(low, b, ids.int()), delta),
        (ops.bgmv_expand(low, b, y, ids), y + F.pad(delta, (0, 20))),
        (ops.bgmv_expand(low, b, y[:, :9], ids, add_inputs=False), delta[:, :9]),
        (ops.bgmv_expand_slice(low, b, y, ids, 7, 50), y + F.pad(delta, (7, 13))),
        (ops.bgmv_expand_slice(low, b, y, ids, 60, 10, False), F.pad(delta[:, :10], (60, 0))),
    ]:
        assert_close(got, want.to(dtype), tolerance)


def test_a_single_row_is_added_to_every_row(backend):
    x, bank, y, ids = randn(3, 8), randn(2, 6, 8), randn(3, 6), ints(1, -1, 0)
    delta = product(x, bank, ids).float()
    assert_close(ops.bgmv_expand(x, bank, y[:1], ids), y[:1] + delta)
    assert_close(ops.bgmv_expand(x[:1], bank, y, ids[:1]), y + delta[:1])


def test_mixed_dtypes(backend):
    x, bank, y, ids = randn(3, 8), randn(2, 6, 8).half(), randn(3, 6).half(), ints(1, -1, 0)
    assert_close(ops.bgmv_expand(x, bank, y, ids), (y + product(x, bank, ids)).half(), 2e-3)


def test_minus_one_takes_nothing_from_the_last_adapter(backend):
    bank = torch.full((1, 4, 8), torch.nan, device=DEVICE)
    out = ops.bgmv(randn(2, 8), bank, ints(0, -1))
    assert out[0].isnan().all() and not out[1].any()


def test_gradients_of_first_and_second_order(backend):
    ids = randint(-1, 3, 70)
    inputs = [t.requires_grad_() for t in (randn(70, 20), randn(4, 9, 20), randn(70, 16))]

    def gradients(out):
        first = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    x, bank, y = inputs
    want = y + F.pad(product(x, bank, ids), (3, 4))
    assert_close(gradients(ops.bgmv_expand_slice(x, bank, y, ids, 3, 9)), gradients(want))


@pytest.mark.parametrize(
    ("negative", "ids", "slots"),
    [("wrap", (-3, -1, 2, 1), [0, 2, 2, -1]), ("ignore", (-2, 2**40, 2, 1), [-1, -1, 2, -1])],
)
def test_route(backend, negative, ids, slots):
    assert routing.route(ints(*ids), ints(1, 1, 1, 0).bool(), 3, negative).tolist() == slots


@pytest.mark.parametrize("rows", [1, 600, 9000])
def test_group_rows_is_a_stable_sort(backend, rows):
    slots = randint(-1, 5, rows).int()
    assert routing.group_rows(slots).tolist() == sorted(range(rows), key=slots.tolist().__getitem__)


def test_opcheck():
    x, bank, y = (t.requires_grad_() for t in (randn(6, 8), randn(2, 5, 8), randn(6, 9)))
    slots = ints(1, -1, 0).int()
    torch.library.opcheck(gather_matmul.gather_matmul, (x, bank, slots, None, y, 0.5, 2, 9, x.dtype, x.dtype))
    torch.library.opcheck(gather_matmul.bank_gradient, (y, x, slots, 2, x.dtype))
    torch.library.opcheck(routing.route, (slots, slots > 0, 2, "wrap"))
    torch.library.opcheck(routing.group_rows, (slots,))


def test_the_ops_compile_whole():
    x, bank, y, ids = randn(40, 8), randn(2, 6, 8), randn(40, 6), randint(-1, 2, 40)
    fast = torch.compile(ops.bgmv_expand, backend="lora_fused", fullgraph=True, dynamic=True)
    assert_close(fast(x, bank, y, ids), y + product(x, bank, ids).float())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": [1.0]}, TypeError, "inputs: expected a tensor"),
        ({"inputs": torch.ones(3, 1, 8)}, ValueError, r"inputs: expected the shape \[tokens, in\]"),
        ({"lora_b_weights": torch.ones(2, 6, 7)}, ValueError, r"lora_b_weights: .*\[adapters, out, 8\]"),
        ({"lora_b_weights": torch.ones(2, 2, 6, 8)}, ValueError, "lora_b_weights: expected the shape"),
        ({"lora_b_weights": torch.ones(2, 6, 8).int()}, TypeError, "lora_b_weights: .*torch.int32"),
        ({"lora_b_weights": torch.ones(2, 6, 8, device="meta")}, ValueError, "lora_b_weights: .*device"),
        ({"lora_indices_tensor": torch.zeros(3)}, TypeError, "lora_indices_tensor: .*torch.float32"),
        ({"lora_indices_tensor": torch.zeros(2).long()}, ValueError, r"lora_indices_tensor: .*\[3\]"),
        ({"lora_indices_tensor": torch.tensor([0, 2, 1])}, IndexError, "index 2 .*expected -1 to 1"),
        ({"lora_indices_tensor": torch.tensor([0, -2, 1])}, IndexError, "index -2"),
        ({"output_tensor": torch.ones(2, 9)}, ValueError, r"output_tensor: .*\[3, width\]"),
        ({"slice_offset": -1}, ValueError, "slice_offset: expected 0 or more"),
        ({"slice_size": 6.0}, TypeError, "slice_size: expected an int"),
        ({"slice_offset": 4}, ValueError, r"slice_offset \+ slice_size: .* 9"),
    ],
)
def test_bad_input_is_named(change, error, message):
    good = {
        "inputs": torch.ones(3, 8),
        "lora_b_weights": torch.ones(2, 6, 8),
        "output_tensor": torch.ones(3, 9),
        "lora_indices_tensor": torch.zeros(3).long(),
        "slice_offset": 1,
        "slice_size": 6,
    }
    with pytest.raises(error, match=message):
        ops.bgmv_expand_slice(**good | change)


@needs_gpu
def test_a_bad_index_asserts_on_the_device():
    result = run_python(
        "import torch; from lora_fused import ops; torch.set_default_device('cuda');"
        "ops.bgmv(torch.ones(2, 8), torch.ones(2, 4, 8), torch.tensor([0, 2])).cpu()"
    )
    assert result.returncode != 0 and "adapter index out of range" in result.stderr


@needs_gpu
def test_a_bank_past_32_bits():
    bank = torch.zeros(3, 2**15, 2**15 + 64, dtype=torch.float16, device=DEVICE)
    bank[2, -1] = randn(bank.shape[2])
    x = randn(1, bank.shape[2], dtype=torch.float16)
    assert_close(ops.bgmv(x, bank, ints(2))[:, -1], x @ bank[2, -1], 5e-3)
