"""Features as users combine them. Each pair meets in some case, and `COMBINATIONS=all` runs every case."""

import copy
import itertools
import os

import pytest
import torch
import transformers

import lora_fused
from peft_models import adapted, base_llama, mixture, twins
from support import DEVICE, assert_close, is_older, needs_compiled_checkpoints, randint

EXTRAS = {
    "plain": {},
    "dora": {"use_dora": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "trained tokens": {"trainable_token_indices": list(range(1, 131, 2))},
    "embedding": {"target_modules": ["embed_tokens", "q_proj", "v_proj"]},
}
FEATURES = {
    "base": ["dense", "4-bit", "experts"],
    "extra": list(EXTRAS),
    "rows": ["equal", "packed"],
    "mix": ["names", "stacks", "active stack"],
    "mode": ["inference", "training", "checkpointed"],
}
MIXES = {
    "names": [["a1"], [], ["a0"]],
    "stacks": [["a0", "a1"], [], ["a1"]],
    "active stack": [["a0", "a1"]] * 3,
}


def is_possible(base, extra, rows, mix, mode):
    """PEFT has no DoRA for experts, and one row can have only one saved head or set of tokens."""
    replaces = extra in ("saved head", "trained tokens")
    return not (base == "experts" and extra == "dora") and not (replaces and mix != "names")


def cases():
    every = [case for case in itertools.product(*FEATURES.values()) if is_possible(*case)]
    if os.environ.get("COMBINATIONS") == "all":
        return every
    pairs = {case: set(itertools.combinations(case, 2)) for case in every}
    chosen, unmet = [], set.union(*pairs.values())
    while unmet:
        chosen.append(max(every, key=lambda case: len(pairs[case] & unmet)))
        unmet -= pairs[chosen[-1]]
    return chosen


def model_with(base, extra, folder):
    settings = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **EXTRAS[extra]}
    if base == "experts":
        model = mixture(ranks=(4, 8), **settings)
        if is_older("transformers", "5.27"):  # in float32, the backward of its default does not compile
            model.set_experts_implementation("batched_mm")
        return model
    model = base_llama(hidden_size=64, intermediate_size=64)
    if base == "4-bit":
        pytest.importorskip("bitsandbytes")
        model.save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float16, quantization_config=config, device_map=DEVICE
        )
    return adapted(model, (4, 8), **settings)


def with_active(model, names):
    model = copy.deepcopy(model)
    model.base_model.set_adapter(names) if names else model.base_model.disable_adapter_layers()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(tuple(FEATURES), cases())
def test_each_sequence_equals_its_own_stock_run(base, extra, rows, mix, mode, tmp_path, request):
    if base == "4-bit":
        request.getfixturevalue("kernels")
    plain, stacks, trains = model_with(base, extra, tmp_path).train(), MIXES[mix], mode != "inference"
    lengths = [5, 2, 7] if rows == "packed" else [4, 4, 4]
    sequences = [randint(1, 131, 1, length) for length in lengths]
    batch = {"input_ids": torch.cat(sequences, int(rows == "packed")), "use_cache": False}
    if rows == "packed":
        batch["position_ids"] = torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]
    if mix != "active stack":
        batch["adapter_names"] = [dict.fromkeys(own, 1.0) or "__base__" for own in stacks]

    fast = twins(with_active(plain, ["a0", "a1"]) if mix == "active stack" else plain)[0]
    trained = {name: each.requires_grad_() for name, each in fast.named_parameters() if ".a1" in name}
    if mode == "checkpointed":
        needs_compiled_checkpoints()
        fast.gradient_checkpointing_enable({"use_reentrant": False})
    with lora_fused.capture() as report, torch.set_grad_enabled(trains):
        got = fast(**batch).logits.flatten(0, 1).float()
    assert report.coverage.covered == report.coverage.layers, report
    assert any("with the 4-bit base" in each.detail for each in report.rewrites) == (base == "4-bit")

    stock = [with_active(plain, own) for own in stacks]
    want = torch.cat(
        [model(input_ids=ids).logits[0] for model, ids in zip(stock, sequences, strict=True)]
    ).float()
    tolerance = 2e-2 if base == "4-bit" else 1e-3
    assert_close(got, want, tolerance)
    if trains:
        torch.autograd.backward([got.sin().sum(), want.sin().sum()])
        for name, parameter in trained.items():
            grads = [model.get_parameter(name).grad for model in stock]
            assert_close(parameter.grad, sum(each for each in grads if each is not None), tolerance)
