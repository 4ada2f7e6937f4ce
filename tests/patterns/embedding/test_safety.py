"""What the embedding rule must leave alone, and the errors and gradients that it must keep."""

import pytest
import torch
import torch.nn.functional as F

import lora_fused
from lora_fused_kernels.embedding.lookup import MAX_TABLES
from support import DEVICE, QUICK, assert_close, called, compare, ints, on_cpu_only, randint, randn

VOCAB, WIDTH = 11, 20


def inputs():
    return randint(0, VOCAB, 30), randn(VOCAB, WIDTH), randn(VOCAB, WIDTH)


def plain_lookup(tokens, base, other):
    return F.embedding(tokens, base)


def mask_varies_by_column(tokens, base, other):
    return torch.where(base[tokens] > 0, base[tokens], other[tokens])


def rows_are_added(tokens, base, other):
    return F.embedding(tokens, base.index_add(0, ints(2, 7), other[:2]))


def masks_overlap(tokens, base, other):
    return base[tokens] * (tokens <= 5)[:, None] + other[tokens] * (tokens >= 5)[:, None]


def masks_of_other_tokens(tokens, base, other):
    return base[tokens] * (tokens < 5)[:, None] + other[tokens] * (tokens.flip(0) >= 5)[:, None]


def columns_are_replaced(tokens, base, other):
    return F.embedding(tokens, base.index_copy(1, ints(2, 7), other[:, :2]))


def head_sums_over_the_replaced_axis(tokens, base, other):
    return other.T @ base.index_copy(0, ints(2, 7), other[:2])


def elements_are_scattered(tokens, base, other):
    return base.masked_scatter(other > 0, other)


def rows_are_truncated(tokens, base, other):
    return torch.where(tokens[:, None] > 4, base[tokens], (other * 3).long()[tokens])


def activations_are_picked(tokens, base, other):
    return torch.cat([base.tanh(), other.tanh()])[tokens]


@pytest.mark.parametrize(
    "look_alike",
    [
        plain_lookup, columns_are_replaced, head_sums_over_the_replaced_axis, elements_are_scattered,
        activations_are_picked, rows_are_truncated,
    ],
)  # fmt: skip
def test_left_alone(look_alike):
    report = compare(look_alike, inputs)
    assert not report.rewrites and not report.declined


def elements_are_filled(tokens, base, other):
    rows = base[tokens]
    return rows.masked_scatter(rows > 0, other[tokens])


def looked_up_without_grad(tokens, base, other):
    with torch.no_grad():
        rows = base[tokens]
    return torch.where(tokens[:, None] > 4, rows, other[tokens])


def rows_escape(tokens, base, other):
    rows = base[tokens]
    return torch.where(tokens[:, None] > 4, rows, other[tokens]), rows


@pytest.mark.parametrize(
    ("function", "says", "node"),
    [
        (mask_varies_by_column, "varies along", "gt"),
        (elements_are_filled, "varies along", "gt"),
        (rows_are_added, "rows are added", "index_add"),
        (masks_overlap, "not known to be opposites", "add"),
        (masks_of_other_tokens, "not known to be opposites", "add"),
        (looked_up_without_grad, "grad mode changes", "rows"),
        (rows_escape, "also used elsewhere", "rows"),
    ],
)
def test_a_near_miss_has_its_reason(function, says, node):
    report = compare(function, inputs, grad=function in (looked_up_without_grad, rows_escape))
    assert not report.rewrites
    assert [(says in each.reason, each.node) for each in report.declined] == [(True, node)]


def test_too_many_tables_are_declined_once():
    def function(tokens, tables):
        out = tables[0][tokens]
        for i in range(1, len(tables)):
            out = torch.where(tokens[:, None] == i, tables[i][tokens], out)
        return out

    report = compare(function, lambda: (randint(0, 40, 30), randn(MAX_TABLES + 3, 40, WIDTH)))
    assert [f"{MAX_TABLES + 3} tables" in each.reason for each in report.declined] == [True]
    assert report.counts["embedding"] == 1


def table_is_returned(tokens, base, other):
    table = base.clone()
    table[[2, 7]] = other[:2]
    return F.embedding(tokens, table), table


def table_is_read_before_and_after(tokens, base, other):
    table = base * 2
    before = F.embedding(tokens, table).tanh()
    table[[2, 7]] = other[:2]
    return before, F.embedding(tokens, table)


def written_rows_are_a_table(tokens, base, other):
    rows = other * 2
    rows += base
    return F.embedding(tokens + 5, torch.cat([base, rows]))


def rounding_is_kept(tokens, base, other):
    return F.embedding(tokens, torch.cat([base.bfloat16().float()[:5], other[5:]]))


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    "function",
    [table_is_returned, table_is_read_before_and_after, written_rows_are_a_table, rounding_is_kept],
)
def test_what_others_read_stays(function, grad):
    assert compare(function, inputs, grad, 1e-2 if grad and function is rounding_is_kept else 1e-6).rewrites


def test_a_table_that_changes_before_the_choice():
    def function(tokens, base, other):
        rows = F.embedding(tokens, base)
        base.add_(1)
        return torch.where(tokens[:, None] > 4, rows, other[tokens])

    report = compare(function, inputs)
    assert not report.rewrites and "changed in place" in report.declined[0].reason


def test_a_table_that_trains_gets_our_backward():
    report = compare(plain_lookup, inputs, grad=True)
    assert report.counts["embedding"] == 1 and "embedding" not in called(report, "after")


@pytest.mark.parametrize("option", [{"sparse": True}, {"max_norm": 1.0}], ids=lambda o: next(iter(o)))
def test_special_embeddings_are_declined(option):
    def function(tokens, base, other):
        return torch.where(tokens[:, None] > 4, F.embedding(tokens, base, **option), other[tokens])

    report = compare(function, inputs)
    assert not report.rewrites and next(iter(option)) in report.declined[0].reason


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, eager may keep either of the two")
@pytest.mark.parametrize("use", [F.embedding, lambda tokens, table: F.linear(table[0, None].detach(), table)])
def test_a_row_that_is_replaced_twice(use):
    def function(tokens, base, other, index):
        return use(tokens, base.index_copy(0, index, other[:3])).tanh()

    assert compare(function, lambda: (*inputs(), ints(4, 1, 4)), grad=True).rewrites


def replaced(tokens, base, other, index):
    return F.embedding(tokens, base.index_copy(0, index, other[:1]))


def chosen(tokens, base, other, index):
    return torch.where(tokens[:, None] == 1, other[index], F.embedding(tokens, base))


def head(tokens, base, other, index):
    return F.linear(other, base.index_copy(0, index, other[:1]))


def filled(tokens, base, other, index):
    return base[tokens].masked_scatter(tokens[:, None] >= index, other[:1])


@on_cpu_only
@pytest.mark.parametrize(
    ("function", "token", "index"),
    [
        (replaced, -1, 0), (replaced, VOCAB, 0), (replaced, 0, -1), (replaced, 0, VOCAB),
        (chosen, -1, 0), (chosen, VOCAB, 0), (chosen, 0, VOCAB), (head, 0, -1), (filled, 2, 1),
    ],
)  # fmt: skip
def test_out_of_range_is_an_error_even_where_it_is_not_used(function, token, index):
    arguments = ints(token, 2), *inputs()[1:], ints(index)
    with pytest.raises((IndexError, RuntimeError)):
        function(*arguments)
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(function, backend="lora_fused", options=QUICK)(*arguments)


def test_a_frozen_table_gets_no_gradient_of_its_size():
    base, rows = randn(5000, WIDTH), randn(1, WIDTH).requires_grad_()
    fast = torch.compile(replaced, backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report:
        out = fast(ints(3, 4, 3), base, rows, ints(3))
    with torch.profiler.profile(record_shapes=True) as profile:
        out.sum().backward()
    assert report.counts["embedding"] == 1
    assert_close(rows.grad, torch.full((1, WIDTH), 2.0, device=DEVICE))
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [1, WIDTH] in shapes and [5000, WIDTH] not in shapes


def test_a_symbol_that_the_rewrite_itself_finds_equal_to_another():
    def function(tokens, table, rows):
        table = table.clone()
        table[[4, 0, 9]] = rows
        return F.embedding(tokens, table)

    report = compare(function, lambda: (randint(0, 13, 2, 1, 3), randn(13, 33), randn(3, 33)), dynamic=True)
    assert report.counts["embedding"] == 1
