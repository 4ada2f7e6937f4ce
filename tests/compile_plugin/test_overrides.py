"""Saved embeddings and heads, trainable tokens and embedding LoRA, stock and prepared, beside plain PEFT."""

import contextlib
import copy

import pytest
import torch
import transformers
from peft import LoraConfig
from torch import nn

import lora_fused
from graph_runs import no_compile
from peft_models import MIX, adapted, assert_same_logits, base_llama, prompt, twins, with_trained_overrides
from support import (
    QUICK,
    assert_close,
    called,
    needs_gpu,
    needs_stock_mixes_compiled_once,
    randint,
)

KINDS = {
    "saved": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [3, 0, 5]},  # 0 is the padding
    "lora": {"target_modules": ["embed_tokens", "v_proj"]},
}
TINY_ENCODER = {
    "vocab_size": 131,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "num_labels": 3,
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def gemma():
    """Its embedding multiplies by a scale, and its head is tied."""
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma3TextConfig(
        vocab_size=131, num_hidden_layers=1, head_dim=8, pad_token_id=0, eos_token_id=None, **sizes
    )
    return transformers.Gemma3ForCausalLM(config)


def model_with(kind, base=None, **settings):
    base = base or base_llama(tie_word_embeddings=kind == "tokens")
    return adapted(
        base, (4, 8, 3), task_type="CAUSAL_LM", **{"target_modules": ["v_proj"], **KINDS[kind], **settings}
    )


def batch():
    return {"input_ids": randint(0, 8, 5, 6), "use_cache": False}


def gradients(model, inputs, **routing):
    model.zero_grad()
    model(**inputs, **routing).logits.sin().sum().backward()
    found = {name.removeprefix("_orig_mod."): p.grad for name, p in model.named_parameters()}
    return {name: grad for name, grad in found.items() if grad is not None and grad.any()}


def assert_same_gradients(fast, plain, **routing):
    inputs = batch()
    got, want = (gradients(model, inputs, **routing) for model in (fast, plain))
    assert got.keys() == want.keys() and any("embed_tokens" in name for name in want)
    assert_close(got, want)


@pytest.mark.parametrize(
    ("kind", "mixed", "places"),
    [("saved", True, 1), ("tokens", False, 2), ("tokens", True, 4), ("lora", False, 1), ("lora", True, 1)],
)
def test_stock_peft(kind, mixed, places):
    model, routing = model_with(kind, gemma()), {"adapter_names": MIX} if mixed else {}
    fast = torch.compile(model, backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report:
        assert_same_gradients(fast, model, **routing)
        assert_same_logits(fast, model, batch(), **routing)
    if mixed:
        needs_stock_mixes_compiled_once()
    assert report.counts["embedding"] == places, report
    assert not {"embedding", "index_copy"} & set(called(report, "after"))


@each_kind
def test_prepared_models_never_compile_again(kind, no_grad, tmp_path):
    plain = model_with(kind, gemma())
    plain.add_adapter("bare", LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model_with(
        kind, gemma(), **{"trainable_token_indices": [7, 3]} if kind == "tokens" else {}
    ).save_pretrained(tmp_path)
    fast, plain = twins(plain, fullgraph=True, max_adapters=6)
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain, batch())
        assert_same_logits(fast, plain, batch(), adapter_names=MIX)
    assert len(report.graphs) == 2 and report.counts["embedding"] >= 1 and not report.declined
    with no_compile():
        for model in (fast, plain):
            model.load_adapter(tmp_path / "a1", adapter_name="new")
            model.delete_adapter("a2")
            model.set_adapter("new")
        assert_same_logits(fast, plain, batch())
        assert_same_logits(fast, plain, batch(), adapter_names=["new", "a0", "a1", "new", "__base__"])
        with fast.disable_adapter(), plain.disable_adapter():
            assert_same_logits(fast, plain, batch())
            assert_same_logits(fast, plain, batch(), adapter_names=["a0"] * 5)
        inputs = batch()
        got = fast(**inputs, adapter_names=["bare", "a1"] * 2 + ["bare"]).logits
        for model in (fast, plain):
            model.set_adapter("bare")
        want = plain(**inputs).logits
        assert_close((got[::2], fast(**inputs).logits), (want[::2], want))


@each_kind
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_prepared_gradients(kind, compiled):
    plain = model_with(kind)
    fast = twins(plain)[0] if compiled else lora_fused.prepare(copy.deepcopy(plain))
    if not compiled:
        assert_same_gradients(fast, plain)
    for model in (fast, plain):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(any(f".{adapter}" in name for adapter in MIX))
    assert_same_gradients(fast, plain, adapter_names=["a0", "a2", "__base__", "a0", "a0"])
    with no_compile() if compiled else contextlib.nullcontext():
        assert_same_gradients(fast, plain, adapter_names=["a1", "a1", "a1", "a2", "a1"])
    assert all(p.grad is None for name, p in fast.named_parameters() if ".a0" in name)


@each_kind
def test_it_is_still_plain_peft(kind, no_grad, tmp_path):
    plain = model_with(kind)
    fast = lora_fused.prepare(copy.deepcopy(plain), max_adapters=4)

    def after(change, mixed=True):
        for model in (fast, plain):
            torch.manual_seed(1)
            change(model)
        assert_same_logits(fast, plain, batch())
        if mixed:
            assert_same_logits(fast, plain, batch(), adapter_names=MIX)

    def rebind_the_base(model):
        for name, parameter in model.named_parameters():
            if "embed_tokens" in name and ("original_module" in name or "base_layer" in name):
                parameter.data = parameter.data * 2

    after(with_trained_overrides)
    after(rebind_the_base)
    after(lambda model: model.merge_adapter(), mixed=False)
    after(lambda model: model.unmerge_adapter())
    after(lambda model: model.double())
    after(lambda model: model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()}))
    assert_same_logits(copy.deepcopy(fast), plain, batch(), adapter_names=MIX)
    fast.save_pretrained(tmp_path)
    plain.load_adapter(tmp_path / "a1", adapter_name="again")
    inputs = batch()
    assert_close(*[plain(**inputs, adapter_names=[name] * 5).logits for name in ("again", "a1")])
    call = {**prompt(), "use_cache": True, "adapter_names": MIX, "num_beams": 2, "max_new_tokens": 3}
    assert torch.equal(fast.generate(**call), plain.generate(**call))
    assert_same_logits(lora_fused.unprepare(fast), plain, batch(), adapter_names=MIX)


@each_kind
def test_a_broken_adapter_spoils_only_its_own_rows(kind, no_grad):
    fast = lora_fused.prepare(model_with(kind))
    for name, parameter in fast.named_parameters():
        if ".a2" in name and "v_proj" not in name:
            parameter.fill_(torch.nan)
    logits = fast(**batch(), adapter_names=MIX).logits
    assert logits.isnan().flatten(1).any(1).tolist() == [name == "a2" for name in MIX]


@pytest.mark.parametrize("kind", ["saved", "tokens"])
def test_a_row_may_add_weighted_adapters_to_the_one_that_overrides(kind, no_grad):
    plain = model_with(kind)
    plain.add_adapter("idle", LoraConfig(r=2, target_modules=["v_proj"]))  # its B is zero
    fast, inputs = lora_fused.prepare(copy.deepcopy(plain)), batch()
    got = fast(**inputs, adapter_names=[{"idle": 0.5, name: 1} for name in MIX]).logits
    assert_close(got, plain(**inputs, adapter_names=MIX).logits)


@pytest.mark.parametrize("kind", ["saved", "tokens"])
def test_a_hook_that_comes_later_runs(kind, no_grad):
    plain = model_with(kind)
    fast = lora_fused.prepare(copy.deepcopy(plain))
    assert_same_logits(fast, plain, batch())
    for head in (model.get_output_embeddings() for model in (fast, plain)):
        inner = head.modules_to_save["a0"] if kind == "saved" else head.token_adapter
        inner.register_forward_hook(lambda module, inputs, out: out * 2)
    assert_same_logits(fast, plain, batch())


@each_kind
def test_a_single_token_with_no_axes(kind, no_grad):
    plain, token = model_with(kind), batch()["input_ids"][0, 0]
    fast = copy.deepcopy(plain)
    embed = []
    fast.get_base_model().model.register_forward_pre_hook(
        lambda module, _: embed.append(module.embed_tokens(token))
    )
    lora_fused.prepare(fast)(**batch())
    assert_close(embed, [plain.get_input_embeddings()(token)])


def test_more_trainable_tokens_grow_the_bank(no_grad):
    plain = model_with("tokens")
    fast = lora_fused.prepare(plain, max_adapters=4)
    fast(**batch())
    fast.add_adapter("long", LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[1, 2, 4, 6]))
    with pytest.warns(UserWarning, match="4 trainable tokens"):
        fast(**batch())
    plain = lora_fused.unprepare(copy.deepcopy(with_trained_overrides(fast)))
    assert_same_logits(fast, plain, batch(), adapter_names=["long", *MIX[1:]])


def test_saved_classifiers_under_autocast(no_grad):
    base = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY_ENCODER))
    fast, plain = twins(
        adapted(base, (4, 8, 3), task_type="SEQ_CLS", target_modules=["value"]), fullgraph=True
    )
    inputs = {"input_ids": batch()["input_ids"], "adapter_names": MIX}
    with lora_fused.capture() as report, torch.autocast(inputs["input_ids"].device.type, torch.bfloat16):
        assert_close(fast(**inputs).logits, plain(**inputs).logits, 3e-2)
    assert "lora_fused.routed_linear.default" in called(report, "after")


def test_a_classifier_of_several_layers(no_grad):
    """PEFT refuses to mix these, so each row is compared with its adapter alone."""
    base = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(**TINY_ENCODER))
    base.classifier.dense.bias = None
    fast, plain = twins(
        adapted(base, (4, 8, 3), task_type="SEQ_CLS", target_modules=["value"]), fullgraph=True
    )
    inputs, names = {"input_ids": batch()["input_ids"]}, ["a0", "a2", "a1", "a1", "a0"]
    mixed = fast(**inputs, adapter_names=names).logits
    assert_same_logits(fast, plain, inputs)
    with no_compile():
        for row, name in enumerate(names):
            for model in (fast, plain):
                model.set_adapter(name)
            want = plain(**inputs).logits
            assert_close((mixed[row], fast(**inputs).logits), (want[row], want))


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(32, 3)

    def forward(self, x):
        return x @ self.dense.weight.T


@pytest.mark.parametrize("is_sequential", [True, False], ids=["Sequential", "reads its weight"])
def test_custom_classifiers(is_sequential, no_grad):
    base = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY_ENCODER))
    base.classifier = (
        nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3)) if is_sequential else ReadsItsWeight()
    )
    plain = adapted(base, (4, 8), task_type="SEQ_CLS", target_modules=["value"])
    fast, inputs = lora_fused.prepare(copy.deepcopy(plain)), {"input_ids": batch()["input_ids"]}
    assert_same_logits(fast, plain, inputs)
    with contextlib.nullcontext() if is_sequential else pytest.raises(TypeError, match="Mixed batching"):
        assert_close(
            fast(**inputs, adapter_names=["a1", "a0"] * 2 + ["a1"]).logits[1::2], plain(**inputs).logits[1::2]
        )


@needs_gpu
@each_kind
def test_cuda_graphs_follow_the_mix_and_the_active_adapter(kind, no_grad):
    fast, plain = twins(model_with(kind), options={"mode": "reduce-overhead", "strict": True})
    torch._dynamo.utils.counters.clear()
    for turn in range(5):
        for model in (fast, plain):
            model.set_adapter(f"a{turn % 3}")
        assert_same_logits(fast, plain, batch())
        assert_same_logits(fast, plain, batch(), adapter_names=MIX[turn:] + MIX[:turn])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
