"""A `set_adapter` that changes nothing is skipped, and nobody can tell."""

import copy
import gc
import weakref

import pytest
from torch import nn

import lora_fused
from peft_models import layer, logits, small


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: None,
        lambda layer: layer.lora_A["a0"].requires_grad_(False),
        lambda layer: layer.lora_B["a2"].requires_grad_(True),
        lambda layer: layer.lora_dropout["a1"].train(),
        lambda layer: setattr(layer, "training", True),
        lambda layer: setattr(
            layer.lora_A["a1"], "weight", nn.Parameter(layer.lora_A["a1"].weight.data, False)
        ),
        lambda layer: layer.active_adapters.append("a2"),
    ],
)
def test_a_repeated_set_adapter_leaves_what_stocks_does(change):
    outcomes = []
    for own in map(layer, (lora_fused.prepare(small()), small())):
        for _ in range(3):
            own.set_adapter(["a0", "a1"])
        change(own)
        own.set_adapter(names := [*own.active_adapters])
        flags = [each.requires_grad for each in own.parameters()], [each.training for each in own.modules()]
        outcomes.append((flags, own.active_adapters is names))
    assert outcomes[0] == outcomes[1]


def test_a_repeated_set_adapter_keeps_no_replaced_weight_alive():
    fast = lora_fused.prepare(small())
    logits(fast)
    for _ in range(2):
        layer(fast).set_adapter(["a0"])
    old = [weakref.ref(own.weight) for own in (layer(fast).base_layer, layer(fast).lora_A["a0"])]
    fast.load_state_dict(copy.deepcopy(fast.state_dict()), assign=True)
    logits(fast)
    gc.collect()
    assert [each() for each in old] == [None, None]
