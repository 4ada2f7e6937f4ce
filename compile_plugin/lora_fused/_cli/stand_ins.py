"""Random adapters, and copies of a model to compare it with."""

import copy
from typing import Any

from peft import LoraConfig, get_peft_model


def add_random_adapters(model: Any, ranks: dict[str, int], **settings: Any) -> Any:
    """A PEFT model whose adapters change the result; PEFT's own start at zero."""
    settings = {"target_modules": "all-linear", "init_lora_weights": False, **settings}
    (first, config), *others = ((name, LoraConfig(r=rank, **settings)) for name, rank in ranks.items())
    model = get_peft_model(model, config, adapter_name=first)
    for name, config in others:
        model.add_adapter(name, config)
    # `add_adapter` does not keep adapters in float32, as `get_peft_model` and `load_adapter` do.
    for name, parameter in model.named_parameters():
        if "lora_" in name and parameter.dtype.itemsize < 4:
            parameter.data = parameter.data.float()
    return model.eval()


def sharing_weights(model: Any) -> Any:
    """A copy with adapters of its own."""
    own = {id(p): p for name, p in model.named_parameters() if "lora_" not in name}
    return copy.deepcopy(model, own)
