"""The one module that edits a graph: it runs the rules, and applies what they match."""

import contextlib
import gc
import sys
import warnings
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from . import reasons
from .embedding.rule import find_embeddings
from .lora.rule import find_lora
from .merge.rule import find_merges
from .reasons import Reason
from .rewrite.builder import Builder
from .rewrite.excerpts import Excerpt, ExcerptCutter
from .rewrite.graphs import parts_of
from .rewrite.region import late_inputs, overwritten_later
from .rewrite.rule import Declined, Match, Rewrite, Rule, module_path, source_line
from .torch_internals import example, faking, is_dynamo_signal
from .view import effects
from .view.canonical import Value
from .view.graph_view import GraphView
from .view.sizes import shape_of

RULES: dict[str, Rule] = {"lora": find_lora, "embedding": find_embeddings, "merge": find_merges}
FAMILIES = tuple(RULES)
# Each reader stops at a fixed depth. That much must fit, however deep the caller's own stack is.
_MOST_FRAMES = 1500


@dataclass
class Outcome:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    fixed_routing: set[Hashable] = field(default_factory=set)
    excerpts: list[Excerpt] = field(default_factory=list)  # only if asked for


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _room_to_work() -> Iterator[None]:
    depth = sys.getrecursionlimit()
    sys.setrecursionlimit(depth + _MOST_FRAMES)
    try:
        # The views are many objects that stay alive, so collections would walk the heap for nothing.
        with without_collections():
            yield
    finally:
        sys.setrecursionlimit(depth)


@_room_to_work()
def rewrite(
    module: fx.GraphModule, disable: Collection[str] = (), strict: bool = False, with_excerpts: bool = False,
    pays_for_launches: bool = False,
) -> Outcome:  # fmt: skip
    """Rewrite a graph and the subgraphs of its higher-order ops, in place."""
    outcome = Outcome()
    for name, part in parts_of(module).items():
        cutter, view = ExcerptCutter(name, part.graph) if with_excerpts else None, None
        for family, rule in RULES.items():
            if family not in disable:
                view = _Pass(part, family, strict, outcome, cutter, pays_for_launches).run(rule, view)
        if view:
            view.discard()
    return outcome


class _Pass:
    """One rule on one graph."""

    def __init__(
        self,
        module: fx.GraphModule,
        family: str,
        strict: bool,
        outcome: Outcome,
        cutter: ExcerptCutter | None,
        pays_for_launches: bool,
    ) -> None:
        self._module, self._family, self._strict, self._outcome = module, family, strict, outcome
        self._cutter, self._pays_for_launches = cutter, pays_for_launches
        self._made: dict[Hashable, Any] = {}
        self._replaced: set[Value] = set()
        self._still_read: set[Value] = set()

    def run(self, rule: Rule, view: GraphView | None) -> GraphView | None:
        """Takes and returns a view of the graph, as long as that is still true to it."""
        try:
            view = view or GraphView(self._module.graph)
            findings = rule(view, lambda value, error: self._fail(value.origin, error))
        except Exception as error:
            self._fail(next(iter(self._module.graph.nodes)), error)
            return None
        for value, reason in findings.misses:
            self._decline(value.origin, reason)
        if self._cutter:
            self._cutter.start_pass(view)
        for match in sorted(findings.matches, key=lambda match: match.region.position):
            self._apply(view, match)
        if self._replaced:
            self._sweep(view)
            self._module.graph.lint()
            self._module.recompile()
        if not findings.matches:
            return view
        view.discard()
        return None

    def _decline(self, node: fx.Node, reason: Reason) -> None:
        step = reason.node or node
        where = module_path(node), source_line(step) or source_line(node)
        self._outcome.declined.append(Declined(self._family, reason.text, *where, reason.advice, step.name))

    def _fail(self, node: fx.Node, error: Exception) -> None:
        if self._strict or is_dynamo_signal(error):
            raise error
        reason = reasons.rule_failed(error)
        self._decline(node, reason)
        where = module_path(node) or source_line(node) or "a graph"
        warnings.warn(f"lora_fused left {where} as it was: {reason.text}. {reason.advice}", stacklevel=2)

    def _apply(self, view: GraphView, match: Match) -> None:
        region = match.region
        anchor = view.values[region.position].origin
        for node in late_inputs(view, region):
            anchor.prepend(node)
            view.position[node] = region.position - 1
        fleeting = overwritten_later(view, region)
        builder = Builder(anchor, region.inputs, self._made, fleeting, self._pays_for_launches)
        try:
            with faking(view.graph):
                results = match.emit(builder)
                nodes = [
                    builder.laid_out_like(new.node, root)
                    for new, root in zip(results, region.roots, strict=True)
                ]
            for node, root in zip(nodes, region.roots, strict=True):
                if (shape_of(example(node)), example(node).dtype) != (shape_of(root.example), root.dtype):
                    raise ValueError(f"it built {example(node)} in place of {root.example}")
        except Exception as error:
            for node in reversed(builder.created):
                view.graph.erase_node(node)
            self._fail(anchor, error)
            return

        rewrites = [
            Rewrite(self._family, new.op, new.implementation, module_path(at), source_line(at), new.detail)
            for new, at in zip(results, (root.origin for root in region.roots), strict=True)
            if new.op
        ]
        self._outcome.rewrites += rewrites
        if self._cutter:
            self._outcome.excerpts.append(self._cutter.cut(region, builder.created, nodes, rewrites))
        self._made.update(builder.made)
        self._outcome.fixed_routing |= match.fixed_routing
        self._replaced |= region.values()
        self._still_read |= {factor.value for factor in region.inputs}
        view.position.update(dict.fromkeys(builder.created, region.position))
        for node, root in zip(nodes, region.roots, strict=True):
            first_reader = max(root.position + 1, region.position)
            for handle in view.handles(root):
                for user in [user for user in handle.users if view.position[user] >= first_reader]:
                    if user not in builder.created:
                        user.replace_input_with(handle, node)
            root.own_node = node

    def _sweep(self, view: GraphView) -> None:
        """Drop the replaced writes, and whatever was computed only for replaced nodes."""
        orphans = {value.origin for value in self._replaced}
        erased: set[fx.Node] = set()
        for value in reversed(view.values):
            node = value.origin
            if value.is_write:
                is_read = value in self._still_read or any(user.origin not in erased for user in value.users)
                if value not in self._replaced and (is_read or not value.users):
                    continue
                node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]  # only its shape is still read
            elif node not in orphans or node.users or not (value in self._replaced or _is_plumbing(value)):
                continue
            orphans.update(node.all_input_nodes)
            erased.add(node)
            view.graph.erase_node(node)


def _is_plumbing(value: Value) -> bool:
    return value.op is not None or effects.is_cheap_and_pure(value.origin)
