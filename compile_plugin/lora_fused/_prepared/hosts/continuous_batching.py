"""transformers' continuous batching, which packs all requests into one row on a thread of its own.

A step in which some request names an adapter is a packed call of ours. Any other runs PEFT's own code.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..._compat import continuous_batching as engine
from ..._compat.batch_step import Notes, Step
from ..call import router
from ..call.dispatcher import Dispatcher, Kwargs
from ..call.mix import Mix, Row, check_names, names_in, read_mix
from ..call.ownership import takes_packed_rows
from ..subclassing import state_of
from .batch_steps import BatchSteps
from .prefixes import Prefixes

Method = Callable[..., Any]
_KEY = "lora_fused"  # among a request's notes, and a manager's attributes
_NAMES = "lora_fused_names"  # `adapter_names`, on their way past PEFT's `generate`


@dataclass(eq=False)
class _Ticket:
    row: Row | None  # None stands for the active adapters
    first_token: int | None = None  # as the prefix cache knows it
    has_run: bool = False


class _Prompt(list[int]):
    """transformers hands a prompt on as it is, and drops all else."""

    row: Row


def _checked(dispatcher: Dispatcher, names: object, count: int) -> Mix:
    """A mix that fails in a step would end all requests."""
    engine.check()
    mix = read_mix(names, count) or []
    if mix:
        with dispatcher.lock:
            dispatcher.inventory.keep_up(())
            router.check(dispatcher.inventory, mix)
            _check_layers(dispatcher)
    return mix


def _check_layers(dispatcher: Dispatcher) -> None:
    for state in dispatcher.inventory.states:
        if not takes_packed_rows(state, state in dispatcher.inventory.unrouted):
            raise ValueError(f"adapter_names: {state.path} cannot tell the requests of one batch apart")


def _with_rows(dispatcher: Dispatcher, prompts: Sequence[list[int]], names: object) -> Sequence[list[int]]:
    if names is None:
        return prompts
    marked = [_Prompt(prompt) for prompt in prompts]
    for prompt, row in zip(marked, _checked(dispatcher, names, len(prompts)), strict=True):
        prompt.row = row
    return marked


class _Server:
    """One manager's requests."""

    def __init__(self, dispatcher: Dispatcher, manager: Any) -> None:
        self._dispatcher, self._manager = dispatcher, weakref.ref(manager)
        self._prefixes = Prefixes(dispatcher.inventory)
        self._steps = BatchSteps(dispatcher, not manager.generation_config.disable_compile)
        self._checked: dict[str, None] = {}  # since the last pause; the longest ago comes first
        self._queued: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        engine.listen(manager, self, _KEY)

    def ticket_for(self, row: Row) -> _Ticket:
        self._queued.add(ticket := _Ticket(row))
        return ticket

    def rows_in_use(self) -> Mix:
        with self._dispatcher.lock:
            tickets = [*self._queued]
        manager = self._manager()
        tickets += [notes.get(_KEY) for notes in engine.unfinished(manager)] if manager else []  # type: ignore[misc]
        return [ticket.row for ticket in tickets if ticket and ticket.row is not None]

    def admitted(self, notes: Notes) -> None:
        if _KEY in notes:
            with self._dispatcher.lock:
                self._queued.discard(notes[_KEY])

    def first_token(self, notes: Notes, token: int, is_starting: bool) -> int:
        """It stays the same while a request runs, so that what it caches after a swap is shared with none."""
        ticket: _Ticket = notes.setdefault(_KEY, _Ticket(None))
        if is_starting or ticket.first_token is None:
            if ticket.row is None:
                ticket.first_token = self._prefixes.for_active_adapters(token)
            else:
                with self._dispatcher.lock:
                    ticket.first_token = self._prefixes.for_row(
                        token, ticket.row, bool(self._dispatcher.disabling)
                    )
        return ticket.first_token

    def paused(self) -> None:
        self._checked.clear()

    def step(self, step: Step) -> None:
        tickets: list[_Ticket] = [each.notes.get(_KEY) or _Ticket(None) for each in step.requests]
        if not (rows := [ticket.row for ticket in tickets if ticket.row is not None]):
            self._dispatcher.notices.of_the_call("continuous batching runs PEFT's own code")
            self._steps.run_by_peft(step)
            return
        with self._dispatcher.lock, self._prefixes.reading(names := names_in(rows)):
            active = self._active_row() if len(rows) < len(tickets) else ()
            mix = [active if ticket.row is None else ticket.row for ticket in tickets]
            self._steps.run(step, mix, self._trusted(tickets, names))

    def _trusted(self, tickets: list[_Ticket], names: set[str]) -> set[str]:
        """Looking at all adapters would outlast a small model's step. So they take turns, but for a new
        request's, and after a pause."""
        starting = names_in([ticket.row for ticket in tickets if ticket.row and not ticket.has_run])
        for ticket in tickets:
            ticket.has_run = True
        trusted = [name for name in self._checked if name in names and name not in starting][1:]
        self._checked = dict.fromkeys([*trusted, *names])
        return set(trusted)

    def _active_row(self) -> Row:
        self._dispatcher.inventory.keep_up(None)
        return tuple((name, 1.0) for name in self._dispatcher.inventory.active)


def refuse_while_in_use(dispatcher: Dispatcher, action: str, names: Sequence[object] | None = None) -> None:
    """Without `names`, any request with a mix is in the way. The caller holds the lock."""
    rows = [row for server in dispatcher.servers for row in server.rows_in_use()]
    if rows and (names is None or any(name in names for name in names_in(rows))):
        used = sorted(names_in(rows)) or "the base model"
        raise RuntimeError(
            f"{action}: requests in continuous batching still use {used}; "
            "wait for their results, or cancel them"
        )


def takes(kwargs: Kwargs) -> bool:
    """Whether a `generate` or a `forward` is one of its own. It must then not hold the model's lock."""
    if kwargs.get("cache_implementation") == "paged":
        if "adapter_names" in kwargs:
            kwargs[_NAMES] = kwargs.pop("adapter_names")
        return True
    return engine.is_step(kwargs)


def _batch(plain: Method, _: str) -> Method:
    def method(self: nn.Module, inputs: Sequence[list[int]], *args: object, **kwargs: object) -> object:
        _refuse(kwargs, "adapter_name", "adapter_names")
        names = kwargs.pop("adapter_names", kwargs.pop(_NAMES, None))
        if names is not None and "warmup" not in inspect.signature(plain).bind(self, inputs, *args).arguments:
            kwargs.setdefault("warmup", False)  # its requests have no names, so no step would use its graphs
        return plain(self, _with_rows(state_of(self), inputs, names), *args, **kwargs)

    return method


def _refuse(kwargs: Mapping[str, object], wrong: str, right: str) -> None:
    if kwargs.get(wrong) is not None:
        raise TypeError(f"{wrong}: this function takes {right}")


def _starting(plain: Method, _: str) -> Method:
    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        manager = plain(self, *args, **kwargs)
        if _KEY not in vars(manager):  # or else it was kept from an earlier call
            _take_names(self, manager)
        return manager

    return method


def _take_names(core: nn.Module, manager: Any) -> None:
    dispatcher: Dispatcher = state_of(core)
    server = None
    if manager.batch_processor is None and engine.is_known():
        dispatcher.servers.add(server := _Server(dispatcher, manager))
    vars(manager)[_KEY] = server

    def add_request(plain: Method, input_ids: list[int], *args: object, **kwargs: object) -> object:
        _refuse(kwargs, "adapter_names", "adapter_name")
        name = kwargs.pop("adapter_name", None)
        if name is not None or isinstance(input_ids, _Prompt):
            with dispatcher.lock:  # so that it is not deleted between the check and the ticket
                if name is None and isinstance(input_ids, _Prompt):  # the rest was checked with its batch
                    check_names([row := input_ids.row], dispatcher.inventory.adapters)
                else:
                    (row,) = _checked(dispatcher, [name], 1)
                if server is None or state_of(core) is not dispatcher:
                    raise RuntimeError(
                        "adapter_name: this manager was made before the model was last prepared"
                    )
                kwargs[_KEY] = server.ticket_for(row)
        return plain(input_ids, *args, **kwargs)

    def add_requests(plain: Method, inputs: list[list[int]], *args: object, **kwargs: object) -> object:
        return plain(_with_rows(dispatcher, inputs, kwargs.pop("adapter_names", None)), *args, **kwargs)

    engine.wrap(manager, "add_request", add_request)
    engine.wrap(manager, "add_requests", add_requests)


METHODS = {"generate_batch": _batch, "init_continuous_batching": _starting}
