"""Whether some nodes may be replaced by one call, and where that call goes."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from .. import reasons
from ..reasons import Reason
from ..torch_internals import is_plain_tensor, is_readable
from ..view import effects
from ..view.canonical import Select, Value
from ..view.factors import Factor
from ..view.graph_view import GraphView


@dataclass(frozen=True)
class Region:
    """Without `goes_at`, the new call goes where the first root is. Inner values that others use stay."""

    roots: tuple[Value, ...]
    inner: tuple[Factor, ...]
    inputs: tuple[Factor, ...]
    goes_at: int | None = None

    @property
    def position(self) -> int:
        return min(root.position for root in self.roots) if self.goes_at is None else self.goes_at

    def __or__(self, other: Region) -> Region:
        return Region(self.roots + other.roots, self.inner + other.inner, self.inputs + other.inputs)

    def values(self) -> set[Value]:
        return {*self.roots, *(factor.value for factor in self.inner)}


def writes_in_the_way(view: GraphView, factor: Factor, position: int) -> list[Value]:
    """The writes that make an input at `position` differ from what was read. Its reader may be one."""
    if position <= factor.read_at:
        return view.writes_between(factor.value, position, factor.read_at)
    return view.writes_between(factor.value, max(factor.read_at - 1, factor.value.position), position)


def obstacle(view: GraphView, region: Region) -> Reason | None:
    """Why the region cannot become one call, if it cannot."""
    position, inside = region.position, region.values()
    if len({root.epoch for root in region.roots}) > 1:
        return reasons.MODE_CHANGES
    for factor in region.inputs:
        if writes := [each for each in writes_in_the_way(view, factor, position) if each not in inside]:
            return reasons.CHANGED.at(writes[0].origin)
        if factor.value.overwrites is not None and factor.value.position >= position:
            return reasons.LATE.at(view.values[factor.value.position].origin)
    for node in late_inputs(view, region):
        value = view.values[view.position[node]]
        if value in region.roots or not _can_move(value) or value.epoch != region.roots[0].epoch:
            return reasons.LATE.at(node)
        for source in value.inputs:
            if writes := view.writes_between(source, position - 1, value.position):
                return reasons.CHANGED.at(writes[0].origin)
    return None


def unreadable_input(region: Region, takes_dtensors: bool = False) -> Reason | None:
    """Why an op cannot be given one of the inputs, if it cannot."""
    for value in (factor.value for factor in region.inputs if not factor.value.is_constant):
        if value.node is None and not (isinstance(value.op, Select) and value.position < region.position):
            return reasons.INSIDE_A_CALL.at(value.origin)
        if value.is_tensor and not (is_readable if takes_dtensors else is_plain_tensor)(value.example):
            return reasons.not_plain(type(value.example)).at(value.origin)
    return None


def late_inputs(view: GraphView, region: Region) -> list[fx.Node]:
    """The nodes that must move up for the new call to see its inputs, in order. A root here is a cycle."""
    nodes = (factor.value.origin for factor in region.inputs if factor.value.own_node is not None)
    return view.ancestors_since(nodes, region.position)


def overwritten_later(view: GraphView, region: Region) -> set[int | None]:
    """The inputs' memory that the graph goes on to change, if a backward pass may need it."""
    if not any(root.example.requires_grad for root in region.roots):
        return set()
    dropped = {value for value in region.values() if value.is_write}
    end = len(view.values)
    return {
        value.memory
        for value in (factor.value for factor in region.inputs if factor.value.is_tensor)
        if not dropped.issuperset(view.writes_between(value, region.position - 1, end))
    }


def _can_move(value: Value) -> bool:
    if value.origin.op in ("placeholder", "get_attr"):
        return True
    if value.is_write or value.is_costly:
        return False
    return value.op is not None or effects.is_cheap_and_pure(value.origin)
