"""Why a PEFT model's adapters do not reach the backend whole. The rules cannot tell: they see one graph."""

import operator
import re
import sys
import warnings
import weakref
from collections.abc import Collection, Iterator

import torch
from torch import fx, nn

from lora_fused_kernels.lora.convolution import convolve_any_rank
from lora_fused_kernels.lora.projection import add_adapters
from lora_fused_patterns.driver import Outcome
from lora_fused_patterns.rewrite.graphs import parts_of
from lora_fused_patterns.rewrite.rule import Declined, module_path, source_line

from . import _recompiles
from ._compat import dynamo, frames
from ._inspection.names import short_path
from ._options import Options
from ._prepared.subclassing import STATE

CURE = "In place of torch.compile(model), write `model = lora_fused.compile(model)`."
_NO_RULE = "no rule knows the form that this prepared layer took"
_NO_KERNEL = "a convolution's adapters are routed inside the graph, but run as torch's own convolutions"
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d, convolve_any_rank)
_OUR_FAULT = "This is a fault of lora_fused. The result is right, but slower."
_LAYER_KIND = re.compile(r"lora_fused.*(?:_prepared.kinds|_kernels.lora).(\w+)\.py")
_SHRINK = re.compile(r"(^|\.)lora_A\.")


def missed_in_prepared_layers(
    graph: fx.GraphModule, outcome: Outcome, disable: Collection[str]
) -> list[Declined]:
    """Their matmuls are written for the pass to take, so any that is left is a cliff."""
    missed = {}
    for node in (node for part in parts_of(graph).values() for node in part.graph.nodes):
        if node.target not in (operator.matmul, add_adapters, *_CONVOLUTIONS):
            continue
        if (kind := _LAYER_KIND.search(line := source_line(node))) is None:
            continue
        family, path = "embedding" if kind[1] == "embedding" else "lora", module_path(node)
        if node.target in _CONVOLUTIONS:
            if not path.endswith("base_layer"):  # with no advice, it is no warning
                missed[path] = Declined(family, _NO_KERNEL, path, line, "", node.name)
        elif family not in disable:
            known = (each for each in outcome.declined if (each.family, each.module_path) == (family, path))
            missed[path] = next(known, Declined(family, _NO_RULE, path, line, _OUR_FAULT, node.name))
    return list(missed.values())


def running_model() -> nn.Module | None:
    """The outermost module with adapters among the backend's callers."""
    found = None
    for frame in frames.callers():
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if isinstance(owner, nn.Module) and hasattr(model := dynamo.wrapped_module(owner), "peft_config"):
            found = model
    return found


def why_hidden(module: nn.Module) -> tuple[str, str] | None:
    """What keeps the adapters in or below a module from any graph, with its cure."""
    is_checkpointed = module.training and vars(module).get("gradient_checkpointing") is True
    if is_checkpointed and not dynamo.traces_into_checkpoints():
        return "Dynamo does not trace into transformers' checkpointed layers.", CURE
    if hasattr(module, "lora_A") and any(map(vars(module).get("use_dora", {}).get, module.active_adapters)):  # type: ignore[arg-type]
        return "PEFT's DoRA breaks the graph in every layer.", CURE
    if hasattr(module, "lora_A") and hasattr(module, "parameter_name") and STATE not in vars(module):
        return "`target_parameters` adds its adapters to the weights on each call, outside any graph.", CURE
    return None


def _causes(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each with its cure. One without would not surprise the user."""
    modules = list(model.modules())
    layers = [module for module in modules if hasattr(module, "lora_A") and hasattr(module, "merged")]
    yield from dict.fromkeys(filter(None, map(why_hidden, modules)))
    if not layers:
        yield "the model has no LoRA layers.", ""
    elif all(layer.merged or layer.disable_adapters for layer in layers):
        yield "its adapters are merged or disabled.", ""


def _cuts(graph: fx.GraphModule) -> Iterator[Declined]:
    reason = "the graph ends between A and B, as at a graph break or where DDP splits it into buckets."
    for output in graph.graph.find_nodes(op="output"):
        for node in output.all_input_nodes:
            if _SHRINK.search(module_path(node)) and node.op != "placeholder":
                yield Declined("lora", reason, module_path(node), source_line(node), CURE, node.name)


class Diagnosis:
    def __init__(self) -> None:
        self._told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()

    def explain(self, graph: fx.GraphModule, outcome: Outcome, options: Options) -> list[Declined]:
        """What the rules did not decline themselves. It also warns, once for each model and cause."""
        if "peft" not in sys.modules:
            return []
        model, found = running_model(), []
        if _recompiles.is_expected():
            found = missed_in_prepared_layers(graph, outcome, options.disable)
        elif model is not None and "lora" not in options.disable:
            found = list(_cuts(graph))
            if not any(rewrite.family == "lora" for rewrite in outcome.rewrites):
                found += [Declined("lora", reason, "", "", cure) for reason, cure in _causes(model)]
        told = set() if model is None else self._told.setdefault(model, set())
        for each in (each for each in found if each.advice):
            where = f" in {short_path(each.module_path)}" * (
                _recompiles.is_expected() and bool(each.module_path)
            )
            message = f"lora_fused left adapters unfused{where}: {each.reason.rstrip('.')}. {each.advice}"
            if options.strict and _recompiles.is_expected():
                raise RuntimeError(message)
            if each.reason not in told:
                told.add(each.reason)
                warnings.warn(message, stacklevel=2)
        return [each for each in found if each not in outcome.declined]
