"""Untouched PEFT models: every adapted layer is rewritten, and eager gives the right answer."""

import copy

import pytest
import torch
import transformers

import lora_fused
import lora_problems
from lora_fused_kernels.library import TRAINING, TRITON
from lora_fused_kernels.lora import projection
from peft_models import MIX, adapted, llama, prompt, small
from support import (
    DEVICE,
    QUICK,
    assert_close,
    called,
    fused_calls,
    in_float64,
    matmuls_left,
    needs_stock_mixes_compiled_once,
    randn,
    rms_error,
)

routings = pytest.mark.parametrize("routing", [{}, {"adapter_names": MIX}], ids=["single", "mixed"])


@torch.no_grad()
def check(model, batch, places=7, calls=4, left=1, tolerance=1e-4, options=QUICK, **settings):
    """By default for a one-layer Llama, whose head is the one matmul that stays."""
    with lora_fused.capture() as report:
        got = torch.compile(model, backend="lora_fused", options=options, **settings)(**batch)[0]
    assert_close(got, model(**batch)[0], tolerance)
    counted = sum(name in ("linear", "addmm", "conv2d") for name in called(report, "after"))
    assert (report.counts["lora"], fused_calls(report), counted) == (places, calls, left), report
    return report


@routings
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.1, "use_rslora": True},
        {"lora_bias": True, "attention_bias": True},
        {"rank_pattern": {"k_proj": 1, "up_proj": 17}, "alpha_pattern": {"v_proj": 100}},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_adapter_settings(settings, routing):
    check(llama((4, 8, 3), **settings), prompt() | routing)


@pytest.mark.parametrize(
    ("ranks", "implementation"),
    [((4, 8, 3), TRITON), ((4,), TRAINING)],
    ids=["a stack", "training"],
)
def test_the_biases_of_b_are_added_outside_the_kernels(ranks, implementation, monkeypatch):
    def launch(p):
        assert all(bias is None for bias in p.b_biases)
        return kernels(p)

    gpu = pytest.importorskip("lora_fused_kernels.lora.gpu.projection")
    kernels, trains = gpu.project, implementation == TRAINING
    monkeypatch.setattr(gpu, "project", launch)
    monkeypatch.setattr(projection.cpu, "project", launch)  # in the interpreter
    monkeypatch.setattr(projection, "uses_triton", lambda *_: True)
    model, batch = small(ranks, attention_bias=True, lora_bias=True), prompt()
    model.base_model.set_adapter(list(model.peft_config))
    biases = [each for name, each in model.named_parameters() if "lora_B" in name and name.endswith("bias")]
    fast = torch.compile(model, backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report, torch.set_grad_enabled(trains):
        got, want = (each(**batch).logits for each in (fast, model))
    assert_close(got, want)
    assert [rewrite.implementation for rewrite in report.rewrites] == [implementation] * 2
    if trains:
        assert_close(*(torch.autograd.grad(out.square().sum(), biases) for out in (got, want)))
    else:
        routed = lora_problems.projection(form="separate", extras=True)
        assert_close(projection.project(*routed), lora_problems.expected(routed))


def test_a_stack_of_high_ranks_is_one_call():
    model = small((200, 300))
    model.base_model.set_adapter(["a0", "a1"])
    check(model, prompt(), places=2, calls=1, left=6)


@routings
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
@pytest.mark.slow
def test_float32_adapters_on_a_half_base_keep_eagers_precision(dtype, routing):
    model, batch = llama((4, 8, 3), dtype), prompt() | routing
    check(model, batch, tolerance=5e-2, options={"strict": True})
    exact = in_float64(model)(**batch).logits
    fast = torch.compile(model, backend="lora_fused", options={"strict": True})
    assert rms_error(fast(**batch).logits, exact) <= 2 * rms_error(model(**batch).logits, exact)


def test_several_active_adapters():
    model = llama((4, 8, 3))
    model.base_model.set_adapter(["a0", "a1", "a2"])
    check(model, prompt())


@pytest.mark.parametrize("saved", [[], ["lm_head"]], ids=["adapters", "saved head"])
@pytest.mark.parametrize("part", ["model", "layer"])
@torch.no_grad()
def test_a_mix_after_a_plain_call_of_a_compiled_part(part, saved):
    plain, batch = llama((4, 8, 3), modules_to_save=saved), prompt()
    model = copy.deepcopy(plain)
    inner = model.get_base_model() if part == "model" else model.get_base_model().model.layers[0]
    inner.forward = torch.compile(inner.forward, backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report:
        for routing in ({}, {"adapter_names": MIX}, {}):
            assert_close(model(**batch, **routing).logits, plain(**batch, **routing).logits)
    assert report.counts["lora"] == 14


@torch.no_grad()
def test_a_mix_for_a_layer_that_dynamo_reaches_through_an_iterator():
    class Two(torch.nn.Sequential):
        def forward(self, x):
            layers = iter(list(self))
            x = next(layers)(x)
            torch._dynamo.graph_break()
            return next(layers)(x)

    plain = adapted(
        Two(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)), (4, 8, 3), target_modules=["0", "1"]
    )
    model, x = copy.deepcopy(plain), randn(5, 32)
    model.get_base_model().compile(backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report:
        for routing in ({}, {"adapter_names": MIX}):
            assert_close(model(x, **routing), plain(x, **routing))
    assert report.counts["lora"] >= 2


def test_one_token_of_one_row():
    check(llama(), prompt(1, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(dtype):
    with torch.autocast(DEVICE, torch.bfloat16):
        check(llama(dtype=dtype), prompt(), tolerance=5e-2, fullgraph=True)


@routings
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2s_transposed_weights(routing):
    config = transformers.GPT2Config(
        vocab_size=131, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    check(adapted(model, (4, 8, 3), task_type="CAUSAL_LM"), prompt() | routing, places=4)


def test_a_patch_convolution():
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=0, num_attention_heads=2, image_size=16, patch_size=4
    )
    model = adapted(
        transformers.ViTModel(config, add_pooling_layer=False), (4,), target_modules=["projection"]
    )
    check(model, {"pixel_values": randn(2, 3, 16, 16)}, places=1, calls=1, left=0, tolerance=2e-3)


@torch.no_grad()
def test_an_overlapping_convolution_is_declined():
    model = adapted(torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3)), (4,), target_modules=["0"])
    (declined,) = lora_fused.explain(model, randn(2, 3, 8, 8)).declined
    assert "overlapping" in declined.reason


@routings
@pytest.mark.parametrize("as_tensor", [False, True], ids=["number", "tensor"])
@torch.no_grad()
@pytest.mark.slow
def test_a_changing_scale_stops_recompiling(as_tensor, routing):
    model, batch = llama((4, 8, 3)), prompt() | routing
    fast = torch.compile(model, backend="lora_fused", options={"strict": True})
    with lora_fused.capture() as report:
        for scale in (0.5, 3.0, 1.25, 0.0):
            for layer in model.modules():
                for name in getattr(layer, "lora_A", ()):
                    layer.scaling[name] = torch.tensor(scale, device=DEVICE) if as_tensor else scale
            assert_close(fast(**batch).logits, model(**batch).logits)
    if routing:
        needs_stock_mixes_compiled_once()
    graphs = 1 if as_tensor else 2  # Dynamo first takes a number for a constant
    assert (len(report.graphs), report.counts["lora"]) == (graphs, 7 * graphs)


@torch.no_grad()
@pytest.mark.slow
def test_token_counts_add_no_guard():
    model = llama(dtype=torch.bfloat16)
    fast = torch.compile(model, backend="lora_fused", dynamic=True, options=QUICK)
    with lora_fused.capture() as report:
        for batch in (prompt(2, 3), prompt(5, 40), prompt(30, 100)):
            exact = in_float64(model)(**batch).logits
            assert rms_error(fast(**batch).logits, exact) <= 2 * rms_error(model(**batch).logits, exact)
    assert (len(report.graphs), report.counts["lora"]) == (1, 7)


@routings
@torch.no_grad()
@pytest.mark.slow
def test_cuda_graphs_see_weights_change(routing):
    model = llama((4, 8, 3), torch.bfloat16)
    fast = torch.compile(model, backend="lora_fused", mode="reduce-overhead")
    torch._dynamo.utils.counters.clear()
    with lora_fused.capture() as report:
        for _ in range(4):
            batch = prompt() | routing
            assert_close(fast(**batch).logits, model(**batch).logits, 5e-2)
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter.normal_(std=0.3)
    if routing:
        needs_stock_mixes_compiled_once()
    assert report.counts["lora"] == 7
    assert DEVICE == "cpu" or not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("dropout", [0.0, 0.3] if DEVICE == "cpu" else [0.0])
def test_gradients(dropout):
    model, batch = llama(lora_dropout=dropout).train(), prompt()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def gradients(run):
        torch.manual_seed(1)  # on a CPU, aot_eager draws the same masks as eager
        return torch.autograd.grad(run(**batch, labels=batch["input_ids"]).loss, trained)

    with lora_fused.capture() as report:
        assert_close(gradients(torch.compile(model, backend="lora_fused", options=QUICK)), gradients(model))
    assert report.counts["lora"] == 7


@torch.library.custom_op("tests::int8_linear", mutates_args=())
def int8_linear(x: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return x @ (codes.to(x.dtype) / 127).T


int8_linear.register_fake(lambda x, codes: x.new_empty(*x.shape[:-1], len(codes)))


class QuantisedLinear(torch.nn.Linear):
    def forward(self, x):
        return int8_linear(x, (self.weight * 127).round().to(torch.int8)).clone()


@routings
def test_an_opaque_base_is_left_and_the_adapter_is_fused(routing):
    model = adapted(torch.nn.Sequential(QuantisedLinear(40, 24, bias=False)), (4, 8, 3), target_modules=["0"])
    layer, x = model.base_model.model[0], randn(5, 2, 40)
    with lora_fused.capture() as report, torch.no_grad():
        assert_close(
            torch.compile(layer, backend="lora_fused", options=QUICK)(x, **routing), layer(x, **routing)
        )
    assert (report.counts["lora"], matmuls_left(report)) == (1, 0)
    assert "not a plain matmul" in report.rewrites[0].detail


@torch.no_grad()
def test_a_subclass_weight_is_left_and_the_adapter_is_fused():
    class Halved(torch.Tensor):
        @staticmethod
        def __new__(cls, doubled):
            return cls._make_wrapper_subclass(
                cls, doubled.shape, strides=doubled.stride(), device=doubled.device
            )

        def __init__(self, doubled):
            self.doubled = doubled

        def __repr__(self):
            return "Halved"

        def __tensor_flatten__(self):
            return ["doubled"], None

        @staticmethod
        def __tensor_unflatten__(inner, *_):
            return Halved(inner["doubled"])

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            if op is torch.ops.aten.mm.default:
                return op(args[0], args[1].doubled / 2)
            return Halved(op(args[0].doubled, *args[1:], **kwargs or {}))

    def layer(x, w, a, b):
        return torch.nn.functional.linear(x, w) + x @ a.T @ b.T

    x, w, a, b = randn(5, 40), randn(24, 40), randn(3, 40), randn(24, 3)
    with lora_fused.capture() as report:
        got = torch.compile(layer, backend="lora_fused", options=QUICK)(x, Halved(w * 2), a, b)
    assert_close(got, layer(x, w, a, b))
    assert "tensor subclass" in report.rewrites[0].detail
