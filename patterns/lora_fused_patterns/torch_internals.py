"""What the pass uses of torch's private API, so that a new release costs one file."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._sympy.functions import FloorDiv

from lora_fused_kernels.library import is_dtensor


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


def is_readable(value: object) -> bool:
    """Plain, or a DTensor of a plain one."""
    return is_plain_tensor(_local(value))


def _local(value: Any) -> Any:
    is_usual = type(value) is torch._subclasses.FakeTensor
    return value._local_tensor if not is_usual and is_dtensor(value) else value


def storage_id(value: object) -> int | None:
    if not isinstance(value := _local(value), torch.Tensor):
        return None
    return value.untyped_storage()._cdata if is_plain_tensor(value) else id(value)


def operator_name(target: Any) -> str | None:
    """The name of a torch or Python operator, or the full name of ours or of bitsandbytes'."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    if isinstance(target, torch._ops.OpOverloadPacket):
        namespace, name = target._qualified_op_name.split("::")
        is_known = namespace in ("lora_fused", "bitsandbytes")
        return name if namespace == "aten" else f"{namespace}.{name}" if is_known else None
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
