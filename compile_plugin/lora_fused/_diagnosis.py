"""Why a PEFT model's adapters do not reach the backend whole. The rules cannot tell: they see one graph."""

import inspect
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from lora_fused_patterns.driver import Outcome
from lora_fused_patterns.rule import Declined, module_path, source_line

from . import _recompiles
from ._compat import dynamo

CURE = "In place of torch.compile(model), write `model = lora_fused.compile(model)`."
_SHRINK = re.compile(r"(^|\.)lora_A\.")


def running_model() -> nn.Module | None:
    """The outermost module with adapters among the backend's callers."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames[:1] else None
        if isinstance(owner, nn.Module) and hasattr(model := dynamo.wrapped_module(owner), "peft_config"):
            found = model
        frame = frame.f_back
    return found


def _causes(model: Any) -> Iterator[tuple[str, str]]:
    """Each with its cure. One without would not surprise the user."""
    modules = list(model.modules())
    layers = [module for module in modules if hasattr(module, "lora_A") and hasattr(module, "merged")]
    checkpoints = model.training and any(vars(m).get("gradient_checkpointing") is True for m in modules)
    if checkpoints and not dynamo.traces_into_checkpoints():
        yield "Dynamo does not trace into transformers' checkpointed layers.", CURE
    if any(any(layer.use_dora.values()) for layer in layers):
        yield "PEFT's DoRA breaks the graph in every layer.", CURE
    if any(hasattr(layer, "parameter_name") for layer in layers):
        reason = "`target_parameters` adds its adapters to the weights on each call, outside any graph."
        yield reason, "Use `target_modules` where you can, or merge the adapter to serve it."
    if not layers:
        yield "the model has no LoRA layers.", ""
    elif all(layer.merged or layer.disable_adapters for layer in layers):
        yield "its adapters are merged or disabled.", ""


def _cuts(graph: fx.GraphModule) -> Iterator[Declined]:
    reason = "the graph ends between A and B, as at a graph break or where DDP splits it into buckets."
    for output in graph.graph.find_nodes(op="output"):
        for node in output.all_input_nodes:
            if _SHRINK.search(module_path(node)) and node.op != "placeholder":
                yield Declined("lora", reason, module_path(node), source_line(node), CURE)


class Diagnosis:
    def __init__(self) -> None:
        self._told: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()

    def explain(self, graph: fx.GraphModule, outcome: Outcome) -> list[Declined]:
        """It also warns, once for each model and cause."""
        if "peft" not in sys.modules or _recompiles.is_expected() or (model := running_model()) is None:
            return []
        found = list(_cuts(graph))
        if not any(rewrite.family == "lora" for rewrite in outcome.rewrites):
            found += [Declined("lora", reason, "", "", cure) for reason, cure in _causes(model)]
        told = self._told.setdefault(model, set())
        for each in found:
            if each.advice and each.reason not in told:
                told.add(each.reason)
                warnings.warn(f"lora_fused left adapters unfused: {each.reason} {each.advice}", stacklevel=2)
        return found
