"""LoRA on convolutions, beside stock PEFT with one adapter at a time."""

import copy

import pytest
import torch
from peft import LoraConfig
from torch import nn

import lora_fused
from graph_runs import no_compile
from lora_fused_kernels.lora import convolution
from peft_models import MIX, adapted, alone, twins
from support import DEVICE, LENIENT, QUICK, assert_close, called, is_older, randn

WINDOWS = {
    "1-D": (1, {"kernel_size": 3, "stride": 2, "padding": 1}),
    "2-D": (2, {"kernel_size": (3, 2), "stride": (1, 2), "padding": (2, 1)}),
    "dilated": (2, {"kernel_size": 3, "dilation": (2, 1)}),
    "3-D": (3, {"kernel_size": 3, "stride": (1, 2, 2), "bias": False}),
    "pointwise": (2, {"kernel_size": 1}),
    "patches": (2, {"kernel_size": 2, "stride": 2}),
    "same": (2, {"kernel_size": 3, "padding": "same"}),
    "circular": (2, {"kernel_size": 3, "padding": (1, 2), "padding_mode": "circular"}),
}


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def network(window="2-D", ranks=(4, 8, 3), kind=nn.Sequential, **settings):
    if window in ("dilated", "circular") and is_older("peft", "0.22"):
        pytest.skip("PEFT does not give A the dilation and the padding mode of its base")
    axes, shape = WINDOWS[window]
    base = kind(getattr(nn, f"Conv{axes}d")(5, 24, **shape), nn.Tanh())
    return adapted(base, ranks, target_modules=["0"], lora_alpha=6, **settings), randn(5, 5, *[6] * axes)


def row_by_row(model, x, names):
    return torch.stack([alone(model, name)(x)[row] for row, name in enumerate(names)])


@pytest.mark.parametrize("window", WINDOWS)
def test_mixes_and_switches_share_a_graph(window, no_grad):
    plain, x = network(window)
    fast, _ = twins(plain)
    with lora_fused.capture() as report:
        assert_close(fast(x, adapter_names=MIX), row_by_row(plain, x, MIX))
    assert len(report.graphs) == 1
    assert_close(fast(x), plain(x))
    with no_compile():
        assert_close(fast(x, adapter_names=MIX[::-1]), row_by_row(plain, x, MIX[::-1]))
        fast.set_adapter("a2"), plain.set_adapter("a2")
        assert_close(fast(x), plain(x))


def test_the_report_says_that_no_kernel_of_ours_runs(no_grad):
    plain, x = network()
    with lora_fused.capture() as report:
        twins(plain)[0](x, adapter_names=MIX)
    (missed,) = report.coverage.missed
    assert "routed inside the graph" in missed.reason and len(report.declined) == 1


def test_weights_biases_and_a_new_adapter(no_grad):
    plain, x = network(lora_bias=True)
    fast = lora_fused.compile(copy.deepcopy(plain), max_adapters=4, max_rank=12, options=QUICK)
    fast(x, adapter_names=[{"a0": 0.5, "a1": 2}] * 5)
    for model in (fast, plain):
        torch.manual_seed(3)
        model.add_adapter("new", LoraConfig(r=12, target_modules=["0"], init_lora_weights=False))
    with no_compile():
        got = fast(x, adapter_names=[{"new": 0.5, "a2": -2}] * 4 + ["a1"])
    want = alone(plain, "a1")(x)
    plain.base_model.set_adapter(["new", "a2"])
    for name, weight in (("new", 0.5), ("a2", -2)):
        plain.base_model.model[0].set_scale(name, weight)
    assert_close(got, torch.cat([plain(x)[:4], want[4:]]))


class Denoiser(nn.Sequential):
    load_lora_adapter = None  # by which a diffusers model is known


@pytest.mark.parametrize("window", ["1-D", "same", "circular", "3-D"])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_denoisers_stacks_share_a_graph_and_cost_their_summed_rank(window, no_grad, monkeypatch):
    plain, x = network(window, (4, 9, 3), Denoiser, lora_bias=window == "1-D")
    fast, ranks = twins(plain, max_rank=64, fullgraph=True)[0], []
    with lora_fused.capture() as report:
        assert_close(fast(x), plain(x))
    assert called(report, "after").count("lora_fused.convolve_any_rank.default") == 1
    convolve = convolution.convolve_rows
    monkeypatch.setattr(
        convolution, "convolve_rows", lambda x, a, *rest: ranks.append(a.shape[1]) or convolve(x, a, *rest)
    )
    with no_compile():
        for names, scale in ((["a2"], 2), (["a1", "a0", "a2"], -0.5), (["a1", "a2"], 0)):
            for model in (fast, plain):
                model.base_model.set_adapter(names)
                model.base_model.model[0].set_scale("a2", scale)
            assert_close(fast(x), plain(x))
    assert ranks == [8, 16, 16]
    assert_close(lora_fused.prepare(copy.deepcopy(plain))(x, adapter_names=MIX), row_by_row(plain, x, MIX))


def test_gradients():
    plain, x = network()
    plain.base_model.set_adapter(["a0", "a1", "a2"])
    fast, _ = twins(plain.train())
    fast(x, adapter_names=MIX).square().sum().backward()
    for row, name in enumerate(MIX):
        if name != "__base__":
            plain.set_adapter(name)
            plain(x[row : row + 1]).square().sum().backward()
    got, want = ([p.grad for key, p in m.named_parameters() if "lora_" in key] for m in (fast, plain))
    assert_close(got, want)


def test_dropout_applies_only_in_training():
    plain, x = network(lora_dropout=0.5)
    fast, x = twins(plain)[0], x[:1].expand(5, -1, -1, -1)
    first, second, *_ = fast.train()(x, adapter_names=["a0"] * 5)
    assert not torch.allclose(first, second)
    assert_close(fast.eval()(x, adapter_names=MIX), row_by_row(plain, x, MIX))


@pytest.mark.parametrize("options", [QUICK, pytest.param({"strict": True}, marks=pytest.mark.slow)])
def test_a_half_precision_base_with_channels_last(options, no_grad):
    plain, x = network()
    plain.base_model.model[0].base_layer.bfloat16()
    plain, x = (each.to(memory_format=torch.channels_last) for each in (plain, x.bfloat16()))
    fast, _ = twins(plain, options=options)
    assert_close(got := fast(x), want := plain(x), 2e-2)
    assert got.stride() == want.stride()
    assert_close(fast(x, adapter_names=MIX), row_by_row(plain, x, MIX), 2e-2)


def test_a_nan_stays_in_the_rows_of_its_adapter(no_grad):
    plain, x = network()
    plain.base_model.model[0].lora_A.a2.weight.fill_(torch.nan)
    got = twins(plain)[0](x, adapter_names=MIX)
    assert got.isnan().flatten(1).any(1).tolist() == [name == "a2" for name in MIX]


def test_a_change_of_padding_is_seen(no_grad):
    """As for images that tile. With the base alone changed, the adapters keep their zeros."""
    plain, x = network()
    fast, _ = twins(plain, options=LENIENT)
    fast(x)

    def wrap_around(choose):
        for module in (m for model in (fast, plain) for m in choose(model) if isinstance(m, nn.Conv2d)):
            module.padding_mode = "circular"
        assert_close(fast(x), plain(x))

    with pytest.warns(UserWarning, match="keeps PEFT's own code"):
        wrap_around(lambda model: [model.base_model.model[0].base_layer])
    wrap_around(nn.Module.modules)


def test_so_is_a_replaced_method(no_grad):
    plain, x = network()
    fast, _ = twins(plain, options=LENIENT)
    fast(x)
    for a in (model.base_model.model[0].lora_A.a0 for model in (fast, plain)):
        a._conv_forward = lambda x, *weights, a=a: nn.Conv2d._conv_forward(a, x.flip(-1), *weights)
    with pytest.warns(UserWarning, match="keeps PEFT's own code"):
        assert_close(fast(x), plain(x))


@pytest.mark.filterwarnings("ignore:LoRA adapter added")
def test_groups_keep_pefts_code(no_grad):
    plain = adapted(nn.Sequential(nn.Conv2d(4, 8, 3, groups=2)), (4, 2, 6), target_modules=["0"])
    x = randn(5, 4, 6, 6)
    with pytest.warns(UserWarning, match="its convolution has groups"):
        assert_close(twins(plain, options=LENIENT)[0](x, adapter_names=MIX), row_by_row(plain, x, MIX))


class OverTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mixer = nn.Embedding(9, 6), nn.Conv1d(6, 6, 3, padding=1)

    def forward(self, input_ids, position_ids):
        return self.mixer(self.table(input_ids).mT)


def test_packed_sequences_are_refused(no_grad):
    """With as many channels as tokens, the shape alone would pass."""
    model = lora_fused.prepare(adapted(OverTokens(), (4, 4), target_modules=["mixer"]))
    tokens = torch.arange(6, device=DEVICE)[None]
    with pytest.raises(ValueError, match=r"mixer belongs to: a convolution needs each sequence"):
        model(input_ids=tokens, position_ids=tokens % 3, adapter_names=["a0", "a1"])
