"""Ways to override an embedding. Each must be rewritten, with eager's values and gradients."""

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, called, compare, fused_calls, ints, randint, randn

ROWS, LENGTH, VOCAB, WIDTH, ADAPTERS = 4, 6, 11, 20, 3
REPLACED = [2, 7, 9]


def inputs():
    tables = randn(ADAPTERS, VOCAB, WIDTH)
    return randint(0, VOCAB, ROWS, LENGTH), randn(VOCAB, WIDTH), tables, randint(-1, ADAPTERS, ROWS, 1)


def where_over_two_lookups(tokens, base, tables, ids):
    return torch.where(ids[..., None] == -1, F.embedding(tokens, base), tables[ids.clamp(min=0), tokens])


def wrapping_indices(tokens, base, tables, ids):
    return base[tokens - VOCAB].where((ids < 0).unsqueeze(-1).repeat(1, LENGTH, WIDTH), tables[ids, tokens])


def loop_over_tables(tokens, base, tables, ids):
    out = F.embedding(tokens, base, padding_idx=-2)
    for i in range(ADAPTERS):
        out = torch.where(ids[..., None] == i, F.embedding(tokens, tables[i], padding_idx=i), out)
    return out


def flattened_bank(tokens, base, tables, ids):
    return F.embedding(tokens + ids.clamp(min=0) * VOCAB, tables.view(-1, WIDTH))


def concatenated_bank(tokens, base, tables, ids):
    return F.embedding(tokens + (ids + 1) * VOCAB, torch.cat([base[None], tables]).flatten(0, 1))


def stacked_tables(tokens, base, tables, ids):
    return torch.stack([tables[0], tables[1], tables[2], base])[ids, tokens]


def bank_with_the_vocabulary_first(tokens, base, tables, ids):
    return tables.transpose(0, 1)[tokens, ids]


def table_then_row(tokens, base, tables, ids):
    return tables[ids[:, 0]][torch.arange(ROWS, device=DEVICE)[:, None], tokens]


def index_select_and_gather(tokens, base, tables, ids):
    flat = tokens.flatten()
    own = tables[1].gather(0, flat[:, None].expand(-1, WIDTH))
    return torch.where(flat[:, None] > 4, own, base.index_select(0, flat))


def taken_along_the_vocabulary(tokens, base, tables, ids):
    own = torch.take_along_dim(tables[1][None], tokens[..., None], 1)
    return torch.where(ids[..., None] < 0, base[tokens], own)


def gathered_from_each_rows_table(tokens, base, tables, ids):
    return tables[ids[:, 0]].gather(1, tokens[..., None].expand(-1, -1, WIDTH))


def one_hot_product(tokens, base, tables, ids):
    return torch.where(ids[..., None] < 0, F.one_hot(tokens, VOCAB).float() @ base, tables[ids, tokens])


def multiplied_by_masks(tokens, base, tables, ids):
    own = (ids >= 0).unsqueeze(-1).float()
    return F.embedding(tokens, base) * (1 - own) + own * tables[ids, tokens]


def zeroed_and_added(tokens, base, tables, ids):
    known = F.embedding(tokens.clamp(max=5), base).masked_fill((tokens > 5)[..., None], 0)
    return known + F.embedding(tokens, tables[0]) * (tokens >= 6)[..., None]


def scaled_each_its_own_way(tokens, base, tables, ids):
    return torch.where(ids[..., None] < 0, F.embedding(tokens, base) * 3, tables[ids, tokens] * base[0, 0])


def mixed_dtypes(tokens, base, tables, ids):
    return torch.where(ids[..., None] < 0, F.embedding(tokens, base.half()), tables[ids, tokens].half())


def rows_restacked(tokens, base, tables, ids):
    first, second = F.embedding(tokens[[0, 2, 3]], base), F.embedding(tokens[[1]], tables[0], padding_idx=3)
    return torch.stack([first[0], second[0], first[1], first[2]])


def scaled_by_frequency(tokens, base, tables, ids):
    rows = F.embedding(tokens, base, padding_idx=0, scale_grad_by_freq=True)
    return torch.where(ids[..., None] < 0, rows, tables[ids, tokens])


def index_copy(tokens, base, tables, ids):
    table = base.index_copy(dim=0, index=torch.tensor(REPLACED).to(DEVICE), source=tables[0, :3])
    return F.embedding(input=tokens, weight=table, padding_idx=7)


def indexed_write(tokens, base, tables, ids):
    table = base.clone()
    table[[2, -1]] = tables[0, :2]
    table[4:6] = tables[1, :2]
    table[5] = tables[2, 0]
    return table[tokens]


def replaced_at_run_time(tokens, base, tables, ids):
    return F.embedding(tokens, base.index_copy(0, (tokens[0, 0] + ints(0, 3, 4)) % VOCAB, tables[0, :3]))


def index_put_and_scatter(tokens, base, tables, ids):
    table = base.index_put((ids[0] - 1,), tables[0, :1])
    table = table.scatter(0, ints(*REPLACED)[:, None].expand(-1, WIDTH), tables[1, :3])
    return torch.where(ids[..., None] < 0, F.embedding(tokens, base), torch.embedding(table, tokens))


def added_vocabulary(tokens, base, tables, ids):
    tokens = tokens + 4
    added = tokens >= VOCAB
    known = F.embedding(tokens.masked_fill(added, 0), base)
    return torch.where(added[..., None], F.embedding((tokens - VOCAB).clamp(min=0), tables[0]), known)


def concatenated_vocabulary(tokens, base, tables, ids):
    return F.embedding(tokens + 4, torch.cat([base, tables[0, :5]]))


def special_token(tokens, base, tables, ids):
    return torch.where((tokens == 3)[..., None], tables[0, 0], F.embedding(tokens, base))


def special_token_written(tokens, base, tables, ids):
    rows = F.embedding(tokens, base)
    rows[tokens == 3] = tables[0, 0]
    return rows


def placeholders(tokens, base, tables, ids):
    rows = F.embedding(tokens, base) * 2
    return rows.masked_scatter((tokens < 3)[..., None].expand_as(rows), tables)


def placeholders_written(tokens, base, tables, ids):
    rows = F.embedding(tokens, base)
    rows[(torch.arange(LENGTH, device=DEVICE) == ids + 1)] = tables[0, :ROWS]
    return rows


def placeholders_by_position(tokens, base, tables, ids):
    return F.embedding(tokens.flatten(), base).index_copy(0, tokens[0, 0] + ints(0, 3, 4), tables[0, :3])


def tied_head(tokens, base, tables, ids):
    table = base.clone()
    table[REPLACED] = tables[0, :3]
    return F.linear(F.embedding(tokens, table).tanh(), table, base[:, 0])


def head_with_run_time_rows(tokens, base, tables, ids):
    return tables[1] @ base.index_copy(0, (tokens[0, 0] + ints(0, 3, 4)) % VOCAB, tables[0, :3]).T


def adapter(tokens, tables, rank, which=0):
    a, b = tables[which].T[:rank], tables[which, :rank].T
    return F.embedding(tokens, a.T, padding_idx=1) @ b.T


def one_adapter(tokens, base, tables, ids):
    return F.embedding(tokens, base) * 2 + adapter(tokens, tables, 4) * 0.5 * base[0, 0]


def two_adapters_one_masked(tokens, base, tables, ids):
    out = F.embedding(tokens, base) + adapter(tokens, tables, 1)
    return torch.where(ids[..., None] == 1, out + adapter(tokens, tables, 3, 1), out)


def adapters_by_rows(tokens, base, tables, ids):
    out = F.embedding(tokens, base)
    out[[0, 3]] += adapter(tokens[[0, 3]], tables, 4) * 2
    out[[1]] += adapter(tokens[[1]], tables, 3, 1) * base[0, 0]
    return out


def bank_of_adapters(tokens, base, tables, ids):
    a, b = tables.mT[:, :4], tables[:, :4]
    return base.detach()[tokens] + a[ids, :, tokens] @ b[ids[:, 0]]


SPELLINGS = [
    where_over_two_lookups, wrapping_indices, loop_over_tables, flattened_bank, concatenated_bank,
    stacked_tables, bank_with_the_vocabulary_first, table_then_row, index_select_and_gather, one_hot_product,
    multiplied_by_masks, zeroed_and_added, scaled_each_its_own_way, mixed_dtypes, rows_restacked,
    scaled_by_frequency, index_copy, indexed_write, replaced_at_run_time, index_put_and_scatter,
    added_vocabulary, concatenated_vocabulary, special_token, special_token_written, placeholders,
    placeholders_written, placeholders_by_position, tied_head, head_with_run_time_rows, one_adapter,
    two_adapters_one_masked, adapters_by_rows, bank_of_adapters, taken_along_the_vocabulary,
    gathered_from_each_rows_table,
]  # fmt: skip
TABLE_SIZED_WORK = {"embedding", "index_copy", "index_put", "masked_scatter", "scatter", "setitem", "clone"}


def assert_rewritten(report, places=1):
    assert report.counts["embedding"] == places and not report.declined, report
    assert fused_calls(report, "lookup|patched_linear") >= places
    assert not TABLE_SIZED_WORK & set(called(report, "after"))


@pytest.mark.parametrize("grad", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling, grad):
    tolerance = 2e-3 if spelling is mixed_dtypes else 1e-4
    assert_rewritten(compare(spelling, inputs, grad, tolerance), 2 if spelling is tied_head else 1)


@pytest.mark.parametrize("spelling", [where_over_two_lookups, concatenated_bank, placeholders, tied_head])
def test_symbolic_sizes(spelling):
    report = compare(spelling, inputs, grad=True, dynamic=True)
    assert_rewritten(report, 2 if spelling is tied_head else 1)


@pytest.mark.slow
def test_under_inductor():
    def several(*args):
        return [each(*args) for each in (scaled_by_frequency, index_copy, rows_restacked, placeholders)]

    assert_rewritten(compare(several, inputs, grad=True, options={"strict": True}), 4)


@pytest.mark.parametrize("first_added", [VOCAB - 3, VOCAB], ids=["some", "none"])
def test_a_count_that_data_decides(first_added):
    def function(tokens, base, tables, ids):
        added = tokens >= first_added
        rows = F.embedding(tokens.masked_fill(added, 0), base)
        rows[added] = F.embedding(tokens[added] - first_added, tables[0])
        return rows

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # torch 2.9 must be told
        report = compare(function, inputs, fullgraph=True)
    assert report.counts["embedding"] == 1 and "setitem" not in called(report, "after")
