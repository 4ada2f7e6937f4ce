"""What we rely on in PEFT beyond its public API. `layers` also extends the methods of its layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from lora_fused_patterns.torch_internals import owns_memory

from .subclassing import has_own_forward

NO_ADAPTER = "__base__"
# A layer's `set_adapter`, `enable_adapters` and merges write these.
SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")


def down_to_core(model: nn.Module) -> list[nn.Module]:
    """PEFT's wrappers, then the module below them, which is what gets compiled."""
    if isinstance(model, PeftModel):
        return [model, *down_to_core(model.base_model)]
    return [model, model.model] if isinstance(model, BaseTuner) else [model]


def is_wrapper(module: nn.Module) -> bool:
    """It swaps a whole module for each adapter: `modules_to_save` and trainable tokens."""
    return isinstance(module, AuxiliaryTrainingWrapper)


def is_lora(module: nn.Module) -> bool:
    return isinstance(module, lora.LoraLayer)


def is_plain_linear(module: nn.Module) -> bool:
    return getattr(module, "_plain_class", type(module)).forward is lora.Linear.forward


def is_adapted(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer) or is_wrapper(module)


def outer_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules`, but not into adapted layers: with many adapters, those hold most modules."""
    yield path, module
    if not is_adapted(module):
        for name, child in module.named_children():
            yield from outer_modules(child, f"{path}.{name}".lstrip("."))


def adapters_of(layer: Any) -> list[str]:
    return list(layer._get_available_adapters())


def takes_adapter_names(layer: Any) -> bool:
    """Other layers drop the argument or fail on it."""
    if has_own_forward(layer) or not (is_lora(layer) or is_wrapper(layer)):
        return False
    plain = layer._plain_class
    own_mixing = plain._mixed_batch_forward is not lora.LoraLayer._mixed_batch_forward
    return own_mixing or is_plain_linear(layer) or isinstance(layer, lora._ConvNd)


def why_no_bank(layer: Any) -> str | None:
    """Why an adapted layer must keep PEFT's own forward, if it must."""
    if is_wrapper(layer):
        return "saved modules and trainable tokens have no bank"
    if not is_plain_linear(layer):
        return f"a {type(layer).__name__} layer has no bank"
    if has_own_forward(layer):
        return "its forward has been replaced"
    if name := next((name for name in layer.lora_A if name in layer.lora_variant), None):
        return f"adapter {name!r} is a {type(layer.lora_variant[name]).__name__}, not plain LoRA"
    for name, dropout in layer.lora_dropout.items():
        parts = layer.lora_A[name], layer.lora_B[name]
        if type(dropout) not in (nn.Dropout, nn.Identity) or any(type(p) is not nn.Linear for p in parts):
            return f"adapter {name!r} is built of custom modules"
        if any(part._forward_hooks or part._forward_pre_hooks for part in (*parts, dropout)):
            return f"adapter {name!r} has hooks"
        if not all(_is_whole(part.weight) for part in parts):
            return f"the weights of adapter {name!r} are sharded, offloaded or not plain parameters"
        if getattr(layer.scaling[name], "requires_grad", False):
            return f"the scale of adapter {name!r} is trained"
    return None


def _is_whole(weight: torch.Tensor) -> bool:
    return owns_memory(weight) and weight.dim() == 2 and weight.device.type in ("cpu", "cuda")


def applied_adapters(layer: Any) -> list[str]:
    """Those that a call without `adapter_names` adds to the base."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def mixed_forward(layer: Any, names: list[str], x: torch.Tensor, args: Any, kwargs: Any) -> Any:
    # A wrapper's own forward drops the names when it lacks the active adapter.
    mixes = is_wrapper(layer) and not layer.disable_adapters
    forward = layer._plain_class._mixed_batch_forward if mixes else layer._plain_class.forward
    return forward(layer, x, *args, adapter_names=names, **kwargs)


@contextlib.contextmanager
def undone_on_failure(model: nn.Module, name: object) -> Iterator[None]:
    """PEFT's loading stops half way, with the adapter listed and its weights partly random."""
    modules = [module for _, module in outer_modules(model)]
    children = [(module, dict(module._modules)) for module in modules if not is_adapted(module)]
    configs = [vars(module)["peft_config"] for module in modules if "peft_config" in vars(module)]
    known = [set(config) for config in configs]
    weights = []
    if any(name in names for names in known):
        weights = [(p, p.detach().clone()) for key, p in model.named_parameters() if f".{name}." in f"{key}."]
    try:
        yield
    except BaseException:
        for module, own in children:
            module._modules.update(own)
        for config, names in zip(configs, known, strict=True):
            for added in set(config) - names:
                del config[added]
        for layer in filter(is_adapted, modules):
            for added in set(adapters_of(layer)).difference(*known):
                layer.delete_adapter(added, *[layer.active_adapters] * is_wrapper(layer))
        for parameter, before in weights:
            parameter.data.copy_(before)
        raise
