"""On a GPU, transformers replaces activations, norms and rotations with kernels from the Hub.

Their stand-ins here are opaque ops that write to their arguments, views included.
"""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama import modeling_llama

import lora_fused
from batching import NAMES, continuation, lively, prompts, settings
from graph_runs import no_compile, recorded_steps
from peft_models import MIX, alone, assert_same_tokens, mixture, prompt, twins
from support import DEVICE, QUICK, assert_close, called, needs_named_requests

pytestmark = pytest.mark.usefixtures("no_grad")
LAYERS = 3  # enough to be lowered in pieces
TARGETS = ["q_proj", "k_proj", "gate_proj", "down_proj"]
PLACES = LAYERS * len(TARGETS)


@torch.library.custom_op("hub_stand_in::silu", mutates_args=["out"])
def silu(out: Tensor, x: Tensor) -> None:
    out.copy_(F.silu(x))


@torch.library.custom_op("hub_stand_in::norm", mutates_args=["out"])
def norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    out.copy_(F.rms_norm(x, weight.shape, weight, eps))


@torch.library.custom_op("hub_stand_in::rotate", mutates_args=["first", "second"])
def rotate(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> None:
    turned = first * cos - second * sin
    second.mul_(cos).add_(first * sin)
    first.copy_(turned)


def activated(module, x):
    silu(out := torch.empty_like(x), x)
    return out


def normed(module, x):
    norm(out := torch.empty_like(x), x, module.weight, module.variance_epsilon)
    return out


def rotated(q, k, cos, sin, unsqueeze_dim=1):
    half, outs = cos.shape[-1] // 2, (q.clone(), k.clone())
    for out in outs:
        rotate(out[..., :half], out[..., half:], cos[:, None, :, :half], sin[:, None, :, :half])
    return outs


def with_kernels(model):
    for module in model.modules():
        for kind, forward in (("SiLU", activated), ("RMSNorm", normed)):
            if kind in type(module).__name__:
                module.forward = types.MethodType(forward, module)
    return model


def stand_ins_in(report):
    return {name.partition(".")[0] for name in called(report, "after")} & {"silu", "norm", "rotate"}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated)
    return with_kernels(lively(layers=LAYERS, target_modules=TARGETS))


def test_a_stock_model(model):
    batch = prompt()
    with lora_fused.capture() as report:
        got = torch.compile(model, backend="lora_fused", options=QUICK, fullgraph=True)(**batch)
    assert report.counts["lora"] == PLACES and len(stand_ins_in(report)) == 3
    assert_close(got.logits, model(**batch).logits)


@pytest.mark.parametrize("lower", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_generating(model, lower):
    fast, plain = twins(model, fullgraph=True, options={**QUICK, "lower": lower})
    batch = {"input_ids": prompt()["input_ids"], "max_new_tokens": 6}
    with recorded_steps() as recorded:
        with lora_fused.capture() as report:
            assert_same_tokens(fast, plain, batch, adapter_names=MIX)
        with no_compile():
            assert_same_tokens(fast, plain, batch, adapter_names=MIX[::-1])
    is_recorded = lower == "inductor" or DEVICE == "cpu"  # there a stand-in records any code
    assert (report.counts["lora"], len(recorded)) == (2 * PLACES, is_recorded)


@needs_named_requests
def test_serving(model):
    (fast, plain), inputs = twins(model), prompts(3, 9, 5, 14)
    with lora_fused.capture() as report:
        results = fast.generate_batch(inputs, adapter_names=NAMES, **settings(compiles=True))
    assert report.counts["lora"] >= PLACES
    want = [continuation(plain, *pair) for pair in zip(NAMES, inputs, strict=True)]
    assert [each.generated_tokens for each in results.values()] == want


def test_experts():
    (fast, plain), batch = twins(with_kernels(mixture()), fullgraph=True), prompt()
    with lora_fused.capture() as report:
        got = fast(**batch, adapter_names=MIX).logits
    assert report.counts["lora"] >= 2 and stand_ins_in(report) == {"silu", "norm"}
    for row, name in enumerate(MIX):
        assert_close(got[row], alone(plain, name)(**batch).logits[row])
