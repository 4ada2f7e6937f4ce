"""LoRA through `target_parameters`: the experts and routers of a mixture."""

import copy
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lora_fused
from graph_runs import no_compile, recordings
from lora_fused._prepared.subclassing import state_of
from peft_models import MIX, adapted, alone, assert_same_steps, logits, mixture, prompt, twins
from support import (
    DEVICE,
    LENIENT,
    QUICK,
    assert_close,
    is_older,
    needs_compiled_checkpoints,
    randn,
    rms_error,
)

FAMILIES = {
    "Qwen3MoeForCausalLM": "the usual layout",
    "GptOssForCausalLM": "transposed, with biases and interleaved gates",
    "MixtralForCausalLM": "a router that returns float32",
    "DeepseekV3ForCausalLM": "shared experts, and a router that casts its weight",
    "NemotronHForCausalLM": "no gate",
}
every_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(FAMILIES)]
)


def by_row(plain, names):
    rows = {name: logits(alone(plain, name)) for name in set(names)}
    return torch.stack([rows[name][i] for i, name in enumerate(names)])


def wrappers(model):
    return [each for each in model.modules() if hasattr(each, "parameter_name")]


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).logits.sin().sum().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@every_family
def test_one_graph_serves_every_mix(name):
    fast, plain = twins(mixture(name), fullgraph="Nemotron" not in name)
    with lora_fused.capture() as report:
        assert_close(logits(fast, MIX), by_row(plain, MIX))
    assert report.counts["lora"] == len(wrappers(fast)) >= 3
    assert report.coverage.covered == report.coverage.layers == len(wrappers(fast))
    with no_compile():
        assert_close(logits(fast, MIX[::-1]), by_row(plain, MIX[::-1]))


@every_family
def test_each_adapter_trains_on_its_own_rows(name):
    fast, plain = twins(mixture(name).train())
    fast.base_model.set_adapter(["a0", "a1", "a2"])
    batch = prompt()
    with lora_fused.capture() as report:
        got = gradients(fast, **batch, adapter_names=MIX)
    assert report.counts["lora"] == len(wrappers(fast))
    want = {}
    for adapter in ("a0", "a1", "a2"):
        rows = batch["input_ids"][[own == adapter for own in MIX]]
        want |= gradients(alone(plain, adapter), input_ids=rows, use_cache=False)
    assert got.keys() == want.keys()
    assert_close([got[key] for key in want], list(want.values()), 1e-3)


@pytest.mark.parametrize("compiles", [False, True])
def test_an_idle_expert_gets_a_zero_gradient_and_the_bits_repeat(compiles):
    plain = mixture(ranks=(3,)).train()
    fast = twins(plain)[0] if compiles else lora_fused.prepare(copy.deepcopy(plain), 2, 8)
    batch = prompt(1, 1)  # two of the four experts
    first, second, want = (gradients(model, **batch) for model in (fast, fast, plain))
    assert_close([first[key] for key in want], list(want.values()), 1e-3)
    assert all(torch.equal(first[key], second[key]) for key in want)
    a = next(grad for key, grad in first.items() if "experts.lora_A" in key)
    assert a.view(4, -1).any(1).sum() == 2


@pytest.mark.slow
@pytest.mark.skipif(is_older("transformers", "5.27"), reason="its own experts' backward may not compile")
def test_checkpoints_recompute_their_own_mix():
    needs_compiled_checkpoints()
    plain = mixture().train()
    plain.base_model.set_adapter(["a0", "a1", "a2"])
    batch, whole = prompt(), lora_fused.prepare(copy.deepcopy(plain))
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    with lora_fused.capture() as report:
        got = gradients(twins(plain)[0], **batch, adapter_names=MIX)
    assert report.counts["lora"] == len(wrappers(plain))
    assert_close(list(got.values()), list(gradients(whole, **batch, adapter_names=MIX).values()), 1e-3)


def test_weights_in_a_mix_equal_stacked_adapters():
    fast, plain = twins(mixture())
    plain.base_model.set_adapter(["a0", "a2"])
    for wrapper in wrappers(plain):
        wrapper.set_scale("a0", 0.5)
        wrapper.set_scale("a2", -2)
    assert_close(logits(fast, [{"a0": 0.5, "a2": -2}] * 5), logits(plain))


def test_loading_and_writing_compile_nothing(tmp_path):
    mixture(ranks=(5,)).save_pretrained(tmp_path)
    models = fast, plain = twins(mixture(), max_adapters=4, max_rank=8)

    def write(model, how):
        for wrapper in wrappers(model):
            for matrix in (wrapper.lora_A["new"].weight, wrapper.lora_B["new"].weight):
                how(matrix)

    changes = [
        lambda model: (model.load_adapter(tmp_path / "a0", "new"), model.set_adapter("new")),
        lambda model: write(model, lambda matrix: matrix.data.mul_(2)),
        lambda model: write(model, lambda matrix: setattr(matrix, "data", matrix.data.flip(0))),
        lambda model: [wrapper.scale_layer(0.3) for wrapper in wrappers(model)],
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: (model.set_adapter("a1"), model.delete_adapter("new")),
    ]
    with recordings() as count:
        before = logits(fast)
        recorded = count()
        for change in changes:
            for model in models:
                change(model)
            with no_compile():
                assert_close(logits(fast), logits(plain))
        assert count() == recorded
    assert not torch.allclose(before, logits(fast))


def test_training_and_evaluating_in_turn(tmp_path):
    def steps(model):
        optimiser, seen = torch.optim.SGD(model.parameters(), 0.003), []
        for _ in range(3):
            gradients(model.train(), **prompt())
            optimiser.step()
            seen.append(logits(model.eval()))
            for wrapper in wrappers(model):
                wrapper.lora_B["a0"].weight.data = wrapper.lora_B["a0"].weight.data * 0.9
        model.save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model).unload(), tmp_path / "a0")
        return [*seen, logits(loaded), logits(model.merge_and_unload())]

    assert_same_steps(steps, mixture(), 2e-4)


@pytest.mark.parametrize("evaluations", [0, 1, 2])
@pytest.mark.parametrize("between", ["a0", "a1"])
def test_a_write_is_seen_after_training_that_read_no_adapter_anew(evaluations, between):
    plain = mixture()
    fast = lora_fused.prepare(copy.deepcopy(plain))
    fast.set_requires_grad(["a0", "a1"])

    def write():
        for wrapper in (*wrappers(fast), *wrappers(plain)):
            wrapper.lora_B["a0"].weight.data.mul_(-1.1)

    def train(name):
        gradients(fast, **prompt(), adapter_names=[name] * len(MIX))
        fast.zero_grad()
        write()
        return state_of(fast).inventory.changes

    for _ in range(evaluations):
        assert_close(logits(fast), logits(plain))
    assert len({*[train("a0") for _ in range(4)][1:]}) == 1
    for change in (lambda: None, write, lambda: train(between), write, write):
        change()
        assert_close(logits(fast), logits(plain))


def test_generate_with_a_mix_and_beams():
    fast, plain = twins(mixture())
    tokens, settings = prompt(2)["input_ids"], {"max_new_tokens": 4, "num_beams": 2, "do_sample": False}
    want = [alone(plain, name).generate(tokens, **settings)[i] for i, name in enumerate(["a2", "a1"])]
    assert torch.equal(fast.generate(tokens, adapter_names=["a2", "a1"], **settings), torch.stack(want))


@pytest.mark.parametrize("trains", [False, True])
def test_the_triton_kernels_and_verify(backend, trains):
    fast, plain = twins(mixture(), options={**QUICK, "verify": True})
    batch = prompt(2, 3)
    with lora_fused.capture() as report, torch.set_grad_enabled(trains):
        assert_close(fast(**batch).logits, plain(**batch).logits)
    assert len(report.checks) == len(wrappers(fast))


class Experts(nn.Module):
    """One mixture's experts, with the choices as an input: rounding could change a router's."""

    def __init__(self, name):
        super().__init__()
        self.wrapper = max(wrappers(mixture(name)), key=lambda each: len(wrappers(each)))
        self.wrapper.get_base_layer().config._experts_implementation = "eager"

    def forward(self, x, chosen, shares):
        return self.wrapper(x, chosen, shares)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(FAMILIES)[:2])
def test_in_half_precision_the_experts_weights_join_their_adapters(name, kernels):
    dtype, names = torch.bfloat16 if DEVICE == "cuda" else torch.float16, ["a2", "__base__", "a0", "a1"] * 5
    plain = Experts(name).to(dtype)
    wide, fast = copy.deepcopy(plain).double(), twins(plain, options={**QUICK, "verify": True})[0]
    chosen = torch.rand(20, 3, device=DEVICE).argsort()[:, :2]  # the last expert is idle
    x, shares = randn(20, 32, dtype=dtype), randn(20, 2, dtype=dtype)

    def row_by_row(model, dtype):
        outs = {}
        for own in set(names):
            for wrapper in wrappers(model):
                wrapper.set_adapter([own] * (own != "__base__"))
            outs[own] = model(x.to(dtype), chosen, shares.to(dtype))
        return torch.stack([outs[own][row] for row, own in enumerate(names)])

    with lora_fused.capture() as report, torch.no_grad():
        got = fast(x, chosen, shares, adapter_names=names)
        eager, want = row_by_row(plain, dtype), row_by_row(wide, torch.float64)
    assert ["with the experts' weights" in each.detail for each in report.rewrites] == [True, True], report
    assert len(report.checks) == 2 and rms_error(got, want) <= 2 * rms_error(eager, want)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
@pytest.mark.parametrize("name", list(FAMILIES)[:2])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_bfloat16_is_as_precise_as_plain_peft(name, is_grouped, monkeypatch):
    monkeypatch.setattr("lora_fused_kernels.lora.grouped.has_grouped_mm", lambda _: is_grouped)
    plain = Experts(name).bfloat16()
    wide, fast = copy.deepcopy(plain).double(), twins(plain)[0]
    chosen = torch.rand(40, 4, device=DEVICE).argsort()[:, :2]
    x, shares = randn(40, 32).bfloat16(), randn(40, 2).bfloat16()

    def outcome(model, dtype):
        inputs = x.to(dtype).requires_grad_()
        out = model(inputs, chosen, shares.to(dtype))
        trained = [each for each in model.parameters() if each.requires_grad]
        return [out, *torch.autograd.grad(out, [inputs, *trained], x.to(dtype))]

    outcomes = outcome(fast, x.dtype), outcome(plain, x.dtype), outcome(wide, torch.float64)
    for got, eager, want in zip(*outcomes, strict=True):
        assert rms_error(got, want) <= 2 * rms_error(eager, want)


def hook_the_experts(wrapper):
    wrapper.get_base_layer().register_forward_hook(lambda module, args, out: out * 2)


def shard_the_experts(wrapper):
    wrapper.get_base_layer()._is_expert_parallel = True


def hook_one_adapter(wrapper):
    wrapper.lora_A["a0"].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("change", [hook_the_experts, shard_the_experts, hook_one_adapter])
@pytest.mark.slow
def test_experts_that_keep_pefts_code_say_so_once_and_compile_once(change):
    models = fast, plain = twins(mixture(), options=LENIENT)
    for model in models:
        change(next(each for each in wrappers(model) if each.parameter_name == "down_proj"))
    with pytest.warns(UserWarning, match="experts keeps PEFT's own code") as told:
        assert_close(logits(fast), logits(plain))
    assert len([each for each in told if "lora_fused" in str(each.message)]) == 1
    logits(fast)  # Dynamo now splits the layers before the break as it did those after
    with no_compile(), warnings.catch_warnings():
        warnings.filterwarnings("error", "lora_fused")
        for _ in range(3):
            assert_close(logits(fast), logits(plain))
    with pytest.raises(ValueError, match=r"PEFT cannot mix adapters in .*experts"):
        logits(fast, MIX)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(6, 8))

    def other(self):
        return self.weight.sum()


class Transposes(Router):
    def forward(self, x):
        return F.linear(x, self.weight) + x @ self.weight.T


class Normalises(Router):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight))


class AsksAMethod(Router):
    def forward(self, x):
        return F.linear(x, self.weight) * self.other()


class HandsItselfOver(Router):
    def forward(self, x):
        return F.linear(x, self.weight) * Router.other(self)


class Casts(Router):
    def forward(self, x):
        return F.linear(x.to(self.weight.dtype).double(), self.weight.to(torch.float64)).relu()


class Inherits(Casts):
    def doubled(self, x):
        return 2 * x

    def forward(self, x):
        return self.doubled(super().forward(x))


@pytest.mark.parametrize("kind", [Transposes, Normalises, AsksAMethod, HandsItselfOver, Casts, Inherits])
def test_only_a_weight_of_linear_is_routed(kind):
    plain = adapted(nn.Sequential(kind()), (2,), target_modules=[], target_parameters=["0.weight"])
    fast, x = twins(plain, options=LENIENT)[0], randn(3, 8)
    with lora_fused.capture() as report, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert_close(fast(x), plain(x))
    assert any("other than as the weight of F.linear" in str(each.message) for each in told) != issubclass(
        kind, Casts
    )
    assert report.counts["lora"] == issubclass(kind, Casts)


@pytest.mark.slow
def test_the_plain_backend_names_the_cure_once():
    plain = mixture(ranks=(4,), target_modules=["q_proj"])
    fast = torch.compile(copy.deepcopy(plain), backend="lora_fused", options=LENIENT)
    with pytest.warns(UserWarning, match=r"target_parameters.*lora_fused\.compile") as told:
        for _ in range(2):
            assert_close(logits(fast), logits(plain))
    assert sum("target_parameters" in str(each.message) for each in told) == 1
