"""Each layer that was not fused has one cause."""

import peft
import pytest
import torch

import lora_fused
from peft_models import adapted
from support import DEVICE, LENIENT, randn

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore")]


def chain(*widths):
    return torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))


def three_layers(**settings):
    return adapted(chain(32, 32, 40, 48), (4,), target_modules=["0", "1", "2"], **settings)


def compiled(function, **options):
    return torch.compile(function, backend="lora_fused", options=LENIENT | options)


def causes(run):
    with lora_fused.capture() as report:
        run(randn(5, 32))
    return {each.module_path.rpartition(".")[2]: each.reason for each in report.coverage.missed}


def assert_causes(found, layers, text):
    assert list(found) == list(layers) and all(text in reason for reason in found.values()), found


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_outside_the_compiled_modules(way):
    model = three_layers()
    layers = model.get_base_model()
    if way == "wrapped":
        layers[1] = compiled(layers[1])
    elif way == "in place":
        layers[1].compile(backend="lora_fused", options=LENIENT)
    else:
        layers[1].forward = compiled(layers[1].forward)
    assert_causes(causes(model), "02", "outside the modules that were compiled")


def test_compiling_is_disabled():
    model = three_layers()
    layer = model.get_base_model()[1]
    layer.forward = torch.compiler.disable(layer.forward)
    assert_causes(causes(compiled(model)), "1", "torch.compiler.disable")


def test_the_recompile_limit():
    model = three_layers()
    for layer in model.get_base_model():
        layer.compile(backend="lora_fused", options=LENIENT, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_causes(causes(model), "2", "recompile limit")


def test_the_family_is_off():
    assert_causes(causes(compiled(three_layers(), disable=["lora"])), "012", "turns the lora family off")


def test_a_mix_that_uses_no_adapter():
    model = compiled(three_layers())
    assert_causes(
        causes(lambda x: model(x, adapter_names=["__base__"] * 5)), "012", "used none of its adapters"
    )


def test_dora():
    model = three_layers()
    model.add_adapter("dora", peft.LoraConfig(r=4, target_modules=["1"], use_dora=True))
    model.base_model.set_adapter(["a0", "dora"])
    found = causes(compiled(model.to(DEVICE), disable=["lora"]))
    assert ["DoRA" in reason for reason in found.values()] == [False, True, False]


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (
            peft.IA3Config(target_modules=["0"], feedforward_modules=[]),
            "no rule knows the form of peft.tuners.ia3",
        ),
        (peft.LoHaConfig(r=4, target_modules=["0"]), "Dynamo breaks the graph inside it"),
    ],
    ids=["whole", "cut"],
)
def test_another_kind_of_adapter(config, text):
    if "Dynamo" in text and torch.__version__ < "2.11":
        pytest.skip("this torch keeps no record of that break")
    assert_causes(causes(compiled(peft.get_peft_model(chain(32, 32), config).to(DEVICE))), "0", text)


def test_nested_wrappers_count():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Parameter(randn(2, 32, 32)), torch.nn.Parameter(randn(2, 32, 32))

        def forward(self, x):
            return (x @ self.up).relu() @ self.down

    base = torch.nn.Sequential(torch.nn.Linear(32, 32), Experts())
    model = adapted(base, (4,), target_modules=["0"], target_parameters=["1.up", "1.down"])
    assert_causes(causes(compiled(model)), ["1", "base_layer"], "target_parameters")


def test_a_prepared_layer_counts_though_its_base_breaks_the_graph():
    class Breaking(torch.nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = three_layers()
    for layer in model.base_model.model:
        layer.base_layer.__class__ = Breaking
    model.base_model.model[1].lora_A["a0"].register_forward_hook(lambda *_: print(end=""))
    assert causes(lora_fused.compile(model, options=LENIENT)).keys() == {"1"}
