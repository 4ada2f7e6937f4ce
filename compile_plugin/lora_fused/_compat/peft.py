"""What we rely on in PEFT beyond its public API. `layers` also extends the methods of its layers."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import layer as lora
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn

from .._prepared.subclassing import has_own_forward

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
    """bitsandbytes' layers have a forward of their own, which computes the same."""
    forward = getattr(module, "_plain_class", type(module)).forward
    return forward is lora.Linear.forward or getattr(forward, "__module__", "") == "peft.tuners.lora.bnb"


def is_plain_embedding(module: nn.Module) -> bool:
    return getattr(module, "_plain_class", type(module)).forward is lora.Embedding.forward


def has_saved_copies(module: nn.Module) -> bool:
    return getattr(type(module), "_plain_class", type(module)) is ModulesToSaveWrapper


def has_trained_tokens(module: nn.Module) -> bool:
    return getattr(type(module), "_plain_class", type(module)) is TrainableTokensWrapper


def borrows_tokens(module: Any) -> bool:
    """A tied head lists its embedding's rows as its own."""
    return has_trained_tokens(module) and module.token_adapter.tied_adapter is not None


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


def lora_names(layer: Any) -> Collection[str]:
    names: Collection[str] = (layer.lora_embedding_A if is_plain_embedding(layer) else layer.lora_A).keys()
    return names


def is_dora(layer: Any, name: str) -> bool:
    return type(layer.lora_variant.get(name)) is DoraLinearVariant and name in layer.lora_A


def base_matrix(layer: Any) -> torch.Tensor:
    """[out, in], in floating point."""
    weight: torch.Tensor = dequantize_module_weight(layer.get_base_layer())
    return weight.T if layer.fan_in_fan_out else weight


def lora_parts(layer: Any, name: str) -> tuple[Any, Any, Any, Any]:
    """A, B, B's bias or None, and DoRA's magnitudes or None."""
    if is_plain_embedding(layer):
        return layer.lora_embedding_A[name], layer.lora_embedding_B[name], None, None
    magnitudes = layer.lora_magnitude_vector[name].weight if is_dora(layer, name) else None
    return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.lora_B[name].bias, magnitudes


def token_rows(wrapper: Any) -> nn.ParameterDict:
    rows: nn.ParameterDict = wrapper.token_adapter.trainable_tokens_delta
    return rows


def tokens_of(wrapper: Any, name: str) -> list[int]:
    return [int(token) for token in wrapper.token_adapter.token_indices[name]]


def tokens_keep_the_bias(wrapper: Any) -> bool:
    """Before PEFT 0.22, a tied head loses its bias in the rows that have trainable tokens."""
    return "bias" in type(wrapper.token_adapter).forward_adapters.__code__.co_names


def own_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Quicker than `parameters`, for use in every call."""
    return [parameter for parameter in module._parameters.values() if parameter is not None]


def base_parameters(layer: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = layer.get_base_layer()._parameters
    return parameters


def embed_scale(layer: Any) -> Any:
    return layer._get_embed_scale()


def holders(layer: Any, name: str) -> list[tuple[dict[str, Any], str]]:
    """For each matrix of an adapter that a bank may hold, the dict that has it and its key there."""
    if has_trained_tokens(layer):
        return [(token_rows(layer)._parameters, name)]
    if is_plain_embedding(layer) and name in layer.lora_embedding_A:
        return [(parts._parameters, name) for parts in (layer.lora_embedding_A, layer.lora_embedding_B)]
    parts = (
        (layer.lora_A[name], layer.lora_B[name]) if is_plain_linear(layer) and name in layer.lora_A else ()
    )
    magnitudes = [layer.lora_magnitude_vector[name]] if parts and is_dora(layer, name) else []
    return [
        (part._parameters, "weight") for part in (*magnitudes, *(p for p in parts if type(p) is nn.Linear))
    ]


def written_dicts(layer: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """The dicts in which a layer's adapters and scales change, each as its owner's attributes and its key."""
    if has_trained_tokens(layer):
        yield vars(token_rows(layer)), "_parameters"
    elif has_saved_copies(layer):
        yield vars(layer.modules_to_save), "_modules"
    elif is_plain_embedding(layer):
        yield vars(layer), "scaling"
        for parts in (layer.lora_embedding_A, layer.lora_embedding_B):
            yield vars(parts), "_parameters"
    elif is_plain_linear(layer):
        yield vars(layer), "scaling"
        for parts in (layer.lora_A, layer.lora_B, layer.lora_dropout):
            yield vars(parts), "_modules"
        for part in (*layer.lora_A.values(), *layer.lora_B.values(), *layer.lora_magnitude_vector.values()):
            yield vars(part), "_parameters"


def applied_adapters(layer: Any) -> list[str]:
    """Those that a call without `adapter_names` adds to the base."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in lora_names(layer)]


def applied_copy(wrapper: Any) -> str | None:
    """The adapter whose saved module a call without `adapter_names` uses."""
    active = wrapper.active_adapters
    is_saved = active and not wrapper.disable_adapters and wrapper._adapters.issuperset(active)
    return active[0] if is_saved else None


def applied_tokens(wrapper: Any, named: list[str] | None) -> list[str]:
    """The adapters whose trainable tokens a call uses, given those that its `adapter_names` has."""
    layer = wrapper.token_adapter
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as PEFT's forward would
    if layer.disable_adapters or layer.merged:
        return []
    if named is None or wrapper.disable_adapters:
        return [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    return named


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
