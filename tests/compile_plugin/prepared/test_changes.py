"""Whatever is done to a model between calls, the next call sees it, or says that it is off the fast path."""

import copy
import json
import threading
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils.hotswap import prepare_model_for_compiled_hotswap
from torch import nn
from torch.nn.utils import parametrize

import lora_fused
from graph_runs import no_compile
from lora_fused._compat import memory, private
from lora_fused._prepared.kinds.linear import LinearLora
from peft_models import MIX, assert_same_steps, base_llama, layer, logits, saved_adapter, small, twins
from support import DEVICE, LENIENT, QUICK, assert_close, randn


def doubling(module):
    return module.register_forward_hook(lambda module, inputs, out: out * 2)


def write_to_b(layer, inputs):
    layer.lora_B["a0"].weight.data.mul_(0.5)


def replace_block(model):
    blocks = model.get_base_model().model.layers
    blocks[0] = copy.deepcopy(blocks[0])
    layer(model).lora_B["a1"].weight.data.mul_(3)


class Halving(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


def hook_after_clearing(model):
    layer(model).lora_B["a0"]._forward_hooks = OrderedDict()
    logits(model)
    doubling(layer(model).lora_B["a0"])


CHANGES = {
    "a replaced block": replace_block,
    "an unwrapped layer": lambda m: setattr(
        m.get_base_model().model.layers[0].self_attn, "v_proj", layer(m).base_layer
    ),
    "a hook on a layer": lambda m: doubling(layer(m)),
    "a hook that writes to B": lambda m: layer(m).register_forward_pre_hook(write_to_b),
    "a hook on a base layer": lambda m: doubling(layer(m).base_layer),
    "a hook on a norm": lambda m: doubling(m.get_base_model().model.norm),
    "a hook on A": lambda m: doubling(layer(m).lora_A["a0"]),
    "a hook on dropout": lambda m: doubling(layer(m).lora_dropout["a1"]),
    "a forward on A": lambda m: setattr(layer(m).lora_A["a0"], "forward", lambda x: x[..., :4]),
    "a hook after all were cleared": hook_after_clearing,
    "another class for B": lambda m: setattr(layer(m).lora_B["a0"], "__class__", Halving),
    "a bias on A": lambda m: setattr(layer(m).lora_A["a0"], "bias", nn.Parameter(randn(4))),
    "a parametrised B": lambda m: parametrize.register_parametrization(
        layer(m).lora_B["a0"], "weight", nn.Tanh()
    ),
    "a new dict of scales": lambda m: setattr(layer(m), "scaling", {"a0": 3, "a1": 0.5, "a2": -1.0}),
    "an appended active adapter": lambda m: layer(m).active_adapters.append("a1"),
}


@pytest.mark.filterwarnings("ignore:lora_fused")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_after_the_first_call(change):
    def steps(model):
        model.set_adapter("a0")
        for _ in range(3):  # by then the watch compares memory
            before = logits(model), logits(model, MIX)
        CHANGES[change](model)
        after = logits(model), logits(model, MIX)
        assert not all(map(torch.equal, before, after))
        return after

    assert_same_steps(steps, options=LENIENT)


def test_a_late_hook_under_the_users_own_compile():
    plain = small()
    prepared = lora_fused.prepare(copy.deepcopy(plain))
    fast = torch.compile(prepared, backend="lora_fused", options=QUICK)
    logits(fast)
    doubling(layer(prepared)), doubling(layer(plain))
    assert_close(logits(fast), logits(plain))


def test_a_hook_on_all_modules():
    def steps(model):
        logits(model, MIX)
        a = layer(model).lora_A["a0"]
        with nn.modules.module.register_module_forward_hook(lambda m, _, out: out * 2 if m is a else None):
            return logits(model, MIX)

    with pytest.warns(UserWarning, match="hooks on all modules"):
        assert_same_steps(steps)


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_dora": True}, *({"target_modules": ["embed_tokens"], "ranks": own} for own in ([4], [4, 2]))],
    ids=str,
)
def test_a_scale_written_in_place(settings):
    def steps(model):
        for each in (module for module in model.modules() if isinstance(module, LoraLayer)):
            each.scaling["a0"] = torch.tensor(1.0, device=DEVICE)
        seen = [logits(model)]
        for each in (module for module in model.modules() if isinstance(module, LoraLayer)):
            each.scaling["a0"].data.fill_(0.1)
        return *seen, logits(model)

    assert_same_steps(steps, small(**settings))


def test_hot_swap_scales_stay_tensors():
    model = lora_fused.prepare(small())
    prepare_model_for_compiled_hotswap(model, check_compiled="ignore")
    logits(model)
    assert isinstance(layer(model).scaling["a0"], torch.Tensor)


@pytest.mark.parametrize("order", [["dora", "a0"], ["a0", "dora"]], ids=str)
def test_active_adapters_keep_their_order(order):
    plain = small((4,))
    plain.add_adapter(
        "dora", LoraConfig(r=4, use_dora=True, target_modules=["v_proj"], init_lora_weights=False)
    )
    layer(plain).lora_magnitude_vector["dora"].weight.data *= 1.3
    plain.eval().base_model.set_adapter(order)
    with lora_fused.capture() as report:
        assert_same_steps(logits, plain)
    assert report.counts["lora"] >= 2 and not report.declined


def test_one_change_stores_one_slot(tmp_path, monkeypatch):
    model, stored, put = lora_fused.prepare(small(), max_adapters=4), [], LinearLora.put
    logits(model, MIX)
    monkeypatch.setattr(LinearLora, "put", lambda kind, *args: stored.append(args) or put(kind, *args))
    for change, wanted in (
        (lambda: layer(model).set_scale("a1", 3), []),
        (lambda: layer(model).scaling.update(a1=torch.tensor(2.0)), [(1, "a1")]),
        (
            lambda: model.load_adapter(saved_adapter(tmp_path, 2, target_modules=["v_proj"]), "new"),
            [(3, "new")],
        ),
        (lambda: model.delete_adapter("new"), [(3, None)]),
    ):
        stored.clear()
        change()
        logits(model, MIX)
        assert stored == wanted


@torch.inference_mode()
def test_loading_into_a_model_that_was_built_in_inference_mode(tmp_path):
    folder, plain = saved_adapter(tmp_path, 4, target_modules=["v_proj"]), small()
    fast = lora_fused.prepare(copy.deepcopy(plain), max_adapters=5)
    for model in (fast, plain):
        model.load_adapter(folder, "new")
        model.load_adapter(folder, "new")
        model.add_weighted_adapter(["a0", "a2"], [0.5, 0.5], "both", combination_type="cat")
    names = ["new", "both", *MIX[:3]]
    assert_close(logits(fast, names), logits(plain, names))


@pytest.mark.filterwarnings("ignore")
def test_a_tuner_that_computes_in_its_hooks(tmp_path):
    small((4, 4)).save_pretrained(tmp_path)
    adapters = {str(i): str(tmp_path / f"a{i}") for i in range(2)}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=48, adapters=adapters)
    model = peft.get_peft_model(base_llama(use_cache=False).to(DEVICE), config).eval()
    want = logits(model)
    assert_close(logits(lora_fused.prepare(model)), want)


def cut_pissa_file(folder):
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    weights.write_bytes(weights.read_bytes()[:-100])


def other_rank(folder):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"r": 6}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "spoil"),
    [
        ({}, cut_pissa_file),
        ({"bias": "all", "attention_bias": True}, other_rank),
        ({"modules_to_save": ["lm_head"]}, other_rank),
    ],
    ids=["PiSSA", "the base's biases", "a saved head"],
)
def test_a_failed_load_leaves_the_base_alone(tmp_path, settings, spoil):
    plain = small(attention_bias=True).train()
    for name, parameter in plain.named_parameters():
        parameter.data += name.endswith("bias")
    fast = lora_fused.prepare(copy.deepcopy(plain))
    spoil(folder := saved_adapter(tmp_path, 4, **settings))
    with pytest.raises(Exception, match=r"(?i)deserializ|size mismatch"):
        fast.load_adapter(folder, "broken")
    assert_close(fast.state_dict(), plain.state_dict(), 0)
    for look in (
        lambda m: [p.requires_grad for p in m.parameters()],
        lambda m: [(n, e.training) for n, e in m.named_modules()],
    ):
        assert look(fast) == look(plain)
    assert_close(logits(fast.eval(), MIX), logits(plain.eval(), MIX))


@pytest.mark.parametrize(
    "room", [{"max_adapters": 10**13}, {"max_rank": 10**13}, {"max_rank": 10**30}], ids=str
)
def test_a_failed_reservation_changes_nothing(room):
    fast, plain = twins(small())
    logits(fast, MIX)
    classes = [type(module) for module in plain.modules()]
    for model in (fast, plain):
        with pytest.raises(torch.OutOfMemoryError, match="no room for"):
            lora_fused.prepare(model, **room)
    assert [type(module) for module in plain.modules()] == classes
    with no_compile():
        assert_close(logits(lora_fused.prepare(fast), MIX), logits(plain, MIX))


def test_disabling_holds_for_another_threads_plain_call_but_not_for_its_mix():
    fast, plain = twins(small(modules_to_save=["lm_head"]))
    want = logits(plain, MIX)
    with fast.disable_adapter(), plain.disable_adapter(), ThreadPoolExecutor(1) as other:
        assert_close(other.submit(logits, fast, MIX).result(), want)
        assert_close(other.submit(logits, fast).result(), logits(plain))
        assert_close(logits(fast, MIX), logits(plain, MIX))
        with pytest.raises(RuntimeError, match="another thread is in disable_adapter"):
            other.submit(
                fast.train(), torch.ones(5, 2, dtype=torch.long, device=DEVICE), adapter_names=MIX
            ).result()
    assert_close(logits(fast.eval(), MIX), want)


def test_disabling_waits_for_a_call_in_progress():
    plain, entered = small(), threading.Event()
    fast = lora_fused.prepare(copy.deepcopy(plain))

    def disable():
        with fast.disable_adapter():
            entered.set()

    thread = threading.Thread(target=disable)
    fast.get_input_embeddings().register_forward_hook(lambda *_: thread.start() or entered.wait(0.5) or None)
    assert_close(logits(fast, MIX), logits(plain, MIX))
    thread.join()
    assert entered.is_set()


def test_falling_off_the_fast_path_is_said_once_and_is_undone():
    fast, plain = twins(small(), options=LENIENT)
    logits(fast, MIX)
    with warnings.catch_warnings(record=True) as caught, doubling(layer(fast).lora_A["a1"]):
        warnings.simplefilter("always")
        logits(fast, MIX), logits(fast, MIX[::-1]), logits(fast)
    (message,) = (str(each.message) for each in caught if "lora_fused" in str(each.message))
    assert "self_attn.v_proj keeps PEFT's own code, since adapter 'a1' has hooks" in message
    with no_compile():
        assert_close(logits(fast, MIX), logits(plain, MIX))


def test_under_strict_it_raises():
    fast, _ = twins(small())
    doubling(layer(fast).lora_A["a0"])
    with pytest.raises(RuntimeError, match=r"v_proj keeps PEFT's own code.*'strict'"):
        logits(fast)


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_that_the_pass_misses(monkeypatch, trains):
    monkeypatch.setattr("lora_fused_patterns.lora.rule.read_adapted_sum", lambda *args: None)
    tokens, says = torch.ones(2, 3, dtype=torch.long, device=DEVICE), "unfused in layers.0.self_attn.q_proj"
    fast, plain = twins(small(), options=LENIENT)
    with torch.set_grad_enabled(trains):
        with pytest.warns(UserWarning, match=says), lora_fused.capture() as report:
            assert_close(fast(tokens).logits, plain(tokens).logits)
        assert len(report.declined) == 2
        with pytest.raises(Exception, match=says):
            twins(plain)[0](tokens)


def test_turning_the_family_off_leaves_plain_pytorch():
    with lora_fused.capture() as report:
        assert_same_steps(lambda model: logits(model, MIX), options=QUICK | {"disable": ["lora"]})
    assert not any("lora_fused." in str(node.target) for node in report.graphs[0].after.graph.nodes)


def test_dynamos_own_settings_and_options():
    limits, filtered = [], []

    def backend(graph, inputs):
        limits.append(torch._dynamo.config.recompile_limit)
        return graph

    with torch._dynamo.config.patch(recompile_limit=200):
        logits(lora_fused.compile(small(), backend=backend))
    assert limits == [200]
    options = QUICK | {"guard_filter_fn": lambda guards: filtered.append(1) or [True] * len(guards)}
    body = nn.Sequential(nn.Linear(4, 4))
    fast, plain = twins(small(base=body, target_modules=["0"], task_type=None), options=options)
    x = randn(2, 4)
    assert_close(fast(x), plain(x))
    assert filtered and "guard_filter_fn" in options


def test_a_private_name_that_is_gone(monkeypatch):
    with pytest.raises(RuntimeError, match=rf"torch\._C\.gone, which torch {torch.__version__[:4]}"):
        private("torch._C:gone")
    model = small()
    monkeypatch.delattr(LoraLayer, "_mixed_batch_forward")
    with pytest.raises(
        RuntimeError, match=f"_mixed_batch_forward, which peft {peft.__version__} does not have"
    ):
        lora_fused.prepare(model)
    assert not any("_lora_fused" in vars(module) for module in model.modules())


def one_linear_layer():
    return (
        peft.get_peft_model(
            nn.Sequential(nn.Linear(32, 32)), LoraConfig(target_modules=["0"], init_lora_weights=False)
        )
        .to(DEVICE)
        .eval()
    )


@torch.no_grad()
@pytest.mark.parametrize("sizes", [(32, 48), (48, 32)], ids=str)
def test_a_base_that_no_longer_fits_its_adapters_is_an_error(sizes):
    fast = lora_fused.compile(one_linear_layer(), options=QUICK)
    fast(randn(2, 3, 32))
    fast.base_model.model[0].base_layer = nn.Linear(*sizes, device=DEVICE)
    with pytest.raises(
        RuntimeError, match=f"from 32 to 32 features do not fit .* from {sizes[0]} to {sizes[1]}"
    ):
        fast(randn(2, 3, sizes[0]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_as_the_first_call_of_a_process():
    memory.paths.cache_clear()
    plain, x = one_linear_layer(), randn(2, 3, 32)
    traced = torch.jit.trace(lora_fused.prepare(copy.deepcopy(plain)), x)
    assert_close(traced(x * 2), plain(x * 2))
