"""Every use of torch's private API, so that a new release costs one file."""

import contextlib
import ctypes
import inspect
import itertools
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree
from torch.utils._sympy.functions import FloorDiv

from lora_fused_kernels.library import is_dtensor

Compiled = Callable[..., Any]


def example(node: fx.Node) -> Any:
    """The fake value that tracing gave a node."""
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def set_example(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def symbolic(size: int | torch.SymInt) -> Any:
    """A size as an int or a sympy expression, which can be compared without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    if expression.has(FloorDiv):  # a view's -1 leaves s * s // s as it is
        expression = expression.replace(
            FloorDiv, lambda a, b: a / b if (a / b).is_integer else FloorDiv(a, b)
        )
    return int(expression) if expression.is_number else expression


def up_to_date(size: Any) -> Any:
    """A size that was read earlier. A fake call since may have found two symbols equal, and dropped one."""
    mode = None if isinstance(size, int) else torch._guards.active_fake_mode()
    return size if mode is None or mode.shape_env is None else mode.shape_env.replace(size)


def layout_now(fake: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype] | None:
    """Its sizes, strides and dtype in the call being traced, with no guard. None if data decides them."""
    numbers: list[Any] = [
        n.node.hint if isinstance(n, torch.SymInt) else n for n in (*fake.shape, *fake.stride())
    ]
    return (
        None if None in numbers else (tuple(numbers[: fake.dim()]), tuple(numbers[fake.dim() :]), fake.dtype)
    )


def is_plain_tensor(value: object) -> bool:
    """Strided, and neither a subclass nor one of torch.func's wrappers."""
    return (
        isinstance(value, torch._subclasses.FakeTensor)
        and value.layout == torch.strided
        and not value.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def has_only_a_layout(value: Any) -> bool:
    """Plain, with no symbolic size and no known contents."""
    return is_plain_tensor(value) and not value._has_symbolic_sizes_strides and value.constant is None


def new_fake(
    other: Any, is_view: bool, shape: Any, strides: Any, offset: int, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """In the mode of another, or also in its memory. It is far quicker than a dispatched call."""
    with torch._subclasses.fake_tensor.in_kernel_invocation_manager(other.fake_mode):
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if is_view:
            meta.set_(other.untyped_storage(), offset, shape, strides)
    return torch._subclasses.FakeTensor(other.fake_mode, meta, device)


def is_fake(value: object) -> bool:
    return isinstance(_local(value), torch._subclasses.FakeTensor)


def is_readable(value: object) -> bool:
    """Plain, or a DTensor of a plain one."""
    return is_plain_tensor(_local(value))


def _local(value: Any) -> Any:
    is_usual = type(value) is torch._subclasses.FakeTensor
    return value._local_tensor if not is_usual and is_dtensor(value) else value


def owns_memory(tensor: torch.Tensor) -> bool:
    """As `is_plain_tensor`, for a real one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def stamp_of(tensor: torch.Tensor) -> int:
    """Its address. An XLA tensor has none, but a number that is new after every write."""
    if tensor.is_xla:  # type: ignore[attr-defined]
        return sys.modules["torch_xla"]._XLAC._xla_get_tensor_id(tensor)
    return tensor.data_ptr()


def compute_on_xla(tensors: list[torch.Tensor]) -> None:
    """Start what these lazy tensors wait for as one program, and leave all others as they are."""
    sys.modules["torch_xla"]._XLAC._xla_sync_multi(tensors, devices=[], wait=False, sync_xla_data=True)


def xla_memory_of(tensors: list[torch.Tensor]) -> list[int]:
    """A number for each one's device memory. What they wait for is computed first."""
    if not tensors:
        return []
    compute_on_xla(tensors)
    sys.modules["torch_xla"]._XLAC._xla_wait_device_ops([])
    return sys.modules["torch_xla"]._XLAC._get_tensors_handle(tensors)


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor looks at its memory. The storage's Python object is the other holder."""
    storage = tensor.untyped_storage()  # torch 2.9 counts it only while something refers to it
    return torch._C._storage_Use_Count(storage._cdata) <= 2


def storage_id(value: object) -> int | None:
    if not isinstance(value := _local(value), torch.Tensor):
        return None
    return value.untyped_storage()._cdata if is_plain_tensor(value) else id(value)


def operator_name(target: Any) -> str | None:
    """The name of a torch or Python operator, or the full name of one of ours; otherwise None."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, torch._ops.OpOverloadPacket):
        namespace, name = target._qualified_op_name.split("::")
        return {"aten": name, "lora_fused": f"lora_fused.{name}"}.get(namespace)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return None
    owner = getattr(target, "__objclass__", target)
    module = (getattr(owner, "__module__", None) or "").split(".")[0]
    return getattr(target, "__name__", None) if module in ("torch", "_operator", "builtins") else None


def registered_name(target: Any) -> str | None:
    """Its path below `torch.ops`, if it has one."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def declares_no_writes(target: Any) -> bool | None:
    """What a registered op's schema says; None if `target` has no schema."""
    if isinstance(target, torch._ops.OpOverload):
        return not target._schema.is_mutable
    if isinstance(target, torch._ops.OpOverloadPacket) and not str(target).startswith("aten."):
        return not any(schema.is_mutable for schema in target._schemas.values())
    return None


@contextlib.contextmanager
def faking(graph: fx.Graph) -> Iterator[None]:
    """Run ops on the graph's fake values."""
    values = (_local(example(node)) for node in graph.nodes)
    fake = next(value for value in values if is_plain_tensor(value))
    with fake.fake_mode, enable_python_dispatcher(), torch.no_grad():
        yield


def is_dynamo_signal(error: BaseException) -> bool:
    """Dynamo restarts or skips a trace by raising through the backend."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def inductor_modes() -> dict[str, dict[str, Any]]:
    import torch._inductor

    return torch._inductor.list_mode_options()


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def inductor_option_types() -> dict[str, Any]:
    from torch._inductor import config

    return {name: config.get_type(name) for name in config.get_config_copy()}  # type: ignore[attr-defined]


def run_inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Compiled:
    """Through the wrapper that `torch.compile` uses itself, so that its side settings apply too."""
    compiled: Compiled = torch._TorchCompileInductorWrapper(None, options, None)(graph, inputs)
    return compiled


def call_attribute_of(op: Any, attribute: str, is_wanted: Callable[[torch.device], bool]) -> None:
    """Inductor's Python code will call that attribute of an opaque op, in place of the op."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(op)
    as_usual = lowering.lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        first = len(V.graph.operations)
        result = as_usual(*args, **kwargs)
        calls: list[Any] = [] if V.graph.cpp_wrapper else V.graph.operations[first:]
        for call in calls:
            if getattr(call, "op_overload", None) is op and is_wanted(call.get_device()):
                call.python_kernel_name += f".{attribute}"
        return result

    lowering.lowerings[op] = lower


def run_backend(name: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    return torch._dynamo.lookup_backend(name)(graph, list(inputs))


def run_openxla(
    graph: fx.GraphModule, inputs: Sequence[Any], around: Callable[[fx.GraphModule, Any], Compiled]
) -> Compiled:
    """As `run_backend`, with `around(part, compile_it)` in charge of the forward and the backward graph."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.torchxla import xla_backend_helper

    def compile_part(part: fx.GraphModule, fakes: Any) -> Compiled:
        return make_boxed_func(around(part, lambda: xla_backend_helper(part, fakes)))

    return aot_autograd(fw_compiler=compile_part)(graph, list(inputs))


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


@contextlib.contextmanager
def cache_tag(tag: str) -> Iterator[None]:
    """Add to the key of the compile caches, keeping the user's own tag."""
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}+{tag}"):
        yield


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    return _pytree.tree_map(fn, tree)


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


def next_autograd_node() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def was_made_since(node: Any, first: int) -> bool:
    return node._sequence_nr() >= first and not isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def never_a_graph(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo starts no trace at this function, but still does at those that it calls."""
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
    set_code_exec_strategy(fn.__code__, skip)
    return fn


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


@never_a_graph
def call_untraced(fn: Callable[..., Any], *args: Any) -> Any:
    """Run `fn(tracer, *args)` with Dynamo off. `tracer` is the enclosing `torch.compile`, if there is one."""
    tracer = set_eval_frame(None)
    try:
        return fn(tracer, *args)
    finally:
        set_eval_frame(tracer)


def call_traced(tracer: Any, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Hand one call back to the `torch.compile` that `call_untraced` paused."""
    before = set_eval_frame(tracer)
    try:
        return fn(*args, **kwargs)
    finally:
        set_eval_frame(before)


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


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each counts the tensor's writes in place."""
    return list(map(operator.attrgetter("_version"), tensors))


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


_cuda_graph_trees: dict[str, Any] = {}


def _with_a_spare_reference(stashed: Any) -> Any:
    """Older torch takes no reference to what a thread stashes, yet drops one when the thread ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))
    return stashed


def share_cuda_graphs_with_this_thread() -> None:
    """Before torch 2.13, only the thread that imported the module may record a graph."""
    from torch._inductor.cudagraph_trees import local

    for name in ("tree_manager_containers", "tree_manager_locks"):
        if not hasattr(local, name):
            fresh: dict[Any, Any] = defaultdict(threading.Lock) if name.endswith("locks") else {}
            setattr(local, name, _cuda_graph_trees.setdefault(name, fresh))
        elif name not in _cuda_graph_trees:  # the import has stashed it
            _cuda_graph_trees[name] = _with_a_spare_reference(getattr(local, name))
        if torch.is_grad_enabled() and not torch._C._is_key_in_tls(name):  # autograd's threads look there
            torch._C._stash_obj_in_tls(name, _with_a_spare_reference(getattr(local, name)))


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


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
