"""Layers whose first axis is not the batch's rows, though it may have their number by chance."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..._compat import eager, peft
from ..kinds.convolution import Convolution
from ..kinds.rows import RowError, Unit
from ..subclassing import plain_forward
from . import media
from .layers import LayerState, Refused
from .mix import Mix, has_a_ragged_input, only, sequence_inputs
from .packing import kept_for_logits
from .routing import NO_SLOTS, ForPeft, Routing, in_force

_PLACEHOLDER = re.compile(r"(image|img|video|audio|speech|media)\w*_token_(id|index)$")
_IN_AN_EXPERT = re.compile(r"(^|\.)(local_)?experts\.(?!base_layer\.)[^.]+\.")
_EXPERT = Refused("an expert gets a share of the tokens")
_MEDIA = Refused("the prompts' placeholders do not show whose each image, video or piece of audio is")
_HEAD = "head"


def _placeholders(config: object) -> Iterator[int]:
    """The tokens that stand for an image, a video or a piece of audio in a prompt."""
    for key, value in getattr(config, "__dict__", {}).items():
        if _PLACEHOLDER.search(key) and isinstance(value, int):
            yield value
        elif key in getattr(config, "sub_configs", ()):
            yield from _placeholders(value)


def _is_apart(core: Any, encoder: object) -> bool:
    """For an encoder that it lacks, a model gives itself, its backbone or None."""
    return encoder not in (None, core, core.base_model)


def _parts(core: Any) -> dict[nn.Module, str]:
    """The modules that may see other rows than the text does."""
    if not isinstance(core, PreTrainedModel):
        return {}
    towers = {media.VISION: core.get_encoder("image"), media.AUDIO: core.get_encoder("audio")}
    roots = {tower: part for part, tower in towers.items() if _is_apart(core, tower)}
    if len(roots) == 1 and hasattr(core.base_model, "multi_modal_projector"):
        roots[core.base_model.multi_modal_projector] = next(iter(roots.values()))
    if (head := core.get_output_embeddings()) is not None:
        roots[head] = _HEAD
    return {module: part for root, part in roots.items() for _, module in peft.outer_modules(root)}


def _encoders(core: Any, states: Sequence[LayerState]) -> list[nn.Module]:
    """Those with adapters, which `generate` calls by themselves."""
    if not isinstance(core, PreTrainedModel):
        return []
    found = [core.get_encoder("image"), *([core.get_encoder()] if core.config.is_encoder_decoder else [])]
    layers = {state.layer for state in states}
    return [
        encoder
        for encoder in dict.fromkeys(found)
        if _is_apart(core, encoder)
        and not peft.is_adapted(encoder)
        and any(module in layers for _, module in peft.outer_modules(encoder))
    ]


def takes_packed_rows(state: LayerState, is_by_peft: bool) -> bool:
    is_by_token = not (is_by_peft or isinstance(state.kind, Convolution)) or peft.works_by_token(state.layer)
    return is_by_token and not _IN_AN_EXPERT.search(state.path)


def _tokens(args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    tokens = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
    return tokens if isinstance(tokens, Tensor) and not tokens.is_floating_point() else None


def new_turn(
    args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Sequence[object], dict[str, object]]:
    """`generate` takes all of a conversation's tokens, but only the media that its cache has not seen."""
    tokens, cache, mask = _tokens(args, kwargs), kwargs.get("past_key_values"), kwargs.get("attention_mask")
    if tokens is None or not isinstance(cache, Cache):
        return args, dict(kwargs)
    is_whole = not isinstance(mask, Tensor) or mask.shape[-1] == tokens.shape[-1]
    new = tokens[..., int(cache.get_seq_length()) :] if is_whole else tokens
    return [new if v is tokens else v for v in args], {
        k: new if v is tokens else v for k, v in kwargs.items()
    }


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Or a batch norm would learn from the trial."""
    training = [vars(module) for module in model.modules() if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


class Ownership:
    """For one list of layers."""

    def __init__(self, core: nn.Module, states: list[LayerState]) -> None:
        self.states = states
        self._experts = [state for state in states if _IN_AN_EXPERT.search(state.path)]
        self._placeholders = set(_placeholders(getattr(core, "config", None)))
        self._beside_text: list[LayerState] = []
        self._knows_the_text = bool(self._placeholders) and hasattr(core, "get_decoder")
        if self._knows_the_text:
            decoder = core.get_decoder()  # type: ignore[operator]
            text = {module for _, module in peft.outer_modules(decoder) if decoder is not core}
            heads = (module for module in core.children() if isinstance(module, peft.Wrapper))
            text |= {*heads, core.get_output_embeddings()}  # type: ignore[operator]
            self._beside_text = [state for state in states if state.layer not in text]
        self._config, parts = getattr(core, "config", None), _parts(core) if states else {}
        for state in states:
            state.part = parts.get(state.layer, "")
        self._adapted_parts = {state.part for state in states}
        self.encoders = _encoders(core, states) if states else []
        self.has_seen_rows = False
        self.has_torch_encoders = any(
            isinstance(m, nn.TransformerEncoderLayer) for _, m in peft.outer_modules(core)
        )

    def foldable(
        self, towers: Collection[str], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Tensor, ...]:
        """The inputs whose tokens a layer may fold into its first axis. `towers` have their own routing."""
        is_all_text = self._knows_the_text and all(state.part in towers for state in self._beside_text)
        return sequence_inputs(args, kwargs) if is_all_text or not has_a_ragged_input(args, kwargs) else ()

    def of_media(
        self, owners: Tensor | None, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, media.Owners]:
        """For the adapted towers. `owners` are those of the tokens, and None if each row is one sequence."""
        towers, tokens = self._adapted_parts & media.towers_with_input(kwargs), _tokens(args, kwargs)
        if not towers or tokens is None or tokens.dim() != 2:
            return {}
        if owners is None:
            owners = torch.arange(len(tokens), device="cpu")[:, None].expand(tokens.shape)
        found = media.owners_by_tower(self._config, tokens, owners.cpu(), kwargs)
        return {tower: own for tower, own in found.items() if tower in towers}

    def spread(
        self, routing: Routing, owners: Tensor | None, towers: Collection[str], args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Routing:  # fmt: skip
        """From a routing with a row for each item of the mix to one for the rows that each layer sees."""
        unknown = media.towers_with_input(kwargs).intersection(towers)
        parts = {tower: replace(routing, unit=Unit.UNKNOWN) for tower in unknown}
        parts |= {tower: routing.spread(*own) for tower, own in self.of_media(owners, args, kwargs).items()}
        if owners is None:
            return replace(routing, parts=parts) if parts else routing
        if _HEAD in self._adapted_parts:
            kept = kept_for_logits(owners, kwargs.get("logits_to_keep"))
            parts |= {} if kept is None else {_HEAD: routing.spread(kept, Unit.TOKENS)}
        return replace(routing.spread(owners, Unit.TOKENS), parts=parts or None)

    def refusals(
        self, mix: Mix, towers: Collection[str], is_packed: bool, args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> dict[LayerState, Refused]:  # fmt: skip
        """`towers` are those whose inputs' owners are known."""
        doubts = dict.fromkeys(self._experts, _EXPERT)
        unowned = [state for state in self._beside_text if state.part not in towers]
        if unowned and self._media_are_not_by_row(is_packed, args, kwargs):
            doubts |= dict.fromkeys(unowned, _MEDIA)
        return {state: refusal for state, refusal in doubts.items() if len(set(only(mix, state.made_of))) > 1}

    def _media_are_not_by_row(
        self, is_packed: bool, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> bool:
        """If every row has some, and a layer sees as many as there are rows, each row has just one."""
        others = [value for key, value in kwargs.items() if key not in ("inputs_embeds", "attention_mask")]
        if not any(isinstance(v, Tensor) and v.is_floating_point() for v in eager.leaves((args, others))):
            return False
        if is_packed or (tokens := _tokens(args, kwargs)) is None:
            return is_packed or kwargs.get("inputs_embeds") is not None
        held = torch.stack([(tokens == token).any(-1) for token in self._placeholders])
        return bool((held.any(1) & ~held.all(1)).any())

    def try_other_rows(
        self, routing: Routing, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """With as many tokens as rows, a layer that has the tokens on its first axis passes for one that has
        the rows. So unless a batch of another shape has passed, one is made and run, with no adapter."""
        if self.has_seen_rows or routing.all_by_peft or routing.for_peft is None:
            return
        rows, inputs = len(routing.for_peft.mix), self.foldable((), args, kwargs)
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()  # it could hang
        if rows == 1 or is_shared or not any(each.shape[1] == rows for each in inputs):
            return
        count = 3 if rows == 2 else 2

        def cut(value: Any) -> Any:
            return value[[0] * count] if isinstance(value, Tensor) and value.shape[:1] == (rows,) else value

        args, kwargs = (
            [*map(cut, args)],
            {k: cut(v) for k, v in kwargs.items() if isinstance(v, Tensor | bool)},
        )
        trial = Routing(
            NO_SLOTS, None, self.foldable((), args, kwargs),
            shared=routing.shared, for_peft=ForPeft([()] * count, False), all_by_peft=True,
        )  # fmt: skip
        gpus = [each.device for each in inputs if each.is_cuda]
        with torch.no_grad(), torch.random.fork_rng(gpus), in_force(trial), _in_eval_mode(module):
            try:
                plain_forward(module)(module, *args, **kwargs)
            except Exception as error:
                if isinstance(error, RowError):  # any other says only that this was no valid batch
                    raise
