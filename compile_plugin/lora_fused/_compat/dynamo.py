"""Dynamo's private names."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .frames import never_a_graph

Compiled = Callable[..., Any]


def run_backend(name: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    return torch._dynamo.lookup_backend(name)(graph, list(inputs))


@contextlib.contextmanager
def cache_tag(tag: str) -> Iterator[None]:
    """Add to the key of the compile caches, keeping the user's own tag."""
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}+{tag}"):
        yield


def mark_static(tensor: torch.Tensor) -> torch.Tensor:
    """Its sizes never become symbolic, and CUDA graphs read it where it lies."""
    torch._dynamo.mark_static(tensor)
    return mark_static_address(tensor)


def marked_like(tensor: torch.Tensor, marked: torch.Tensor) -> torch.Tensor:
    """As `mark_static`, by copying its marks, which is quicker."""
    vars(tensor).update({key: value for key, value in vars(marked).items() if key.startswith("_dynamo_")})
    return tensor


def mark_static_address(tensor: torch.Tensor) -> torch.Tensor:
    torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def dynamo_settings(**settings: Any) -> Callable[[], Callable[[], None]]:
    """A quick function that applies them, and returns its undoing. Those this release lacks are left out."""
    config: Any = torch._dynamo.config
    return config._make_closure_patcher(**{key: v for key, v in settings.items() if hasattr(config, key)})


def guarded_constants(guards: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The source and the value of what a guard filter's entries hold equal."""
    return ((g.name, g.value) for g in guards if g.guard_type in ("CONSTANT_MATCH", "EQUALS_MATCH"))


def guarded_tensor(guard: Any) -> str:
    """The source of the tensor whose shape and type it checks, if that is what it does."""
    return guard.name if guard.guard_type == "TENSOR_MATCH" else ""


def traces_into_checkpoints() -> bool:
    return bool(getattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", False))


def traced_frame() -> int | None:
    """A number for the function that Dynamo is compiling, the same each time."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return None if compile_id is None else compile_id.frame_id


def source_of(placeholder: fx.Node) -> str:
    """The expression by which Dynamo reaches an input, if it is known."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name  # a method before torch 2.10


def traced_modules(graph: fx.Graph) -> list[torch.nn.Module]:
    """The outermost modules through which the trace in progress reached the graph's inputs."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    sources = (source_of(node).partition("._modules[") for node in graph.find_nodes(op="placeholder"))
    found = []
    for root in dict.fromkeys(root for root, is_inside, _ in sources if is_inside):
        with contextlib.suppress(Exception):  # there is no trace, or the way needs one of Dynamo's helpers
            frame = InstructionTranslator.current_tx()
            found.append(eval(root, {"L": frame.f_locals, "G": frame.f_globals}))  # as its guards do
    return [module for module in found if isinstance(module, torch.nn.Module)]


def forget_real_inputs(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="placeholder"):
        node.meta = {key: value for key, value in node.meta.items() if key not in ("grapharg", "tensor_dict")}


class DynamoNews:
    """Graph breaks, recompiles and refusals, each as its kind, its reason and its source line."""

    def __init__(self, from_the_start: bool) -> None:
        self._last_read: list[Any] = [None, None]
        if not from_the_start:
            list(self.read())

    def _unread(self, which: int, entries: Sequence[Any]) -> list[Any]:
        last = self._last_read[which]
        unread = list(itertools.takewhile(lambda entry: entry is not last, reversed(entries)))[::-1]
        self._last_read[which] = unread[-1] if unread else last
        return unread

    def read(self) -> Iterator[tuple[str, str, str]]:
        from torch._dynamo import utils

        for each in self._unread(0, utils.graph_break_reasons):
            lines = [f"{frame.filename}:{frame.lineno}" for frame in each.user_stack]
            yield "graph break", str(each.reason), lines[-1] if lines else ""
        for each in self._unread(1, utils.get_compilation_metrics()):
            line = f"{each.co_filename}:{each.co_firstlineno}" if each.co_filename else ""
            if each.fail_type and each.recompile_reason and "recompile" in str(each.fail_reason):
                yield "recompile limit", each.recompile_reason, line
            elif each.fail_type:
                yield "not compiled", str(each.fail_reason), line
            elif each.recompile_reason and "BACKEND_MATCH" not in each.recompile_reason:  # another compiler's
                yield "recompile", each.recompile_reason, line


def is_tracing_for_tlparse() -> bool:
    handlers = torch._logging._internal.trace_log.handlers
    return any(getattr(handler, "root_dir", True) is not None for handler in handlers)


def log_artifact(name: str, encoding: str, text: str) -> None:
    torch._logging.trace_structured(
        "artifact", lambda: {"name": name, "encoding": encoding}, payload_fn=lambda: text
    )


def wrapped_module(model: torch.nn.Module) -> torch.nn.Module:
    return wrapped_module(model._orig_mod) if isinstance(model, torch._dynamo.OptimizedModule) else model


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compile` or `Module.compile` wrapped."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return uncompiled(model._orig_mod)
    if isinstance(model, torch.nn.Module):
        return model._call_impl if model._compiled_call_impl is not None else model
    return getattr(model, "_torchdynamo_orig_callable", model)


def trace_apart(
    fn: Callable[..., Any], backend: Callable[..., Compiled], args: Any, kwargs: Any, from_the_top: bool
) -> None:
    """Trace and run one call, neither refused by Dynamo's recompile limits nor using them up."""

    def call() -> Any:
        return fn(*args, **kwargs)

    # Traces are kept and counted on the code object, so each call gets its own. Frames that resume after a
    # graph break are the model's; torch 2.13 can keep those apart too.
    call.__code__ = call.__code__.replace()
    if not from_the_top:
        never_a_graph(call)
    apart: dict[str, Any] = {"isolate_recompiles": True}
    if not apart.keys() <= inspect.signature(torch.compile).parameters.keys():
        apart = {}
    with torch._dynamo.config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
        torch.compile(call, backend=backend, dynamic=False, **apart)()
