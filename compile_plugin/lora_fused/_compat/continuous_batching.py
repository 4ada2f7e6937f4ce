"""The places in transformers' continuous batching that learn of a request's adapter. None is public."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from . import batch_step, cuda_graphs, private, require
from .batch_step import Notes, Request, Step

_FOLDER = "transformers.generation.continuous_batching"
_BUILD = "_build_cache_and_batch_processor"
_NEEDED = {
    "continuous_api:ContinuousBatchingManager": (_BUILD,),
    "continuous_api:BackgroundThreadStatus": ("pause_and_wait",),
    "cache:PagedAttentionCache": ("search_prefix_match", "mark_complete_blocks"),
    "scheduler:Scheduler": ("add_waiting_request",),
    "model_runner:ModelRunner": ("compute_batch", "_capture_graph", "supports_logits_to_keep"),
    "input_outputs:ContinuousBatchingIOs": ("prepare_batch_tensors", "_get_graph_key", "clear_graphs"),
    "cb_logits_processors:ContinuousBatchingLogitsProcessorList": ("check_kwargs",),
}


class Listener(Protocol):
    def admitted(self, notes: Notes) -> None: ...

    def first_token(self, notes: Notes, token: int, is_starting: bool) -> int:
        """What the prefix cache is to take the request's first token for. All its hashes chain from that."""

    def paused(self) -> None: ...

    def step(self, step: Step) -> None:
        """It must run it."""


def check() -> None:
    for path, names in _NEEDED.items():
        require(private(f"{_FOLDER}.{path}"), "transformers", *names)


def is_known() -> bool:
    """If not, requests that name no adapter still run."""
    try:
        check()
    except RuntimeError:
        return False
    return True


def is_step(kwargs: Mapping[str, object]) -> bool:
    """Whether a forward's arguments are those of a step, or of the trial that finds the cache's shapes."""
    is_trial = type(kwargs.get("cache")).__module__.startswith(_FOLDER)
    return is_trial or ("write_index" in kwargs and "read_index" in kwargs)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """For this object alone. The wrapper is given the plain method first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def unfinished(manager: Any) -> Iterator[Notes]:
    """Those that the scheduler holds."""
    if (processor := manager.batch_processor) is not None:
        held = processor.scheduler.waiting_requests, processor.scheduler.active_requests
        # Twice, since the loop's thread may move one between the two.
        yield from (state.logit_processor_kwargs for states in held * 2 for state in list(states.values()))


def listen(manager: Any, listener: Listener, key: str) -> None:
    """`key` is the listener's own among a request's notes."""

    def build(plain: Callable[..., Any], *args: object) -> object:
        _listen_to_processor(processor := plain(*args), listener)
        return processor

    def pause(plain: Callable[[], None]) -> None:
        plain()
        listener.paused()

    wrap(manager, _BUILD, build)
    wrap(manager.background_thread_status, "pause_and_wait", pause)
    wrap(
        manager.logit_processor,
        "check_kwargs",
        lambda plain, own: plain({k: own[k] for k in own if k != key}),
    )


def _listen_to_processor(processor: Any, listener: Listener) -> None:
    scheduler, runner = processor.scheduler, processor.model_runner
    batch: list[Request] = []
    batch_step.check(runner)

    def admit(plain: Callable[..., None], state: Any) -> None:
        plain(state)
        listener.admitted(state.logit_processor_kwargs)

    def search(plain: Callable[..., int], request_id: str, tokens: list[int]) -> int:
        notes = scheduler.waiting_requests[request_id].logit_processor_kwargs
        return plain(request_id, [listener.first_token(notes, t, True) for t in tokens[:1]] + tokens[1:])

    def mark(plain: Callable[..., None], state: Any, blocks: object) -> None:
        if state.request_id not in scheduler.active_requests:
            return  # cancelled during an asynchronous step; its blocks are gone, and marking them raises
        if blocks:
            state, (first, *others) = copy.copy(state), state.initial_tokens
            state.initial_tokens = [listener.first_token(state.logit_processor_kwargs, first, False), *others]
        plain(state, blocks)

    def prepare(
        plain: Callable[..., None], requests_in_batch: list[Any], *args: object, **kwargs: object
    ) -> None:
        batch[:] = [
            Request(each.state.logit_processor_kwargs, each.query_length, each.has_new_token)
            for each in requests_in_batch
        ]
        plain(requests_in_batch, *args, **kwargs)

    def compute(_: object, model: Any, inputs: dict[str, Any]) -> None:
        listener.step(Step(runner, model, inputs, batch))

    def capture(plain: Callable[..., None], *args: object) -> None:
        with cuda_graphs.safe_to_record():
            plain(*args)

    wrap(scheduler, "add_waiting_request", admit)
    wrap(processor.cache, "search_prefix_match", search)
    wrap(processor.cache, "mark_complete_blocks", mark)
    wrap(processor.inputs_and_outputs, "prepare_batch_tensors", prepare)
    wrap(runner, "compute_batch", compute)
    wrap(runner, "_capture_graph", capture)
