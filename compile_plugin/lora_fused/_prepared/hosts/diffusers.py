"""A model that a diffusers pipeline calls."""

import contextlib
import contextvars
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..._compat import frames, peft
from ..._context import set_to
from ..call.dispatcher import Call, Kwargs
from ..call.mix import Mix, batch_size, only, repeated
from ..call.router import Scale

_MOST_GUIDES = 3  # without the prompt, with it, and with an image or perturbed attention
_COPIES = ("num_images_per_prompt", "num_videos_per_prompt", "num_waveforms_per_prompt")


def takes_loras_later(model: nn.Module) -> bool:
    """It stays prepared while it has none."""
    return hasattr(type(model), "load_lora_adapter")


def _running_pipeline() -> Mapping[str, Any]:
    """The variables of its `__call__`, which may have overruled its arguments or swallowed some."""
    kind = getattr(sys.modules.get("diffusers.pipelines.pipeline_utils"), "DiffusionPipeline", None)
    calls = (frame for frame in frames.callers() if kind and frame.f_code.co_name == "__call__")
    return next((frame.f_locals for frame in calls if isinstance(frame.f_locals.get("self"), kind or ())), {})


def _copies_lie_together(kwargs: Kwargs, copies: int, rows: int) -> bool:
    texts = kwargs.get("encoder_hidden_states")
    if copies == 1 or not isinstance(texts, Tensor) or len(texts) != rows:
        return True
    by_prompt = texts.unflatten(0, (-1, copies))
    return by_prompt.allclose(by_prompt[:, :1], rtol=1e-2, atol=1e-2, equal_nan=True)


@dataclass
class Share:
    """What one component gets of a pipeline's mix."""

    mix: Mix  # with a row for each prompt
    adapters: Collection[str]  # those that it holds
    is_denoiser: bool
    was_taken: bool = False

    def names_for(self, model: nn.Module, args: Sequence[object], kwargs: Kwargs) -> list[dict[str, float]]:
        mix, rows = only(self.mix, self.adapters), batch_size(args, kwargs)
        if len(set(mix)) == 1:
            mix = mix[:1] * (rows := rows or 1)
        elif rows is not None and self.is_denoiser:
            copies = next(filter(None, map(_running_pipeline().get, _COPIES)), 1)
            guides, rest = divmod(rows, len(mix) * copies)  # guidance joins whole batches end to end
            fits = not rest and guides <= _MOST_GUIDES
            is_known = fits and (self.was_taken or _copies_lie_together(kwargs, copies, rows))
            mix = repeated(mix, copies) * guides if is_known else []
        if len(mix) != rows:
            raise ValueError(
                f"adapter_names: cannot tell which of the {len(self.mix)} prompts each row of the input "
                f"to {type(model).__name__} belongs to"
            )
        self.was_taken = True
        return list(map(dict, mix))


_shares = contextvars.ContextVar[Mapping[nn.Module, Share] | None]("shares", default=None)


def sharing(shares: Mapping[nn.Module, Share]) -> contextlib.AbstractContextManager[None]:
    return set_to(_shares, shares)


def add_names(model: nn.Module, args: Sequence[object], kwargs: Kwargs) -> None:
    """Those of the pipeline's call, which has no way to hand them on."""
    if (shares := _shares.get()) and model in shares:
        kwargs["adapter_names"] = shares[model].names_for(model, args, kwargs)
    elif takes_loras_later(model) and (call := _running_pipeline()).get("kwargs", {}).get("adapter_names"):
        raise ValueError(
            f"adapter_names: this {type(call['self']).__name__} drops them, since only its "
            f"{type(model).__name__} is prepared. Call lora_fused.prepare on the pipeline."
        )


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
def _active_scaled(core: nn.Module, scale: float) -> Iterator[None]:
    from diffusers.utils import scale_lora_layers, unscale_lora_layers

    scale_lora_layers(core, scale)
    try:
        yield
    finally:
        unscale_lora_layers(core, scale)


@contextlib.contextmanager
def scaled_as_asked(core: nn.Module, kwargs: Kwargs, call: Call) -> Iterator[None]:
    """diffusers rescales the layers inside its forward, where each new scale would compile again."""
    scale = take_scale(kwargs) if type(core).__module__.startswith("diffusers.") else None
    if scale is None:
        yield
        return
    with contextlib.ExitStack() as stack:

        def write() -> None:
            stack.enter_context(all_scaled([core], scale) if call.mix else _active_scaled(core, scale))

        # After a scale of 0, diffusers resets the strengths.
        if isinstance(scale, int | float) and scale != 0:
            stack.callback(setattr, call, "scale", call.scale)
            call.scale = Scale(scale, write)
        else:
            write()
        yield
