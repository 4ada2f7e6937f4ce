"""The `verify` option: a rehearsal of the original graph, which stops at each edit to try its replacement.

Each replacement gets the original's own inputs, so an error shows where it is made and nowhere after.
"""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lora_fused_patterns.rewrite.excerpts import Excerpt
from lora_fused_patterns.rewrite.graphs import parts_of
from lora_fused_patterns.torch_internals import example, storage_id
from lora_fused_patterns.view import effects

from .._compat.dynamo import is_fake
from .comparison import ReplacementError, Verdict, as_reference, compare
from .graphs import Check, Graph, snapshot

_log = logging.getLogger("lora_fused")


class Verifier:
    """Call it with a graph's arguments. Once they have passed, it does nothing."""

    def __init__(self, graph: Graph) -> None:
        self._graph: Graph | None = graph

    def __call__(self, args: Sequence[Any]) -> None:
        if (graph := self._graph) is None or any(map(is_fake, args)):  # DDP's splitter tries fake ones
            return
        rehearsal = _Rehearsal(graph)
        rehearsal.run(args)
        checks = [check for own in graph._checks.values() for check in own]
        if failed := [check for check in checks if not check.passed]:
            raise RuntimeError(_mismatch(failed, rehearsal.crash)) from rehearsal.crash
        _log.info("%d places verified", len(checks))
        self._graph = None


def _mismatch(failed: Sequence[Check], crash: Exception | None) -> str:
    first, families = failed[0], sorted({check.family for check in failed})
    what = f"differs from the original by {first.error:.1e}"
    if first.gradient_error is not None:
        what += f", and its gradients by {first.gradient_error:.1e}"
    if crash is not None:
        what = f"raised {crash}"
    where = (
        f"{first.module_path} ({first.source_line})"
        if first.module_path
        else first.source_line or "one place"
    )
    others = f" {len(failed) - 1} more failed." if len(failed) > 1 else ""
    return (
        f"lora_fused: verify: the {first.family} rewrite at {where} {what}.{others} "
        f"Pass options={{'disable': {families}}} to turn it off."
    )


class _Rehearsal:
    """It leaves the arguments, the random numbers and autograd as it found them."""

    def __init__(self, graph: Graph) -> None:
        self._checks = graph._checks
        self._taken: dict[Excerpt, dict[int, Any]] = {}
        self.crash: Exception | None = None  # of the first place that failed, if it raised
        self._checks.clear()
        self._module = snapshot(graph.before)
        parts = parts_of(self._module)
        self._written = {memory for part in parts.values() for memory in _written_memory(part)}
        nodes = {name: list(part.graph.nodes) for name, part in parts.items()}
        for part in parts.values():
            as_reference(part.graph)
        for name, part in parts.items():
            for position, node in enumerate(nodes[name]):
                if node.op == "get_attr" or (node.op == "placeholder" and not name):
                    nodes[name][position] = self._shielded(node)
            for excerpt in (excerpt for excerpt in graph._excerpts if excerpt.part == name):
                self._probe(excerpt, nodes[name])
            part.recompile()

    def run(self, args: Sequence[Any]) -> None:
        tensors = [each for each in args if isinstance(each, Tensor)]
        gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
        device = "xla" if any(tensor.device.type == "xla" for tensor in tensors) else "cpu"
        autocast = torch.autocast("cpu", torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        try:
            with torch.random.fork_rng(gpus), torch.no_grad(), autocast:
                self._module.forward(*args)
        except Exception as error:  # the compiled call raises it too, unless the rehearsal is the cause
            reason = f"the original graph raised {type(error).__name__}: {error}"
            warnings.warn(f"lora_fused: verify stopped early, since {reason}", stacklevel=2)

    def _shielded(self, node: fx.Node) -> fx.Node:
        if not isinstance(example(node), Tensor):
            return node
        is_written = storage_id(example(node)) in self._written

        def own(tensor: Tensor) -> Tensor:
            tensor = tensor.detach() if tensor.requires_grad else tensor
            return tensor.cpu() if tensor.device.type == "xla" else tensor.clone() if is_written else tensor

        users = list(node.users)
        shielded = _call_before(node.next, own, node)
        shielded.meta = node.meta
        for user in users:
            user.replace_input_with(node, shielded)
        return shielded

    def _probe(self, excerpt: Excerpt, nodes: Sequence[fx.Node]) -> None:
        taken = self._taken[excerpt] = {}
        for i, source in enumerate(excerpt.sources):
            node = nodes[source.node]

            def take(
                value: Any, i: int = i, copies: bool = storage_id(example(node)) in self._written
            ) -> None:
                taken[i] = value.clone() if copies else value

            _call_before(_first_call_from(source.read_at, nodes), take, node)
        last = max([excerpt.position, *(source.read_at for source in excerpt.sources)])
        _call_before(_first_call_from(last, nodes), lambda: self._check(excerpt))

    def _check(self, excerpt: Excerpt) -> None:
        taken = self._taken[excerpt]
        inputs = [taken.pop(i) for i in range(len(excerpt.sources))]
        if excerpt in self._checks:
            return  # a subgraph that runs many times
        try:
            results, gradients = compare(excerpt, inputs)
        except ReplacementError as error:
            if all(check.passed for own in self._checks.values() for check in own):
                self.crash = error
            results, gradients = [Verdict(math.inf, False)], []
        # Siblings have a result each. A merge is one place with several.
        shares = [[each] for each in results] if len(results) == len(excerpt.rewrites) else None
        self._checks[excerpt] = [
            Check(
                rewrite.family,
                rewrite.module_path,
                rewrite.source_line,
                max(verdict.error for verdict in own),
                max((verdict.error for verdict in gradients), default=None),
                all(verdict.passed for verdict in (*own, *gradients)),
            )
            for rewrite, own in zip(
                excerpt.rewrites, shares or [results] * len(excerpt.rewrites), strict=True
            )
        ]


def _written_memory(part: fx.GraphModule) -> set[int | None]:
    """A higher-order op writes only what its subgraphs do."""
    subgraphs = {name for name, child in part.named_children() if isinstance(child, fx.GraphModule)}
    calls = (
        node for node in part.graph.nodes if not any(n.target in subgraphs for n in node.all_input_nodes)
    )
    return {storage_id(example(target)) for node in calls for target in effects.written(node)} - {None}


def _first_call_from(position: int, nodes: Sequence[fx.Node]) -> fx.Node:
    return next(nodes[i] for i in range(position, len(nodes)) if nodes[i].op != "placeholder")


def _call_before(node: fx.Node, function: Callable[..., Any], *args: fx.Node) -> fx.Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(function, args)
