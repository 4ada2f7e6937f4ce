"""The `merge` rule: prove each merge, join chains of them, and find where the call goes."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.merge.problem import MAX_SEPARATE_STATES

from .. import reasons
from ..reasons import Reason
from ..rewrite.devices import why_no_kernel
from ..rewrite.region import Region, obstacle, unreadable_input, writes_in_the_way
from ..rewrite.rule import Findings, Match, OnFailure
from ..torch_internals import example, storage_id
from ..view.canonical import Add, Cast, Concat, Function, Product, Scatter, Value, is_view, widens
from ..view.factors import Factor, Labels
from ..view.graph_view import GraphView, ancestors_among
from .algebra import NoProof, OverBudget
from .emit import emit_merge
from .expansion import Expansion, Sums
from .proof import ProvedMerge, Prover, State
from .roles import Role, Roles

# A row's states are taken in turn, so a longer axis is better left to a parallel reduction.
_MOST_STACKED = 256


class _NearMiss(Exception):
    def __init__(self, found: ProvedMerge, reason: Reason) -> None:
        self.found, self.reason = found, reason


def find_merges(view: GraphView, on_failure: OnFailure) -> Findings:
    roles, findings = Roles(view), Findings()
    merges: dict[Value, ProvedMerge] = {}
    misses: dict[Value, Reason] = {}
    for root in view.values:
        if roles.of(root) is not Role.WEIGHTED or not _could_be_root(root):
            continue
        try:
            found = _read(roles, Labels(), root, None, ())
        except OverBudget:
            roles.merged.add(root)
            misses[root] = reasons.OVER_BUDGET
            continue
        except _NearMiss as miss:
            if misses.keys().isdisjoint(factor.value for factor in miss.found.inner):
                misses[miss.found.root.value] = miss.reason
            continue
        except Exception as error:
            on_failure(root, error)
            continue
        if found:
            merges[found.root.value] = found
            # An unnormalised merge may be the first half of a larger one, which has to see into it.
            if found.normalises or 2 * len(found.states) > MAX_SEPARATE_STATES:
                roles.merged |= _results(found)

    claimed: set[Value] = set()
    for root, found in reversed(merges.items()):
        if root in claimed:
            continue
        try:
            found = _with_earlier_merges(view, merges, found)
            region = _unsupported(view, found) or _region_of(view, found)
        except Exception as error:
            on_failure(root, error)
            continue
        claimed |= {factor.value for factor in found.inner}
        if isinstance(region, Reason):
            findings.misses.insert(0, (root, region))
        else:
            findings.matches.append(Match(region, functools.partial(emit_merge, found)))
    findings.misses += [(root, reason) for root, reason in misses.items() if root not in claimed]
    return findings


def _could_be_root(value: Value) -> bool:
    op = value.op or value.visible_write
    if value.dtype not in FLOAT_DTYPES or not value.shape or is_view(op):
        return False
    return isinstance(op, Add | Product | Scatter) or (
        isinstance(op, Function) and op.name in ("divide", "lerp")
    )


def _results(found: ProvedMerge) -> set[Value]:
    return {found.root.value, *(factor.value for factor, _ in found.sums)}


def _with_its_cast(root: Value) -> Value:
    """A result that is rounded at once is written only in that dtype."""
    for user in root.users if len(root.users) == 1 else ():
        is_rounding = isinstance(user.op, Cast) and not widens(root.dtype, user.dtype)
        if is_rounding and user.dtype in FLOAT_DTYPES and user.epoch == root.epoch and user.own_node:
            return user
    return root


def _read(
    roles: Roles, labels: Labels, root: Value, given: Factor | None, own: Collection[Value]
) -> ProvedMerge | None:
    root = root if given else _with_its_cast(root)
    top = (
        replace(given, shared=False)
        if given
        else Factor(root, tuple(map(labels.new, root.shape)), root.position)
    )
    met_sum = met_entry = is_over_budget = False
    best = miss = None
    for sums in Sums:
        if (sums is Sums.OVER_STATES and not met_sum) or (sums is Sums.UNROLLED and not met_entry):
            continue
        expansion, found, unproved = _prove(functools.partial(Expansion, roles, labels, root, sums, own), top)
        if found is None and expansion.met_order:
            found = _in_both_orders(functools.partial(Expansion, roles, labels, root, sums, own), top)
        met_sum, met_entry = met_sum or expansion.met_sum, met_entry or expansion.met_entry
        is_over_budget |= expansion.is_over_budget and sums is Sums.CLOSED
        if unproved and not found and _is_of_states(unproved):
            miss = miss or _NearMiss(unproved, reasons.WEIGHTS_DIFFER)
        if found and _is_of_states(found):
            if reason := _rounding(found):
                miss = _NearMiss(found, reason)
                continue
            best = found
            if not (expansion.states and isinstance(found.states[0].value.value.op, Concat)):
                break  # or else try it without the stacking copy
    if best or given:
        return best
    if is_over_budget:
        raise OverBudget
    if miss:
        raise miss
    return None


def _prove(
    start: Callable[[], Expansion], top: Factor
) -> tuple[Expansion, ProvedMerge | None, ProvedMerge | None]:
    """With the merge that it is, and the one that it nearly is."""
    while True:
        expansion = start()
        labels = expansion.labels.flat(*top.axes)
        try:
            prover = Prover(expansion, top)
            found, unproved = prover.find(), prover.unproved
        except NoProof as error:
            found, unproved, expansion.is_over_budget = None, None, isinstance(error, OverBudget)
        # A reshape may split one of the root's labels half way, and then one unknown has had two names.
        if found or labels == expansion.labels.flat(labels):
            return expansion, found, unproved


def _in_both_orders(start: Callable[[int], Expansion], top: Factor) -> ProvedMerge | None:
    """As in max(a, b) + log1p(exp(-|a - b|)): the same merge, whichever of two maxima is the larger."""
    first, second = (_prove(functools.partial(start, sign), top)[1] for sign in (1, -1))
    if not first or not second or not first.is_plain or not second.is_plain or first.expansion.states:
        return None
    key = first.expansion.key
    states, others = (
        {(key(state.value), key(state.maximum)) for state in each.states} for each in (first, second)
    )
    if (states, first.rate) != (others, second.rate):
        return None
    agreed = {(key(factor), multiple) for factor, multiple in second.sums}
    return replace(
        first,
        sums=[(factor, multiple) for factor, multiple in first.sums if (key(factor), multiple) in agreed],
    )


def _is_of_states(found: ProvedMerge) -> bool:
    """Attention is the same identity over its keys, but there all queries share the values."""
    expansion, flat = found.expansion, found.expansion.labels.flat
    carried, features = expansion.net.carried, set(flat(found.features))
    whole = set(flat(found.rows, found.features, expansion.states)) - set(flat(expansion.segments))
    narrow = [*filter(None, (f for state in found.states for f in state[1:])), *filter(None, [found.shift])]
    by_state = (factor for state in found.states for factor in state if factor)
    return (
        all(expansion.roles.of(state.maximum.value) is not Role.SCORES for state in found.states)
        and len({expansion.key(state.value) for state in found.states}) == len(found.states)
        and not any(carried(factor) & features for factor in narrow)
        and all(carried(state.value) >= whole for state in found.states)
        and all(carried(factor) - expansion.pins.keys() <= whole for factor in by_state)
    )


def _rounding(found: ProvedMerge) -> Reason | None:
    """Rounding a weight to the type of the values, or of the result, is no more than eager's usual error."""
    usual = {found.root.value.dtype, *(state.value.value.dtype for state in found.states)}
    odd = (cast for cast in found.expansion.roundings if cast.dtype not in usual)
    return next((reasons.rounded(cast.dtype).at(cast.origin) for cast in odd), None)


def _with_earlier_merges(
    view: GraphView, merges: dict[Value, ProvedMerge], found: ProvedMerge
) -> ProvedMerge:
    """Merging is associative: a state that is itself a merge gives way to that merge's states."""
    expansion, waiting = found.expansion, list(found.states)
    kept: list[State] = []
    if not found.is_plain or expansion.states or expansion.pins:
        return found
    while waiting:
        state = waiting.pop(0)
        value, inside = state.value.value, {factor.value for factor in found.inner}
        first = None
        if value in merges and not value.visible_write and inside.issuperset(value.users):
            first = _read(expansion.roles, expansion.labels, value, state.value, _results(merges[value]))
        if (
            first
            and _continues(found, first, state.maximum)
            and len(kept + waiting + first.states) <= MAX_SEPARATE_STATES
        ):
            longer = replace(found, states=[*kept, *first.states, *waiting], inner=found.inner + first.inner)
            if not isinstance(_region_of(view, longer), Reason):
                found, waiting = longer, first.states + waiting
                continue
        kept.append(state)
    return found


def _continues(found: ProvedMerge, first: ProvedMerge, maximum: Factor) -> bool:
    key, flat, algebra = found.expansion.key, found.expansion.labels.flat, found.expansion.algebra
    return (
        first.is_plain
        # The grad mode may be what changed between the two.
        and (first.root.value.epoch == found.root.value.epoch or not found.root.value.example.requires_grad)
        and not (first.expansion.states or first.expansion.pins)
        and (flat(first.features), algebra.snap(first.rate)) == (flat(found.features), found.rate)
        and any(key(factor) == key(maximum) and multiple == 1 for factor, multiple in first.sums)
    )


def _inputs(found: ProvedMerge) -> tuple[Factor, ...]:
    by_state = (factor for state in found.states for factor in state)
    return tuple(filter(None, (*by_state, found.shift, found.expansion.owners)))


def _unsupported(view: GraphView, found: ProvedMerge) -> Reason | None:
    root, expansion = found.root.value, found.expansion
    device, count = root.device, expansion.labels.size(expansion.states)
    if reason := why_no_kernel(Region((root,), tuple(found.inner), _inputs(found))):
        return reason
    if not expansion.owners and isinstance(count, int) and count > _MOST_STACKED:
        return reasons.too_many("it has {} states to a row", count, "a merge", _MOST_STACKED)
    if len(found.states) > MAX_SEPARATE_STATES:
        advice = "Stack the states into one tensor."
        return reasons.too_many(
            "it has {} separate states", len(found.states), "a merge", MAX_SEPARATE_STATES, advice
        )
    floats = [factor.value for factor in _inputs(found) if factor is not expansion.owners]
    if not all(v.is_tensor and v.dtype in FLOAT_DTYPES and v.device == device for v in floats):
        return reasons.OTHER_STATE
    writes = {factor.value.position for factor in found.inner if factor.value.visible_write}
    for value in view.values[min(writes, default=root.position) : root.position]:
        memory = (storage_id(example(node)) for node in value.origin.all_input_nodes)
        if value.position not in writes and root.memory in memory:
            return reasons.HALF_WRITTEN.at(value.origin)
    return None


def _region_of(view: GraphView, found: ProvedMerge) -> Region | Reason:
    """The call goes where v is made, or else before the first write to one of its inputs."""
    root, inputs = found.root.value, _inputs(found)
    writes = [write.position for f in inputs for write in writes_in_the_way(view, f, root.position)]
    reason = None
    for position in [root.position, *sorted(writes)[: not root.visible_write]]:
        found.sums = [each for each in found.sums if _can_be_replaced(view, each[0].value, position)]
        roots = (root, *(factor.value for factor, _ in found.sums))
        region = Region(roots, _without_needed_writes(found, roots), inputs, position)
        problem = unreadable_input(region) or obstacle(view, region)
        if not problem and view.values[position].epoch == root.epoch:
            return region
        reason = reason or problem
    return reason or reasons.MODE_CHANGES


def _without_needed_writes(found: ProvedMerge, roots: Collection[Value]) -> tuple[Factor, ...]:
    """A write that others read, through any number of our steps, stays until they are gone too."""
    inside = {factor.value for factor in found.inner} - set(roots)
    escaping = [value for value in inside if any(u not in inside and u not in roots for u in value.users)]
    needed = {*(factor.value for factor in found.inner if factor.shared), *ancestors_among(inside, escaping)}
    return tuple(f for f in found.inner if not (f.value.is_write and f.value in needed))


def _can_be_replaced(view: GraphView, value: Value, position: int) -> bool:
    """Those who read a sum before the call keep the old one, so the two must not part ways."""
    return value.position > position or not view.writes_between(value, -1, len(view.values))
