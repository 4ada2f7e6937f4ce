"""What only looks like a merge, and what a real one must keep."""

import math

import pytest
import torch

import lora_fused
from support import QUICK, assert_close, compare, ints, on_cpu_only, randn, rms_error


def pair():
    return randn(7, 3, 24), randn(7, 3) * 5, randn(7, 3, 24), randn(7, 3) * 5


def merged(va, sa, vb, sb, weight=torch.exp, total=lambda each: each):
    top = torch.maximum(sa, sb)
    wa, wb = weight(sa - top)[..., None], weight(sb - top)[..., None]
    return (va * wa + vb * wb) / total(wa + wb), top + (wa + wb).log()[..., 0]


def epsilon(*args):
    return merged(*args, total=lambda each: each + 1e-20)


def clamped_total(*args):
    return merged(*args, total=lambda each: each.clamp(min=1e-9))


def clamped_exponent(*args):
    """A merge of the clamped values, which are then its inputs."""
    return merged(*args, weight=lambda each: each.clamp(min=-2).exp())


def rounded_exponent(*args):
    return merged(*args, weight=lambda each: each.bfloat16().float().exp())


def rounded_weight(*args):
    return merged(*args, weight=lambda each: each.exp().half().float())


def bases_differ_between_the_states(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    return va * (sa - s).exp()[..., None] + vb * (sb - s).exp2()[..., None]


def one_weight_twice(va, sa, vb, sb):
    weight = torch.sigmoid(sa - sb)[..., None]
    return va * weight + vb * weight


def weights_of_other_rows(va, sa, vb, sb):
    sa, sb, va, vb = sa[:3], sb[:3], va[:3], vb[:3]
    return va * torch.sigmoid(sa - sb)[..., None] + vb * torch.sigmoid(sb - sa).T[..., None]


def value_depends_on_the_sum(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    return va * (sa - s).exp()[..., None] + (vb + s[..., None]) * (sb - s).exp()[..., None], s


def right_in_one_order_only(va, sa, vb, sb):
    return torch.lerp(va, vb, torch.sigmoid((sb - sa).abs())[..., None])


def gate(va, sa, vb, sb):
    return torch.lerp(va, vb, sa.sigmoid()[..., None])


def attention_of_one_query(va, sa, vb, sb):
    scores = ((va * vb[:1]).sum(-1) / 5).masked_fill(sa > 9, -math.inf)
    return (scores.softmax(0)[..., None] * vb).sum(0)


def attention_with_given_scores(va, sa, vb, sb):
    return sa.softmax(-1) @ va[0]


def softmax_over_another_axis(va, sa, vb, sb):
    return (sa[:3].softmax(1)[..., None] * va[:3]).sum(0)


def owners_differ(va, sa, vb, sb):
    total = sa.new_zeros(2, 3).index_add(0, ints(0, 1, 0, 1, 0, 1, 0), sa.exp())
    return (
        va.new_zeros(2, 3, 24).index_add(0, ints(0, 0, 0, 1, 1, 1, 1), va * sa.exp()[..., None])
        / total[..., None]
    )


@pytest.mark.parametrize(
    "look_alike",
    [
        value_depends_on_the_sum, one_weight_twice, gate,
        bases_differ_between_the_states, weights_of_other_rows, attention_of_one_query,
        attention_with_given_scores, softmax_over_another_axis, right_in_one_order_only,
    ],
)  # fmt: skip
def test_left_alone(look_alike):
    report = compare(look_alike, pair)
    assert not report.rewrites and not report.declined


def stacked_epsilon(va, sa, vb, sb):
    weights = (sa - sa.amax(1, keepdim=True)).exp()[..., None]
    return ((va * weights).sum(1) / (weights.sum(1) + 1e-6) * 2).sin()


@pytest.mark.parametrize(
    ("function", "says", "node"),
    [
        (epsilon, "exactly the sum", "truediv"),
        (clamped_total, "exactly the sum", "truediv"),
        (owners_differ, "exactly the sum", "truediv"),
        (stacked_epsilon, "exactly the sum", "truediv"),
        (rounded_weight, "rounded to torch.float16", "half"),
    ],
)
def test_a_near_miss_has_its_reason(function, says, node):
    report = compare(function, pair)
    assert not report.rewrites
    assert [(says in each.reason, each.node) for each in report.declined] == [(True, node)]


def sum_in_another_base(*args):
    return merged(*args, weight=torch.exp2)


def swapped_weights(va, sa, vb, sb):
    return merged(vb, sa, va, sb)


def sum_is_changed_before_the_value_is_made(va, sa, vb, sb):
    s = torch.logaddexp(sa, sb)
    wa, wb = (sa - s).exp()[..., None], (sb - s).exp()[..., None]
    s.T.add_(1)
    return va * wa + vb * wb, s, wa


def first_merge_is_returned(va, sa, vb, sb):
    first = merged(va, sa, vb, sb)
    return merged(*first, va.sin(), sb.sin()), first


def chain_changes_its_base(va, sa, vb, sb):
    return merged(*merged(va, sa, vb, sb), va.sin(), sb.sin(), weight=torch.exp2)


def chain_reuses_a_buffer(va, sa, vb, sb):
    first = merged(va, sa, vb, sb)
    vb.mul_(2)
    return merged(*first, vb, sb)


@pytest.mark.parametrize(
    ("function", "places"),
    [
        (sum_in_another_base, 1), (swapped_weights, 1), (clamped_exponent, 1), (rounded_exponent, 1),
        (sum_is_changed_before_the_value_is_made, 1), (first_merge_is_returned, 2),
        (chain_changes_its_base, 2), (chain_reuses_a_buffer, 2),
    ],
)  # fmt: skip
def test_only_the_identity_is_replaced(function, places):
    assert compare(function, pair).counts["merge"] == places


def test_a_chain_passes_no_gradient_through_no_grad():
    def function(va, sa, vb, sb):
        with torch.no_grad():
            first = merged(va, sa, vb, sb)
        return merged(*first, vb.sin(), sb.sin())

    assert compare(function, pair, grad=True).counts["merge"] == 2


def test_a_half_written_result_that_is_read_stays():
    def function(va, sa, vb, sb):
        share = torch.sigmoid(sa - sb)[..., None]
        half = va.mul_(share).sum()
        return va.add_(vb * (1 - share)), half

    report = compare(function, pair)
    assert not report.rewrites and "half written" in report.declined[0].reason


def test_a_long_axis_is_declined():
    report = compare(lambda v, s: (s.softmax(0)[:, None] * v).sum(0), lambda: (randn(300, 8), randn(300)))
    assert not report.rewrites and "300 states" in report.declined[0].reason


def test_a_chain_longer_than_one_launch_is_cut():
    def function(v, s):
        state = v[0], s[0]
        for i in range(1, 20):
            state = merged(*state, v[i], s[i])
        return state

    with lora_fused.capture() as report:
        v, s = randn(20, 2, 8), randn(20, 2)
        assert_close(torch.compile(function, backend="lora_fused", options=QUICK)(v, s), function(v, s))
    assert [rewrite.detail for rewrite in report.rewrites] == ["5 states", "16 states"]


def test_empty_states_give_no_nan_and_half_precision_no_loss():
    va, sa, vb, sb = (each.bfloat16() for each in pair())
    fast = torch.compile(merged, backend="lora_fused", options=QUICK)
    want = merged(va.double(), sa.double(), vb.double(), sb.double())[0]
    assert rms_error(fast(va, sa, vb, sb)[0], want) < rms_error(merged(va, sa, vb, sb)[0], want)
    sa[:2], sb[:1], va[:2] = -math.inf, -math.inf, math.nan
    v, s = fast(va, sa, vb, sb)
    assert not v[0].any() and (s[0] == -math.inf).all()
    assert torch.equal(v[1], vb[1]) and torch.equal(s[1], sb[1])


@on_cpu_only
@pytest.mark.parametrize("owner", [-1, 2])
def test_an_owner_out_of_range_is_an_error(owner):
    def function(v, s, owners):
        total = s.new_zeros(2).index_add(0, owners, s.exp())
        return v.new_zeros(2, 8).index_add(0, owners, v * s.exp()[:, None]) / total[:, None]

    with pytest.raises(IndexError, match=f"owner {owner} is out of range"):
        torch.compile(function, backend="lora_fused", options=QUICK)(randn(3, 8), randn(3), ints(0, owner, 1))


@pytest.mark.parametrize("escapes", ["value", "weight"])
def test_a_chain_keeps_the_writes_that_an_escaping_step_needs(escapes):
    def chain(v, s):
        total = torch.logaddexp(s[0], s[1])
        first = (v[0] * (s[0] - total).exp_()[:, None]).add_(v[1] * (s[1] - total).exp_()[:, None]) * 1
        whole = torch.logaddexp(total, s[2])
        weight = (total - whole).exp_()
        part = first * weight[:, None]
        return part + v[2] * (s[2] - whole).exp()[:, None], part if escapes == "value" else weight

    assert compare(chain, lambda: (randn(3, 5, 8), randn(3, 5))).counts["merge"]


def test_an_input_that_its_own_reader_overwrites():
    def function(va, sa, vb, sb):
        with torch.no_grad():
            hidden = sa.T  # the proof cannot see behind this, so the differences become the inputs
        top = hidden.maximum(sb)
        wa, wb = (hidden - top).exp(), (sb - top).exp_()
        total = wa.clone().add_(wb)
        early = top + total.log()
        return (va * wa[..., None] + vb * wb[..., None]) / total[..., None], early, wb + 1

    compare(function, lambda: (randn(3, 3, 8), randn(3, 3), randn(3, 3, 8), randn(3, 3)))


def test_a_stacked_near_miss_with_several_terms():
    def function(v, s):
        weights = (s - s.amax(1, keepdim=True)).exp()
        return (v * (weights / weights.sum(1, keepdim=True).tanh())[..., None]).sum(1)

    assert not compare(function, lambda: (randn(5, 3, 8), randn(5, 3))).rewrites


def test_symbolic_sizes_that_einsum_divides():
    def function(v, s):
        return torch.einsum("abc,abcd->acd", s.softmax(1), v), s.logsumexp(1)

    assert compare(function, lambda: (randn(3, 3, 3, 3), randn(3, 3, 3)), dynamic=True).counts["merge"] == 1


def test_sixteen_states_written_out_fit_the_budget():
    def function(v, s):
        top = s.amax(0)
        weights = [(each - top).exp() for each in s]
        total = sum(weights[1:], weights[0])
        parts = [own * (weight / total)[:, None] for own, weight in zip(v, weights, strict=True)]
        return sum(parts[1:], parts[0])

    report = compare(function, lambda: (randn(16, 5, 8), randn(16, 5)))
    assert [each.detail for each in report.rewrites] == ["16 states"] and not report.declined


def test_algebra_stops_at_its_budget():
    def function(v, s):
        for i in range(14):  # each factor doubles the number of terms
            v = v * (s[i].exp()[:, None] + 1)
        return v

    report = compare(function, lambda: (randn(5, 8), randn(14, 5)))
    assert not report.rewrites and ["too large" in each.reason for each in report.declined] == [True]
