"""Escapes and mutations: the result is eager's."""

import pytest
import torch
import torch.nn.functional as F

import lora_fused
from support import (
    OLDEST_TORCH,
    QUICK,
    assert_close,
    called,
    compare,
    fused_calls,
    ints,
    matmuls_left,
    randint,
    randn,
)

CASES = {}


def case(places, says=""):
    def register(function):
        CASES[function.__name__] = function, places, says
        return function

    return register


def draw():
    return randn(12, 40), randn(24, 40), randn(4, 3, 40), randn(4, 24, 3), randint(0, 4, 12)


def adapter(x, a, b, i=0):
    return F.linear(F.linear(x, a[i]), b[i])


@case(1, "base output is also used elsewhere")
def base_escapes(x, w, a, b, ids):
    y = F.linear(x, w)
    return y + adapter(x, a, b), y


@case(1, "another input")
def input_changes_before_the_adapter(x, w, a, b, ids):
    y = F.linear(x, w)
    x.view(-1).mul_(2)
    return y + adapter(x, a, b)


@case(0, "changed in place")
def input_changes_inside_the_adapter(x, w, a, b, ids):
    low = F.linear(x, a[0])
    F.relu(x, True)
    return F.linear(low, b[0])


@case(1, "changed in place")
def weight_changes_after_the_base(x, w, a, b, ids):
    y = F.linear(x, w)
    w[0] = 0
    return y + adapter(x, a, b)


@case(1)
def result_has_an_older_view(x, w, a, b, ids):
    y = F.linear(x, w)
    first_row = y[0]
    y += adapter(x, a, b)
    return first_row * 1, y


@case(1)
def result_is_an_input(x, w, a, b, ids):
    x[:, :24] += adapter(x.clone(), a, b)
    return x * 1


@case(1)
def result_changes_afterwards(x, w, a, b, ids):
    y = F.linear(x, w)
    y += adapter(x, a, b)
    y[:, 3].fill_(7)
    return y, y.T.sum(0)


@case(2)
def sibling_sees_a_changed_input(x, w, a, b, ids):
    first = F.linear(x, w) + adapter(x, a, b)
    x.add_(1)
    return first, F.linear(x, w) + adapter(x, a, b, 1)


@case(2)
def sibling_sees_a_changed_weight(x, w, a, b, ids):
    first = F.linear(x, w) + adapter(x, a, b)
    b.mul_(2)
    return first, F.linear(x, w) + adapter(x, a, b, 1)


@case(2)
def sibling_needs_the_first(x, w, a, b, ids):
    first = F.linear(x, w) + adapter(x, a, b)
    return F.linear(x, w) + adapter(x, a, b, 1) * first[:, :1]


@case(2)
def indices_change_between_the_matmuls(x, w, a, b, ids):
    low = (a[ids] @ x[:, :, None]).clone()
    ids.copy_(ids.flip(0))
    return b[ids] @ low.tanh()


@case(2)
def indices_change_between_layers(x, w, a, b, ids):
    first = a[ids] @ x[:, :, None]
    ids.copy_(ids.flip(0))
    return first, a[ids] @ x[:, :, None]


@case(2)
def two_different_indices(x, w, a, b, ids):
    return x @ w.T + (b[ids.flip(0)] @ (a[ids] @ x[:, :, None]))[:, :, 0]


@case(1)
def zeros_that_were_filled(x, w, a, b, ids):
    filler = x.new_zeros(12, 24)
    filler.fill_(3)
    return torch.where(ids[:, None] > 1, adapter(x, a, b), filler)


@case(1)
def repeated_rows(x, w, a, b, ids):
    y = F.linear(x, w)
    return y.index_add(0, ints(1, 1, 5), adapter(x[[1, 1, 5]], a, b))


@case(1)
def other_rows(x, w, a, b, ids):
    y = F.linear(x, w)
    y[[0, 1]] += adapter(x[[1, 0]], a, b)
    return y


@case(1)
def rows_added_to_twice(x, w, a, b, ids):
    y = F.linear(x, w)
    y[[0, 1]] += adapter(x[[0, 1]], a, b)
    y[[1, 2]] += adapter(x[[1, 2]], a, b, 1)
    return y


@case(2)
def later_choice_replaces_the_earlier(x, w, a, b, ids):
    base = F.linear(x, w)
    y = torch.where(ids[:, None] < 3, base + adapter(x, a, b), base)
    return torch.where(ids[:, None] > 0, base + adapter(x, a, b, 1), y)


@case(1)
def mask_varies_by_column(x, w, a, b, ids):
    return F.linear(x, w) + adapter(x, a, b) * (x[:, :24] > 0)


@case(1)
def transposed_in_place(x, w, a, b, ids):
    square = w[:, :24].clone()
    y = x[:, :24] @ square
    square.t_()
    return y + adapter(x, a, b), square * 1


@case(1)
def summed_over_a_broadcast(x, w, a, b, ids):
    return adapter(x, a, b)[:, :, None].expand(-1, -1, 5).sum(2)


@case(1)
def index_changes_after_it_is_repeated(x, w, a, b, ids):
    index = ids[:, None, None].repeat(1, *a.shape[1:])
    first = a.gather(0, index) @ x[:, :, None]
    ids.copy_(ids.flip(0))
    return first, a.gather(0, index) @ x[:, :, None]


@case(0)
def index_varies_within_a_matrix(x, w, a, b, ids):
    return a.gather(0, (x[:, None] > 0).long().expand(-1, 3, -1)) @ x[:, :, None]


@pytest.mark.parametrize("name", CASES)
def test_result_is_kept(name):
    function, places, says = CASES[name]
    report = compare(function, draw)
    assert report.counts["lora"] == places, report
    assert (fused_calls(report) > 0) == (places > 0)
    assert says in str(report)


def test_grad_mode_between_the_matmuls():
    def layer(x, w, a, b, ids):
        with torch.no_grad():
            low = F.linear(x, a[0])
        return F.linear(x, w) + F.linear(low, b[0])

    assert "grad mode changes" in str(compare(layer, draw, grad=True))


def test_frozen_base_inside_no_grad_gives_no_gradient():
    def layer(x, w, a, b, ids):
        with torch.no_grad():
            y = F.linear(x, w)
        return y + adapter(x, a, b)

    assert compare(layer, draw, grad=True).counts["lora"] == 1


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
def test_a_broken_adapter_stays_in_its_rows(grad):
    def layer(x, w, a, b, ids):
        y = F.linear(x, w)
        for i in range(4):
            y = y + adapter(x, a, b, i) * (ids == i)[:, None]
        return y

    x, w, a, b, _ = draw()
    ids = torch.arange(12, device=x.device) % 4
    want = layer(x.requires_grad_(grad), w, a, b, ids)
    a, b = a.clone(), b.clone()
    a[2] = b[2] = torch.nan
    with lora_fused.capture() as report:
        got = torch.compile(layer, backend="lora_fused", options=QUICK)(x, w, a, b, ids)
    assert matmuls_left(report) == 0
    if grad:
        got, want = (torch.autograd.grad(y.sum(), x)[0] for y in (got, want))
    assert_close(got[ids != 2], want[ids != 2])
    assert got[ids == 2].isnan().all()


@pytest.mark.skipif(OLDEST_TORCH, reason="torch 2.9 refuses them")
def test_take_along_dim_counts_round_the_bank():
    def function(x, w, a, b, ids):
        return a.take_along_dim((ids * 3 - 6)[:, None, None], 0) @ x[:, :, None]

    assert compare(function, draw, grad=True).counts["lora"] == 1


@pytest.mark.parametrize(
    ("gather", "bad"),
    [
        (lambda a, ids: a[ids], 4),
        (lambda a, ids: a[ids], -5),
        (lambda a, ids: a.index_select(0, ids), -1),
        (lambda a, ids: a.gather(0, ids[:, None, None].expand(-1, 3, 8)), -1),
    ],
)
@pytest.mark.parametrize("lower", ["aot_eager", "inductor"])
def test_an_index_that_eager_refuses(gather, bad, lower):
    fast = torch.compile(lambda x, a, ids: gather(a, ids) @ x, backend="lora_fused", options={"lower": lower})
    with pytest.raises(IndexError, match=f"adapter index {bad} is out of range"):
        fast(torch.randn(2, 8, 1), torch.randn(4, 3, 8), torch.tensor([0, bad]))


def test_one_row_of_a_batch_is_no_bank():
    def function(x, weight):
        return F.linear(x[[1]], weight)

    assert not compare(function, lambda: (randn(4, 6, 16), randn(50, 16))).rewrites


def test_a_bank_that_changes_before_the_backward_pass():
    def function(x, a, b, ids):
        y = torch.einsum("tr,tor->to", torch.einsum("ti,tri->tr", x, a[ids]), b[ids])
        with torch.no_grad():
            a.neg_()  # eager has saved the rows that it gathered
        return y

    def draw():
        return randn(5, 32), randn(3, 4, 32), randn(3, 32, 4), ints(0, 1, 2, 0, 1)

    assert compare(function, draw, grad=True).counts["lora"] == 1


def test_transposes_as_torch_2_14_traces_them():
    def function(x, a, b):
        return x @ torch.ops.aten.numpy_T(a) @ torch.ops.aten.mT(b)

    report = compare(function, lambda: (randn(6, 32), randn(4, 32), randn(24, 4)), grad=True)
    assert report.counts["lora"] == 1 and not {"numpy_T", "mT"} & set(called(report, "after"))
