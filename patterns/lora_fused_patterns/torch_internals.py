"""Every use of torch's private API, so that a new release costs one file."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher

Compiled = Callable[..., Any]


def example(node: fx.Node) -> Any:
    """The fake value that tracing gave a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def symbolic(size: int | torch.SymInt) -> Any:
    """A size as an int or a sympy expression, which can be compared without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def is_plain_tensor(value: object) -> bool:
    """Strided, and neither a subclass nor one of torch.func's wrappers."""
    return (
        isinstance(value, torch._subclasses.FakeTensor)
        and value.layout == torch.strided
        and not value.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def storage_id(value: object) -> int | None:
    if not isinstance(value, torch.Tensor):
        return None
    return value.untyped_storage()._cdata if is_plain_tensor(value) else id(value)


def operator_name(target: Any) -> str | None:
    """The name of a torch or Python operator; None for any other callable."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, torch._ops.OpOverloadPacket):
        namespace, name = target._qualified_op_name.split("::")
        return name if namespace == "aten" else None
    if isinstance(target, torch._ops.HigherOrderOperator):
        return None
    owner = getattr(target, "__objclass__", target)
    module = (getattr(owner, "__module__", None) or "").split(".")[0]
    return getattr(target, "__name__", None) if module in ("torch", "_operator", "builtins") else None


def declares_no_writes(target: Any) -> bool | None:
    """What a registered op's schema says; None if `target` has no schema."""
    if isinstance(target, torch._ops.OpOverload):
        return not target._schema.is_mutable
    if isinstance(target, torch._ops.OpOverloadPacket) and operator_name(target) is None:
        return not any(schema.is_mutable for schema in target._schemas.values())
    return None


@contextlib.contextmanager
def faking(graph: fx.Graph) -> Iterator[None]:
    """Run ops on the graph's fake values."""
    values = (example(node) for node in graph.nodes)
    fake = next(value for value in values if is_plain_tensor(value))
    with fake.fake_mode, enable_python_dispatcher(), torch.no_grad():
        yield


def is_dynamo_signal(error: BaseException) -> bool:
    """Dynamo restarts or skips a trace by raising through the backend."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def inductor_modes() -> dict[str, dict[str, Any]]:
    import torch._inductor

    return torch._inductor.list_mode_options()


def inductor_option_types() -> dict[str, Any]:
    from torch._inductor import config

    return {name: config.get_type(name) for name in config.get_config_copy()}  # type: ignore[attr-defined]


def run_inductor(graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Compiled:
    """Through the wrapper that `torch.compile` uses itself, so that its side settings apply too."""
    compiled: Compiled = torch._TorchCompileInductorWrapper(None, options, None)(graph, inputs)
    return compiled


def run_backend(name: str, graph: fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
    return torch._dynamo.lookup_backend(name)(graph, list(inputs))


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


@contextlib.contextmanager
def cache_tag(tag: str) -> Iterator[None]:
    """Add to the key of the compile caches, keeping the user's own tag."""
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag}+{tag}"):
        yield


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.compile` or `Module.compile` wrapped."""
    if isinstance(model, torch._dynamo.OptimizedModule):
        return uncompiled(model._orig_mod)
    if isinstance(model, torch.nn.Module):
        return model._call_impl if model._compiled_call_impl is not None else model
    return getattr(model, "_torchdynamo_orig_callable", model)


def trace_apart(fn: Callable[..., Any], backend: Callable[..., Compiled], args: Any, kwargs: Any) -> None:
    """Trace and run one call, neither refused by Dynamo's recompile limits nor using them up."""

    def call() -> Any:
        return fn(*args, **kwargs)

    # Traces are kept and counted on the code object, so each call gets its own. Frames that resume after a
    # graph break are the model's; torch 2.13 can keep those apart too.
    call.__code__ = call.__code__.replace()
    apart: dict[str, Any] = {"isolate_recompiles": True}
    if not apart.keys() <= inspect.signature(torch.compile).parameters.keys():
        apart = {}
    with torch._dynamo.config.patch(recompile_limit=10_000, accumulated_recompile_limit=10_000):
        torch.compile(call, backend=backend, dynamic=False, **apart)()
