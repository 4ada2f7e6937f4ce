"""One step of transformers' continuous batching: its inputs, its stream and its CUDA graphs."""

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import require

Notes = dict[str, Any]  # a request's `logit_processor_kwargs`, of which its forks and restarts get copies

_UNRECORDED = {"use_cuda_graph_varlen": False, "use_cuda_graph_decode": False}
_UNCOMPILED = {"_compiled_varlen": None, "_compiled_decode": None}
# What outlasts a step must not lie in the graphs' pool, where their replays would overwrite it.
_OUTSIDE_THE_POOL = {"mem_pool": None}
# Only the cache, flash attention and the sampler read these.
_NOT_FOR_THE_MODEL = (
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "read_index", "write_index",
    "block_table", "logits_indices", "logits_processor_args", "cache",
)  # fmt: skip


class Request(NamedTuple):
    notes: Notes
    length: int  # of its part of the step
    is_sampled: bool  # or else more of its prompt is to come


def check(runner: object) -> None:
    require(runner, "transformers", *_UNRECORDED, *_UNCOMPILED, *_OUTSIDE_THE_POOL)


class Step:
    def __init__(self, runner: Any, model: nn.Module, inputs: dict[str, Any], batch: list[Request]) -> None:
        self.model, self.inputs, self.requests = model, inputs, batch
        self._runner, self._ios = runner, runner.inputs_and_outputs
        pairs = getattr(self._ios, "io_pairs", None)  # the asynchronous mode's, each with its own graphs
        self._io = pairs[self._ios.current_pair].device_io if pairs else self._ios
        self._kind = "varlen" if inputs["max_length_q"] > 1 else "decode"
        self._keeps_logits: bool = runner.supports_logits_to_keep(model)

    @property
    def uses_graphs(self) -> bool:
        return bool(getattr(self._runner, f"use_cuda_graph_{self._kind}"))

    @property
    def compile_args(self) -> dict[str, Any] | None:
        config = getattr(self._runner.cb_config, f"{self._kind}_compile_config")
        return None if config is None else dict(config.to_dict())

    @property
    def sizes(self) -> tuple[int, ...]:
        """By which transformers tells its graphs apart."""
        return tuple(self._io._get_graph_key())

    def kept_tokens(self) -> Tensor | None:
        """Those that the head sees, if not all. Reading them from the inputs would wait for the device."""
        if not self._keeps_logits:
            return None
        kept, end = [], 0
        for request in self.requests:
            end += request.length
            kept += [end - 1] * request.is_sampled
        return torch.tensor(kept + [0] * (len(self.inputs["logits_indices"]) - len(kept)), device="cpu")

    @contextlib.contextmanager
    def in_stream_order(self) -> Iterator[None]:
        """It runs on a stream of its own. There it must follow what this one wrote, and precede the rest."""
        if (own := self._ios.compute_stream) is None:
            yield
            return
        current = torch.get_device_module(own.device).current_stream(own.device)
        own.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(own)

    def drop_graphs(self) -> None:
        self._ios.clear_graphs()

    def run(self, may_record: bool = True) -> None:
        """As transformers would."""
        self._compute(self.model, {} if may_record else _UNRECORDED)

    def run_through(self, forward: Callable[..., object], variant: Hashable | None) -> None:
        """With `forward` in the model's place. Each variant has graphs of its own, and None has none."""
        if variant is None:
            self._compute(forward, _UNCOMPILED | _UNRECORDED | _OUTSIDE_THE_POOL)
            return
        key = (*self.sizes, variant)
        self._io._get_graph_key = lambda: key
        try:
            self._compute(forward, _UNCOMPILED)
        finally:
            del self._io._get_graph_key

    def _compute(self, model: Callable[..., object], settings: Mapping[str, object]) -> None:
        runner = copy.copy(self._runner)
        vars(runner).update(settings)
        type(runner).compute_batch(runner, model, self.inputs)


def for_the_model(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Without the cache, for attention that takes a mask."""
    return {key: value for key, value in inputs.items() if key not in _NOT_FOR_THE_MODEL}


def kinds_of_attention(inputs: Mapping[str, Any]) -> dict[int, str]:
    """By layer. Where there are several, each has its own mask."""
    return {layer: each.layer_type for layer, each in inputs["cache"].layer_to_allocator.items()}


def update_cache(inputs: Mapping[str, Any], key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    both: tuple[Tensor, Tensor] = inputs["cache"].update(key, value, layer, dict(inputs))
    return both
