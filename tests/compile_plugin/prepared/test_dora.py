"""DoRA in prepared models, beside plain PEFT."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig
from torch.nn.utils import prune

import lora_fused
from graph_runs import no_compile
from lora_fused._prepared.kinds import dora
from peft_models import adapted, assert_same_logits, layer, llama, prompt, twins
from support import DEVICE, assert_close, called

TARGETS = ["q_proj", "v_proj", "down_proj"]


@torch.no_grad()
def moved(model):
    """Magnitudes start equal to the norms, which would hide them."""
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_" in name or name.endswith("bias"):
            parameter.add_(torch.randn(parameter.shape, device=DEVICE) / 10)
    return model


def dora_llama(**settings):
    return moved(llama((4, 8), use_dora=True, attention_bias=True, target_modules=TARGETS, **settings))


@pytest.fixture
def computed(monkeypatch):
    calls, row_norms = [], dora.row_norms
    monkeypatch.setattr(dora, "row_norms", lambda *args: calls.append(1) or row_norms(*args))
    return calls


def test_mixed_batches_in_one_graph(no_grad, computed):
    plain = dora_llama()
    plain.add_adapter("lora", LoraConfig(r=3, target_modules=TARGETS, init_lora_weights=False))
    (fast, plain), batch, names = (
        twins(plain.eval(), fullgraph=True),
        prompt(4),
        ["a1", "lora", "__base__", "a0"],
    )
    with lora_fused.capture() as report:
        got = fast(**batch, adapter_names=names).logits
    assert report.counts["lora"] == 3 and "with the base" in report.rewrites[0].detail
    assert not {"eye", "linalg_norm"} & set(called(report, "after"))
    with no_compile():
        assert_close(
            fast(**{**batch, "input_ids": batch["input_ids"].flip(0)}, adapter_names=names[::-1]).logits,
            got.flip(0),
        )
    for row, name in enumerate(names):
        plain.set_adapter("a0" if name == "__base__" else name)
        with plain.disable_adapter() if name == "__base__" else torch.no_grad():
            assert_close(got[row], plain(**batch).logits[row])
    assert len(computed) == 2 * 3
    with pytest.raises(ValueError, match="'a0' is a DoRA adapter"):
        fast(**prompt(1), adapter_names=[{"a0": 0.5}])


def test_norms_follow_each_change_once(no_grad, computed):
    plain = dora_llama()
    fast = lora_fused.prepare(copy.deepcopy(plain), max_adapters=3)

    def layers_computed_after(change):
        computed.clear()
        for model in (fast, plain):
            change(model)
        for _ in range(2):
            assert_same_logits(fast, plain)
        return len(computed)

    def write_through_data(model):
        model.get_base_model().model.layers[0].mlp.down_proj.lora_B["a0"].weight.data.mul_(3)

    def replace_with_plain_lora(model):
        model.delete_adapter("a0")
        torch.manual_seed(2)
        model.add_adapter("lora", LoraConfig(r=3, target_modules=TARGETS, init_lora_weights=False))
        model.eval().set_adapter("lora")

    assert layers_computed_after(lambda model: None) == 3
    assert layers_computed_after(lambda model: model.base_model.set_adapter(["a0", "a1"])) == 3
    assert layers_computed_after(lambda model: model.set_adapter("a0")) == 0
    assert layers_computed_after(moved) == 3
    assert (
        layers_computed_after(lambda m: m.get_base_model().model.layers[0].mlp.down_proj.set_scale("a0", 3))
        == 1
    )
    assert layers_computed_after(write_through_data) == 1
    assert layers_computed_after(lambda model: model.merge_adapter()) == 0
    assert layers_computed_after(lambda model: model.unmerge_adapter()) <= 3
    assert layers_computed_after(replace_with_plain_lora) == 0


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_training_follows_plain_peft(dropout):
    plain, batch = dora_llama(lora_dropout=dropout).train(), prompt()
    fast = lora_fused.prepare(copy.deepcopy(plain))  # uncompiled, it draws PEFT's masks
    for model in (fast, plain):
        torch.manual_seed(3)
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, fused=True)
        for _ in range(3):
            optimiser.zero_grad()
            model.train()(**batch, labels=batch["input_ids"]).loss.backward()
            with torch.no_grad():
                model.eval()(**batch)
            optimiser.step()
    assert_close(*[[p.grad for p in model.parameters() if p.requires_grad] for model in (fast, plain)], 1e-3)
    with torch.no_grad():
        assert_close(fast(**batch).logits, plain(**batch).logits, 1e-3)


def a_call_between_forward_and_backward(model, batch):
    optimiser = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01, fused=True)
    loss = model(**batch).logits.sin().sum()
    with torch.no_grad():
        model(**batch)
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def only_the_base_trains(model, batch):
    model.requires_grad_(False)
    model.get_base_model().model.layers[0].mlp.down_proj.base_layer.requires_grad_()
    a_call_between_forward_and_backward(model, batch)


def a_base_weight_is_replaced(model, batch):
    base = model.get_base_model().model.layers[0].mlp.down_proj.base_layer
    base.weight = torch.nn.Parameter(base.weight.detach() * 2, requires_grad=False)


def a_weight_moves_within_its_memory(model, batch):
    weight = model.get_base_model().model.layers[0].mlp.down_proj.lora_B["a0"].weight
    both = torch.stack([weight.data, weight.data * 3])
    weight.data = both[0]
    with torch.no_grad():
        model(**batch)
    weight.data = both[1]


@pytest.mark.parametrize(
    "change",
    [
        a_call_between_forward_and_backward,
        only_the_base_trains,
        a_base_weight_is_replaced,
        a_weight_moves_within_its_memory,
    ],
)
def test_norms_follow_changes_that_no_version_counts(change):
    plain, batch = dora_llama(), prompt()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    with torch.no_grad():
        assert_same_logits(fast, plain)
    for model in (fast, plain):
        change(model, batch)
    with torch.no_grad():
        assert_same_logits(fast, plain)


@pytest.mark.slow
def test_kernels_that_read_a_lone_adapter_do_not_count_as_writing(no_grad, computed):
    plain = moved(llama(use_dora=True, target_modules=["v_proj"]))
    fast = lora_fused.compile(copy.deepcopy(plain), mode="reduce-overhead")
    for _ in range(5):
        assert_same_logits(fast, plain)
    assert len(computed) == 1


def test_a_pruned_base(no_grad):
    plain = dora_llama()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    with pytest.warns(UserWarning, match="its base weight is computed on each call"):
        for _ in range(3):
            for model in (fast, plain):
                prune.l1_unstructured(layer(model).base_layer, "weight", 0.4)
            assert_same_logits(fast, plain)


def test_transposed_weights(no_grad):
    base = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=131, n_embd=32, n_layer=1, n_head=2)
    )
    plain = moved(adapted(base, (4,), use_dora=True, target_modules=["c_attn"], fan_in_fan_out=True))
    assert_same_logits(lora_fused.prepare(copy.deepcopy(plain)), plain)
