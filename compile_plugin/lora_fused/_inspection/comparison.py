"""Running one excerpt's two graphs on the same inputs, and judging the difference."""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lora_fused_kernels.library import is_dtensor
from lora_fused_kernels.lora import reference
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.lora.projection import add_adapters, project
from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.torch_internals import example, registered_name
from lora_fused_patterns.view import effects

from .._compat import eager

# Differences up to these pass at once. A larger one passes if float64 shows that rounding explains it.
_FLOORS = {torch.bfloat16: 8e-3, torch.float16: 2e-3, torch.float32: 2e-5, torch.float64: 1e-10}
_MOST_TIMES_EAGERS_ERROR = 2


class Verdict(NamedTuple):
    error: float
    passed: bool


class ReplacementError(Exception):
    """The new calls raised where the old ones did not."""


def compare(excerpt: Excerpt, inputs: Sequence[Any]) -> tuple[list[Verdict], list[Verdict]]:
    """A verdict for each result, and for each gradient. The inputs of an XLA graph come on the CPU."""
    old_inputs, new_inputs = (graph.find_nodes(op="placeholder") for graph in (excerpt.before, excerpt.after))
    fakes = [example(node) for node in old_inputs]
    count = len(results := excerpt.before.output_node().args[0])  # type: ignore[arg-type]
    trains = any(example(node).requires_grad for node in results)  # type: ignore[union-attr,arg-type]
    # What only one side reads cancels out, as a merge's running maximum does.
    trained = [
        i
        for i, fake in enumerate(fakes)
        if trains and getattr(fake, "requires_grad", False) and old_inputs[i].users and new_inputs[i].users
    ]
    original = as_reference(_without_dropout(excerpt.before))
    on_device = [
        value.to(fake.device) if isinstance(fake, Tensor) and fake.device.type == "xla" else value
        for value, fake in zip(inputs, fakes, strict=True)
    ]
    want = _run(original, inputs, trained)
    try:
        got = _run(_without_dropout(excerpt.after), on_device, trained)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ReplacementError(f"{type(error).__name__}: {error}") from error
    floor = _floor(excerpt.before)
    errors = [_distance(new, old, old) for new, old in zip(got, want, strict=True)]
    passed = [error <= floor for error in errors]
    if not all(passed):
        exact = _run(*_in_float64(original, inputs), trained)
        # A gradient that is zero but for rounding has no scale of its own.
        largest = max((_norm(each) for each in exact[count:]), default=0.0)
        for i in (i for i, is_close in enumerate(passed) if not is_close):
            scale = None
            if i >= count and _norm(exact[i]) <= largest * _FLOORS[torch.float64]:
                errors[i] = _distance(got[i], want[i], want[i], scale := largest)
            ours, eagers = (_distance(each[i], exact[i], want[i], scale) for each in (got, want))
            passed[i] = math.isfinite(ours) and ours <= _MOST_TIMES_EAGERS_ERROR * eagers + floor
    verdicts = list(map(Verdict, errors, passed))
    return verdicts[:count], verdicts[count:]


def _run(graph: fx.Graph, inputs: Sequence[Any], trained: Sequence[int]) -> list[Tensor]:
    """The results, then the gradients that random ones of theirs give."""
    leaves = [value.detach().requires_grad_() if i in trained else value for i, value in enumerate(inputs)]
    writes = any(map(effects.written, graph.nodes))
    # A checkpoint around us would count what we save as its own.
    own_saves = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.set_grad_enabled(bool(trained)), own_saves:
        given = [value.clone() if writes and isinstance(value, Tensor) else value for value in leaves]
        interpreter = fx.Interpreter(torch.nn.Module(), graph=graph)
        interpreter.extra_traceback = False
        results = list(map(_whole, interpreter.run(*given)))
        gradients: Sequence[Tensor] = ()
        if trained:
            flowing = [result for result in results if result.requires_grad]
            gradients = torch.autograd.grad(
                flowing, [leaves[i] for i in trained], list(map(_noise_like, flowing)), materialize_grads=True
            )
    found = (_whole(each.detach()) for each in (*results, *gradients))
    return [each.cpu() if each.device.type == "xla" else each for each in found]


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def _noise_like(result: Tensor) -> Tensor:
    """The same values in every dtype and on every device."""
    noise = torch.randint(-8, 9, result.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    return noise.to(result.device).to(result.dtype) / 8


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))


def _distance(got: Tensor, want: Tensor, eagers: Tensor, scale: float | None = None) -> float:
    """Only where eager's result is finite does a rewrite have to keep it."""
    counts, dtype = want.isfinite() & eagers.isfinite(), torch.promote_types(want.dtype, torch.float32)
    if got.shape != want.shape or not got.isfinite().logical_or_(~counts).all():
        return math.inf
    gap = _norm(torch.where(counts, got.to(dtype) - want, 0))
    scale = _norm(torch.where(counts, want, 0)) if scale is None else scale
    return gap and (gap / scale if scale else math.inf)


def _floor(graph: fx.Graph) -> float:
    tensors = [value for value in map(example, graph.nodes) if isinstance(value, Tensor)]
    dtypes = {tensor.dtype for tensor in tensors}
    if any(tensor.dtype == torch.float32 and _may_round_matmuls(tensor) for tensor in tensors):
        dtypes.add(torch.bfloat16)
    return max(_FLOORS.get(dtype, 0.0) for dtype in dtypes)


def _may_round_matmuls(tensor: Tensor) -> bool:
    if tensor.device.type == "xla":
        return bool(sys.modules["torch_xla"].runtime.device_type() != "CPU")
    backend: Any = torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def _edited(graph: fx.Graph, change: Callable[[Any], Any]) -> fx.Graph:
    """Apply `change` to every argument, in place."""
    for node in graph.nodes:
        node.args, node.kwargs = (fx.node.map_aggregate(each, change) for each in (node.args, node.kwargs))
    return graph


def as_reference(graph: fx.Graph) -> fx.Graph:
    """In place. A prepared layer calls our kernel, which must not be its own judge."""
    for node in graph.find_nodes(op="call_function", target=add_adapters):
        node.target = reference.add_adapters
    return _edited(graph, _off_xla)


def _off_xla(argument: Any) -> Any:
    """torch_xla's lazy results can be wrong beside `openxla`'s, so references run on the CPU."""
    if isinstance(argument, str):
        return "cpu" if argument.partition(":")[0] == "xla" else argument
    return torch.device("cpu") if isinstance(argument, torch.device) and argument.type == "xla" else argument


def _without_dropout(graph: fx.Graph) -> fx.Graph:
    graph = copy.deepcopy(graph)
    for node in graph.nodes:
        if effects.name_of(node) == "dropout":
            node.target, node.args, node.kwargs = torch.clone, (node.all_input_nodes[0],), {}
        elif node.target is project:
            node.args = tuple(Projection(*node.args)._replace(dropouts=[]))
    return graph


def _doubled(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _has_no_float64(node: fx.Node) -> bool:
    return (registered_name(node.target) or "").startswith(("bitsandbytes.", "higher_order."))


def _in_own_dtypes(node: fx.Node) -> Callable[..., Any]:
    target, fakes = node.target, fx.node.map_arg((node.args, node.kwargs), example)
    assert callable(target)

    def call(*args: Any, **kwargs: Any) -> Any:
        likes = iter(eager.tensors_in(fakes))
        args, kwargs = eager.map_leaves(
            lambda each: each.to(next(likes).dtype) if isinstance(each, Tensor) else each, (args, kwargs)
        )
        return eager.map_leaves(_doubled, target(*args, **kwargs))

    return call


def _in_float64(graph: fx.Graph, inputs: Sequence[Any]) -> tuple[fx.Graph, list[Any]]:
    """A 4-bit base stays as it is, and so does what it alone reads: floats may hold its packed bits."""
    graph, kept = _edited(copy.deepcopy(graph), _doubled), set[fx.Node]()
    for node in reversed(graph.nodes):
        if _has_no_float64(node) or (node.users and kept.issuperset(node.users)):
            kept.add(node)
        if _has_no_float64(node):
            node.target = _in_own_dtypes(node)
        is_float = isinstance(example(node), Tensor) and example(node).is_floating_point()
        if node.op == "call_method" and node.target in ("float", "half", "bfloat16"):
            node.target = "double"
        elif node.op == "call_function" and is_float and not node.all_input_nodes:
            node.update_kwarg("dtype", torch.float64)
    given = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    return graph, [value if node in kept else _doubled(value) for node, value in given]
