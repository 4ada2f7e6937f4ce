"""What is nearly an adapter has one reason, at the step that is in the way. Other matmuls have none."""

import pytest
import torch
import torch.nn.functional as F

from support import compare, randint, randn

CASES = {}


def says(text=None, node=None):
    def register(function):
        CASES[function.__name__] = function, text, node
        return function

    return register


def draw():
    return randn(12, 40), randn(24, 40), randn(4, 3, 40), randn(4, 24, 3), randint(0, 4, 12)


def beside_a_base(x, w, a, b, between):
    return F.linear(x, w) + F.linear(between(F.linear(x, a[0])), b[0])


@says("relu lies between", "relu")
def activation(x, w, a, b, ids):
    return beside_a_base(x, w, a, b, torch.relu)


@says("layer_norm lies between", "layer_norm")
def norm_with_weights(x, w, a, b, ids):
    return F.linear(F.layer_norm(F.linear(x, a[0]), (3,), b[0, 0], b[0, 1]), b[0])


@says("gelu lies between", "gelu")
def several_steps(x, w, a, b, ids):
    return beside_a_base(x, w, a, b, lambda low: F.gelu(low).sin() * 2)


@says("zero_ lies between", "zero_")
def written_through_a_view(x, w, a, b, ids):
    low = F.linear(x, a[0])
    low[:, 0].zero_()
    return F.linear(low, b[0])


@says("a bias is added", "linear")
def bias_of_a(x, w, a, b, ids):
    return F.linear(F.linear(x, a[0], b[0, 0]), b[0], w[:, 0])


@says("a bias is added", "add")
def bias_apart(x, w, a, b, ids):
    return beside_a_base(x, w, a, b, lambda low: low + b[0, 0])


@says("also used elsewhere", "low")
def low_rank_escapes(x, w, a, b, ids):
    low = F.linear(x, a[0])
    return F.linear(x, w) + F.linear(low, b[0]), low


@says("rounded to torch.float16", "half")
def rounded_on_purpose(x, w, a, b, ids):
    return F.linear(x, w) + F.linear(F.linear(x.round(), a[0].round()).half().float(), b[0])


@says("multiplied into a full matrix", "matmul")
def merged_on_each_call(x, w, a, b, ids):
    return F.linear(x, w + 2 * (b[0] @ a[0]))


@says("several indices", "own")
def two_indices(x, w, a, b, ids):
    own = a.view(2, 2, 3, 40)[ids // 2, ids % 2]
    return own @ x[:, :, None]


@says("tanh changes its matrices", "tanh")
def changed_once_picked(x, w, a, b, ids):
    return a[ids].tanh() @ x[:, :, None]


@says("add changes its matrices", "add")
def shared_matrix_added(x, w, a, b, ids):
    return (a[ids] + a[0]) @ x[:, :, None]


@says("weighted sum of the bank", "einsum")
def soft_mixture(x, w, a, b, ids):
    return torch.einsum("te,erd->trd", x[:, :4].softmax(-1), a) @ x[:, :, None]


@says("weighted sum of the bank", "einsum")
def soft_mixture_by_sequence(x, w, a, b, ids):
    return x.view(4, 3, 40) @ torch.einsum("be,erd->brd", x[:4, :4].softmax(-1), a).mT


@says("weighted sum of the bank", "own")
def summed_matrices_escape(x, w, a, b, ids):
    own = (a[torch.stack([ids, 3 - ids], 1)] * x[:, :2, None, None]).sum(1)
    return own @ x[:, :, None], own


@says()
def one_position_of_one_row(x, w, a, b, ids):
    return F.linear(x[None], w).gather(1, ids[:1, None, None].expand(-1, 1, 24))


@says()
def some_positions_of_one_row(x, w, a, b, ids):
    return F.linear(x[None], w).take_along_dim(ids[None, :3, None], 1)


@says()
def last_position_of_each_row(x, w, a, b, ids):
    return F.linear(x.view(3, 4, 40), w)[torch.arange(3, device=x.device), ids[:3]]


@says("further factor", "einsum")
def gate_on_the_outputs(x, w, a, b, ids):
    return torch.einsum("td,rd,or,to->to", x, a[0], b[0], x[:, :24].sin())


@says("further factor", "einsum")
def gate_on_a_routed_input(x, w, a, b, ids):
    return torch.einsum("td,trd,tor,d->to", x, a[ids], b[ids], w[0])


@says("fold heads", "einsum")
def bank_for_each_head(x, w, a, b, ids):
    return torch.einsum("thd,trhd->thr", x.view(12, 4, 10), a.view(4, 3, 4, 10)[ids])


@says("tokens are summed", "einsum")
def summed_over_tokens(x, w, a, b, ids):
    return torch.einsum("td,trd->r", x, a[ids])


@says()
def gated_mlp(x, w, a, b, ids):
    return x[:, :24] + F.linear(F.silu(F.linear(x, a[0])) * F.linear(x, a[1]), b[0])


@says()
def widening_pair(x, w, a, b, ids):
    return F.linear(F.linear(x[:, :3], b[0]), b[1].T)


@says()
def weighted_embedding(x, w, a, b, ids):
    return w[ids] * x[:, :1]


@says()
def latent_attention_projection(x, w, a, b, ids):
    low = F.linear(x, a[0])
    return F.linear(low * low.square().mean(-1, keepdim=True).rsqrt(), b[0]).sin()


@says()
def attention_over_a_short_cache(x, w, a, b, ids):
    return (x.view(4, 3, 40) @ a.mT).softmax(-1) @ b.mT


@pytest.mark.parametrize("name", CASES)
def test_reason(name):
    function, text, node = CASES[name]
    report = compare(function, draw)
    assert not report.rewrites
    told = [(text in f"{each.reason} {each.advice}", each.node) for each in report.declined if text]
    assert told == [(True, node)] * bool(text) and len(report.declined) == bool(text), report
    assert not text or f"node {node}" in str(report)


def test_parameters_that_are_multiplied_out():
    a, b = torch.nn.Parameter(randn(3, 40)), torch.nn.Parameter(randn(24, 3))
    report = compare(lambda x: F.linear(x, b @ a), lambda: [randn(12, 40)])
    assert ["full matrix" in each.reason for each in report.declined] == [True]


def test_a_high_rank_away_from_a_base():
    report = compare(lambda x, a, b: x @ a @ b, lambda: (randn(5, 1280), randn(1280, 513), randn(513, 1280)))
    assert ["its rank is 513" in each.reason for each in report.declined] == [True]
    report = compare(lambda x, a, b: x @ a @ b, lambda: (randn(5, 640), randn(640, 512), randn(512, 640)))
    assert report.counts["lora"] == 1


@pytest.mark.parametrize("has_a_base", [False, True])
def test_overlapping_windows_are_told_only_of_an_adapter(has_a_base):
    def function(x, w, a, b):
        out = F.conv2d(F.conv2d(x, a, padding=1), b)
        return F.conv2d(x, w, padding=1) + out if has_a_base else out

    report = compare(
        function,
        lambda: (randn(2, 8, 5, 5), randn(16, 8, 3, 3), randn(4, 8, 3, 3), randn(16, 4, 1, 1)),
        tolerance=2e-3,
    )
    assert ["overlapping" in each.reason for each in report.declined] == [True] * has_a_base
