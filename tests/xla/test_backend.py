"""The same pass, then `openxla`. `make test-xla ARGS="-m slow"` runs the remaining spellings."""

import pytest
import torch

import lora_fused
import support
from lora_fused_kernels.lora import reference
from support import assert_close, outcome
from tests.patterns.embedding import test_spellings as embedding
from tests.patterns.lora import test_spellings as lora
from tests.patterns.merge import test_spellings as merge
from xla_support import STRICT, no_fallback, to_cpu, to_xla

SPELLINGS = {
    **{f"lora-{name}": (own[0], lora.draw) for name, own in lora.SPELLINGS.items()},
    **{f"embedding-{own.__name__}": (own, embedding.inputs) for own in embedding.SPELLINGS},
    **{f"merge-{own.__name__}": (own, merge.pair) for own in merge.PAIRS},
    **{f"merge-{own.__name__}": (own, merge.inputs) for own in merge.MANY},
}
del SPELLINGS["lora-in_both_branches_of_cond"]  # torch.cond reads its predicate on the host, a fallback
# These mix made tensors with inputs in ways that Dynamo itself refuses unless both are on "xla:0".
NUMBERED = ["merge-ragged_in_place", "embedding-placeholders_written"]
SAMPLE = [
    "lora-siblings", "lora-masked_loop", "lora-lone_expand", "embedding-placeholders", "embedding-tied_head",
    "merge-chain", "merge-ragged",
]  # fmt: skip


@pytest.mark.parametrize(
    "name", [*SAMPLE, *(pytest.param(n, marks=pytest.mark.slow) for n in SPELLINGS if n not in SAMPLE)]
)
def test_spelling(name, monkeypatch):
    function, draw = SPELLINGS[name]
    fast = torch.compile(function, backend="lora_fused", options=STRICT)
    with lora_fused.capture() as report:
        for _ in range(2):
            inputs = draw()
            with no_fallback(), monkeypatch.context() as patch:
                for module in (support, embedding, lora, merge):  # some spellings make their own indices
                    patch.setattr(module, "DEVICE", "xla:0" if name in NUMBERED else "xla", raising=False)
                got = to_cpu(outcome(fast, to_xla(inputs), grad=True)[0])
            assert_close(got, outcome(function, inputs, grad=True)[0], 2e-3 if "dtypes" in name else 1e-4)
    assert report.counts[name.split("-")[0]]
    assert "jax" in {rewrite.implementation for rewrite in report.rewrites}


def test_inputs_that_start_as_clones_are_told_apart_later():
    fast = torch.compile(merge.sigmoid, backend="lora_fused", options=STRICT)
    inputs = merge.pair()
    va, sa, vb, sb = to_xla(inputs)
    fast(va, sa, va.clone(), sa.clone())
    assert_close(to_cpu(fast(va, sa, vb, sb)), merge.sigmoid(*inputs))


def test_verify_takes_its_reference_from_the_cpu(monkeypatch):
    function, draw = SPELLINGS["lora-siblings"]
    with lora_fused.capture() as report:
        fast = torch.compile(function, backend="lora_fused", options=STRICT | {"verify": True})
        outcome(fast, to_xla(draw()), grad=True)
    assert len(report.checks) == len(report.rewrites) > 1
    assert all(0 < check.gradient_error < 1e-5 for check in report.checks)
    assert "lora_fused.project" in report._repr_html_()

    torch.compiler.reset()
    right = reference.add_to_bases
    monkeypatch.setattr(reference, "add_to_bases", lambda p, deltas: right(p, [d * 1.01 for d in deltas]))
    with pytest.raises(RuntimeError, match="verify: the lora rewrite"):
        fast(*to_xla(draw()))


def test_float64_is_declined():
    inputs = [each.double() for each in merge.inputs()]
    with lora_fused.capture() as report:
        got = to_cpu(torch.compile(merge.softmax, backend="lora_fused")(*to_xla(inputs)))
    assert_close(got, merge.softmax(*inputs))
    assert not report.rewrites and "float64" in report.declined[0].reason
