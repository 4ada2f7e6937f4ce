"""Each spelling is rewritten whole, and equals eager in its values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support import called, compare, fused_calls, matmuls_left, randint, randn

SPELLINGS = {}


def spelling(places=1, calls=1, left=0, lowest=0):
    def register(function):
        SPELLINGS[function.__name__] = function, places, calls, left, lowest
        return function

    return register


def draw(tokens=12, rank=3, adapters=4, lowest=0, outputs=24):
    ids = randint(lowest, adapters, tokens)
    ids[0] = lowest
    return (
        randn(tokens, 40),
        randn(outputs, 40),
        randn(adapters, rank, 40),
        randn(adapters, outputs, rank),
        ids,
    )


def adapter(x, a, b):
    return F.linear(F.linear(x, a), b)


def gathered(x, a, b, ids):
    return (b[ids] @ (a[ids] @ x[:, :, None]))[:, :, 0]


@spelling()
def plain(x, w, a, b, ids):
    return F.linear(x, w) + adapter(x, a[0], b[0]) * 0.5


@spelling()
def keywords_and_methods(x, w, a, b, ids):
    low = torch.matmul(input=x, other=a[0].t())
    return F.linear(input=x, weight=w).add(low.mm(b[0].transpose(0, 1)).div(4), alpha=3)


@spelling()
def aten_ops(x, w, a, b, ids):
    aten = torch.ops.aten
    low = aten.mm.default(x, aten.t.default(a[0]))
    return aten.sub.Tensor(aten.linear(x, w), aten.mm(low, aten.permute(b[0], [1, 0])))


@spelling()
def in_place(x, w, a, b, ids):
    y = F.linear(x, w, w[:, 0])
    delta = adapter(x, a[0], b[0])
    delta *= 2
    y += delta
    y.addmm_(x @ a[1].T, b[1].T, alpha=0.25)
    return y.relu_()


@spelling()
def columns_first(x, w, a, b, ids):
    return w @ x.T + b[0] @ (a[0] @ x.T)


@spelling()
def one_einsum(x, w, a, b, ids):
    return torch.einsum("...i,oi", x, w) + torch.einsum("or,ri,ti->to", b[0], a[0], x)


@spelling()
def tensordots(x, w, a, b, ids):
    return x @ w.T + torch.tensordot(torch.tensordot(x, a[0], ([1], [1])), b[0].T, 1)


@spelling()
def separate_bias(x, w, a, b, ids):
    return x @ w.T + w[:, 1] + F.linear(F.linear(x, a[0]) * 3, b[0], w[:, 0]) * a[0, 0, 0]


@spelling()
def adapters_summed_first(x, w, a, b, ids):
    return F.linear(x, w) + sum(adapter(x, a[i], b[i]) * (i + 1) for i in range(3))


@spelling()
def scale_for_each_rank_and_token(x, w, a, b, ids):
    return x @ w.T + ((x @ a[0].T) * a[1, :, 0]) @ b[0].T * x[:, :1]


@spelling()
def delta_alone(x, w, a, b, ids):
    return adapter(x, a[0], b[0]).tanh()


@spelling(lowest=-4)
def multiply_then_sum(x, w, a, b, ids):
    low = (a[ids] * x[:, None, :]).sum(-1)
    return x @ w.T + torch.sum(low.unsqueeze(1) * b[ids], dim=2)


@spelling(lowest=-4)
def scale_for_each_adapter(x, w, a, b, ids):
    return x @ w.T + gathered(x, a, b, ids) * b[:, 0, 0][ids][:, None]


@spelling()
def scale_by_another_index(x, w, a, b, ids):
    return x @ w.T + gathered(x, a, b, ids) * b[:, 0, 0][3 - ids][:, None]


@spelling()
def embedding_as_gather(x, w, a, b, ids):
    picked_a = F.embedding(ids, a.flatten(1)).unflatten(1, a.shape[1:])
    picked_b = torch.index_select(b, 0, ids)
    return torch.baddbmm((x @ w.T)[:, None], torch.bmm(x[:, None], picked_a.mT), picked_b.mT).squeeze(1)


@spelling()
def four_axis_banks(x, w, a, b, ids):
    low = torch.einsum("ti,tri->tr", x, a[:, None][ids, 0])
    return x @ w.T + torch.einsum("tr,tor->to", low, b[:, None][ids].squeeze(1))


@spelling()
def scale_from_a_column(x, w, a, b, ids):
    return x @ w.T + gathered(x, a, b, ids) * w[ids, :1]


@spelling()
def one_hot_in_both(x, w, a, b, ids):
    hot = F.one_hot(ids, len(a)).to(x.dtype)
    return x @ w.T + torch.einsum("tr,tl,lor->to", torch.einsum("ti,tl,lri->tr", x, hot, a), hot, b)


@spelling(lowest=-1)
def all_adapters_then_masked(x, w, a, b, ids):
    hot = ids[:, None] == torch.arange(len(a), device=x.device)
    return x @ w.T + torch.einsum("tlr,lor->to", torch.einsum("ti,lri->tlr", x, a) * hot[..., None], b)


@spelling()
def all_outputs_then_chosen(x, w, a, b, ids):
    every = torch.einsum("tlr,lor->tlo", torch.einsum("ti,lri->tlr", x, a), b)
    return x @ w.T + (every * F.one_hot(ids, len(a))[:, :, None]).sum(1)


def concatenated(x, w, a, b, mask):
    return x @ w.T + (x @ a.flatten(0, 1).T * mask) @ b.permute(0, 2, 1).flatten(0, 1)


@spelling(lowest=-1)
def concatenated_by_division(x, w, a, b, ids):
    owner = torch.arange(a.shape[0] * a.shape[1], device=x.device) // a.shape[1]
    return concatenated(x, w, a, b, owner[None, :] == ids[:, None])


@spelling()
def concatenated_by_repeat(x, w, a, b, ids):
    return concatenated(x, w, a, b, F.one_hot(ids, len(a)).repeat_interleave(a.shape[1], dim=1).float())


@spelling()
def concatenated_by_any_mask(x, w, a, b, ids):
    low = (x @ a.flatten(0, 1).T).masked_fill(x[:, : a.shape[0] * a.shape[1]] > 0, 0)
    return x @ w.T + low @ b.mT.flatten(0, 1)


@spelling(lowest=-1)
def masked_loop(x, w, a, b, ids):
    y = x @ w.T
    for i in range(len(a)):
        y += (ids == i).float().unsqueeze(1) * adapter(x, a[i], b[i])
    return y


@spelling(lowest=-1)
def where_loop(x, w, a, b, ids):
    y = x @ w.T
    for i in range(len(a)):
        y = torch.where((ids == i)[:, None], y + adapter(x, a[i], b[i]), y)
    return y


@spelling(lowest=-1)
def where_loop_from_the_base(x, w, a, b, ids):
    y = base = x @ w.T
    for i in range(len(a)):
        y = (base + adapter(x, a[i], b[i])).where(ids[:, None] == i, y)
    return y


@spelling(lowest=-1)
def where_loop_over_deltas(x, w, a, b, ids):
    delta = x.new_zeros(len(x), len(w))
    for i in range(len(a)):
        delta = torch.where(ids[:, None] == i, adapter(x, a[i], b[i]), delta)
    return x @ w.T + delta


@spelling(lowest=-1)
def clamped_twice(x, w, a, b, ids):
    delta = (b[ids.clamp(min=0)] @ (a[ids.clamp(min=0)] @ x[:, :, None]))[:, :, 0]
    return x @ w.T + delta.masked_fill(ids[:, None] < 0, 0)


@spelling(calls=2)
def overlapping_masks(x, w, a, b, ids):
    return x @ w.T + adapter(x, a[0], b[0]) * (ids < 2)[:, None] + adapter(x, a[1], b[1]) * (ids > 0)[:, None]


@spelling(calls=2)
def two_adapters_for_each_token(x, w, a, b, ids):
    return x @ w.T + gathered(x, a, b, ids) + gathered(x, a, b, ids.flip(0))


@spelling()
def lone_expand(x, w, a, b, ids):
    return w[:, 0] + 2 * torch.einsum("tr,tor->to", x[:, : b.shape[2]], b[ids])


@spelling(left=1)
def expand_into_a_slice(x, w, a, b, ids):
    y = torch.cat([x, x @ w.T], 1)
    y[:, 5 : 5 + len(w)] += torch.bmm(b[ids], x[:, : b.shape[2], None]).squeeze(-1)
    return y


@spelling(places=3)
def siblings(x, w, a, b, ids):
    return [(F.linear(x, w[i:]) + gathered(x, a, b[:, i:], ids) * (i + 1)).sin() for i in range(3)]


@spelling()
def checkpointed(*args):
    return checkpoint(plain, *args, use_reentrant=False)


@spelling(places=2, calls=2)
def in_both_branches_of_cond(x, w, a, b, ids):
    return torch.cond(ids[-1] > 1, plain, aten_ops, (x, w, a, b, ids))


def top_three(x, ids, count):
    """Each token's adapters, with a repeat among them at times, and their weights."""
    return torch.stack([ids, ids.flip(0), (ids + 1) % count], 1), x[:, :3].softmax(-1)


@spelling(left=2)
def top_k_in_one_einsum(x, w, a, b, ids):
    chosen, weights = top_three(x, ids, len(a))
    return F.linear(x, w) + torch.einsum("td,tkrd,tkor,tk->to", x, a[chosen], b[chosen], weights)


@spelling(left=2)
def top_k_weighed_and_summed(x, w, a, b, ids):
    chosen, weights = top_three(x, ids, len(a))
    deltas = (b[chosen] @ (a[chosen] @ x[:, None, :, None])).squeeze(-1)
    return F.linear(x, w) + (deltas * weights[..., None]).sum(1) * 0.5


@spelling(left=1)
def top_k_summed(x, w, a, b, ids):
    chosen, _ = top_three(x, ids, len(a))
    return torch.einsum("tkr,tkor->to", torch.einsum("td,tkrd->tkr", x, a[chosen]), b[chosen])


@spelling()
def top_k_apart(x, w, a, b, ids):
    chosen, _ = top_three(x, ids, len(a))
    return torch.einsum("tkr,tkor->tko", torch.einsum("td,tkrd->tkr", x, a[chosen]), b[chosen])


@spelling()
def top_k_shrink(x, w, a, b, ids):
    return torch.einsum("td,tkrd->tkr", x, a[top_three(x, ids, len(a))[0]]).relu()


@spelling()
def by_gather(x, w, a, b, ids):
    own_a, own_b = (bank.gather(0, ids.view(-1, 1, 1).expand(-1, *bank.shape[1:])) for bank in (a, b))
    return F.linear(x, w) + (own_b @ (own_a @ x[:, :, None]))[:, :, 0]


@spelling()
def by_take_along_dim(x, w, a, b, ids):
    own_a, own_b = torch.take_along_dim(a, ids[:, None, None], 0), b.take_along_dim(ids.view(-1, 1, 1), dim=0)
    return F.linear(x, w) + (own_b @ (own_a @ x[:, :, None]))[:, :, 0]


@spelling(left=1)
def top_k_by_gather(x, w, a, b, ids):
    chosen = top_three(x, ids, len(a))[0][:, :, None, None]
    own_a = a.expand(len(x), *a.shape).gather(1, chosen.repeat(1, 1, *a.shape[1:]))
    own_b = b.expand(len(x), *b.shape).gather(1, chosen.expand(-1, -1, *b.shape[1:]))
    return torch.einsum("td,tkrd,tkor->to", x, own_a, own_b)


@spelling()
def all_adapters_then_gathered(x, w, a, b, ids):
    deltas = torch.einsum("ter,eor->teo", torch.einsum("td,erd->ter", x, a), b)
    return F.linear(x, w) + deltas.gather(1, ids[:, None, None].expand(-1, 1, len(w))).squeeze(1)


@spelling(lowest=-4)
def all_adapters_then_indexed(x, w, a, b, ids):
    deltas = torch.einsum("ter,eor->teo", torch.einsum("td,erd->ter", x, a), b)
    return F.linear(x, w) + deltas[torch.arange(len(x), device=x.device), ids]


@spelling(left=1)
def top_k_of_all_adapters(x, w, a, b, ids):
    deltas = torch.einsum("ter,eor->teo", torch.einsum("td,erd->ter", x, a), b)
    return deltas[torch.arange(len(x), device=x.device)[:, None], top_three(x, ids, len(a))[0]].sum(1)


@spelling(left=1)
def top_k_expand_of_a_shared_shrink(x, w, a, b, ids):
    chosen, weights = top_three(x, ids, len(a))
    return torch.einsum("tr,tkor,tk->to", x[:, : b.shape[2]], b[chosen], weights.flip(0))


@spelling()
def every_adapter_weighed(x, w, a, b, ids):
    return torch.einsum("ter,eor->to", torch.einsum("td,erd->ter", x, a) * x[:, : len(a), None], b)


def check(name, grad=False, settings=None, **sizes):
    function, places, calls, left, lowest = SPELLINGS[name]
    report = compare(function, lambda: draw(lowest=lowest, **sizes), grad, **settings or {})
    if name.startswith("top_k") and sizes.get("tokens") == 1:
        left = min(left, matmuls_left(report))  # one token's adapters may be read as one of a higher rank
    assert (report.counts["lora"], fused_calls(report), matmuls_left(report)) == (places, calls, left), report
    assert len(report.graphs) == 1 and not report.declined


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name, grad):
    check(name, grad)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_with_symbolic_sizes(name):
    check(name, settings={"dynamic": True})


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_with_one_token(name):
    check(name, tokens=1)


@pytest.mark.parametrize(
    "sizes", [{"rank": 1}, {"rank": 1, "tokens": 1}, {"outputs": 1}, {"tokens": 70}], ids=str
)
@pytest.mark.parametrize(
    "name", ["plain", "multiply_then_sum", "masked_loop", "lone_expand", "clamped_twice"]
)
def test_awkward_sizes(name, sizes):
    check(name, **sizes)


@pytest.mark.parametrize("name", ["multiply_then_sum", "one_hot_in_both"])
def test_bank_of_one(name):
    function = SPELLINGS[name][0]
    assert matmuls_left(compare(function, lambda: draw(adapters=1))) == 0


@pytest.mark.parametrize("name", ["in_place", "clamped_twice", "where_loop", "siblings", "lone_expand"])
@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
@pytest.mark.slow
def test_under_inductor(name, grad):
    check(name, grad, {"options": {"strict": True}})


@pytest.mark.parametrize(
    "name", ["concatenated_by_division", "concatenated_by_repeat", "all_adapters_then_masked"]
)
def test_a_mask_over_ranks_becomes_routing(name):
    assert fused_calls(compare(SPELLINGS[name][0], draw), "route") == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch_axis", [0, 1])
def test_routed_by_sequence(batch_axis, dynamic):
    def layer(x, w, a, b, ids):
        batch_first = x.movedim(batch_axis, 0)
        return F.linear(x, w) + (batch_first @ a[ids].mT @ b[ids].mT).movedim(0, batch_axis)

    def inputs():
        _, w, a, b, ids = draw(tokens=5)
        return randn(5, 7, 40).movedim(0, batch_axis).contiguous(), w, a, b, ids

    report = compare(layer, inputs, dynamic=dynamic)
    assert (fused_calls(report), matmuls_left(report)) == (1, 0)


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
def test_constant_rows(grad):
    def layer(x, w, a, b, ids):
        y = x @ w.T
        y[[0, -1]] += adapter(x[[0, 11]], a[0], b[0])
        y[[3]] = y[[3]] + adapter(x[[3]], a[1], b[1])
        rows = torch.tensor([7, 4], device=x.device)
        return y.index_add(0, rows, adapter(x[rows], a[2], b[2]))

    report = compare(layer, draw, grad)
    assert (fused_calls(report), matmuls_left(report)) == (1, 0)


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
def test_top_k_matrices_summed_first(grad):
    def shrink(x, w, a, b, ids):
        return (a[top_three(x, ids, len(a))[0]] * x[:, :3, None, None]).sum(1) @ x[:, :, None]

    report = compare(shrink, draw, grad)
    assert fused_calls(report) == 1 and "matmul" not in called(report, "after")


@pytest.mark.slow
def test_more_separate_adapters_than_one_launch_takes():
    report = compare(masked_loop, lambda: draw(adapters=40, tokens=50))
    assert (report.counts["lora"], fused_calls(report), matmuls_left(report)) == (1, 2, 0)
