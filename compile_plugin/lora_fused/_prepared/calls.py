"""One call of a prepared model, from its `adapter_names` down to the compiled forward."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lora_fused_patterns.rule import Declined

from .. import _recompiles
from .._compat import eager, frames, peft
from .._inspection.recording import listening_reports
from . import caches, planner
from .inventory import Inventory
from .mix import Mix, batch_size, columns, names_in, read_mix, repeated, sequence_inputs
from .routing import Routing
from .runner import Purpose, Runner
from .subclassing import forward_replaced, has_own_forward, plain_forward

_UNROUTED_ADVICE = "Remove that cause, or take the cost: the result is right, but a new mix is slower there."


@dataclass
class Call:
    mix: Mix | None
    generates: bool
    tracer: Any  # the user's own `torch.compile` around the model
    eager: bool = False
    is_inside: bool = False  # the core or its backbone is running
    most_rows: int = 0
    generations: int = 0  # that are running; a logits processor may start another
    routings: dict[int, Routing] = field(default_factory=dict)  # by how often each row is repeated
    layer_kwargs: dict[str, Any] = field(default_factory=dict)


class Dispatcher:
    """What a prepared model holds. Calls take turns, since they share CUDA graphs and cache memory."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.chain = peft.down_to_core(model)
        self.core: Any = self.chain[-1]
        self.inventory = Inventory(model)
        self.runner: Runner | None = None
        self.cache_memory = caches.CacheMemory()
        self.lock = threading.RLock()
        self.calls: list[Call] = []  # all of the thread that holds the lock

    def enter(self, tracer: Any, module: Any, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """`forward` or `generate`, of the model or of its core."""
        names = kwargs.pop("adapter_names", None)
        with self.lock:
            # Once the core is running, a call of the whole model is a new one: a logits processor's, say.
            is_part = self.calls and names is None and (module is self.core or not self.calls[-1].routings)
            if is_part:
                return self._run(self.calls[-1], tracer, module, method, args, kwargs)
            with self._open(names, method == "generate", tracer, batch_size(args, kwargs)) as call:
                return self._run(call, tracer, module, method, args, kwargs)

    @contextlib.contextmanager
    def _open(self, names: object, generates: bool, tracer: Any, rows: int | None) -> Iterator[Call]:
        inventory = self.inventory
        inventory.keep_up()
        mix = None if names is None else read_mix(names, inventory.adapters, rows)
        reports = [(report, len(report.graphs)) for report in listening_reports()]
        self.calls.append(Call(mix, generates, tracer))
        try:
            with _recompiles.expected():
                yield self.calls[-1]
        finally:
            self.calls.pop()
        for report in (report for report, graphs in reports if len(report.graphs) > graphs):
            kept = (
                Declined(
                    "embedding" if path in inventory.wrappers else "lora",
                    f"it keeps PEFT's own routing, since {reason}",
                    path,
                    "",
                    _UNROUTED_ADVICE,
                )
                for path, reason in inventory.unrouted.items()
            )
            report.declined += [entry for entry in kept if entry not in report.declined]

    def _run(self, call: Call, tracer: Any, module: Any, method: str, args: Any, kwargs: Any) -> Any:
        plain = getattr(module._plain_class, method)
        if module is not self.core:
            # PEFT's wrappers find aLoRA's offsets by it, and then drop it. An aLoRA layer has no bank.
            if call.mix is not None and self.inventory.unrouted:
                kwargs["adapter_names"] = columns(call.mix)[0][0]
            if method == "forward" and has_own_forward(self.core):
                with self._around_a_replaced_forward(call):
                    return plain(module, *args, **kwargs)
            return plain(module, *args, **kwargs)
        if method == "forward":
            with _scaled_as_diffusers_asks(module, kwargs):
                return self._forward(call, module, tracer or call.tracer, args, kwargs)
        call.generations += 1
        try:
            with self._routed(call, 1) as routing:  # an encoder runs before any forward
                routing.sequences = sequence_inputs(args, kwargs)
                outputs = plain(module, *args, **kwargs)
        finally:
            call.generations -= 1
        caches.hand_over(module, outputs)
        return outputs

    @contextlib.contextmanager
    def _around_a_replaced_forward(self, call: Call) -> Iterator[None]:
        """TRL gives the core a forward that skips ours and calls the backbone, so that is what we compile."""
        backbone = getattr(self.core, "base_model", self.core)
        with contextlib.ExitStack() as stack:
            if call.mix is not None:  # for the layers that it calls beside the backbone
                stack.enter_context(self._routed(call, 1))
            if backbone is not self.core and "forward" not in vars(backbone):

                @frames.never_a_graph
                def forward(*args: Any, **kwargs: Any) -> Any:
                    if torch.compiler.is_dynamo_compiling() or call.is_inside:
                        return type(backbone).forward(backbone, *args, **kwargs)
                    return self._forward(call, backbone, call.tracer, args, kwargs)

                stack.enter_context(forward_replaced(backbone, forward))
            yield

    @contextlib.contextmanager
    def _routed(self, call: Call, repeats: int, gradients_last: bool = False) -> Iterator[Routing]:
        inventory = self.inventory
        if inventory.board.stale:
            inventory.refresh()
            call.routings.clear()
        if repeats not in call.routings or not call.generates:
            mix = call.mix and repeated(call.mix, repeats)
            if mix and (gone := names_in(mix) - inventory.adapters.keys()):
                raise ValueError(f"adapter_names: {sorted(gone)} was deleted during the call")
            needs_grad = torch.is_grad_enabled() and not call.generates
            may_break = self.runner is not None and not self.runner.fullgraph and not call.tracer
            call.routings[repeats] = planner.plan(inventory, mix, needs_grad, may_break, gradients_last)
            call.routings[repeats].layer_kwargs = call.layer_kwargs
        with planner.in_force(call.routings[repeats]):
            yield call.routings[repeats]

    def _forward(self, call: Call, module: nn.Module, tracer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        gradients_last = not tracer and self.runner is not None and self.runner.gradients_last
        with self._routed(call, _repeats(call, batch_size(args, kwargs)), gradients_last) as routing:
            routing.sequences = sequence_inputs(args, kwargs)
            first_node, was_inside, call.is_inside = (
                eager.next_autograd_node(),
                call.is_inside,
                True,
            )
            try:
                if tracer:
                    outputs = frames.call_traced(tracer, plain_forward(module), (module, *args), kwargs)
                elif self.runner is None or call.eager:
                    outputs = plain_forward(module)(module, *args, **kwargs)
                else:
                    outputs = self._compiled_forward(self.runner, call, module, args, kwargs)
            finally:
                call.is_inside = was_inside
        if eager.next_autograd_node() != first_node and not call.generates:
            results = eager.leaves(outputs)
            self.inventory.board.attach(routing, results, first_node)
            self.inventory.norms.expect_a_step_after(results)
        return outputs

    def _compiled_forward(
        self, runner: Runner, call: Call, module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        cache_layers = caches.layers_in((*args, *kwargs.values()))
        kind = caches.kind_of(cache_layers)
        if kind is caches.Kind.UNALLOCATED and caches.is_ours(cache_layers):
            return plain_forward(module)(module, *args, **kwargs)
        purpose = Purpose.FORWARD
        if call.generates:
            purpose = Purpose.STEP if cache_layers and _is_one_token(kwargs) else Purpose.PROMPT
        keep: Callable[[Any], Any] | None = None
        if kind is caches.Kind.FIXED and self.inventory.device.type == "cuda" and runner.uses_graphs(purpose):
            keep = functools.partial(caches.with_own_memory, given=kwargs)
        outputs = runner.run(purpose, keep, self.inventory.device, module, args, kwargs)
        if kind is caches.Kind.UNALLOCATED:
            caches.pin(cache_layers)
        return outputs


def _repeats(call: Call, rows: int | None) -> int:
    """`generate` repeats each row for its beams and returned sequences."""
    if call.mix is None or rows is None:
        return 1
    if rows % len(call.mix) or rows < call.most_rows:
        raise ValueError(
            f"adapter_names: it has length {len(call.mix)}, but the model changed its batch to {rows} rows "
            "during the call, so rows can no longer be matched to adapters"
        )
    call.most_rows = rows
    return rows // len(call.mix)


def _is_one_token(kwargs: dict[str, Any]) -> bool:
    tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    return isinstance(tokens, Tensor) and tokens.dim() > 1 and tokens.shape[1] == 1


@contextlib.contextmanager
def _scaled_as_diffusers_asks(core: nn.Module, kwargs: dict[str, Any]) -> Iterator[None]:
    """diffusers rescales the layers inside its forward, where each new scale would compile again."""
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
