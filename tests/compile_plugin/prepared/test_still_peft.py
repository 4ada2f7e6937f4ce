"""A prepared model is still the user's PeftModel."""

import copy
import inspect
import io
import pickle
import types

import pytest
import safetensors.torch
import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.utils.hotswap import hotswap_adapter_from_state_dict

import lora_fused
from graph_runs import no_compile
from peft_models import MIX, assert_same_logits, base_llama, llama, prompt, saved_adapter, twins
from support import DEVICE, assert_close

pytestmark = pytest.mark.usefixtures("no_grad")


def prepared(**room):
    plain = llama((4, 8, 3))
    return lora_fused.prepare(copy.deepcopy(plain), **room), plain


def adapter_weights(model):
    return [parameter for name, parameter in model.named_parameters() if "lora_" in name]


def saved_bytes(thing):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    return buffer.tell()


def test_parameters_keys_and_signatures_are_unchanged():
    model = llama((4, 8, 3))
    before = dict(model.named_parameters()), copy.deepcopy(model.state_dict()), repr(model)
    signature = inspect.signature(model.get_base_model().forward)
    assert lora_fused.compile(model, max_adapters=9, max_rank=16) is model
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in before[0].items()]
    assert list(model.state_dict()) == list(before[1])
    assert_close(model.state_dict(), before[1], 0)
    assert (repr(model), inspect.signature(model.get_base_model().forward)) == (before[2], signature)
    assert isinstance(model, PeftModel)


@pytest.mark.parametrize("safe", [True, False])
def test_a_saved_adapter_has_only_its_own_bytes_and_opens_in_plain_peft(tmp_path, safe):
    fast, plain = prepared(max_adapters=16, max_rank=32)
    for name, model in (("fast", fast), ("plain", plain)):
        model.save_pretrained(tmp_path / name, safe_serialization=safe)
    for file in (tmp_path / "plain").glob("*/adapter_model.*"):
        assert (tmp_path / "fast" / file.parent.name / file.name).stat().st_size == file.stat().st_size
    ours, theirs = (get_peft_model_state_dict(model, adapter_name="a2") for model in (fast, plain))
    assert safetensors.torch.save(ours) == safetensors.torch.save(theirs)
    assert saved_bytes(fast.state_dict()) == saved_bytes(plain.state_dict())
    plain.load_adapter(tmp_path / "fast/a2", adapter_name="again")
    batch = prompt()
    assert_close(
        plain(**batch, adapter_names=["again"] * 5).logits, fast(**batch, adapter_names=["a2"] * 5).logits
    )


def test_writes_are_seen_by_the_next_call():
    fast, plain = twins(llama((4, 8, 3)))
    assert_same_logits(fast, plain, adapter_names=MIX)
    other, kept = llama((4, 8, 3)).state_dict(), {}

    def rebind(model):
        for weight in adapter_weights(model):
            weight.data = weight.data * -1.5

    with no_compile():
        for write in (
            lambda model: [weight.mul_(2) for weight in adapter_weights(model)],
            lambda model: [weight.data.add_(0.01) for weight in adapter_weights(model)],
            lambda model: [v.mul_(3) for key, v in model.state_dict().items() if "lora_" in key],
            lambda model: [v.mul_(0.5) for v in kept.setdefault(model, model.state_dict()).values()],
            lambda model: [v.mul_(1.5) for v in kept.pop(model).values()],
            lambda model: model.load_state_dict(other),
            lambda model: model.load_state_dict(llama_like(other), assign=True),
            lambda model: model.to(DEVICE),
            rebind,
        ):
            write(fast), write(plain)
            assert_same_logits(fast, plain, adapter_names=MIX)
        for model in (fast, plain):
            weight = adapter_weights(model)[0]
            weight.data = weight.data * 5
        assert_same_logits(fast, plain, adapter_names=MIX)


def test_shared_memory_and_replaced_modules():
    fast, plain = prepared()
    part = torch.nn.Linear(4, 88, bias=False, device=DEVICE)
    for change in (
        lambda model: model.share_memory(),
        lambda model: [weight.mul_(2) for weight in adapter_weights(model)],
        lambda model: (
            model.get_base_model().model.layers[0].mlp.up_proj.lora_B.update({"a0": copy.deepcopy(part)})
        ),
    ):
        change(fast), change(plain)
        assert_same_logits(fast, plain, adapter_names=MIX)
    assert sum(not weight.is_shared() for weight in adapter_weights(fast)) <= 1


def test_transformers_own_adapters_down_to_none(tmp_path):
    folder, model = str(saved_adapter(tmp_path, 4)), base_llama().to(DEVICE)
    plain = PeftModel.from_pretrained(copy.deepcopy(model), folder, adapter_name="new")
    model.load_adapter(folder, adapter_name="old")
    lora_fused.prepare(model)
    model.delete_adapter("old")
    model.load_adapter(folder, adapter_name="new")
    assert_same_logits(model, plain, prompt(2), adapter_names=["new", "__base__"])
    assert type(type(model)(model.config)) is type(plain.get_base_model())


def test_a_hot_swap_that_changes_one_layer_and_no_scale():
    fast, plain = prepared()
    state = {key: value.clone() for key, value in plain.state_dict().items() if ".a0." in key}
    assert_same_logits(fast, plain)
    for model in (fast, plain):
        first = {key: value * 5 for key, value in list(state.items())[:2]}
        hotswap_adapter_from_state_dict(model, first, "a0", model.peft_config["a0"])
    assert_same_logits(fast, plain)


def llama_like(state):
    return {key: value * 1.1 for key, value in state.items()}


def test_to_another_dtype_and_device():
    fast, plain = prepared()
    for target in (torch.float64, "cpu", torch.float32, DEVICE):
        fast.to(target), plain.to(target)
        batch = {"input_ids": prompt()["input_ids"].to(plain.device)}
        assert_same_logits(fast, plain, batch, adapter_names=MIX)


def test_adapters_of_different_dtypes(tmp_path):
    plain = llama((4,), torch.bfloat16)
    fast, folder, batch = lora_fused.prepare(copy.deepcopy(plain), 2), saved_adapter(tmp_path, 4), prompt(2)
    for model in (fast, plain):
        model.load_adapter(folder, adapter_name="narrow", autocast_adapter_dtype=False)
        for weight in adapter_weights(model):
            weight.mul_(3)
    assert [w.dtype for w in adapter_weights(fast)] == [w.dtype for w in adapter_weights(plain)]
    assert_close(*(model(**batch, adapter_names=["narrow", "a0"]).logits for model in (fast, plain)), 4e-2)


def test_merging():
    fast, plain = twins(llama((4, 8, 3)))
    assert_same_logits(fast, plain)
    with no_compile():
        fast.merge_adapter()
        assert_same_logits(fast, plain)
        with pytest.raises(ValueError, match="unmerge_adapter"):
            fast(**prompt(), adapter_names=MIX)
        with fast.disable_adapter(), plain.disable_adapter():
            assert_same_logits(fast, plain)
        assert_same_logits(fast, plain)
    merged = fast.merge_and_unload()
    assert_same_logits(merged, plain)
    assert [type(m) for m in merged.modules()] == [type(m) for m in plain.merge_and_unload().modules()]


def test_one_layer_switched_by_hand():
    fast, plain = twins(llama((4, 8, 3)))
    for model in (fast, plain):
        mlp = model.get_base_model().model.layers[0].mlp
        mlp.up_proj.enable_adapters(False), mlp.down_proj.merge()
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain)
    assert report.counts["lora"] == 5
    assert [entry.module_path.rpartition(".")[2] for entry in report.declined] == ["up_proj", "down_proj"]


def test_add_weighted_adapter():
    fast, plain = prepared(max_adapters=4, max_rank=12)
    for model in (fast, plain):
        model.add_weighted_adapter(["a0", "a1"], [0.6, 0.4], "both", combination_type="cat")
    assert_same_logits(fast, plain, adapter_names=["both", "a0", "both", "a1", "a2"])


def test_a_deleted_adapters_tensors_keep_their_values(tmp_path):
    fast, plain = prepared()
    state = get_peft_model_state_dict(fast, adapter_name="a1")
    want, folder = copy.deepcopy(state), saved_adapter(tmp_path, 8)
    for model in (fast, plain):
        model.delete_adapter("a1")
        model.load_adapter(folder, adapter_name="a1")
    assert_same_logits(fast, plain, adapter_names=MIX)
    assert_close(state, want, 0)


def test_a_deep_copy_is_compiled_and_independent():
    fast, plain = twins(llama((4, 8, 3)), max_adapters=5)
    assert_same_logits(fast, plain, adapter_names=MIX)
    twin, plain_twin = copy.deepcopy(fast), copy.deepcopy(plain)
    for model in (twin, plain_twin):
        for parameter in model.parameters():
            parameter.mul_(1.5)
    with lora_fused.capture() as report:
        assert_same_logits(twin, plain_twin, adapter_names=MIX)
    assert report.counts["lora"] == 7
    assert_same_logits(fast, plain, adapter_names=MIX)
    assert_close(twin.state_dict(), plain_twin.state_dict(), 0)
    assert list(twin.state_dict()) == list(plain.state_dict())
    twin.set_adapter("a1"), plain_twin.set_adapter("a1")
    assert_same_logits(twin.merge_and_unload(), plain_twin)


def test_a_forward_wrapped_as_by_mixed_precision_training():
    fast, plain = prepared()
    forward = fast.forward.__func__
    fast.forward = types.MethodType(lambda *args, **kwargs: forward(*args, **kwargs), fast)
    assert_same_logits(copy.deepcopy(fast), plain, adapter_names=MIX)
    assert_same_logits(lora_fused.unprepare(fast), plain, adapter_names=MIX)


def test_unprepare_and_pickling_give_plain_peft():
    fast, plain = prepared(max_rank=16)
    data = pickle.dumps(fast)
    assert b"lora_fused" not in data
    for model in (pickle.loads(data), lora_fused.unprepare(fast)):
        assert [(type(m), vars(m).keys()) for m in model.modules()] == [
            (type(m), vars(m).keys()) for m in plain.modules()
        ]
        assert_same_logits(model, plain, adapter_names=MIX)
    assert all(w.is_contiguous() and w.untyped_storage().resizable() for w in adapter_weights(fast))


def test_device_hooks_do_not_hide_the_mix():
    hooks = pytest.importorskip("accelerate.hooks")
    fast = copy.deepcopy(plain := llama((4, 8, 3)))
    hooks.attach_align_device_hook(fast, execution_device=DEVICE)
    lora_fused.prepare(fast)
    batch = prompt()
    assert_close(
        fast(**batch, adapter_names=[{n: 1} for n in MIX]).logits, plain(**batch, adapter_names=MIX).logits
    )


def test_functional_call_uses_the_given_weights():
    fast, plain = prepared()
    weights, batch = {name: p * 2 for name, p in plain.named_parameters() if "lora_" in name}, prompt()
    assert_close(*(torch.func.functional_call(model, weights, (), batch).logits for model in (fast, plain)))
    assert_same_logits(fast, plain, adapter_names=MIX)
