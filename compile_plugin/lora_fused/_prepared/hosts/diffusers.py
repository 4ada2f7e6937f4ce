"""A model that a diffusers pipeline calls."""

import contextlib
import contextvars
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from ..._compat import peft
from ..call.dispatcher import Kwargs
from ..call.mix import Mix, batch_size, only, repeated

_MOST_GUIDES = 3  # without the prompt, with it, and with an image or perturbed attention


def takes_loras_later(model: nn.Module) -> bool:
    """It stays prepared while it has none."""
    return hasattr(type(model), "load_lora_adapter")


@dataclass
class Share:
    """What one component gets of a pipeline's mix."""

    mix: Mix  # with a row for each prompt
    adapters: Collection[str]  # those that it holds
    copies: int | None  # of each prompt in a denoiser's batch; None for an encoder
    was_taken: bool = False

    def names_for(self, model: nn.Module, rows: int | None) -> list[dict[str, float]]:
        mix = repeated(only(self.mix, self.adapters), self.copies or 1)
        if rows is not None and len(set(mix)) == 1:
            mix = mix[:1] * rows
        elif rows is not None and self.copies and rows // len(mix) <= _MOST_GUIDES:
            mix *= rows // len(mix)  # guidance joins whole batches end to end
        if len(mix) != rows:
            raise ValueError(
                f"adapter_names: cannot tell which of the {len(self.mix)} prompts each of the {rows} rows "
                f"given to {type(model).__name__} belongs to"
            )
        self.was_taken = True
        return list(map(dict, mix))


_shares = contextvars.ContextVar[Mapping[nn.Module, Share] | None]("shares", default=None)


@contextlib.contextmanager
def sharing(shares: Mapping[nn.Module, Share]) -> Iterator[None]:
    token = _shares.set(shares)
    try:
        yield
    finally:
        _shares.reset(token)


def add_names(model: nn.Module, args: Sequence[object], kwargs: Kwargs) -> None:
    """Those of the pipeline's call, which has no way to hand them on."""
    if (shares := _shares.get()) and model in shares:
        kwargs["adapter_names"] = shares[model].names_for(model, batch_size(args, kwargs))


def take_scale(kwargs: Kwargs) -> float | None:
    """Out of the attention arguments."""
    keys = [key for key in kwargs if key.endswith("attention_kwargs") and kwargs[key]]
    if any("adapter_names" in kwargs[key] for key in keys):
        raise ValueError(
            "adapter_names: attention would ignore them; pass them to the pipeline or the model itself"
        )
    if len(keys) != 1 or "scale" not in kwargs[keys[0]]:
        return None
    others = dict(kwargs[keys[0]])
    scale, kwargs[keys[0]] = others.pop("scale"), others or None
    return scale


@contextlib.contextmanager
def all_scaled(models: Iterable[nn.Module], scale: float | None) -> Iterator[None]:
    """diffusers scales only the active adapters, and a mix may name any."""
    modules = (module for model in models if scale is not None for _, module in peft.outer_modules(model))
    before = {layer: dict(layer.scaling) for layer in modules if isinstance(layer, peft.LoraLayer)}
    for layer, scales in before.items():
        layer.scaling.update({name: own * scale for name, own in scales.items()})
    try:
        yield
    finally:
        for layer, scales in before.items():
            layer.scaling.update(scales)


@contextlib.contextmanager
def scaled_as_asked(core: nn.Module, kwargs: Kwargs, is_mixed: bool) -> Iterator[None]:
    """diffusers rescales the layers inside its forward, where each new scale would compile again."""
    scale = take_scale(kwargs) if type(core).__module__.startswith("diffusers.") else None
    if scale is None:
        yield
    elif is_mixed:
        with all_scaled([core], scale):
            yield
    else:
        from diffusers.utils import scale_lora_layers, unscale_lora_layers

        scale_lora_layers(core, scale)
        try:
            yield
        finally:
            unscale_lora_layers(core, scale)
