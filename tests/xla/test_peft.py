"""PEFT models on the device, beside their plain twins on the CPU."""

import copy

import pytest
import torch
import torch_xla

import lora_fused
from peft_models import MIX, alone, llama, mixture, prompt, saved_adapter
from support import assert_close
from xla_support import STRICT, no_fallback, steady, to_cpu, to_xla

FEW = {"target_modules": ["q_proj", "v_proj", "down_proj"]}
OTHER_MIXES = [MIX[::-1], ["a1"] * 5, ["__base__"] * 5]


def prepared(plain, **settings):
    return lora_fused.compile(copy.deepcopy(plain).to("xla"), options=STRICT, fullgraph=True, **settings)


def assert_same_logits(fast, plain, **routing):
    batch = prompt()
    assert_close(to_cpu(fast(**to_xla(batch), **routing).logits), plain(**batch, **routing).logits)


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(fast, plain, mix=None):
    """Plain PEFT takes a mix only in eval mode, which changes nothing without dropout."""
    batch, routing = prompt(), {"adapter_names": mix} if mix else {}
    for model, inputs in ((fast, to_xla(batch)), (plain, batch)):
        model.zero_grad()
        model(**inputs, **routing).logits.sin().sum().backward()
    got, want = to_cpu(gradients(fast)), gradients(plain)
    assert got.keys() == want.keys()
    assert_close(got, want, 1e-3)


def test_a_stock_model_runs_and_trains():
    plain = llama((4, 8, 2), **FEW)
    fast = torch.compile(there := copy.deepcopy(plain).to("xla"), backend="lora_fused", options=STRICT)
    with lora_fused.capture() as report:
        with torch.no_grad():
            assert_same_logits(fast, plain, adapter_names=MIX)
        assert_same_logits(fast, plain)
        fast(**to_xla(batch := prompt())).logits.sin().sum().backward()
    plain(**batch).logits.sin().sum().backward()
    assert_close(to_cpu(gradients(there)), gradients(plain), 1e-3)
    assert report.counts["lora"] == 6 and {each.implementation for each in report.rewrites} == {"jax"}
    with steady():
        assert_same_logits(fast, plain)


@torch.no_grad()
@pytest.mark.parametrize(
    "settings",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [1, 5, 9, 77]}],
    ids=["lora", "saved", "tokens"],
)
def test_a_new_mix_compiles_nothing_and_changed_weights_are_used(settings, tmp_path):
    plain = llama((4, 8, 2), **FEW, **settings)
    fast = prepared(plain, max_adapters=5)
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain, adapter_names=MIX)
    assert report.counts["lora"] == 3 and not report.declined
    with steady():
        for mix in OTHER_MIXES:
            assert_same_logits(fast, plain, adapter_names=mix)

    folder = saved_adapter(tmp_path, 3, **FEW, **settings)
    for model in (fast, plain):
        model.load_adapter(folder, "late", torch_device="cpu")
        model.eval()
        for name, parameter in model.named_parameters():
            if ".a1" in name:
                parameter.data.mul_(0.5)
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain, adapter_names=["late", "a1", "a0", "__base__", "late"])
    assert not report.graphs or "modules_to_save" in settings


def test_training_with_changing_mixes():
    plain = llama((4, 8, 2), **FEW)
    plain.base_model.set_adapter(["a0", "a1", "a2"])
    fast = prepared(plain)
    with lora_fused.capture() as report:
        assert_same_gradients(fast, plain, MIX)
    assert report.counts["lora"] == 3
    with steady():
        assert_same_gradients(fast, plain, ["a1", "a1", "__base__", "a2", "a1"])
    for model in (fast, plain):
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    torch_xla.sync()
    with no_fallback():
        assert_same_gradients(fast, plain, MIX)


def test_dropout_draws_anew_and_trains():
    fast, batch = prepared(llama(lora_dropout=0.5, **FEW)).train(), to_xla(prompt())
    with lora_fused.capture() as report:
        first, second = (fast(**batch).logits for _ in range(2))
    second.sum().backward()
    first, second, grads = to_cpu((first, second, gradients(fast)))
    assert report.counts["lora"] == 3 and not torch.equal(first, second)
    assert len(grads) == 6 and all(grad.isfinite().all() and grad.any() for grad in grads.values())


@torch.no_grad()
def test_dora_after_a_move_to_the_device_and_back():
    plain = llama((4, 2), use_dora=True, **FEW)
    fast = lora_fused.prepare(copy.deepcopy(plain)).to("xla")
    for _ in range(2):
        assert_same_logits(fast, plain)
        for model in (fast, plain):
            model.base_model.model.model.layers[0].mlp.down_proj.lora_B["a0"].weight.mul_(2)
    assert_close(fast.cpu()(**(batch := prompt())).logits, plain(**batch).logits)


@pytest.mark.slow
def test_generate():
    plain = llama((4, 8, 2), **FEW)
    settings = {
        "input_ids": prompt()["input_ids"],
        "max_new_tokens": 4,
        "do_sample": False,
        "adapter_names": MIX,
    }
    fast = prepared(plain)
    with lora_fused.capture() as report:
        got = fast.generate(**to_xla(settings))
    assert report.counts["lora"] and torch.equal(got.cpu(), plain.generate(**settings))


def test_experts_mix_and_train():
    plain = mixture()
    plain.config._experts_implementation = "batched_mm"  # for the layer with no adapters
    fast = prepared(plain)
    batch = prompt()
    with torch.no_grad():
        rows = [alone(plain, name)(**batch).logits[i] for i, name in enumerate(MIX)]
        assert_close(to_cpu(fast(**to_xla(batch), adapter_names=MIX).logits), torch.stack(rows))
    assert_same_gradients(fast, plain)
