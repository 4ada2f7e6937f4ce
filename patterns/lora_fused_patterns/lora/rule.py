"""The `lora` rule: find the sites, check them, and let siblings share one call."""

import functools
from collections.abc import Hashable

from torch import fx

from lora_fused_kernels.library import FLOAT_DTYPES
from lora_fused_kernels.lora.problem import MAX_SIBLINGS

from .. import reasons
from ..reasons import Reason
from ..rewrite.devices import why_no_kernel
from ..rewrite.region import Region, obstacle, unreadable_input
from ..rewrite.rule import Findings, Match, OnFailure
from ..view.canonical import Add, AddAdapters, Cast, Product, Scatter, Value, Where, is_view, widens
from ..view.graph_view import GraphView
from .emit import emit_gather_matmul, emit_projection
from .groups import group_adapters
from .near_misses import near_miss
from .sites import read_adapted_sum
from .sums import AdaptedSum
from .terms import Term

# The gradient's cost grows with the bank, and a table this long holds embeddings, not adapters.
_MOST_SLOTS = 4096


def find_lora(view: GraphView, on_failure: OnFailure) -> Findings:
    sites: list[AdaptedSum] = []
    misses: dict[fx.Node, Reason] = {}
    claimed: set[Value] = set()
    # Last to first, so that a whole sum is tried before its parts.
    for root in reversed(view.values):
        if root in claimed or not _could_be_root(root):
            continue
        try:
            site = read_adapted_sum(root)
            site = site and _checked(view, site, misses)
            if not site and root.origin not in misses and (reason := near_miss(view, root)):
                misses[root.origin] = reason
        except Exception as error:
            on_failure(root, error)
            continue
        if site:
            sites.append(site)
            claimed |= {root, *(factor.value for factor in site.region().inner if not factor.shared)}
    missed = [(each, misses[each.origin]) for each in view.values if each.origin in misses]
    return Findings(_match_siblings(view, sites[::-1]), [miss for miss in missed if miss[0] not in claimed])


def _could_be_root(value: Value) -> bool:
    """Views stay outside, so that what aliased the result still does."""
    op = value.op
    if value.dtype not in FLOAT_DTYPES or is_view(op):
        return False
    if isinstance(op, Cast):
        return not widens(op.source.dtype, value.dtype)
    return isinstance(op, Add | AddAdapters | Scatter | Where) or (
        isinstance(op, Product) and value.contracts
    )


def _checked(view: GraphView, site: AdaptedSum, misses: dict[fx.Node, Reason]) -> AdaptedSum | None:
    is_dense = not any(term.selector or term.masks or term.rows for term in site.terms)
    reason = (
        unreadable_input(site.region(), takes_dtensors=is_dense)
        or _unsupported(site)
        or obstacle(view, site.region())
    )
    if reason is None:
        return site
    if site.base and site.addend and site.addend.value.node:
        return _checked(view, site.without_base(reason.text), misses)
    misses.update((term.last_matmul.origin, reason) for term in site.terms)
    return None


def _unsupported(site: AdaptedSum) -> Reason | None:
    root, labels = site.frame.root, site.frame.labels
    device = root.device
    if (
        site.addend
        and not site.base
        and (site.addend.value.dtype not in FLOAT_DTYPES or site.addend.value.device != device)
    ):
        return reasons.OTHER_ADDEND
    if reason := why_no_kernel(site.region(), root.dtype, *(term.dtype for term in site.terms)):
        return reason
    for term in site.terms:
        count = labels.size(term.selector.slots) if term.selector and not term.table else 1
        if isinstance(count, int) and count > _MOST_SLOTS:
            return reasons.too_many("its table has {} entries", count, "a bank of adapters", _MOST_SLOTS)
    return None


def _base_key(base: Term) -> Hashable:
    stored = base.stored
    form = stored and (stored.run_ends, stored.codes, stored.block_size, len(stored.block_scales))
    return base.dtype, form


def _sibling_key(site: AdaptedSum) -> Hashable:
    group, frame = group_adapters(site)[0], site.frame
    start = _base_key(site.base) if site.base else site.addend and site.addend.value.dtype
    gate_rows = frame.labels.size(group.gate_rows())
    return group.operands_key(group.terms[0]), group.routing_key(), gate_rows, start, frame.dtype


def _match_siblings(view: GraphView, sites: list[AdaptedSum]) -> list[Match]:
    matches = []
    all_siblings: list[list[AdaptedSum]] = []
    open_siblings: dict[Hashable, list[AdaptedSum]] = {}
    for site in sites:
        if len(site.terms[0].matrices) == 1:
            matches.append(Match(site.region(), functools.partial(emit_gather_matmul, site)))
            continue
        key = _sibling_key(site)
        siblings = open_siblings.get(key)
        if not siblings or len(siblings) == MAX_SIBLINGS or obstacle(view, _region([*siblings, site])):
            siblings = open_siblings[key] = []
            all_siblings.append(siblings)
        siblings.append(site)
    mean_work = _mean_work(all_siblings)
    for siblings in all_siblings:
        terms = (term for site in siblings for term in site.terms if term.rows is not None)
        fixed = frozenset((term.matrices[0].value.origin.name, term.rows) for term in terms)
        emit = functools.partial(emit_projection, siblings, mean_work)
        matches.append(Match(_region(siblings), emit, fixed))
    return matches


def _mean_work(calls: list[list[AdaptedSum]]) -> int:
    """The multiply-adds of a call's bases. It is 0 in a graph for any size, which must suit large ones."""
    sites = (site for siblings in calls for site in siblings)
    work = sum(s.frame.labels.size((*s.frame.tokens, *s.terms[0].depth, *s.frame.features)) for s in sites)
    return work // len(calls) if calls and isinstance(work, int) else 0


def _region(sites: list[AdaptedSum]) -> Region:
    return functools.reduce(Region.__or__, (site.region() for site in sites))
