import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lora_fused
from lora_fused_kernels.lora import reference
from peft_models import MIX, llama, prompt
from support import QUICK, assert_close, compare, ints, on_cpu_only, randn

VERIFY = QUICK | {"verify": True}


def verified(function, **options):
    return torch.compile(function, backend="lora_fused", options=VERIFY | options)


def replace_kernel(monkeypatch, module, name, spoil):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: spoil(right(*args)))


@pytest.fixture
def projection_kernels():
    if torch.cuda.is_available():
        from lora_fused_kernels.lora.gpu import projection

        return projection
    from lora_fused_kernels.lora import cpu

    return cpu


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.0005), (torch.bfloat16, 1.05), (torch.float32, math.nan)]
)
def test_a_wrong_kernel_is_named(dtype, factor, projection_kernels, monkeypatch, no_grad):
    def spoil(outs):
        return [out * factor if out.shape[1] == 88 else out for out in outs]  # gate and up

    replace_kernel(monkeypatch, projection_kernels, "project", spoil)
    plain, batch = llama((4, 8, 3), dtype), prompt() | {"adapter_names": MIX}
    want = plain(**batch).logits
    model = lora_fused.compile(plain, options=VERIFY)
    with lora_fused.capture() as report:
        for _ in range(2):  # a second call does not slip through
            with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.gate_proj.*'disable': \['lora'\]"):
                model(**batch)
    failed = [check.module_path.rpartition(".")[2] for check in report.checks if not check.passed]
    assert failed == ["gate_proj", "up_proj"] and len(report.checks) == 7 and "MISMATCH" in str(report)
    cured = lora_fused.compile(plain, options=VERIFY | {"disable": ["lora"]})
    assert_close(cured(**batch).logits, want, 5e-2)


def test_a_kernel_that_raises_is_named(projection_kernels, monkeypatch, no_grad):
    replace_kernel(monkeypatch, projection_kernels, "project", lambda outs: 1 / 0)
    with pytest.raises(RuntimeError, match=r"q_proj.* raised ZeroDivisionError"):
        lora_fused.compile(llama((4, 8, 3)), options=VERIFY)(**prompt(), adapter_names=MIX)


@on_cpu_only
def test_a_wrong_gradient_is_found(monkeypatch):
    replace_kernel(monkeypatch, reference, "project", lambda outs: [2 * out - out.detach() for out in outs])
    x, a, b = randn(5, 32), randn(32, 4).requires_grad_(), randn(4, 32)
    with lora_fused.capture() as report, pytest.raises(RuntimeError, match=r"gradients by 1\.0e\+00"):
        verified(lambda x, a, b: x @ a @ b)(x, a, b)
    assert report.checks[0].error < 1e-6


def test_writes_happen_once_and_every_family_is_checked():
    def step(calls, tokens, table, a, b, v, s):
        calls += 1
        x = F.embedding(tokens, table.index_copy(0, tokens[:1], a.T[:1]))
        y = x @ table.T
        y[[0, 2]] += x[[0, 2]] @ a @ b
        both = torch.logaddexp(s[0], s[1])
        merged = v[0]
        merged.mul_((s[0] - both).exp()[:, None])
        merged += v[1] * (s[1] - both).exp()[:, None]
        return y, torch.rand(3)

    inputs = (
        torch.zeros(()),
        ints(3, 1, 3),
        randn(40, 32),
        randn(32, 4),
        randn(4, 40),
        [randn(6, 8), randn(6, 8)],
    )
    outcomes = []
    with lora_fused.capture() as report:
        for function in (verified(step), step):
            own = torch.utils._pytree.tree_map(
                torch.clone, (*inputs, torch.linspace(0, 1, 12).view(2, 6).to(inputs[1].device))
            )
            torch.manual_seed(1)
            outcomes.append((function(*own), own))
    assert_close(*outcomes)
    assert sorted(check.family for check in report.checks) == ["embedding", "lora", "merge"]


def test_a_merge_that_moves_before_a_write_that_others_need():
    def function(va, sa, vb, sb):
        top = sa.maximum(sb)
        wa = (sa - top).exp()
        top.detach().neg_()  # so the differences become the inputs
        wb = (sb - top).exp_()
        total = wa + wb
        return (top + total.log()), va * (wa / total)[..., None] + vb * (wb / total)[..., None]

    options = {**QUICK, "verify": True}
    report = compare(function, lambda: (randn(3, 8), randn(3), randn(3, 8), randn(3)), options=options)
    assert report.counts["merge"] == 1


def test_training_with_dropout_inside_a_checkpoint():
    def layer(x, w, a, b):
        return F.linear(x, w) + F.linear(F.linear(F.dropout(x, 0.5), a), b)

    def step(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False).square().sum()

    gradients = []
    inputs = (
        randn(6, 32),
        randn(32, 32),
        randn(4, 32).requires_grad_(),
        torch.zeros_like(randn(32, 4)).requires_grad_(),
    )
    for verify in (False, True):
        with lora_fused.capture() as report:
            torch.manual_seed(1)
            gradients.append(torch.autograd.grad(verified(step, verify=verify)(*inputs), inputs[2:]))
    assert all(map(torch.equal, *gradients)) and all(each.grad is None for each in inputs)
    (check,) = report.checks
    assert "with dropout" in report.rewrites[0].detail and max(check.error, check.gradient_error) < 1e-5


@on_cpu_only
def test_being_more_exact_than_eager_is_no_mismatch():
    table = randn(4, 8, dtype=torch.bfloat16).requires_grad_()
    with lora_fused.capture() as report:
        verified(lambda tokens, table: F.embedding(tokens, table))(
            torch.zeros(20_000, dtype=torch.long), table
        )
    (check,) = report.checks
    assert check.passed and check.gradient_error > 1e-2  # eager adds them up in bfloat16


@on_cpu_only
def test_bad_input_is_not_blamed_on_a_rewrite():
    fast = verified(lambda x, bank, ids: torch.einsum("ti,toi->to", x, bank[ids]))
    with pytest.warns(UserWarning, match="verify stopped early"), pytest.raises(IndexError):
        fast(randn(2, 16), randn(3, 4, 16), ints(0, 3))


def test_only_the_first_call_is_checked(monkeypatch):
    from lora_fused._inspection import verification

    verdicts, fast = [], verified(lambda x, a, b: x @ a @ b)
    replace_kernel(monkeypatch, verification, "compare", lambda found: verdicts.append(found) or found)
    for _ in range(3):
        fast(randn(5, 32), randn(32, 4), randn(4, 32))
    assert len(verdicts) == 1
