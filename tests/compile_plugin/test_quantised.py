"""QLoRA, with the real libraries. On a GPU a 4-bit base joins its adapters, and any other is left alone."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import lora_fused
from graph_runs import no_compile
from peft_models import adapted, base_llama, prompt
from support import DEVICE, QUICK, assert_close, needs_compiled_checkpoints, randn, rms_error

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def quantised(library, folder):
    if library != "torchao":
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(**{f"load_in_{library}": True}, bnb_4bit_quant_type="nf4")
    else:
        config = transformers.TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    base_llama().save_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE
    )
    return adapted(
        base, (4, 8), task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "down_proj"]
    ).train()


@pytest.mark.parametrize("prepared", [False, True], ids=["stock", "prepared"])
@pytest.mark.parametrize("library", ["4bit", pytest.param("8bit", marks=pytest.mark.slow), "torchao"])
def test_training(library, prepared, tmp_path):
    model, batch = quantised(library, tmp_path), prompt()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def outcome(run, **routing):
        loss = run(**batch, **routing, labels=batch["input_ids"]).loss
        return loss, torch.autograd.grad(loss, trained)

    want = outcome(model)
    with lora_fused.capture() as report:
        if prepared:
            assert_close(outcome(lora_fused.compile(model, options=QUICK), adapter_names=["a0"] * 5), want)
        else:
            assert_close(outcome(torch.compile(model, backend="lora_fused", options=QUICK)), want)
    is_broken_up = library == "8bit" and DEVICE == "cuda"  # bitsandbytes counts its outliers on the host
    assert (len(report.graphs) == 1 or is_broken_up) and report.counts["lora"] == 3, report
    assert all("alone" in rewrite.detail for rewrite in report.rewrites)


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


class Block(nn.Module):
    """Two siblings, and a layer after them."""

    is_loaded_in_4bit = True

    def __init__(self, linear, depth):
        super().__init__()
        self.gate, self.up, self.down = (
            linear(depth, 64, True),
            linear(depth, 64, False),
            linear(64, 24, False),
        )

    def forward(self, x):
        return self.down(self.gate(x).tanh() + self.up(x))


def qlora(bnb, dtype=F16, compute=None, depth=128, block_size=64, ranks=(4,), use_dora=False, **storage):
    """A 4-bit model, and the same with its weights unpacked into float64."""
    storage = {"quant_type": "nf4", **storage}
    adapt = functools.partial(adapted, ranks=ranks, target_modules=["gate", "up", "down"], use_dora=use_dora)

    def linear(inputs, outputs, bias):
        layer = bnb.nn.Linear4bit(inputs, outputs, bias, compute or dtype, **storage).to(dtype)
        layer.weight.blocksize = block_size
        layer.support_avx512bf16_for_cpu = False  # or it repacks the weight for a kernel of its own
        return layer

    model = adapt(Block(linear, depth).to(DEVICE))
    exact = Block(nn.Linear, depth)
    exact.is_loaded_in_4bit = False
    exact, weights = adapt(exact).double(), model.state_dict()
    for name, parameter in exact.named_parameters():
        own = model.get_parameter(name)
        if hasattr(own, "quant_state"):
            state = copy.copy(own.quant_state)
            # As one row, since on AVX-512 bitsandbytes gives wrong scales to blocks that span rows.
            state.dtype, state.shape = F32, (parameter.numel(),)
            weights[name] = bnb.functional.dequantize_4bit(own.data, state).view_as(parameter)
        parameter.data.copy_(weights[name])
    return model, exact


def outcome(model, x, trains, run=None, **routing):
    x = x.clone().requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        out = (model if run is None else run)(x, **routing)
    trained = [x, *(each for each in model.parameters() if each.requires_grad)]
    weights = torch.arange(out.numel(), device=DEVICE).view_as(out).cos().to(out.dtype)
    return [out, *(torch.autograd.grad(out, trained, weights) if trains else ())]


def check(model, exact, x, trains, fast=None, detail="with the 4-bit base", **routing):
    want, eager = outcome(exact, x.double(), trains, **routing), outcome(model, x, trains, **routing)
    run = fast() if fast else torch.compile(model, backend="lora_fused", options=QUICK)
    with lora_fused.capture() as report:
        got = outcome(model, x, trains, run, **routing)
    assert report.counts["lora"] == 3 and all(detail in each.detail for each in report.rewrites), report
    for ours, theirs, true in zip(got, eager, want, strict=True):
        assert ours.dtype == theirs.dtype and rms_error(ours, true) <= 2 * min(
            max(rms_error(theirs, true), 1e-6), 1e-2
        )
    return report


STORAGES = {
    "nested": {},
    "plain FP4": {"quant_type": "fp4", "compress_statistics": False},
    "in floats": {"quant_storage": F16},
    "blocks across rows": {"block_size": 256, "depth": 96, "quant_storage": F32},
    "computed in float32": {"compute": F32},
}


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "storage", [pytest.param(name, marks=[pytest.mark.slow] * bool(i)) for i, name in enumerate(STORAGES)]
)
def test_a_4_bit_base_joins_its_adapters(bnb, kernels, storage, trains):
    model, exact = qlora(bnb, **STORAGES[storage])
    report = check(model, exact, randn(2, 3, exact.up.in_features, dtype=F16), trains)
    assert sum("one of 2 siblings" in each.detail for each in report.rewrites) == 2


def test_one_token_and_a_residual(bnb, kernels):
    """The base's output is then a vector, as a bias is."""
    model, exact = qlora(bnb)
    for block in (model.base_model.model, exact.base_model.model):
        block.register_forward_hook(lambda _, inputs, out: inputs[0][..., :24] + out)
    check(model, exact, randn(1, 1, 128, dtype=F16), False)


@pytest.mark.slow
def test_a_prepared_model_reads_4_bit_weights_for_every_mix(bnb, kernels):
    model, exact = qlora(bnb, ranks=(4, 8))
    x, names = randn(3, 2, 128, dtype=F16), ["a1", "__base__", "a0"]
    check(model, exact, x, False, lambda: lora_fused.compile(model, options=QUICK), adapter_names=names)
    with no_compile():
        got = outcome(model, x, False, adapter_names=names[::-1])
    assert rms_error(*got, *outcome(exact, x.double(), False, adapter_names=names[::-1])) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("prepared", [False, True], ids=["stock", "prepared"])
def test_training_saves_no_unpacked_weight(bnb, kernels, prepared):
    model, exact = qlora(bnb)
    compile = functools.partial(
        lora_fused.compile if prepared else torch.compile, backend="lora_fused", dynamic=True
    )
    x, saved = randn(2, 3, 128, dtype=F16), []
    check(model, exact, x, True, lambda: compile(model))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        compile(model)(x.requires_grad_())
    assert any(each.dtype == torch.uint8 for each in saved)
    assert max(each.numel() for each in saved if each.is_floating_point()) < 24 * 64


@pytest.mark.slow
def test_a_checkpoint_with_two_adapters_that_drop_out(bnb, kernels):
    needs_compiled_checkpoints()
    model, exact = qlora(bnb, ranks=(4, 8))
    for each in (model, exact):
        each.base_model.set_adapter(["a0", "a1"])
        for dropouts in (layer.lora_dropout for layer in each.modules() if hasattr(layer, "lora_A")):
            dropouts.update({name: nn.Dropout(1e-9) for name in dropouts})  # each then has a pass of its own
    checkpointed = functools.partial(checkpoint, model, use_reentrant=False)
    fast = torch.compile(lambda x: checkpointed(x), backend="lora_fused", options=QUICK)
    check(model, exact, x := randn(2, 3, 128, dtype=F16), True, lambda: fast)
    with torch.profiler.profile() as profile:
        outcome(model, x, True, fast)
    assert not [each.key for each in profile.key_averages() if "bitsandbytes" in each.key]


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_dora(bnb, kernels, trains):
    model, exact = qlora(bnb, use_dora=True)
    check(model, exact, randn(2, 3, 128, dtype=F16), trains, lambda: lora_fused.compile(model, options=QUICK))


@pytest.mark.slow
def test_float32_activations_under_autocast(bnb, monkeypatch):
    """As `prepare_model_for_kbit_training` leaves a model. The interpreter has no right bfloat16."""
    if DEVICE == "cpu":
        monkeypatch.setattr("lora_fused_patterns.lora.bases.implementation_on", lambda *_: "triton")
    model, exact = qlora(bnb, F32, BF16)
    model.forward = torch.autocast(DEVICE, BF16)(model.forward)
    check(model, exact, randn(2, 3, 128), True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": F32}, "fused only in bfloat16 and float16"),
        ({"compute": BF16}, "the base has another dtype"),
    ],
)
def test_a_base_that_does_not_fit_says_why(bnb, kernels, settings, reason):
    model, exact = qlora(bnb, **settings)
    check(model, exact, randn(2, 3, 128, dtype=settings.get("dtype", F16)), False, detail=reason)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:inner dimension")
def test_rows_that_split_a_step_stay_apart(bnb, kernels):
    model, exact = qlora(bnb, depth=80, block_size=4096)
    report = check(model, exact, randn(2, 3, 80, dtype=F16), False, detail="adapter")
    assert ["no multiple of 32" in each.detail for each in report.rewrites] == [True, True, False]


@pytest.mark.slow
def test_another_autograd_function_keeps_its_backward(bnb, kernels, monkeypatch):
    class Halved(bnb.autograd._functions.MatMul4Bit):
        @staticmethod
        def backward(ctx, grad):
            weight = bnb.functional.dequantize_4bit(ctx.tensors[1], ctx.state)
            return grad @ weight / 2, None, None, None, None

    monkeypatch.setattr(bnb.autograd._functions, "MatMul4Bit", Halved)
    model, x = qlora(bnb)[0], randn(2, 3, 128, dtype=F16)
    with lora_fused.capture() as report:
        got = outcome(model, x, True, torch.compile(model, backend="lora_fused", options=QUICK))
    assert report.counts["lora"] == 3 and all("alone" in each.detail for each in report.rewrites)
    assert_close(got, outcome(model, x, True), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_verify_judges_by_bitsandbytes(bnb, kernels, monkeypatch, trains, is_right):
    from lora_fused_kernels.lora.gpu import four_bits

    model, x = qlora(bnb, quant_storage=F16)[0], randn(2, 3, 128, dtype=F16)
    fast = torch.compile(model, backend="lora_fused", options={**QUICK, "verify": True})
    # So that float64 must decide. The base keeps its dtype there, and a GPU's two kernels round it unlike.
    monkeypatch.setitem(lora_fused._inspection.comparison._FLOORS, F16, 3e-4 * (DEVICE == "cuda"))
    if is_right:
        with lora_fused.capture() as report:
            outcome(model, x, trains, fast)
        assert len(report.checks) == 3
        return
    operands = four_bits.operands
    monkeypatch.setattr(four_bits, "operands", lambda weights, stored: operands(weights[::-1], stored))
    with pytest.raises(RuntimeError, match="differs from the original"):
        outcome(model, x, trains, fast)
