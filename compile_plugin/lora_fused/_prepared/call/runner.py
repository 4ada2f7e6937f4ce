"""The compiled forms of one model's forward."""

import contextlib
import enum
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lora_fused_patterns.driver import without_collections

from ..._backend import Backend, backend
from ..._compat import cuda_graphs, dynamo
from ..._options import CUDA_GRAPHS, parse_options
from ..steps.backends import STEP_FRAME, PromptBackend, StepBackend
from ..steps.recordings import Recordings
from ..steps.replay import Steps
from ..subclassing import plain_forward
from . import routing

_GUARD_FILTER = "guard_filter_fn"  # torch takes it out of the options itself
_serial = itertools.count()
# All CUDA graphs of a process share one memory pool, so a replay may overwrite another model's outputs.
_cuda_graph_lock = threading.RLock()
_this_thread = threading.local()


@contextlib.contextmanager
def with_our_settings(strict: bool, guards_hooks: bool) -> Iterator[None]:
    undo = dynamo.settings(
        # Dynamo's 8 is soon spent on one row or many, one token or many, a mix or none, training or not.
        recompile_limit=max(64, dynamo.setting("recompile_limit")),
        # Without it, transformers' checkpointed layers reach no graph.
        skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        # DDP's splitter would cut graphs between A and B, to overlap gradients that for adapters are small.
        optimize_ddp=False,
        skip_nnmodule_hook_guards=dynamo.setting("skip_nnmodule_hook_guards") and not guards_hooks,
        **({"fail_on_recompile_limit_hit": True} if strict and not dynamo.setting("suppress_errors") else {}),
    )()
    try:
        yield
    finally:
        undo()


def _allow_graphs_on_this_thread(device: torch.device) -> None:
    cuda_graphs.share_cuda_graphs_with_this_thread()
    ready = vars(_this_thread).setdefault("devices", set())
    if device not in ready:
        # cuBLAS and cuDNN set up at a thread's first use, which fails if that call is recording a graph.
        ones = torch.ones(2, 2, 2, device=device, dtype=torch.float32)
        vector, matrix = ones[0, 0], ones[0]
        F.linear(matrix @ matrix, matrix, vector)
        F.batch_norm(ones, vector, vector, vector, vector)
        ready.add(device)


class Purpose(enum.Enum):
    """Each is compiled apart, so that a prompt's length does not make a decode step's shapes symbolic."""

    FORWARD = "forward"
    ENCODER = "encoder"
    PROMPT = "prompt"
    PAGED = "paged"  # a step of continuous batching
    STEP = STEP_FRAME


@functools.cache
def _backend_for(purpose: Purpose, has_hooks: bool) -> Backend:
    """Dynamo skips a hook that was not there when it traced, unless it guards six dicts of every module.

    That takes longer than a decode step's other guards. So only a model with hooks gets those guards, and
    with them a backend of its own, since Dynamo would otherwise reuse the graphs that lack them.
    """
    kinds = {Purpose.PROMPT: PromptBackend, Purpose.PAGED: PromptBackend, Purpose.STEP: StepBackend}
    kind = kinds.get(purpose, Backend)
    return backend if kind is Backend and not has_hooks else kind()


class Runner:
    def __init__(self, compile_args: Mapping[str, Any]) -> None:
        self.compile_args = dict(compile_args)
        self.fullgraph = bool(compile_args.get("fullgraph"))
        self._settings = {"backend": "lora_fused", **compile_args}
        self._compiled: dict[tuple[Purpose, bool, bool], Callable[..., Any]] = {}
        self._recordings = Recordings()
        self._asks_for_graphs: bool | None = False
        self.strict = self.leaves_lora_alone = False
        if is_known := self._settings["backend"] in ("lora_fused", "inductor"):
            mode, options = self._settings.pop("mode", None), self._settings.pop("options", None) or {}
            parsed = parse_options(
                mode, {key: value for key, value in options.items() if key != _GUARD_FILTER}
            )
            self.strict, self.leaves_lora_alone = parsed.strict, "lora" in parsed.disable
            unsaid = None if mode is None and "mode" not in options else False
            lowers = parsed.lower in (None, "inductor")
            self._asks_for_graphs = parsed.inductor.get(CUDA_GRAPHS, unsaid) if lowers else False
            self._settings["options"] = parsed.inductor | {
                k: v for k, v in options.items() if k == _GUARD_FILTER
            }
        if self._settings["backend"] == "lora_fused":
            self._settings |= {"backend": backend, "options": {"mode": mode, **options}}
        # A CUDA graph's next replay overwrites its gradients, and another backend could use one unsaid.
        self.gradients_last = is_known and not self._asks_for_graphs
        self._compile(Purpose.FORWARD, False, False)  # bad arguments fail here, before the model changes
        dynamo.let_short_threads_compile()

    def _compile(self, purpose: Purpose, graphs: bool, has_hooks: bool) -> Callable[..., Any]:
        def run(self: nn.Module, *args: object, **kwargs: object) -> object:
            return plain_forward(self)(self, *args, **kwargs)

        # Dynamo keeps its traces, their limit and the shapes that it has seen on the code object.
        run.__code__ = run.__code__.replace(co_name=f"{purpose.value}_{next(_serial)}")
        settings = dict(self._settings)
        if purpose is Purpose.ENCODER:  # it runs once a call, and vision towers often break the graph
            settings["fullgraph"] = False
        if settings["backend"] is backend:
            settings["backend"] = _backend_for(purpose, has_hooks)
        if self._asks_for_graphs is not False:
            settings["options"] = {**settings["options"], CUDA_GRAPHS: graphs}
        elif settings.get("options"):
            settings["options"] = dict(settings["options"])
        return torch.compile(run, **settings)

    def uses_graphs(self, purpose: Purpose) -> bool:
        """`generate`'s steps use CUDA graphs unless the mode or the options say otherwise."""
        if purpose is Purpose.STEP:
            return self._asks_for_graphs is not False
        return purpose is Purpose.FORWARD and bool(self._asks_for_graphs)

    def run(
        self,
        purpose: Purpose,
        keep: Callable[[object], object] | None,
        device: torch.device,
        has_hooks: bool,
        core: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        steps: Steps | None = None,
    ) -> object:
        """With `keep` it runs under CUDA graphs, and `keep` copies the outputs out of their reach."""
        has_hooks |= self._settings["backend"] is not backend
        key = purpose, keep is not None, has_hooks
        if is_first := key not in self._compiled:
            self._compiled[key] = self._compile(*key)
        run = functools.partial(self._compiled[key], core, *args, **kwargs)
        if steps is not None:
            in_force = routing.this_thread.routing
            given = args, kwargs, in_force, in_force.slots, in_force.weights
            run = functools.partial(steps.run, run, given, None if keep is None else self._recordings)
        # A trace's objects stay alive until it ends, and collections would take a tenth of its time.
        pause = without_collections if is_first and not torch.is_grad_enabled() else contextlib.nullcontext
        with with_our_settings(self.strict, has_hooks), pause():
            if keep is None:
                return run()
            with _cuda_graph_lock:
                _allow_graphs_on_this_thread(device)
                return keep(run())
