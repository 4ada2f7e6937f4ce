"""The merge ops against a softmax in float64."""

import itertools
import math

import pytest
import torch

from lora_fused import ops
from lora_fused_kernels.merge.merge import merge_alone, merge_in_place
from lora_fused_kernels.merge.problem import Merge
from support import DEVICE, assert_close, ints, needs_gpu, on_cpu_only, randint, randn, run_python

INF = math.inf


def merged(v, s, base=2):
    """States on the first axis."""
    s = s.double() * math.log(base)
    return (s.softmax(0)[..., None] * v).sum(0).to(v.dtype), (s.logsumexp(0) / math.log(base)).float()


def by_segment(v, s, members):
    return tuple(map(torch.stack, zip(*(merged(v[own], s[own]) for own in members), strict=True)))


def with_gradients(outputs, inputs):
    weights = [
        torch.linspace(-1, 2, out.numel(), device=DEVICE).view_as(out).to(out.dtype) for out in outputs
    ]
    return outputs, torch.autograd.grad(outputs, inputs, weights)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)], ids=["f32", "f16"]
)
@pytest.mark.parametrize(
    ("tokens", "states", "heads", "width"), [(7, 2, 3, 24), (1, 19, 1, 1), (5, 3, 2, 576)]
)
def test_any_size_and_strides(backend, tokens, states, heads, width, dtype, tolerance):
    v = randn(states, heads, tokens, 2 * width, dtype=dtype).transpose(1, 2)[..., ::2].requires_grad_()
    s = (randn(states, heads, tokens) * 5).mT.requires_grad_()
    for got, want in [
        (ops.merge_states(v.transpose(0, 1), s.transpose(0, 1)), merged(v, s)),
        (
            ops.merge_state(v[0], s[0], v[1].contiguous(), s[1].contiguous(), base=math.e),
            merged(v[:2], s[:2], math.e),
        ),
    ]:
        assert_close(with_gradients(got, (v, s)), with_gradients(want, (v, s)), tolerance)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 0, 3, 8), (2, 2, 1, 8200)], ids=str)
def test_sizes_at_the_edge(backend, shape):
    v, s = randn(*shape).requires_grad_(), randn(*shape[:3]).requires_grad_()
    got, want = ops.merge_states(v, s), merged(v.transpose(0, 1), s.transpose(0, 1))
    assert_close(with_gradients(got, (v, s)), with_gradients(want, (v, s)))


def test_the_default_base_is_two(backend):
    v, s = torch.zeros(1, 1, 8, device=DEVICE), torch.zeros(1, 1, device=DEVICE)
    assert_close(ops.merge_state(v, s, v + 1, s + 1), (v + 2 / 3, s + math.log2(3)))


@pytest.mark.parametrize("mark", [-INF, INF])
def test_empty_states(backend, mark):
    v, s = randn(2, 3, 24).requires_grad_(), randn(2, 3).requires_grad_()
    garbage, empty = torch.full_like(v, torch.nan).requires_grad_(), torch.full_like(s, mark).requires_grad_()
    nothing = ops.merge_state(garbage, empty, garbage, empty)
    assert not nothing[0].any() and (nothing[1] == -INF).all()
    got, grads = with_gradients(ops.merge_state(*nothing, v, s), (v, s, garbage, empty))
    assert_close((got, grads[:2]), with_gradients((v * 1, s * 1), (v, s)))
    assert not any(grad.any() for grad in grads[2:])
    with torch.no_grad():
        stacked = torch.stack([garbage, v], 1), torch.stack([empty, s], 1)
        assert_close(ops.merge_states(*stacked), (v, s))
        assert_close(
            ops.variable_length_merge_states(stacked[0][0], stacked[1][0], ints(0, 2)), (v[:1], s[:1])
        )
        ops.merge_state_in_place(garbage, empty, v, s)
        assert_close((garbage, empty), (v, s))


@pytest.mark.parametrize("level", [-60000.0, torch.finfo().min, 1e30])
def test_extreme_sums_stay_exact(backend, level):
    v, s = randn(2, 2, 3, 24), torch.full((2, 2, 3), level, device=DEVICE)
    assert all(map(torch.equal, ops.merge_states(v[:, :1], s[:, :1]), (v[:, 0], s[:, 0])))
    assert_close(ops.merge_states(v, s), (v.mean(1), s[:, 0] + 1), 1e-6)


def test_a_nan_stays_in_its_row(backend):
    v, s = randn(4, 2, 1, 8), randn(4, 2, 1)
    s[1, 0], v[2, 1], s[3, 1] = torch.nan, torch.nan, INF
    got_v, got_s = ops.merge_states(v, s)
    assert got_v.isnan().flatten(1).all(1).tolist() == [False, True, True, False]
    assert got_s.isnan().flatten().tolist() == [False, True, False, False]
    assert torch.equal(got_v[3], v[3, 0])


@pytest.mark.parametrize("masked", [False, True])
def test_in_place(backend, masked):
    v, s = randn(2, 3, 5, 600).transpose(1, 2), randn(2, 3, 5).mT
    mask = ints(1, 0, 1, 1, 0).bool() if masked else None
    want, version = merged(v, s), v._version
    if masked:
        want = torch.where(mask[:, None, None], want[0], v[0]), torch.where(mask[:, None], want[1], s[0])
    ops.merge_state_in_place(v[0], s[0], v[1], s[1], mask)
    assert_close((v[0], s[0]), want)
    assert v._version > version


def test_segments_may_be_empty_and_leave_states_out(backend):
    v, s, bounds = randn(30, 3, 24), randn(30, 3) * 5, (1, 2, 2, 21, 28)
    v[[0, -1]], s[[0, -1]] = torch.nan, torch.nan
    v, s = v.requires_grad_(), s.requires_grad_()
    want = by_segment(v, s, [slice(*pair) for pair in itertools.pairwise(bounds)])
    got = ops.variable_length_merge_states(v, s, ints(*bounds).int())
    assert_close(with_gradients(got, (v, s)), with_gradients(want, (v, s)))


@pytest.mark.parametrize(
    ("states", "segments"), [(1, 1), (600, 40), (90, 3 * 10**6 if DEVICE == "cuda" else 70)]
)
def test_owners_in_any_order(backend, states, segments):
    if backend == "triton":
        pytest.importorskip("triton", "3.6")  # earlier interpreters store a histogram out of bounds
    v, s, owners = (
        randn(states, 2, 8).requires_grad_(),
        randn(states, 2).requires_grad_(),
        randint(0, min(segments, 70), states),
    )
    got = merge_alone(*Merge([v], [s], math.log(2), v.dtype, None, owners, segments))
    want = by_segment(v, s, [owners == owner for owner in range(min(segments, 70))])
    assert_close(with_gradients([out[:70] for out in got], (v, s)), with_gradients(want, (v, s)))


@pytest.mark.parametrize(
    ("weighs", "shifted", "normalises"), [(False, False, True), (True, True, True), (False, True, False)]
)
def test_separate_states_with_sums(backend, weighs, shifted, normalises):
    v, s, sums = randn(3, 2, 3, 4, 8), randn(3, 2, 3, 4), randn(3, 2, 3, 4).abs()
    shift = s.amax(0) + 1
    weights = (s - shift).double().exp()
    total = (weights * sums).sum(0)
    want = (v * (weights * (sums if weighs else 1) / (total if normalises else 1))[..., None]).sum(0)
    m = Merge(list(v), list(s), 1.0, v.dtype, sums=list(sums), weighs=weighs, normalises=normalises)
    got = merge_alone(*m._replace(shift=shift if shifted else None))
    assert_close(got, (want.float(), (total if shifted else shift + total.log()).float()))


def test_gradients_of_second_order(backend):
    v, s = randn(3, 4, 2, 8).requires_grad_(), randn(3, 4, 2).requires_grad_()

    def gradients(outputs):
        first = torch.autograd.grad(sum(out.sin().sum() for out in outputs), (v, s), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (v, s))

    assert_close(gradients(ops.merge_states(v, s)), gradients(merged(v.transpose(0, 1), s.transpose(0, 1))))


def test_it_repeats_bit_for_bit():
    v, s, owners = (
        randn(5000, 4, 64).bfloat16().requires_grad_(),
        randn(5000, 4).requires_grad_(),
        randint(0, 50, 5000),
    )

    def run():
        return with_gradients(merge_alone(*Merge([v], [s], 1.0, v.dtype, None, owners, 50)), (v, s))

    first = run()
    for _ in range(10):
        assert_close(run(), first, 0)


def test_the_ops_compile_whole():
    def function(v, s, indptr):
        first = ops.variable_length_merge_states(v.flatten(0, 1), s.flatten(0, 1), indptr)
        out = ops.merge_state(*first, *ops.merge_states(v, s))
        ops.merge_state_in_place(*out, *first)
        return out

    arguments = randn(3, 4, 2, 8), randn(3, 4, 2), ints(0, 5, 6, 12)
    assert_close(
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(*arguments),
        function(*arguments),
    )
    v, s = randn(3, 2, 8), randn(3, 2)
    torch.library.opcheck(
        merge_in_place, (v, s, v + 1, s + 1, None, 1.0), test_utils=("test_schema", "test_faketensor")
    )


V, S = torch.ones(4, 2, 8), torch.ones(4, 2)


@on_cpu_only
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.merge_state(V, S, V[:3], S), ValueError, r"v_b: expected the shape \[4, 2, 8\]"),
        (lambda: ops.merge_state(V, S.T, V, S), ValueError, r"s_a: expected the shape \[4, 2\]"),
        (lambda: ops.merge_state(V, S, V, S.long()), TypeError, "s_b: .*int64"),
        (lambda: ops.merge_state(V, S, V, S, base=1), ValueError, "base: .*above 1"),
        (lambda: ops.merge_state(V, S, V, S, base="e"), TypeError, "base: .*math.e"),
        (lambda: ops.merge_states(V, S), ValueError, r"v: .*\[tokens, states, heads, width\]"),
        (lambda: ops.merge_state_in_place(V, S, V, S, S[0] > 0), ValueError, r"mask: .*\[4\]"),
        (lambda: ops.merge_state_in_place(V, S[:1].expand(4, 2), V, S), ValueError, "s: it is expanded"),
        (lambda: ops.merge_state_in_place(V, S, V.clone().requires_grad_(), S), RuntimeError, "no gradient"),
        (lambda: ops.variable_length_merge_states(V, S, ints(0, 3, 2)), ValueError, "indptr: .*never fall"),
        (lambda: ops.variable_length_merge_states(V, S, ints(0, 5)), ValueError, "indptr: .*at most 4"),
        (lambda: ops.variable_length_merge_states(V, S, ints(-1, 2)), ValueError, "indptr"),
        (
            lambda: ops.variable_length_merge_states(V, S, ints(0)[:0]),
            ValueError,
            r"indptr: .*\[tokens \+ 1\]",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@needs_gpu
def test_a_malformed_indptr_asserts_on_the_device():
    result = run_python(
        "import torch; from lora_fused import ops; torch.set_default_device('cuda');"
        "v = torch.ones(4, 2, 8);"
        "ops.variable_length_merge_states(v, v[..., 0], torch.tensor([0, 2**33]))[0].cpu()"
    )
    assert result.returncode != 0 and "lora_fused: indptr" in result.stderr


@needs_gpu
def test_states_past_32_bits():
    v = torch.zeros(2**17 + 1, 4, 32, 128, dtype=torch.bfloat16, device=DEVICE)
    v[-1], s = randn(4, 32, 128), randn(*v.shape[:3])
    assert_close([out[-1] for out in ops.merge_states(v, s)], merged(v[-1], s[-1]), 1e-2)
