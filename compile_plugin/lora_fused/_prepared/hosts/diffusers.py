"""diffusers rescales the layers inside its forward, where each new scale would compile again."""

import contextlib
from collections.abc import Iterator

from torch import nn

from ..call.dispatcher import Kwargs


@contextlib.contextmanager
def scaled_as_asked(core: nn.Module, kwargs: Kwargs) -> Iterator[None]:
    is_diffusers = type(core).__module__.startswith("diffusers.")
    keys = [k for k in kwargs if k.endswith("attention_kwargs") and kwargs[k]] if is_diffusers else []
    if len(keys) != 1 or "scale" not in kwargs[keys[0]]:
        yield
        return
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    others = dict(kwargs[keys[0]])
    scale, kwargs[keys[0]] = others.pop("scale"), others or None
    scale_lora_layers(core, scale)
    try:
        yield
    finally:
        unscale_lora_layers(core, scale)
