"""A prepared model's parameters stay ordinary parameters."""

import copy
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import lora_fused
from graph_runs import no_compile
from peft_models import (
    MIX,
    assert_same_logits,
    assert_same_steps,
    layer,
    llama,
    logits,
    saved_adapter,
    small,
    twins,
)
from support import DEVICE, assert_close, randint


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def loss(model, **routing):
    tokens = torch.arange(30, device=DEVICE).view(5, 6)
    return model(input_ids=tokens, use_cache=False, **routing).logits.sin().sum()


def test_they_never_move(tmp_path):
    model = small()
    before = [(each.data_ptr(), each.stride()) for each in model.parameters()]
    kept = list(model.parameters())
    lora_fused.prepare(model, max_rank=9)
    loss(model).backward()
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="grew"):
        model.load_adapter(tmp_path / "a1", "more")
    logits(model, MIX)
    lora_fused.unprepare(model)
    assert [(each.data_ptr(), each.stride()) for each in kept] == before


@pytest.mark.parametrize("how", [{"fused": True}, {"foreach": True}], ids=str)
def test_optimisers_below_the_reserved_rank(how):
    def steps(model):
        optimiser = torch.optim.AdamW(trainable(model), lr=0.01, eps=1e-3, **how)
        for _ in range(3):
            loss(model).backward()
            optimiser.step()
            optimiser.zero_grad()
        return trainable(model), logits(model, MIX)

    assert_same_steps(steps, max_rank=16, tolerance=1e-3)


@pytest.mark.parametrize("dora", [False, True], ids=["LoRA", "DoRA"])
def test_aliases_and_held_state_dicts_stay_alive(tmp_path, dora):
    def steps(model):
        aliases, state, seen = [each.data for each in trainable(model)], model.state_dict(), [logits(model)]
        model.save_pretrained(tmp_path)
        model.load_adapter(tmp_path / "a1", "more")
        for written in (aliases, [value for key, value in state.items() if "v_proj" in key]):
            for tensor in written:
                tensor.view(-1)[:20].mul_(3)
            seen.append(logits(model))
        return seen

    assert_same_steps(steps, small(use_dora=dora), max_adapters=4, max_rank=16)


def test_a_flat_buffer_and_other_layouts():
    def steps(model):
        seen = [logits(model, MIX)]
        flat = torch.cat([torch.zeros(1, device=DEVICE), parameters_to_vector(trainable(model)).detach()])[1:]
        vector_to_parameters(flat, trainable(model))  # none of them is aligned
        b = layer(model).lora_B["a1"].weight
        b.data = b.data.T.contiguous().T
        for _ in range(2):
            flat.mul_(1.5), b.data.mul_(2)
            seen.append(logits(model, MIX))
        a, b = layer(model).lora_A["a2"].weight, layer(model).lora_B["a2"].weight
        a.data, b.data = a.data[:2], b.data[:, :2]  # a lower rank, at the same addresses
        return *seen, logits(model, MIX)

    assert_same_steps(steps)


def test_adapters_of_another_dtype_or_rank_are_not_copied(tmp_path, no_grad, monkeypatch):
    fast, plain = twins(llama((4,), torch.bfloat16), max_adapters=2, max_rank=16)
    assert_close(logits(fast, ["a0"] * 5), logits(plain, ["a0"] * 5), 4e-2)
    monkeypatch.setattr("lora_fused._prepared.store.slots.copy_all", None)
    folder, names = saved_adapter(tmp_path, 3), ["bf16", "a0", "bf16", "a0", "__base__"]
    for model in (fast, plain):
        model.load_adapter(folder, adapter_name="bf16", autocast_adapter_dtype=False)
    assert layer(fast).lora_A["bf16"].weight.dtype == torch.bfloat16
    with no_compile():
        assert_close(logits(fast, names), logits(plain, names), 4e-2)


@pytest.mark.parametrize("leave", [lambda model: model.delete_adapter("a1"), lambda model: model.double()])
def test_nothing_keeps_old_memory_alive(leave):
    model = lora_fused.prepare(small(modules_to_save=["lm_head"]))
    logits(model, MIX)
    old = [weakref.ref(p.untyped_storage()) for name, p in model.named_parameters() if ".a1." in name]
    leave(model)
    gc.collect()
    assert old and not any(storage() for storage in old)


@pytest.mark.parametrize("gone", ["a0", "a1"], ids=["used", "unused"])
def test_an_adapter_is_replaced_between_forward_and_backward(tmp_path, gone):
    folder = saved_adapter(tmp_path, 4, target_modules=["q_proj", "v_proj"])

    def steps(model):
        parameters, value = trainable(model), loss(model)
        model.delete_adapter(gone)
        model.load_adapter(folder, "new")
        model.set_adapter("new")
        loss(model)
        for each in parameters:
            each.requires_grad_()
        return torch.autograd.grad(value, parameters)

    assert_same_steps(steps)


@pytest.mark.parametrize("ranks", [(4,), (4, 8)], ids=["alone", "in a stack"])
def test_writing_to_a_frozen_adapter_before_backward_raises(ranks):
    for model in twins(small(ranks).requires_grad_(False)):
        x = torch.randn(2, 3, 48, device=DEVICE, requires_grad=True)
        value = model(inputs_embeds=x, use_cache=False).logits.sum()
        with torch.no_grad():
            layer(model).lora_B["a0"].weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(value, x)


def test_a_frozen_model_needs_no_no_grad():
    fast, plain = twins(small().requires_grad_(False))
    with torch.no_grad():
        assert_same_logits(fast, plain, adapter_names=MIX)
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain, adapter_names=MIX)
    assert any(node.name.endswith("table") for node in report.graphs[0].after.graph.nodes)


def test_a_hook_that_asks_for_gradients_in_a_frozen_model():
    def steps(model):
        shift = torch.zeros(48, device=DEVICE, requires_grad=True)
        model.get_input_embeddings().register_forward_hook(lambda module, inputs, out: out + shift)
        return torch.autograd.grad(loss(model, adapter_names=MIX), shift)

    assert_same_steps(steps, small().requires_grad_(False))


def by_functional_call(model, weights, **routing):
    return torch.func.functional_call(
        model, weights, (torch.arange(30, device=DEVICE).view(5, 6),), routing
    ).logits


def with_dual_numbers(run, weights):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(each, each.cos()) for name, each in weights.items()}
        return forward_ad.unpack_dual(run(duals)).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda run, weights: torch.func.grad(lambda own: run(own).sin().sum())(weights),
        lambda run, weights: torch.func.jvp(run, (weights,), (weights,)),
        lambda run, weights: torch.func.vmap(run)({k: torch.stack([v, -v]) for k, v in weights.items()}),
        with_dual_numbers,
    ],
    ids=["grad", "jvp", "vmap", "forward_ad"],
)
def test_transforms(transform):
    def steps(model):
        model.set_attn_implementation("eager")  # the fused ones have no forward mode
        weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        return transform(lambda own: by_functional_call(model, own), weights), logits(model, MIX)

    with pytest.warns(UserWarning, match="under torch.func"):
        assert_same_steps(steps)


def test_a_transform_follows_the_mix():
    def steps(model):
        weights = {name: p.detach() for name, p in model.named_parameters() if "lora_" in name}
        return torch.func.grad(lambda own: by_functional_call(model, own, adapter_names=MIX).sin().sum())(
            weights
        )

    assert_same_steps(steps)


def test_gradients_of_gradients_when_uncompiled():
    def second(model):
        first = torch.autograd.grad(loss(model), trainable(model), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), trainable(model))

    plain = small()
    plain.set_attn_implementation("eager")
    assert_close(second(lora_fused.prepare(copy.deepcopy(plain))), second(plain), 1e-3)


@pytest.mark.parametrize(("shape", "names"), [((0, 3), None), ((0, 3), []), ((2, 0), ["a0", "a1"])], ids=str)
def test_an_empty_batch_has_gradients(shape, names):
    body = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4))
    model = lora_fused.compile(small((2, 2), base=body, target_modules=["0", "1"], task_type=None))
    model(randint(0, 9, *shape), adapter_names=names).sum().backward()
    assert all(each.grad is None or not each.grad.any() for each in trainable(model))
    assert names or all(each.grad is not None for each in trainable(model))
