"""Ways to merge softmax states. Each must become one op, with eager's values and gradients."""

import math
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import lora_fused
from support import DEVICE, QUICK, assert_close, called, compare, fused_calls, ints, randn

TOKENS, STATES, HEADS, WIDTH = 7, 4, 3, 24


def inputs():
    return randn(STATES, TOKENS, HEADS, WIDTH), randn(STATES, TOKENS, HEADS) * 5


def pair():
    v, s = inputs()
    return v[0].clone(), s[0].clone(), v[1].clone(), s[1].clone()


def divide_last(va, sa, vb, sb):
    top = torch.maximum(sa, sb)
    wa, wb = (sa - top).exp(), (sb - top).exp()
    return (va * wa[..., None] + vb * wb[..., None]) / (wa + wb)[..., None], top + (wa + wb).log()


def divide_first_in_base_two(va, sa, vb, sb):
    top = torch.max(sa, sb).clamp(min=-1e30).detach()
    wa, wb = torch.exp2(sa - top), 2 ** (sb - top)
    return (wa / (wb + wa)).unsqueeze(-1) * va + (wb / (wb + wa)).unsqueeze(-1) * vb, (wa + wb).log2() + top


def logaddexp(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    return va * (sa - s).exp()[..., None] + vb * (sb - s).exp()[..., None], s


def log1p(va, sa, vb, sb):
    s = sa + torch.log1p(torch.exp(sb - sa))
    return torch.addcmul(va * (sa - s).exp()[..., None], vb, (sb - s).exp()[..., None]), s


def larger_and_smaller(va, sa, vb, sb):
    s = torch.max(sa, sb) + torch.log1p(torch.exp(torch.min(sb, sa) - torch.max(sa, sb)))
    return va * (sa - s).exp()[..., None] + vb * (sb - s).exp()[..., None], s


def absolute_difference(va, sa, vb, sb):
    s = torch.maximum(sa, sb) + F.softplus(-(sb - sa).abs())
    return va * (sa - s).exp()[..., None] + vb * (sb - s).exp()[..., None], s


def sigmoid(va, sa, vb, sb):
    return va - torch.sigmoid(sb - sa)[..., None] * (va - vb), sa - F.logsigmoid(sa - sb)


def reciprocal(va, sa, vb, sb):
    wa = (1 + (sb - sa).exp()).reciprocal()[..., None]
    return wa * va + (1 - wa) * vb, sb + F.softplus(sa - sb)


def lerp_without_the_sum(va, sa, vb, sb):
    return torch.lerp(va, vb, (0.5 + 0.5 * torch.tanh((sb - sa) / 2))[..., None])


def natural_sums_through_exp2(va, sa, vb, sb):
    s = torch.logaddexp2(sa * 1.44269504, sb * 1.44269504)
    wa, wb = ((each * 1.44269504 - s).exp2()[..., None] for each in (sa, sb))
    return va * wa + vb * wb, s * math.log(2)


def computed_states(va, sa, vb, sb):
    return divide_last(va + vb, sa + sb.square(), vb * 2, torch.where(sb > 9, -math.inf, sb) - 1)


def heads_first(va, sa, vb, sb):
    sa, sb = sa.T.contiguous(), sb.T.contiguous()
    s = torch.logaddexp(sa, sb)
    return sum(v * (own - s).exp().T[:, :, None] for v, own in ((va, sa), (vb, sb))), s


def width_first_and_rows_flattened(va, sa, vb, sb):
    share = torch.sigmoid(sa - sb).flatten()
    return va.flatten(0, 1).T * share + vb.flatten(0, 1).T * (1 - share)


def softmax_of_a_stack(va, sa, vb, sb):
    both = torch.stack([sa, sb], -1)
    weights = both.softmax(-1)
    return va * weights[..., :1] + vb * weights.unbind(-1)[1][..., None], both.logsumexp(-1)


def stacked_by_hand(va, sa, vb, sb):
    s = torch.stack([sa, sb])
    return (torch.stack([va, vb]) * s.softmax(0)[..., None]).sum(0), s.logsumexp(0)


def temporaries_in_place(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    out = va * (sa - s).exp_()[..., None]
    out += vb * (sb - s).exp_()[..., None]
    return out, s


def softmax(v, s):
    v, s = v.transpose(0, 1), s.transpose(0, 1)
    return (F.softmax(s, dim=1)[..., None] * v).sum(1), s.logsumexp(1)


def max_exp_sum(v, s):
    top = s.max(0, keepdim=True).values
    weights = (s - top).exp2()
    total = weights.sum(0, keepdim=True)
    return (v * weights[..., None]).sum(0) / total[0, ..., None], (top + total.log2()).squeeze(0)


def einsum(v, s):
    return torch.einsum("nth,nthd->htd", s.log_softmax(0).exp(), v)


def matmul_on_the_last_axis(v, s):
    s = s.permute(1, 2, 0)
    total = s.logsumexp(-1, keepdim=True)
    return ((s - total).exp()[..., None, :] @ v.permute(1, 2, 0, 3)).squeeze(-2), total


def written_out(v, s):
    weights = list((s - s.amax(0)).exp())
    return (
        sum(own * weight[..., None] for own, weight in zip(v, weights, strict=True)) / sum(weights)[..., None]
    )


def chain(v, s):
    state = v[0], s[0]
    for i, step in enumerate((divide_last, sigmoid, logaddexp), 1):
        state = step(*state, v[i], s[i])
    return state


def chain_that_indexes_twice(v, s):
    out, total = v[0], s[0][..., None]
    for i in range(1, STATES):
        out = out - torch.sigmoid(s[i, ..., None] - total) * (out - v[i])
        total = total - F.logsigmoid(total - s[i].unsqueeze(-1))
    return out, total


def accumulated(v, s):
    out, total = torch.zeros_like(v[0]), s.logsumexp(0)
    for i in range(STATES):
        out += v[i] * (s[i] - total).exp()[..., None]
    return out, total


def tree(v, s):
    return sigmoid(*logaddexp(v[0], s[0], v[1], s[1]), *divide_last(v[2], s[2], v[3], s[3]))


def stacked_triples(v, s):
    sums, top = s.flip(0).abs(), s.amax(0)
    weights = (s - top).exp()
    total = (weights * sums).sum(0)
    return (v * weights[..., None]).sum(0) / total[..., None], top + total.log()


def online_triples(v, s):
    sums = s.flip(0).abs()
    summed, total, top = v[0], sums[0], s[0]
    for i in range(1, STATES):
        new_top = torch.maximum(top, s[i])
        old, new = (top - new_top).exp(), (s[i] - new_top).exp()
        summed, total, top = (
            summed * old[..., None] + v[i] * new[..., None],
            total * old + sums[i] * new,
            new_top,
        )
    return summed, total, top


def normalised_triples(v, s):
    top = torch.maximum(s[0], s[1])
    wa, wb = s[2].abs() * (s[0] - top).exp(), s[3].abs() * (s[1] - top).exp()
    total = wa + wb
    return (v[0] * wa[..., None] + v[1] * wb[..., None]) / total[..., None], total, top


def ragged(v, s):
    v, s, owner = v[0], s[0], ints(0, 2, 0, 1, 2, 0, 2)
    top = s.new_full((3, HEADS), -math.inf).scatter_reduce(0, owner[:, None].expand_as(s), s.detach(), "amax")
    weight = (s - top[owner]).exp()
    total = torch.zeros_like(top).index_add(0, owner, weight)
    summed = v.new_zeros(3, HEADS, WIDTH).index_add(0, owner, v * weight[..., None])
    return summed / total[..., None], top + total.log()


def ragged_in_place(v, s):
    v, s, owner = v[0], s[0], torch.arange(TOKENS, device=DEVICE) * 3 % 5
    total = torch.zeros(5, HEADS, device=DEVICE).index_add_(0, owner, s.exp())
    shares = s.exp() / total.index_select(0, owner)
    return v.new_zeros(5, HEADS, WIDTH).scatter_add_(
        0, owner[:, None, None].expand_as(v), v * shares[..., None]
    ), total.log()


def ragged_by_gather(v, s):
    v, s, owner = v[0], s[0], ints(0, 2, 0, 1, 2, 0, 2)[:, None]
    spread = owner.expand_as(s)
    top = s.new_full((3, HEADS), -math.inf).scatter_reduce(0, spread, s.detach(), "amax")
    weight = (s - top.gather(0, spread)).exp()
    total = torch.zeros_like(top).scatter_add(0, spread, weight)
    shares = weight / total.take_along_dim(owner, 0)
    return v.new_zeros(3, HEADS, WIDTH).index_add(0, owner[:, 0], v * shares[..., None]), top + total.log()


PAIRS = [
    divide_last, divide_first_in_base_two, logaddexp, log1p, sigmoid, reciprocal, lerp_without_the_sum,
    natural_sums_through_exp2, computed_states, heads_first, width_first_and_rows_flattened,
    softmax_of_a_stack, stacked_by_hand, temporaries_in_place, larger_and_smaller, absolute_difference,
]  # fmt: skip
MANY = [
    softmax, max_exp_sum, einsum, matmul_on_the_last_axis, written_out, chain, tree, stacked_triples,
    online_triples, normalised_triples, ragged, ragged_in_place, chain_that_indexes_twice, accumulated,
    ragged_by_gather,
]  # fmt: skip


def assert_merged(report, places=1):
    assert report.counts["merge"] == fused_calls(report, "merge") == places and not report.declined, report
    left = [
        name for name in called(report, "after") if re.search("exp(?!and)|sigmoid|softmax|lerp|stack", name)
    ]
    assert not left


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("spelling", PAIRS + MANY)
def test_spelling(spelling, grad):
    assert_merged(compare(spelling, pair if spelling in PAIRS else inputs, grad))


@pytest.mark.parametrize("spelling", [heads_first, max_exp_sum])
def test_symbolic_sizes(spelling):
    assert_merged(compare(spelling, pair if spelling in PAIRS else inputs, grad=True, dynamic=True))


@pytest.mark.slow
def test_under_inductor():
    def several(v, s):
        return [each(v, s) for each in (softmax, chain, ragged)], sigmoid(v[2], s[2], v[3], s[3])

    assert_merged(compare(several, inputs, grad=True, options={"strict": True}), 4)


def copied_where_masked(va, sa, vb, sb):
    rows = torch.arange(TOKENS, device=DEVICE) % 3 != 1
    v, s = logaddexp(va, sa, vb, sb)
    va.copy_(torch.where(rows[:, None, None], v, va))
    sa.copy_(torch.where(rows[:, None], s, sa))


def scaled_and_added(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    va.mul_((sa - s).exp()[..., None])
    va += vb * (sb - s).exp()[..., None]
    sa.copy_(s)


def sum_written_first(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    wa, wb = (sa - s).exp(), (sb - s).exp()
    sa.copy_(s)
    va.copy_(va * wa[..., None] + vb * wb[..., None])


@pytest.mark.parametrize("spelling", [copied_where_masked, scaled_and_added, sum_written_first])
def test_in_place(spelling):
    def function(*args):
        spelling(*args)
        return ()

    assert_merged(compare(function, pair))


def test_casts_around_it_are_taken_in():
    def function(v, s):
        out, total = chain(v.float(), s)
        return out.to(v.dtype), total

    report = compare(function, lambda: (inputs()[0].bfloat16(), inputs()[1]), tolerance=1e-2)
    assert_merged(report)
    assert not {"to"} & set(called(report, "after"))


def test_pytorchs_context_parallel_merger():
    module = pytest.importorskip("torch.distributed.tensor.experimental._context_parallel._attention")

    def function(v, s):
        merger = module._SDPAMerger(convert_to_f32=True, seq_dim=1)
        for own_v, own_s in zip(v, s, strict=True):
            merger.step(own_v, own_s, partial=False)
        return merger.results()

    report = compare(function, lambda: (inputs()[0].half(), inputs()[1]), tolerance=2e-3, fullgraph=True)
    assert_merged(report)
    assert report.rewrites[0].detail == "4 states"


def test_two_flex_attention_calls(no_grad):
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def function(q, k, v):
        parts = [
            flex_attention(q, k[:, :, own], v[:, :, own], return_aux=AuxRequest(lse=True))
            for own in (slice(9), slice(9, None))
        ]
        return logaddexp(parts[0][0], parts[0][1].lse, parts[1][0], parts[1][1].lse)[0]

    q, k, v = randn(1, 2, 5, 16), randn(1, 2, 20, 16), randn(1, 2, 20, 16)
    with lora_fused.capture() as report:
        got = torch.compile(function, backend="lora_fused", options=QUICK)(q, k, v)
    assert_close(got, F.scaled_dot_product_attention(q, k, v))
    assert report.counts["merge"] == 1 and "logaddexp" not in called(report, "after")


def test_the_shared_prefix_example(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples/shared_prefix.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "1 place rewritten" in printed and "merge: 1 place" in printed and "equals full" in printed
