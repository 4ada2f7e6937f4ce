"""Running one step of continuous batching. Its routing is made first, outside any graph or recording."""

import functools
from collections.abc import Set
from typing import Any

import torch

from ..._compat import dynamo, eager
from ..._compat.batch_step import Step
from ..call.dispatcher import Dispatcher, Kwargs
from ..call.layers import Refused, Untraced
from ..call.mix import Mix, Packed
from ..call.routing import Routing
from ..call.runner import Purpose, Runner
from ..steps import paged_cache
from ..subclassing import has_own_forward, state_of
from .batch_graphs import Graphs


class BatchSteps:
    """Those of one manager."""

    def __init__(self, dispatcher: Dispatcher, may_compile: bool) -> None:
        self._dispatcher, self._may_compile = dispatcher, may_compile
        self._graphs = Graphs(dispatcher.inventory)
        dynamo.let_short_threads_compile()

    def run_by_peft(self, step: Step) -> None:
        dispatcher = self._dispatcher
        if not step.uses_graphs or state_of(dispatcher.model) is not dispatcher:
            step.run()
            return
        with dispatcher.lock:
            # Where something changes on each step, so would the recording.
            is_steady = self._graphs.hold_for_peft(step)
            with step.in_stream_order():
                step.run(may_record=is_steady)
            dispatcher.inventory.forgive_reads(dispatcher.inventory.active)

    def run(self, step: Step, mix: Mix, trusted: Set[str]) -> None:
        """With an item for each request. `trusted` adapters are taken to be as the last step found them."""
        dispatcher, tokens = self._dispatcher, step.inputs["input_ids"]
        lengths = [request.length for request in step.requests]
        lengths.append(tokens.shape[1] - sum(lengths))  # of the padding
        owners = torch.repeat_interleave(torch.tensor(lengths, device="cpu"))[None]
        given: Kwargs = {"input_ids": tokens, "logits_to_keep": step.kept_tokens()}
        given["adapter_names"] = Packed([*mix, ()], owners)
        with dispatcher.entered(None, dispatcher.core, (), given, generates=False) as call:
            call.trusted = trusted
            with dispatcher.routed(call) as routing:
                self._run_routed(step, routing)
            dispatcher.forgive_reads(call)

    def _run_routed(self, step: Step, routing: Routing) -> None:
        cause = self._why_in_python(routing)
        runner = None if cause else self._runner_for(step)
        if cause and (step.uses_graphs or step.compile_args or self._dispatcher.runner):
            self._dispatcher.notices.of_the_call(
                f"continuous batching neither compiles nor records requests that name adapters, since {cause}"
            )
        variant = self._graphs.variant_for(step, routing, runner) if step.uses_graphs and not cause else None
        forward = step.model if runner is None else functools.partial(self._compiled, runner, routing)
        # A first run compiles and tunes, and what it keeps must lie outside the graphs' memory.
        is_warm = self._graphs.is_warm(step, variant)
        with step.in_stream_order():
            try:
                step.run_through(forward, variant if is_warm else None)
            except AssertionError as error:
                # While any thread compiles, the `kernels` package keeps all threads' state in one global.
                if not str(error).startswith(dynamo.SPOILED):
                    raise
                step.run_through(step.model, None)
                return
        if variant is not None and not routing.all_by_peft:
            self._graphs.note_warm(step, variant)

    def _why_in_python(self, routing: Routing) -> str | None:
        inventory, core = self._dispatcher.inventory, self._dispatcher.core
        if inventory.has_hooks or eager.has_hooks(core) or has_own_forward(core):
            return "the model has hooks"
        operands = [state.operands for state in inventory.states]
        if routing.all_by_peft or not {type(None), Refused, Untraced}.isdisjoint(map(type, operands)):
            return "a layer keeps PEFT's own code"
        return None

    def _runner_for(self, step: Step) -> Runner | None:
        """The model's own settings come before transformers'."""
        dispatcher = self._dispatcher
        if not self._may_compile or (dispatcher.runner is None and step.compile_args is None):
            return None
        if step.inputs["attention_mask"] is None:
            dispatcher.notices.of_the_call(
                "continuous batching with flash attention does not compile requests that name adapters"
            )
            return None
        return dispatcher.runner or self._runner_with(step.compile_args or {})

    def _runner_with(self, compile_args: dict[str, Any]) -> Runner:
        if compile_args.get("backend") == "inductor":  # which ours lowers by
            compile_args["backend"] = "lora_fused"
        known = self._dispatcher.batching_runners
        if (runner := next((each for each in known if each.compile_args == compile_args), None)) is None:
            known.append(runner := Runner(compile_args))
        return runner

    def _compiled(self, runner: Runner, routing: Routing, /, **inputs: object) -> object:
        for rows in (routing, *(routing.parts or {}).values()):
            for each in (rows.slots, rows.weights):
                if each is not None:
                    dynamo.mark_symbolic(each, 0)
        core, device = self._dispatcher.core, self._dispatcher.inventory.device
        with paged_cache.traceable(inputs) as kwargs:
            return runner.run(Purpose.PAGED, None, device, False, core, (), kwargs)
