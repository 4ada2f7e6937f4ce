"""Layers whose first axis may have the batch's size by chance, though its entries are not the rows."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import eager, peft
from ..kinds.rows import RowError
from ..subclassing import plain_forward
from .layers import LayerState, Refused
from .mix import Mix, only, sequence_inputs
from .routing import ForPeft, Routing, in_force

_PLACEHOLDER = re.compile(r"(image|img|video|audio|speech|media)\w*_token_(id|index)$")
_IN_AN_EXPERT = re.compile(r"(^|\.)(local_)?experts\.(?!base_layer\.)[^.]+\.")
_EXPERT = Refused("an expert gets a share of the tokens")
_MEDIA = Refused("some rows hold no image, video or audio, so those are not one for each row")


def _placeholders(config: object) -> Iterator[int]:
    """The tokens that stand for an image, a video or a piece of audio in a prompt."""
    for key, value in getattr(config, "__dict__", {}).items():
        if _PLACEHOLDER.search(key) and isinstance(value, int):
            yield value
        elif key in getattr(config, "sub_configs", ()):
            yield from _placeholders(value)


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
        if self._placeholders and hasattr(core, "get_decoder"):
            decoder = core.get_decoder()  # type: ignore[operator]
            text = {module for _, module in peft.outer_modules(decoder) if decoder is not core}
            heads = (module for module in core.children() if isinstance(module, peft.Wrapper))
            text |= {*heads, core.get_output_embeddings()}  # type: ignore[operator]
            self._beside_text = [state for state in states if state.layer not in text]
        self.has_seen_rows = False
        self.has_encoders = any(
            isinstance(m, nn.TransformerEncoderLayer) for _, m in peft.outer_modules(core)
        )

    def refusals(
        self, mix: Mix, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[LayerState, Refused]:
        doubts = dict.fromkeys(self._experts, _EXPERT)
        if self._beside_text and self._has_rows_without_media(args, kwargs):
            doubts |= dict.fromkeys(self._beside_text, _MEDIA)
        return {state: refusal for state, refusal in doubts.items() if len(set(only(mix, state.made_of))) > 1}

    def _has_rows_without_media(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
        """If every row has some, and a layer sees as many as there are rows, each row has just one."""
        others = [value for key, value in kwargs.items() if key not in ("inputs_embeds", "attention_mask")]
        if not any(isinstance(v, Tensor) and v.is_floating_point() for v in eager.leaves((args, others))):
            return False
        tokens = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs"))
        if not isinstance(tokens, Tensor) or tokens.is_floating_point():
            return kwargs.get("inputs_embeds") is not None
        held = torch.stack([(tokens == token).any(-1) for token in self._placeholders])
        return bool((held.any(1) & ~held.all(1)).any())

    def try_other_rows(
        self, routing: Routing, module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """With as many tokens as rows, a layer that has the tokens on its first axis passes for one that has
        the rows. So unless a batch of another shape has passed, one is made and run, with no adapter."""
        if self.has_seen_rows or routing.all_by_peft or routing.for_peft is None:
            return
        rows, inputs = len(routing.for_peft.mix), sequence_inputs(args, kwargs)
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
            (), None, sequence_inputs(args, kwargs),
            shared=routing.shared, for_peft=ForPeft([()] * count, False), all_by_peft=True,
        )  # fmt: skip
        gpus = [each.device for each in inputs if each.is_cuda]
        with torch.no_grad(), torch.random.fork_rng(gpus), in_force(trial), _in_eval_mode(module):
            try:
                plain_forward(module)(module, *args, **kwargs)
            except Exception as error:
                if isinstance(error, RowError):  # any other says only that this was no valid batch
                    raise
