"""One adapted layer, as it was read: a start, and the adapters that are added to it in turn."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ..rewrite.region import Region
from ..view.canonical import Equals
from ..view.factors import Axis, Factor
from .terms import ResultAxes, Term


@dataclass
class AdaptedSum:
    """result = (base or addend) + the terms. A term with one matrix is a gather-matmul, and stands alone."""

    frame: ResultAxes
    axes: tuple[Axis, ...]
    terms: list[Term] = field(default_factory=list)
    addend: Factor | None = None
    base: Term | None = None
    note: str = ""  # why the base is not part of it
    opened: list[Factor] = field(default_factory=list)

    def region(self) -> Region:
        terms = [*self.terms, self.base] if self.base else self.terms
        inner = [*self.opened, *(factor for term in terms for factor in term.opened)]
        inputs = [factor for term in terms for factor in term.inputs()]
        if self.addend and not self.base:
            inputs.append(self.addend)
        return Region((self.frame.root,), tuple(inner), tuple(inputs))

    def without_base(self, note: str) -> AdaptedSum:
        return replace(self, base=None, note=note)


def choice_of(frame: ResultAxes, term: Term) -> tuple[Hashable, set[int]] | None:
    """What decides whether a separate adapter applies to a row, and for which outcomes it does."""
    if term.rows is not None:
        return frame.labels.size(term.row_axis), set(term.rows)
    for mask in term.masks:
        test = mask.condition.value.op
        if isinstance(test, Equals) and isinstance(test.right, int) and not mask.negated:
            return frame.labels.layout(mask.condition.broadcast_input(test.left), frame.tokens), {test.right}
    return None


def are_exclusive(frame: ResultAxes, terms: Sequence[Term]) -> bool:
    """Whether no row can use two of them."""
    choices = [choice for term in terms if (choice := choice_of(frame, term))]
    outcomes = [outcome for _, own in choices for outcome in own]
    same_test = len(choices) == len(terms) and len({test for test, _ in choices}) == 1
    return len(terms) == 1 or (same_test and len(set(outcomes)) == len(outcomes))
