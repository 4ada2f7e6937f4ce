"""What we rely on in PEFT beyond its public API. `call` and `hosts` also extend the methods named here."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from peft import LoraModel, PeftModel
from torch import Tensor, nn

from . import importing, private, require

with importing("peft"):
    from peft.tuners.lora.layer import Embedding, Linear, LoraLayer
    from peft.tuners.lora.layer import ParamWrapper as ParameterWrapper  # `target_parameters`
    from peft.tuners.tuners_utils import BaseTuner
    from peft.tuners.tuners_utils import BaseTunerLayer as TunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper as Wrapper  # it swaps a module, or some rows of it
    from peft.utils.other import ModulesToSaveWrapper as SavedModuleWrapper
    from peft.utils.other import TrainableTokensWrapper as TokensWrapper

NO_ADAPTER = "__base__"
ACTIVE, DISABLED = "_active_adapter", "_disable_adapters"
SWITCHES = (ACTIVE, DISABLED, "merged_adapters")  # a layer's attributes


def check(module: nn.Module) -> None:
    if isinstance(module, PeftModel):
        require(module, "peft", "_enable_peft_forward_hooks")
    elif isinstance(module, LoraLayer):
        require(module, "peft", *SWITCHES, "_mixed_batch_forward", "_get_available_adapters", "lora_variant")
        require(module, "peft", *["_get_embed_scale"] * isinstance(module, Embedding))
    elif isinstance(module, Wrapper):
        require(module, "peft", *SWITCHES[:2], "_adapters", "_mixed_batch_forward", "_get_available_adapters")


def down_to_core(model: nn.Module) -> list[nn.Module]:
    """PEFT's wrappers, then the module below them, which is what gets compiled."""
    if isinstance(model, PeftModel):
        return [model, *down_to_core(model.base_model)]
    return [model, model.model] if isinstance(model, BaseTuner) else [model]


def hooks_only_carry_arguments(model: nn.Module) -> bool:
    """Of its `_enable_peft_forward_hooks`. X-LoRA's, for one, runs the model a first time."""
    tuner, name = model.base_model if isinstance(model, PeftModel) else model, "_enable_peft_forward_hooks"
    plain = getattr(type(tuner), "_plain_class", type(tuner))
    return getattr(plain, name, None) is getattr(LoraModel, name)


def is_adapted(module: nn.Module) -> bool:
    return isinstance(module, TunerLayer | Wrapper)


def wraps_a_wrapper(module: nn.Module) -> bool:
    """A module with several adapted parameters lies in one wrapper for each."""
    return isinstance(module, ParameterWrapper) and isinstance(module.base_layer, ParameterWrapper)


def outer_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but not into adapted layers: with many adapters, those hold most modules."""
    yield path, module
    if not is_adapted(module):
        for name, child in module.named_children():
            yield from outer_modules(child, f"{path}.{name}".lstrip("."))
    elif wraps_a_wrapper(module):
        yield from outer_modules(module.get_submodule("base_layer"), f"{path}.base_layer".lstrip("."))


def base_of(module: nn.Module) -> nn.Module:
    """What an adapted layer wraps; any other module itself."""
    if isinstance(module, TunerLayer):
        return module.get_base_layer()
    return module.original_module if isinstance(module, Wrapper) else module


def works_by_token(layer: nn.Module) -> bool:
    return isinstance(base_of(layer), nn.Linear | nn.Embedding)


def adapters_of(layer: TunerLayer | Wrapper) -> set[str]:
    return set(layer._get_available_adapters())


def computes_as_linear(forward: Callable[..., object]) -> bool:
    """bitsandbytes' layers have a forward of their own, which computes the same."""
    return forward is Linear.forward or getattr(forward, "__module__", "") == "peft.tuners.lora.bnb"


def computes_as_convolution(forward: Callable[..., object]) -> bool:
    return forward is private("peft.tuners.lora.layer:_ConvNd").forward


def can_mix(plain: type[LoraLayer]) -> bool:
    """Other layers drop `adapter_names` or fail on it."""
    if not issubclass(plain, LoraLayer):
        return issubclass(plain, Wrapper)
    mixes_itself = plain._mixed_batch_forward is not LoraLayer._mixed_batch_forward
    return mixes_itself or computes_as_linear(plain.forward) or computes_as_convolution(plain.forward)


def mixed_forward(
    plain: type[LoraLayer], layer: LoraLayer | Wrapper, args: Sequence[object], kwargs: Mapping[str, object]
) -> Tensor:
    if isinstance(layer, ParameterWrapper) and {*kwargs["adapter_names"]} == {NO_ADAPTER}:  # type: ignore[misc]
        return layer.base_layer(*args, **{k: value for k, value in kwargs.items() if k != "adapter_names"})
    # A wrapper's own forward drops the names when it lacks the active adapter.
    mixes = isinstance(layer, Wrapper) and not layer.disable_adapters
    return (plain._mixed_batch_forward if mixes else plain.forward)(layer, *args, **kwargs)


def merges_in_its_forward(plain: type[nn.Module]) -> bool:
    return issubclass(plain, private("peft.tuners.lora.layer:MultiheadAttention"))


def rewrites_weights(plain: type[nn.Module]) -> bool:
    """Its forward adds the adapters to the base's weights, and takes them out again."""
    return merges_in_its_forward(plain) or issubclass(plain, ParameterWrapper)


def takes_inputs_last(layer: ParameterWrapper) -> bool:
    """Whether PEFT reads a stack of experts as [expert, out, in]."""
    require(layer, "peft", "_did_swap_in_out_features")
    return bool(layer._did_swap_in_out_features)


def is_dora(layer: LoraLayer, name: str) -> bool:
    return type(layer.lora_variant.get(name)) is private("peft.tuners.lora.variants:DoraLinearVariant")


def base_matrix(layer: Linear) -> Tensor:
    """[out, in], in floating point."""
    weight: Tensor = private("peft.utils.integrations:dequantize_module_weight")(layer.get_base_layer())
    return weight.T if layer.fan_in_fan_out else weight


def embed_scale(layer: Embedding) -> Tensor | None:
    return layer._get_embed_scale()


def tokens_keep_the_bias(wrapper: TokensWrapper) -> bool:
    """Before PEFT 0.22, a tied head loses its bias in the rows that have trainable tokens."""
    return "bias" in type(wrapper.token_adapter).forward_adapters.__code__.co_names


def applied_copy(wrapper: SavedModuleWrapper) -> str | None:
    """The adapter whose saved module a call without `adapter_names` uses."""
    active = wrapper.active_adapters
    is_saved = active and not wrapper.disable_adapters and wrapper._adapters.issuperset(active)
    return active[0] if is_saved else None
