"""Each op on the device, forward and backward, beside the same op in float64 on the CPU."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lora_fused import ops
from lora_fused_kernels.embedding.heads import routed_linear
from lora_fused_kernels.lora.projection import project
from lora_problems import expected, projection
from support import assert_close, ints, randint, randn, rms_error
from xla_support import no_fallback, to_cpu, to_xla


def floats(tree):
    return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def with_gradients(function, inputs):
    leaves = [each.requires_grad_() for each in floats(inputs)]
    outputs = tree_leaves(function(*inputs))
    loss = sum(each.nan_to_num(0, 0, 0).float().sin().sum() for each in outputs)
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)]


def widened(tree):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def states(*shape):
    v, s = randn(*shape, 2, 5), randn(*shape, 2) * 4
    v[0], s[0] = math.nan, -math.inf
    s[0, ..., 1] = math.inf  # flash-attention's mark for no keys
    return v, s


def routed(*shape):
    return randn(7, 6), randn(3, *shape, 4, 6)


IDS = [2, -1, 0, 0, 1, -1, 2]
CALLS = {
    "bgmv": lambda: (*routed(1), ints(*IDS)),
    "bgmv_shrink": lambda: (*routed(), ints(*IDS).int(), 0.5),
    "bgmv_expand": lambda: (*routed(), randn(1, 5), ints(*IDS)),
    "bgmv_expand_slice": lambda: (*routed(), randn(7, 9), ints(*IDS), 2, 4),
    "bgmv_embed": lambda: (randint(0, 5, 7), randn(3, 5, 4), randn(5, 4), ints(*IDS)),
    "embedding": lambda: (randn(5, 4), randint(0, 5, 3, 6), 1, True),
    "merge_state": lambda: (*states(3), *states(3)),
    "merge_states": lambda: states(3, 4),
    "variable_length_merge_states": lambda: (*states(7), ints(0, 3, 3, 6)),
}


@pytest.mark.parametrize("name", CALLS)
def test_op(name):
    op, inputs = getattr(ops, name), CALLS[name]()
    with no_fallback():
        got = to_cpu(with_gradients(op, to_xla(inputs)))
    assert_close(widened(got), with_gradients(op, widened(inputs)))


def test_embedding_backward_counts_in_float32():
    grad, tokens = torch.ones(1000, 3, dtype=torch.bfloat16), torch.ones(1000, dtype=torch.int64)
    assert to_cpu(ops.embedding_backward(*to_xla((grad, tokens)), 2)).tolist() == [[0] * 3, [1000] * 3]


def test_merge_in_place_leaves_masked_rows():
    inputs = [*states(3), randn(3, 2, 5), randn(3, 2), torch.tensor([True, False, True])]
    there = to_xla(inputs)
    for each in (there, inputs):
        ops.merge_state_in_place(*each)
    assert_close(to_cpu(there[:2]), inputs[:2])


def test_saved_heads():
    inputs = randn(6, 4), [randn(5, 4) for _ in range(3)], [randn(5) for _ in range(3)], ints(2, 0, 2).int()
    got = to_cpu(with_gradients(routed_linear, (*to_xla(inputs), torch.float32)))
    assert_close(widened(got), with_gradients(routed_linear, (*widened(inputs), torch.float64)))


@pytest.mark.parametrize(
    ("form", "ranks", "pallas"),
    [("bank", (3, 3, 3), 0), ("bank", (3, 3, 3), 1), ("separate", (1, 12, 3), 0), ("dense", (8, 3), 0)],
)
def test_projection(form, ranks, pallas, monkeypatch):
    monkeypatch.setenv("LORA_FUSED_PALLAS", str(pallas))
    p = projection(form=form, ranks=ranks, widths=(17, 8), extras=True)
    with no_fallback():
        got = to_cpu(with_gradients(project, to_xla(p)))
    assert_close(got, with_gradients(lambda *args: expected(p), p))


@pytest.mark.parametrize("adapter_dtype", [torch.bfloat16, torch.float32])
def test_half_precision_is_no_worse_than_eager(adapter_dtype):
    p = projection(widths=(40,), dtype=torch.bfloat16, adapter_dtype=adapter_dtype)
    (got,), (eager,), (want,) = to_cpu(project(*to_xla(p))), expected(p), expected(p, torch.float64)
    assert got.dtype == torch.bfloat16 and rms_error(got, want) <= 2 * rms_error(eager, want)


def test_an_index_out_of_range_gives_nan_in_its_row_alone():
    bad = ints(0, 3, -2, 2**32, 1, -(2**32), 2)
    rows = [ops.bgmv(*to_xla((randn(7, width), randn(3, 4, width), bad))) for width in (2, 6)]
    rows.append(ops.embedding(*to_xla((randn(3, 4), bad))))
    for each in to_cpu(rows):
        assert each.isnan().tolist() == [[not 0 <= index < 3] * 4 for index in bad]


def test_a_malformed_indptr_gives_nan():
    merged = ops.variable_length_merge_states(*to_xla((*states(7), ints(0, 9, 3))))
    assert all(each.isnan().all() for each in to_cpu(merged))


def test_no_tokens():
    assert to_cpu(ops.bgmv(*to_xla((randn(0, 6), randn(3, 4, 6), randint(0, 1, 0))))).shape == (0, 4)


def test_float64_is_refused():
    with pytest.raises(TypeError, match="no float64 kernels"):
        ops.bgmv(*to_xla(widened((*routed(), ints(*IDS)))))
