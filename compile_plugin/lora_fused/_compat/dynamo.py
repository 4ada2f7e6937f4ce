"""Dynamo's private names."""

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from . import private

Compiled = Callable[..., Any]
# How an assertion starts if what a trace read has changed by its end. Nothing of that trace has run.
SPOILED = "Guard failed on the same frame"


def run_backend(name: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    return private("torch._dynamo:lookup_backend")(name)(graph, list(inputs))


@contextlib.contextmanager
def cache_tag(tag: str) -> Iterator[None]:
    """Add to the key of the compile caches, keeping the user's own tag."""
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}+{tag}"):
        yield


def let_short_threads_compile() -> None:
    """Without a GPU, torch 2.11 crashes once the thread that first made fake tensors has ended."""
    if threading.current_thread() is threading.main_thread() and not torch.cuda.is_available():
        with private("torch._subclasses.fake_tensor:FakeTensorMode")():
            pass


def mark_static(tensor: torch.Tensor) -> torch.Tensor:
    """Its sizes never become symbolic, and CUDA graphs read it where it lies."""
    private("torch._dynamo:mark_static")(tensor)
    return mark_static_address(tensor)


def mark_symbolic(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    """The first trace already takes any size above 1 there, if its code allows."""
    private("torch._dynamo:maybe_mark_dynamic")(tensor, axis)
    return tensor


def marked_like(tensor: torch.Tensor, marked: torch.Tensor) -> torch.Tensor:
    """As `mark_static`, by copying its marks, which is quicker."""
    vars(tensor).update({key: value for key, value in vars(marked).items() if key.startswith("_dynamo_")})
    return tensor


def mark_static_address(tensor: torch.Tensor) -> torch.Tensor:
    private("torch._dynamo:mark_static_address")(tensor, guard=False)
    return tensor


class _Contents:
    """It hashes keys and values by identity, and keeps them so that no other object gets their ids."""

    def __init__(self, source: dict[Any, Any]) -> None:
        self._held = (*source, *source.values())

    def __hash__(self) -> int:
        return hash(tuple(map(id, self._held)))


@functools.cache
def dict_version() -> Callable[[Any], Hashable]:
    """What it gives has a new hash after each change to a dict."""
    version, owner = private("torch._C._dynamo.guards:dict_version"), type("Owner", (), {})()
    owner.value = 0
    before = version(vars(owner))
    owner.value = 1
    # The first releases of Python 3.13 do not tell torch when an attribute is set.
    return version if version(vars(owner)) != before else _Contents


def setting(name: str) -> Any:
    """None if this release lacks it."""
    return getattr(private("torch._dynamo:config"), name, None)


@functools.cache
def settings(**values: object) -> Callable[[], Callable[[], None]]:
    """A quick function that applies them, and returns its undoing. Those this release lacks are left out."""
    known = {name: value for name, value in values.items() if setting(name) is not None}
    return private("torch._dynamo:config._make_closure_patcher")(**known)


def traces_into_checkpoints() -> bool:
    return bool(setting("skip_fwd_side_effects_in_bwd_under_checkpoint"))


def traced_frame() -> int | None:
    """A number for the function that Dynamo is compiling, the same each time."""
    compile_id = private("torch._guards:CompileContext.current_compile_id")()
    return None if compile_id is None else compile_id.frame_id


def is_all_that_a_frame_does(graph: fx.GraphModule, prefix: str) -> bool:
    """The trace in progress is of a function with such a name, to its end, and changes no Python object."""
    frame = private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")()
    if not frame.f_code.co_name.startswith(prefix) or graph.compile_subgraph_reason.graph_break:  # type: ignore[union-attr]
        return False
    effects, variables = frame.output.side_effects, "torch._dynamo.variables"
    made_here = tuple(private(f"{variables}.base:{kind}MutationNew") for kind in ("Attribute", "Value"))

    def is_restored(changed: Any) -> bool:
        """As context variables are, which Dynamo sees as objects that are set and then reset."""
        return type(changed) is private(f"{variables}:UserDefinedObjectVariable") and all(
            last.is_python_constant() and getattr(changed.value, name, changed) is last.as_python_constant()
            for name, last in effects.store_attr_mutations[changed].items()
        )

    changed = effects._get_modified_vars()
    return all(isinstance(each.mutation_type, made_here) or is_restored(each) for each in changed)


def source_of(placeholder: fx.Node) -> str:
    """The expression by which Dynamo reaches an input, if it is known."""
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", "")
    return name() if callable(name) else name  # a method before torch 2.10


def traced_modules(graph: fx.Graph) -> list[torch.nn.Module]:
    """The outermost modules through which the trace in progress reached the graph's inputs."""
    sources = (source_of(node).partition("._modules[") for node in graph.find_nodes(op="placeholder"))
    found = map(_traced_object, dict.fromkeys(root for root, is_inside, _ in sources if is_inside))
    return [module for module in found if isinstance(module, torch.nn.Module)]


def _traced_object(expression: str) -> object:
    current_frame = private("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx")
    with contextlib.suppress(Exception):  # there is no trace, or the way needs one of Dynamo's helpers
        frame = current_frame()
        return eval(expression, {"L": frame.f_locals, "G": frame.f_globals})  # as its guards do
    return None


def guard_on_later_pre_hooks(is_wanted: Callable[[object], bool]) -> None:
    """Dynamo does not notice a module's first hook. For these modules, the trace in progress will."""
    if (context := private("torch._guards:TracingContext.try_get")()) is None:
        return
    builder, guards = private("torch._dynamo.guards:GuardBuilder"), context.guards_context.dynamo_guards
    for guard in [each for each in guards if each.create_fn is builder.EMPTY_NN_MODULE_HOOKS_DICT]:
        owner, _, hooks = guard.name.rpartition(".")
        # A module that only Dynamo can reach may be a wanted one.
        if hooks == "_forward_pre_hooks" and ((found := _traced_object(owner)) is None or is_wanted(found)):
            guards.add(guard.originating_source.make_guard(builder.SEQUENCE_LENGTH))


def is_compiled(module: torch.nn.Module) -> bool | None:
    """True where compiling starts, False where `torch.compiler.disable` stops it, and otherwise None."""
    if getattr(module.forward, "_torchdynamo_disable", False):
        return False
    starts = module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")
    return starts or None


def value_now(value: Any) -> Any:
    """A symbolic number's value in the call being traced, with no guard. None if data decides it."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def layout_now(fake: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None:
    """Its sizes, strides and dtype, likewise."""
    numbers = [value_now(n) for n in (*fake.shape, *fake.stride())]
    return (
        None if None in numbers else (tuple(numbers[: fake.dim()]), tuple(numbers[fake.dim() :]), fake.dtype)
    )


def symbols_in(value: object) -> set[Any]:
    """Of a fake tensor's layout or of a size, as they are now that some have been found equal."""
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided and not value.is_nested
        value = (*value.shape, *value.stride(), value.storage_offset()) if is_strided else ()
    if isinstance(value, list | tuple):
        return set().union(*map(symbols_in, value))
    return value.node.expr.free_symbols if isinstance(value, torch.SymInt) else set()


def depends_on_data(node: fx.Node) -> bool:
    """It gives the host a number or a size that only a tensor's contents tell."""
    is_float = isinstance(node.meta.get("example_value"), torch.SymFloat)
    return is_float or bool(node.meta.get("unbacked_bindings")) or node.target in ("item", "tolist")


def as_backend_input(value: Any) -> Any:
    """Dynamo gives a backend a new fake mode, which takes no tensor from the trace's."""
    context = private("torch._guards:TracingContext.get")()
    return context.fake_mode.from_tensor(value) if isinstance(value, torch.Tensor) else value


def is_fake(value: object) -> bool:
    return private("torch._subclasses.fake_tensor:is_fake")(value)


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
        for each in self._unread(0, private("torch._dynamo.utils:graph_break_reasons")):
            lines = [f"{frame.filename}:{frame.lineno}" for frame in each.user_stack]
            yield "graph break", str(each.reason), lines[-1] if lines else ""
        for each in self._unread(1, private("torch._dynamo.utils:get_compilation_metrics")()):
            line = f"{each.co_filename}:{each.co_firstlineno}" if each.co_filename else ""
            if each.fail_type and each.recompile_reason and "recompile" in str(each.fail_reason):
                yield "recompile limit", each.recompile_reason, line
            elif each.fail_type:
                yield "not compiled", str(each.fail_reason), line
            elif each.recompile_reason and "BACKEND_MATCH" not in each.recompile_reason:  # another compiler's
                yield "recompile", each.recompile_reason, line


def is_tracing_for_tlparse() -> bool:
    handlers = private("torch._logging._internal:trace_log").handlers
    return any(getattr(handler, "root_dir", True) is not None for handler in handlers)


def log_artifact(name: str, encoding: str, text: str) -> None:
    private("torch._logging:trace_structured")(
        "artifact", lambda: {"name": name, "encoding": encoding}, payload_fn=lambda: text
    )


def wrapped_module(model: torch.nn.Module) -> torch.nn.Module:
    is_wrapper = isinstance(model, private("torch._dynamo:OptimizedModule"))
    return wrapped_module(model.get_submodule("_orig_mod")) if is_wrapper else model


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compile` or `Module.compile` wrapped."""
    if isinstance(model, torch.nn.Module):
        model = wrapped_module(model)
        return model._call_impl if model._compiled_call_impl is not None else model
    return getattr(model, "_torchdynamo_orig_callable", model)


def trace_apart(
    fn: Callable[..., Any], backend: Callable[..., Compiled], args: Any, kwargs: Any, from_the_top: bool
) -> None:
    """Trace and run one call, neither refused by Dynamo's recompile limits nor using them up."""
    from .frames import never_a_graph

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
    with private("torch._dynamo:config").patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
        torch.compile(call, backend=backend, dynamic=False, **apart)()
