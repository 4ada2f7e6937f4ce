"""Each of PEFT's parameters gets the gradient that plain PEFT gives it."""

import copy
import dataclasses
import functools

import pytest
import torch
from peft import LoraConfig
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_fused
from lora_fused._prepared.store import stacks
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.lora.projection import project
from lora_fused_patterns.torch_internals import example
from peft_models import adapted, llama, prompt, small, twins
from support import assert_close, needs_compiled_checkpoints, needs_gpu, randn


def loss(model, tokens, **routing):
    return model(input_ids=tokens, use_cache=False, **routing).logits.sin().sum()


def train_all(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    return model.train()


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def plain_gradients(plain, *calls):
    """Row by row, since PEFT trains on no mix."""
    for tokens, names in calls:
        for row, name in zip(tokens, names, strict=True):
            plain.set_adapter(name)
            loss(plain, row[None]).backward()
    return gradients(plain)


@pytest.mark.parametrize("compiled", [False, True])
def test_optimiser_steps_follow_plain_peft(compiled):
    plain = llama((4, 8)).train()
    fast = twins(plain)[0] if compiled else lora_fused.prepare(copy.deepcopy(plain))
    tokens = prompt()["input_ids"]
    with lora_fused.capture() as report:
        for model in (fast, plain):
            optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, fused=True)
            for _ in range(3):
                optimiser.zero_grad()
                loss(model, tokens).backward()
                optimiser.step()
    assert report.counts["lora"] == 7 * compiled
    assert_close(gradients(fast), gradients(plain), 1e-3)
    assert gradients(fast).keys() == gradients(plain).keys()
    with torch.no_grad():
        assert_close(loss(fast.eval(), tokens), loss(plain.eval(), tokens), 1e-3)


@pytest.mark.parametrize("how", ["compiled", "eager", "reentrant", "by hand"])
@pytest.mark.slow
def test_a_checkpoint_recomputes_with_its_own_calls_mix(how):
    if how == "compiled":
        needs_compiled_checkpoints()
    plain = llama((4, 8, 3)).train()
    fast = twins(plain)[0] if how == "compiled" else lora_fused.prepare(copy.deepcopy(plain))
    if how == "by hand":
        mlp = fast.get_base_model().model.layers[0].mlp
        mlp.forward = functools.partial(checkpoint, mlp.forward, use_reentrant=False)
    else:
        fast.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        fast.enable_input_require_grads()
    train_all(fast)
    calls = [(prompt(3)["input_ids"], names) for names in (["a0", "a1", "a0"], ["a1", "a1", "a0"])]
    with lora_fused.capture() as report:
        losses = [loss(fast, tokens, adapter_names=names) for tokens, names in calls]
    assert report.counts["lora"] == (7 if how == "compiled" else 0)
    with torch.no_grad(), fast.disable_adapter():
        loss(fast, calls[0][0])
    train_all(fast)
    sum(losses).backward()
    want = plain_gradients(plain, *calls)
    assert gradients(fast).keys() == want.keys()  # a2 was never named
    assert_close(gradients(fast), want)


def test_a_scale_that_changes_before_backward_leaves_the_gradient_alone():
    fast, plain = twins(llama().train())
    tokens = prompt()["input_ids"]
    for model in (fast, plain):
        value = loss(model, tokens)
        model.get_base_model().model.layers[0].mlp.up_proj.set_scale("a0", 9.0)
        (value + loss(model, tokens)).backward()
    assert_close(gradients(fast), gradients(plain))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_teacher_that_is_swapped_in_before_backward(use_dora):
    plain, tokens = llama((4, 4), target_modules=["v_proj"], use_dora=use_dora).train(), prompt()["input_ids"]
    fast, _ = twins(plain)
    for model in (fast, plain):
        value, trained = loss(model, tokens), [p.data for p in model.parameters() if p.requires_grad]
        for weight in trained:
            weight.mul_(0.5)
        loss(model, tokens)
        for weight in trained:
            weight.mul_(2)
        value.backward()
    assert_close(gradients(fast), gradients(plain))


@dataclasses.dataclass
class Result:
    loss: torch.Tensor


class Checkpointed(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.linear, self.returns = nn.Linear(8, 8), returns

    def forward(self, x):
        self.loss = checkpoint(self.linear, x, use_reentrant=True).square().sum()
        return Result(self.loss) if self.returns else None


@pytest.mark.parametrize("returns", [True, False])
def test_a_checkpoint_whose_loss_is_in_no_known_container(returns):
    plain, x = adapted(Checkpointed(returns), (2, 3), target_modules=["linear"]), randn(3, 8).requires_grad_()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    fast(x, adapter_names=["a1"] * 3)
    if not returns:
        with pytest.raises(RuntimeError, match="cannot tell which call's adapter_names"):
            fast.loss.backward()
        return
    fast.loss.backward()
    got, x.grad = x.grad, None
    plain.set_adapter("a1")
    plain(x).loss.backward()
    assert_close(got, x.grad)


def test_a_submodule_trains_alone_after_a_mixed_step():
    plain, tokens = llama((4, 4), target_modules=["v_proj"]).train(), prompt(2)["input_ids"]
    plain.gradient_checkpointing_enable()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    value = loss(fast, tokens, adapter_names=["a0", "a1"])
    value.backward()
    for model in (fast, plain):
        model.zero_grad()
        model.get_base_model().model(tokens).last_hidden_state.sin().sum().backward()
    assert_close(gradients(fast), gradients(plain))


def ranks_of_a_step(fast, plain):
    """Those of each new fused call, once the gradients have been compared."""
    batch, found = prompt(), []
    with lora_fused.capture() as report:
        for model in (fast, plain):
            loss = model(**batch).logits.square().sum()
            found.append(
                torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
            )
    assert_close(*found)
    graphs = (each.after.graph for each in report.graphs)
    calls = (node for graph in graphs for node in graph.find_nodes(op="call_function", target=project))
    return [Projection(*torch.fx.node.map_arg(call.args, example)).ranks for call in calls]


def test_each_layer_trains_at_its_own_rank_unless_one_is_reserved():
    fast, plain = twins(small((4,), rank_pattern={"v_proj": 20}), max_adapters=3)
    assert ranks_of_a_step(fast, plain) == [(4, 20)]

    def switch_to_new(rank):
        for model in (plain, fast):
            torch.manual_seed(rank)
            config = LoraConfig(r=rank, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            model.add_adapter(f"r{rank}", config)
            model.set_adapter(f"r{rank}")
        return ranks_of_a_step(fast, plain)

    assert switch_to_new(3) == []
    with pytest.warns(UserWarning, match="grew to rank 6 in some layers"):
        assert switch_to_new(6) == [(6, 20)]
    assert ranks_of_a_step(lora_fused.prepare(fast, max_rank=20), plain) == [(20, 20)]


def test_active_adapters_train_as_one_of_their_summed_rank():
    fast, plain = twins(small(attention_bias=True, lora_bias=True))
    for names in (["a2", "a0"], ["a0", "a1", "a2"]):
        fast.base_model.set_adapter(names), plain.base_model.set_adapter(names)
        assert ranks_of_a_step(fast, plain) == [(8 * len(names),) * 2]


def test_dropout_keeps_each_adapters_rate():
    plain = llama((4, 4), target_modules=["lm_head"], lora_dropout=0.5)
    plain.get_base_model().lm_head.lora_dropout["a1"].p = 0.1
    fast, _ = twins(plain)
    tokens = prompt(1, 1)["input_ids"].expand(4000, 1).contiguous()
    with torch.no_grad(), lora_fused.capture() as report:
        got = train_all(fast)(input_ids=tokens, adapter_names=["a0", "a1"] * 2000).logits[:, 0]
        for i, name in enumerate(("a0", "a1")):
            plain.set_adapter(name)
            want = plain.train()(input_ids=tokens).logits[:, 0]
            assert (got[i::2].mean(0) - want.mean(0)).norm() < 0.1 * want.std(0).norm()
            assert got[i::2].std(0).norm().item() == pytest.approx(want.std(0).norm().item(), rel=0.06)
    assert report.counts["lora"] == 1


def test_a_write_between_forward_and_backward_is_an_error():
    fast = lora_fused.prepare(llama().train())
    value = loss(fast, prompt()["input_ids"])
    with torch.no_grad():
        next(p for p in fast.parameters() if p.requires_grad).mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        value.backward()


@needs_gpu
def test_gradients_accumulate_under_cuda_graphs():
    plain = llama(target_modules=["v_proj"]).train()
    fast = lora_fused.compile(copy.deepcopy(plain), mode="reduce-overhead")
    for _ in range(4):
        tokens = prompt()["input_ids"]
        for model in (fast, plain):
            loss(model, tokens).backward()
    assert_close(*([p.grad for p in model.parameters() if p.requires_grad] for model in (fast, plain)), 1e-3)


@pytest.mark.parametrize(
    ("settings", "shares"), [({}, True), ({"mode": "reduce-overhead"}, False), ({"backend": "eager"}, False)]
)
def test_a_gradient_is_copied_unless_its_memory_is_known_to_last(settings, shares, monkeypatch):
    memory, parts_of = set(), stacks._parts_of
    monkeypatch.setattr(stacks, "_parts_of", lambda grad, *rest: memory.add(grad) or parts_of(grad, *rest))
    model = lora_fused.compile(llama(target_modules=["v_proj"]), **settings)
    with torch.compiler.set_stance("force_eager"):
        loss(model, prompt()["input_ids"]).backward()
    found = {p.grad.data_ptr() for p in model.parameters() if p.requires_grad}
    assert len(memory) == 2 and bool(found & {grad.data_ptr() for grad in memory}) == shares
