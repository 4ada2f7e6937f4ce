"""Tiny PEFT models with random adapters a0, a1, ..."""

import copy

import pytest
import torch
import transformers

import lora_fused
from lora_fused._cli.stand_ins import add_random_adapters
from support import DEVICE, QUICK, assert_close, randint
from tiny_architectures import build

MIX = ["a0", "a2", "__base__", "a1", "a0"]


def adapted(model, ranks, **settings):
    names = {f"a{i}": rank for i, rank in enumerate(ranks)}
    return with_trained_overrides(add_random_adapters(model, names, **settings).to(DEVICE))


@torch.no_grad()
def with_trained_overrides(model):
    """Saved modules and trainable tokens start as copies of the base."""
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "trainable_tokens_delta" in name:
            parameter.add_(torch.randn_like(parameter) / 10)
    return model


def base_llama(layers=1, dtype=torch.float32, **shape):
    shape = {"hidden_size": 48, "intermediate_size": 88, **shape}
    config = transformers.LlamaConfig(
        vocab_size=131,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
        **shape,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def llama(ranks=(4,), dtype=torch.float32, layers=1, attention_bias=False, **settings):
    """Seven adapted linears a layer."""
    return adapted(
        base_llama(layers, dtype, attention_bias=attention_bias), ranks, task_type="CAUSAL_LM", **settings
    )


def small(ranks=(4, 8, 3), base=None, attention_bias=False, **settings):
    """Two adapted linears, which is quicker to compile."""
    settings = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **settings}
    return adapted(base or base_llama(attention_bias=attention_bias), ranks, **settings)


def mixture(name="Qwen3MoeForCausalLM", ranks=(4, 8, 3), **settings):
    """With adapters on its last mixture's experts and router."""
    if (base := build(name)) is None:
        pytest.skip(f"{name} cannot be built tiny")
    experts = [path for path, module in base.named_modules() if hasattr(module, "is_transposed")][-1]
    block = experts.rpartition(".")[0]
    targets = [
        path
        for path, each in base.named_parameters()
        if (path.startswith(experts) and each.dim() == 3)
        or path in (f"{block}.gate.weight", f"{block}.router.weight")
    ]
    return adapted(base, ranks, **{"target_modules": [], "target_parameters": targets, **settings})


def alone(model, name):
    """A plain copy with only this adapter on: a row's reference wherever PEFT cannot mix."""
    model = copy.deepcopy(model)
    model.base_model.disable_adapter_layers() if name == "__base__" else model.set_adapter(name)
    return model


def layer(model):
    return model.get_base_model().model.layers[0].self_attn.v_proj


@torch.no_grad()
def logits(model, names=None):
    tokens = torch.arange(30, device=DEVICE).view(5, 6)
    return model(input_ids=tokens, use_cache=False, **{"adapter_names": names} if names else {}).logits


def twins(model, **settings):
    """A compiled copy, and the model itself as plain PEFT's answer."""
    return lora_fused.compile(copy.deepcopy(model), **{"options": QUICK, **settings}), model


def assert_same_logits(fast, plain, batch=None, **routing):
    batch = batch or prompt()
    assert_close(fast(**batch, **routing).logits, plain(**batch, **routing).logits)


def assert_same_tokens(fast, plain, batch, repeats=1, **settings):
    torch.manual_seed(1)
    got = fast.generate(**batch, **settings)
    if repeats > 1:  # PEFT repeats the names only for beams
        settings["adapter_names"] = [name for name in settings["adapter_names"] for _ in range(repeats)]
    torch.manual_seed(1)
    assert torch.equal(got, plain.generate(**batch, **settings))


def assert_same_steps(steps, model=None, tolerance=1e-4, **settings):
    """`steps(model)` gives the same tensors for a compiled model as for plain PEFT."""
    outcomes = []
    for each in twins(model or small(), **settings):
        torch.manual_seed(1)
        outcomes.append(steps(each))
    assert_close(*outcomes, tolerance)


def saved_adapter(folder, rank, **settings):
    llama((rank,), **settings).save_pretrained(folder)
    return folder / "a0"


def prompt(rows=5, length=6):
    return {"input_ids": randint(1, 131, rows, length), "use_cache": False}
