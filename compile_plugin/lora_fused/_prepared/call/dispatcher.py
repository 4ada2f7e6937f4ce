"""One call of a prepared model, from its `adapter_names` down to the compiled forward."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache

from ... import _recompiles
from ..._compat import cuda_graphs, eager, frames, peft
from ..._compat.transformers import cache_layers_in
from ..._inspection.recording import listening_reports
from ..steps.replay import Steps
from ..subclassing import overridden, plain_forward
from . import caches, notices, router
from .inventory import Inventory
from .layers import LayerState, Refused
from .mix import Mix, Packed, batch_size, names_in, read_call, repeated
from .ownership import Ownership, new_turn
from .packing import Packing
from .routing import Routing, in_force
from .runner import Purpose, Runner, with_our_settings

Kwargs = dict[str, Any]
Inputs = tuple[Sequence[object], Kwargs]


@dataclass
class Call:
    mix: Mix | None
    tracer: frames.Tracer  # the user's own `torch.compile` around the model
    inputs: Inputs
    generates: bool = False
    scale: router.Scale | None = None
    packing: Packed | Packing | None = None
    is_settled: bool = False  # no code of the user's runs between its steps, so they share one routing
    trusted: Set[str] = frozenset()  # see `Manner`
    steps: Steps = field(default_factory=Steps)
    eager: bool = False
    is_inside: bool = False  # the core, its backbone or an encoder is running
    most_rows: int = 0
    generations: int = 0  # that are running; a logits processor may start another
    routings: dict[int, Routing] = field(default_factory=dict)  # by how often each row is repeated
    refusals: dict[LayerState, Refused] | None = None
    towers: Collection[str] = ()  # for whose inputs the prompts show an owner
    layer_kwargs: dict[str, object] = field(default_factory=dict)

    @property
    def owners(self) -> Tensor | None:
        """Of each token, where sequences are packed."""
        return None if self.packing is None else self.packing.owners

    def check_packing(self, waits: bool) -> None:
        if isinstance(self.packing, Packing):
            self.packing.check(waits)


class Server(Protocol):
    def rows_in_use(self) -> Mix:
        """Those of the requests that it has yet to finish."""


class Dispatcher:
    """What a prepared model holds. Calls take turns, since they share CUDA graphs and cache memory."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.chain = peft.down_to_core(model)
        self.core = self.chain[-1]
        self.restacks = False  # see `Manner`
        self.inventory = Inventory(model)
        self.runner: Runner | None = None
        self.batching_runners: list[Runner] = []  # without one: by continuous batching's compile settings
        self.notices = notices.Notices()
        self.cache_memory: dict[tuple[int, int], dict[str, Tensor]] = {}
        self.lock = threading.RLock()
        self.calls: list[Call] = []  # all of the thread that holds the lock
        self.disabling: list[int] = []  # the threads that are inside `disable_adapter()`
        self.servers: weakref.WeakSet[Server] = weakref.WeakSet()
        self.ownership = Ownership(self.core, [])

    @contextlib.contextmanager
    def entered(
        self,
        tracer: frames.Tracer,
        module: nn.Module,
        args: Sequence[object],
        kwargs: Kwargs,
        generates: bool,
    ) -> Iterator[Call]:
        """The call that this `forward` or `generate` starts or is part of. It takes `adapter_names` away."""
        names = kwargs.pop("adapter_names", None)
        with self.lock:
            # Once the core is running, a call of the whole model is a new one: a logits processor's, say.
            if self.calls and names is None and (module is self.core or not self.calls[-1].routings):
                yield self.calls[-1]
                return
            has_encoder = getattr(getattr(self.core, "config", None), "is_encoder_decoder", False)
            may_pack = not generates and not has_encoder
            mix, packing = (None, None) if names is None else read_call(names, args, kwargs, may_pack)
            reports = [(report, len(report.graphs)) for report in listening_reports()]
            inputs = new_turn(args, kwargs) if generates and mix else (args, dict(kwargs))
            self.calls.append(call := Call(mix, tracer, inputs, generates, packing=packing))
            try:
                with _recompiles.expected(), self._enabled_for(mix):
                    yield call
                call.check_packing(waits=True)
            finally:
                self.calls.pop()
            notices.add_to_reports(
                [r for r, graphs in reports if len(r.graphs) > graphs], self.inventory.unrouted
            )

    @contextlib.contextmanager
    def _enabled_for(self, mix: Mix | None) -> Iterator[None]:
        """Another thread's `disable_adapter()` does not hold for a mix. Waiting for it could deadlock."""
        if mix is None or not self.disabling or threading.get_ident() in self.disabling:
            yield
            return
        if torch.is_grad_enabled() and self.model.training:
            raise RuntimeError(
                "adapter_names: another thread is in disable_adapter(), which freezes the adapters"
            )
        switched_off = [vars(module) for module in self.model.modules() if vars(module).get(peft.DISABLED)]
        for attributes in switched_off:
            attributes[peft.DISABLED] = False
        try:
            yield
        finally:
            for attributes in switched_off:
                attributes[peft.DISABLED] = True

    def _route(self, call: Call, repeats: int, gradients_last: bool) -> Routing:
        inventory, runner, mix = self.inventory, self.runner, call.mix and repeated(call.mix, repeats)
        if cause := _why_all_by_peft():
            self.notices.of_the_call(f"{cause}, the model runs PEFT's own code, uncompiled")
            call.eager = True
        is_compiled = runner is not None and not call.tracer
        manner = router.Manner(
            tracks_gradients=torch.is_grad_enabled() and not call.generates,
            may_break=is_compiled and runner is not None and not runner.fullgraph,
            must_not_break=is_compiled and runner is not None and runner.fullgraph,
            gradients_last=gradients_last,
            in_plain_torch=runner is not None and runner.leaves_lora_alone,
            all_by_peft=bool(cause),
            restacks=self.restacks,
            trusted=call.trusted,
        )
        routing = router.route(inventory, mix, manner, call.inputs, call.scale)
        slow = inventory.unrouted | (inventory.offloaded(call.inputs) if self.restacks else {})
        self.notices.of_layers(slow, mix is not None, runner is not None and runner.strict)
        if self.ownership.states is not inventory.states:
            self.ownership = Ownership(self.core, inventory.states)
        if call.mix and call.refusals is None:
            call.towers = self.ownership.of_media(call.owners, *call.inputs).keys()
            call.refusals = self.ownership.refusals(
                call.mix, call.towers, call.owners is not None, *call.inputs
            )
        routing.own.update(call.refusals or {})  # type: ignore[arg-type]
        routing.layer_kwargs = call.layer_kwargs
        return routing

    @contextlib.contextmanager
    def routed(
        self, call: Call, repeats: int = 1, gradients_last: bool = False, inputs: Inputs | None = None
    ) -> Iterator[Routing]:
        kept = call.routings.get(repeats)
        if kept is None or not call.is_settled or kept.all_by_peft:
            kept = call.routings[repeats] = self._route(call, repeats, gradients_last)
        routing = kept
        if call.owners is not None or call.towers:
            routing = self.ownership.spread(kept, call.owners, call.towers, *(inputs or call.inputs))
        with (
            in_force(routing),
            _without_fused_encoders(call.mix is not None and self.ownership.has_torch_encoders),
        ):
            yield routing
        kept.all_by_peft |= routing.all_by_peft

    def forward(
        self, call: Call, module: nn.Module, tracer: frames.Tracer, args: Sequence[object], kwargs: Kwargs
    ) -> object:
        """That of the core, or of its backbone."""
        gradients_last = not tracer and self.runner is not None and self.runner.gradients_last
        repeats, is_by_row = _repeats(call, batch_size(args, kwargs)), call.packing is None
        with self.routed(call, repeats, gradients_last, (args, kwargs)) as routing:
            if call.mix and is_by_row and not call.generates:
                self.ownership.try_other_rows(routing, module, args, kwargs)
            routing.sequences = self.ownership.foldable(call.towers, args, kwargs)
            first_node, was_by_peft = eager.next_autograd_node(), routing.all_by_peft
            outputs = self.run(call, module, tracer, args, kwargs)
        if routing.all_by_peft and not was_by_peft:
            self.notices.of_the_call(
                "a scale or a switch changes during the forward, so PEFT's own code runs from there on"
            )
        self.ownership.has_seen_rows |= is_by_row and call.mix is not None and len(call.mix) > 1
        if not call.is_settled:
            self.forgive_reads(call)
        if eager.next_autograd_node() != first_node and not call.generates:
            results = [each for each in eager.tensors_in(outputs) if each.grad_fn]
            self.inventory.shared.attach(routing, results, first_node)
        return outputs

    @contextlib.contextmanager
    def diverting(self, call: Call, part: nn.Module, run: Callable[..., object]) -> Iterator[None]:
        """Calls of this part that go round the core's forward become `run(args, kwargs)`."""

        @frames.never_a_graph
        def forward(*args: object, **kwargs: object) -> object:
            if torch.compiler.is_dynamo_compiling() or call.is_inside:
                return type(part).forward(part, *args, **kwargs)
            return run(args, kwargs)

        if part is self.core:
            yield
            return
        forward.__signature__ = inspect.signature(part.forward)  # type: ignore[attr-defined]
        with overridden(part, "forward", forward):
            yield

    def forgive_reads(self, call: Call) -> None:
        self.inventory.forgive_reads(names_in(call.mix) if call.mix else self.inventory.active)

    def run(
        self, call: Call, module: nn.Module, tracer: frames.Tracer, args: Sequence[object], kwargs: Kwargs
    ) -> object:
        """With the routing that is in force."""
        was_inside, call.is_inside = call.is_inside, True
        try:
            return self._run(call, module, tracer, args, kwargs)
        finally:
            call.is_inside = was_inside

    def _run(
        self, call: Call, module: nn.Module, tracer: frames.Tracer, args: Sequence[object], kwargs: Kwargs
    ) -> object:
        layers = cache_layers_in((*args, *kwargs.values()))
        runner, cache = self.runner, caches.condition_of(layers)
        if call.packing is not None:  # a cache would keep what a wrong mix wrote
            call.check_packing(waits=any(isinstance(each, Cache) for each in (*args, *kwargs.values())))
        if call.eager or (runner is None and not tracer):
            outputs = plain_forward(module)(module, *args, **kwargs)
        elif tracer or runner is None:
            with with_our_settings(strict=False, guards_hooks=True):
                outputs = frames.call_traced(tracer, plain_forward(module), (module, *args), kwargs)
        else:
            purpose, device = Purpose.FORWARD, self.inventory.device
            if call.generates and module is not self.core:
                purpose = Purpose.ENCODER
            elif call.generates:
                is_step = layers and cache is not caches.Condition.UNALLOCATED and _is_one_token(kwargs)
                purpose = Purpose.STEP if is_step else Purpose.PROMPT
            keep: Callable[[object], object] | None = None
            is_fixed = cache is caches.Condition.FIXED
            if is_fixed and cuda_graphs.can_record_on(device) and runner.uses_graphs(purpose):
                keep = functools.partial(caches.with_own_memory, given=kwargs)
            steps = None if purpose is not Purpose.STEP else call.steps if is_fixed else Steps()
            outputs = runner.run(purpose, keep, device, self.inventory.has_hooks, module, args, kwargs, steps)
        if cache is caches.Condition.UNALLOCATED:
            caches.pin(layers)
        return outputs


def _why_all_by_peft() -> str | None:
    if eager.is_transformed():
        return "under torch.func, forward-mode AD or jit.trace"
    return "while there are hooks on all modules" if any(eager.hooks_of_all_modules()) else None


@contextlib.contextmanager
def _without_fused_encoders(is_wanted: bool) -> Iterator[None]:
    """In eval mode, torch's `TransformerEncoderLayer` reads its layers' weights and never calls them."""
    was_on = is_wanted and torch.backends.mha.get_fastpath_enabled()
    if was_on:
        torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        if was_on:
            torch.backends.mha.set_fastpath_enabled(True)


def _repeats(call: Call, rows: int | None) -> int:
    """`generate` repeats each row for its beams and returned sequences."""
    if call.mix is None or rows is None or call.packing is not None:
        return 1
    if rows % len(call.mix) or rows < call.most_rows:
        raise ValueError(
            f"adapter_names: it has length {len(call.mix)}, but the model changed its batch to {rows} rows "
            "during the call, so rows can no longer be matched to adapters"
        )
    call.most_rows = rows
    return rows // len(call.mix)


def _is_one_token(kwargs: Kwargs) -> bool:
    tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    return isinstance(tokens, Tensor) and tokens.dim() > 1 and tokens.shape[1] == 1
