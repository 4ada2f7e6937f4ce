"""Whether an expression is a merge. The states are guessed from its terms, and an equality proves it."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..view.canonical import Value, is_view
from ..view.factors import Axis, Factor
from ..view.graph_view import ancestors_among
from ..view.sizes import memory_order, quotient
from .algebra import EXP, LOG, ONE, SUM, UNKNOWN, Monomial, NoProof, Polynomial, Ratio
from .expansion import Expansion, name_of_contents
from .roles import Role

_MOST_GUESSES = 16


class State(NamedTuple):
    value: Factor
    maximum: Factor
    total: Factor | None


@dataclass
class ProvedMerge:
    """A merge, as `Merge` in the kernels describes it. Stacked states are one entry."""

    expansion: Expansion
    root: Factor
    features: Axis
    states: list[State]
    rate: float
    weighs: bool
    shift: Factor | None = None
    normalises: bool = True
    sums: list[tuple[Factor, float]] = field(default_factory=list)  # values that are a multiple of its s
    inner: list[Factor] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        return self.shift is None and self.states[0].total is None

    @property
    def rows(self) -> Axis:
        """Outermost in memory first."""
        flat, value = self.expansion.labels.flat, self.root.value
        order = memory_order(value.example) or range(len(value.shape))
        return tuple(
            label for label in flat(*(self.root.axes[i] for i in order)) if label not in flat(self.features)
        )


class Prover:
    def __init__(self, expansion: Expansion, root: Factor) -> None:
        self.expansion, self.algebra, self.root = expansion, expansion.algebra, root
        self.ratio = expansion.expand(root)
        self.inner = list(expansion.opened)
        self.unproved: ProvedMerge | None = None  # a guess that is right in all but its divisor

    def find(self) -> ProvedMerge | None:
        terms, totals = self._terms(self.ratio.top, 1), self._terms(self._divisor(), -1)
        features = self._features(terms)
        if not features or (len(terms) != 1 if self.expansion.states else len(terms) < 2):
            return None
        for rate, maxima in itertools.islice(self._exponents(terms), _MOST_GUESSES):
            guess = self._guess(features, terms, totals, rate, maxima)
            if guess is None:
                return None
            if found := self._normalised(guess) if totals else self._unnormalised(guess, terms):
                return found
            if self._divides() and self._weighs_like(guess):
                self.unproved = guess
        return None

    def _divides(self) -> bool:
        powers = (power for term in self.ratio.top for _, power in self.algebra.part(term, UNKNOWN))
        return self.ratio.bottom != ONE or min(powers, default=0) < 0

    def _weighs_like(self, guess: ProvedMerge) -> bool:
        """Whether the expression is the guess's weighted sum, times one factor for all states."""
        ours, theirs = self._sides(replace(guess, weighs=False))[0].top, self.ratio.top
        if not ours or len(ours) != len(theirs):
            return False
        first, algebra = next(iter(ours)), self.algebra
        factors = (Ratio({algebra.join(term, first, -1): theirs[term] / ours[first]}, ONE) for term in theirs)
        return bool(self.expansion.states) or any(
            algebra.are_equal(algebra.multiply(Ratio(ours, ONE), factor), Ratio(theirs, ONE))
            for factor in factors
        )

    def _divisor(self) -> Polynomial:
        """A sum over states is a single symbol, so dividing by it leaves it in the top."""
        return (
            self.ratio.top if self.expansion.states else {} if self.ratio.bottom == ONE else self.ratio.bottom
        )

    def _terms(self, polynomial: Polynomial, power: int) -> list[Monomial]:
        if not self.expansion.states:
            return list(polynomial)
        sums = (factor for monomial in polynomial for factor in self.algebra.part(monomial, SUM))
        return [self.algebra.meanings[symbol][1] for symbol, own in sums if own == power]

    def _unknowns(self, term: Monomial, kind: str) -> list[Factor]:
        return [
            each for symbol, _ in self.algebra.part(term, kind) for each in self.algebra.unknowns_in(symbol)
        ]

    def _features(self, terms: list[Monomial]) -> Axis:
        """The innermost axis along which the weights do not change."""
        weighed = [self.expansion.net.carried(each) for term in terms for each in self._unknowns(term, EXP)]
        taken = self.expansion.labels.set_of(self.expansion.segments).union(*weighed)
        rows = ProvedMerge(self.expansion, self.root, (), [], 1, False).rows
        return tuple(label for label in rows if label not in taken)[-1:]

    def _exponents(self, terms: list[Monomial]) -> Iterator[tuple[float, list[Factor]]]:
        """Rates, and for each term a value whose exponential it may be, but for a factor common to all."""
        algebra, parts = self.algebra, [self.algebra.part(term, EXP) for term in terms]
        options = [
            (factor, next(iter(algebra.exp(ratio).top)))
            for factor, ratio in sorted(self.expansion.exponents, key=lambda option: len(option[1].top))
            if not any(algebra.part(monomial, LOG) for monomial in ratio.top) and not is_view(factor.value.op)
        ]

        def rate_of(wanted: Monomial, own: Monomial) -> float:
            if [symbol for symbol, _ in own] != [symbol for symbol, _ in wanted]:
                return 0
            rates = {algebra.snap(a / b) for (_, a), (_, b) in zip(wanted, own, strict=True)}
            return rates.pop() if len(rates) == 1 else 0

        if self.expansion.states:
            yield from ((rate, [factor]) for factor, own in options if (rate := rate_of(parts[0], own)) > 0)
            return
        steps = [algebra.join(part, parts[0], -1) for part in parts[1:]]
        for first, own in options:
            rates = (rate_of(steps[0], algebra.join(other, own, -1)) for _, other in options)
            for rate in dict.fromkeys(rate for rate in rates if rate > 0):
                fits = (
                    next(
                        (f for f, other in options if rate_of(step, algebra.join(other, own, -1)) == rate),
                        None,
                    )
                    for step in steps
                )
                if len(others := list(itertools.takewhile(bool, fits))) == len(steps):
                    yield rate, [first, *filter(None, others)]

    def _guess(
        self, features: Axis, terms: list[Monomial], totals: list[Monomial], rate: float, maxima: list[Factor]
    ) -> ProvedMerge | None:
        carried, states, weighs = self.expansion.net.carried, [], False
        for term, maximum in zip(terms, maxima, strict=True):
            unknowns = self._unknowns(term, UNKNOWN)
            values = [each for each in unknowns if carried(each) >= set(features)]
            if len(values) != 1:
                return None
            weighs |= len(unknowns) > 1
            states.append(State(values[0], maximum, None))
        guess = ProvedMerge(self.expansion, self.root, features, states, rate, weighs, inner=self.inner)
        return self._with_totals(guess, terms, totals)

    def _with_totals(self, guess: ProvedMerge, terms: list[Monomial], totals: list[Monomial]) -> ProvedMerge:
        own = {self.algebra.part(total, EXP): self._unknowns(total, UNKNOWN) for total in totals}
        found = [own.get(self.algebra.part(term, EXP)) for term in terms]
        if not all(found):
            return guess
        return replace(
            guess,
            states=[s._replace(total=each[0]) for s, each in zip(guess.states, found, strict=True) if each],
        )

    def _sides(self, guess: ProvedMerge, shift: Factor | None = None) -> tuple[Ratio, Ratio]:
        """The sum of the weighted values, and the sum of the weights."""
        algebra, expansion = self.algebra, self.expansion
        offset = expansion.expand(shift, True) if shift else algebra.constant(0)
        values, totals = [], []
        for state in guess.states:
            weight = algebra.exp(
                algebra.scale(algebra.add(expansion.expand(state.maximum, True), offset, -1), guess.rate)
            )
            totals.append(algebra.multiply(weight, expansion.unknown(state.total)) if state.total else weight)
            values.append(
                algebra.multiply(totals[-1] if guess.weighs else weight, expansion.unknown(state.value))
            )
        if expansion.states:
            return algebra.sum(values[0], expansion.varies), algebra.sum(totals[0], expansion.varies)
        return functools.reduce(algebra.add, values), functools.reduce(algebra.add, totals)

    def _normalised(self, guess: ProvedMerge) -> ProvedMerge | None:
        algebra, (summed, total) = self.algebra, self._sides(guess)
        if not algebra.are_equal(self.ratio, algebra.divide(summed, total)):
            return None
        wanted, totals = algebra.log(total), []
        sums: list[tuple[Factor, float]] = []
        symbol = next(monomial for monomial in wanted.top if algebra.part(monomial, LOG))
        for factor in self._nearby(guess, sums):
            ratio = self._try(factor, True)
            if (
                ratio
                and symbol in ratio.top
                and algebra.are_equal(ratio, algebra.scale(wanted, ratio.top[symbol]))
            ):
                sums.append((factor, algebra.snap(ratio.top[symbol] * guess.rate)))
            elif guess.states[0].total and (shift := self._shift_of(guess, factor)):
                totals.append((factor, shift))
        inside = {factor.value for factor in self._inner_of(sums)}
        for factor, shift in totals:
            if not inside.issuperset(factor.value.users):  # the caller goes on with the unnormalised form
                return self._with_sums(replace(guess, shift=shift), [(factor, 1.0)])
        return self._with_sums(guess, sums)

    def _unnormalised(self, guess: ProvedMerge, terms: list[Monomial]) -> ProvedMerge | None:
        """It is a merge if the weights' sum is taken too."""
        for factor in self._nearby(guess, []):
            ratio = self._try(factor, False)
            whole = self._with_totals(guess, terms, self._terms(ratio.top, 1)) if ratio else guess
            shift = self._shift_of(whole, factor) if whole.states[0].total else None
            if shift and self.algebra.are_equal(self.ratio, self._sides(whole, shift)[0]):
                return self._with_sums(replace(whole, shift=shift, normalises=False), [(factor, 1.0)])
        return None

    def _shift_of(self, guess: ProvedMerge, factor: Factor) -> Factor | None:
        """The value that the maxima are measured from, if the factor is the sum of the weights."""
        algebra, ratio, total = self.algebra, self._try(factor, False), self._sides(guess)[1]
        if ratio is None or ratio.bottom != ONE or len(ratio.top) != len(total.top):
            return None
        for shift, own in list(self.expansion.exponents):
            is_one_value = len(own.top) == 1 and not algebra.part(next(iter(own.top)), LOG)
            if not is_one_value or is_view(shift.value.op) or self.expansion.varies(shift):
                continue
            if algebra.are_equal(algebra.multiply(ratio, algebra.exp(algebra.scale(own, guess.rate))), total):
                return shift
        return None

    def _try(self, factor: Factor, in_exponent: bool) -> Ratio | None:
        try:
            return self.expansion.expand(factor, in_exponent)
        except NoProof:
            return None

    def _inner_of(self, sums: list[tuple[Factor, float]]) -> list[Factor]:
        """What was opened for the root and for these."""
        inner = {factor.value: factor for factor in self.inner}
        others = {factor.value: factor for factor in self.expansion.opened if factor.value not in inner}
        for_sums = ancestors_among(others, (factor.value for factor, _ in sums))
        return [*inner.values(), *(replace(others[value], shared=True) for value in for_sums)]

    def _with_sums(self, found: ProvedMerge, sums: list[tuple[Factor, float]]) -> ProvedMerge:
        return replace(found, sums=sums, inner=self._inner_of(sums))

    def _nearby(self, guess: ProvedMerge, settled: list[tuple[Factor, float]]) -> Iterator[Factor]:
        """What is computed from the maxima and has a number for each row, in each layout."""
        roles, names = self.expansion.roles, {name_of_contents(state.maximum.value) for state in guess.states}
        starts = [state.maximum.value for state in guess.states]
        # The sum may be computed from another slice of the same entries.
        slices = (user for start in starts for source in start.inputs[:1] for user in source.users)
        starts += [user for user in slices if name_of_contents(user) in names]
        waiting, seen = deque(dict.fromkeys(starts)), {*starts, self.root.value}
        while waiting and len(seen) < 64 + 16 * len(guess.states):
            value = waiting.popleft()
            if (
                roles.of(value) is Role.WEIGHTED
                and value not in starts
                and value.node
                and not is_view(value.op)
            ):
                for axes in self._layouts(value, guess.rows):
                    yield Factor(value, axes, value.position, shared=True)
                    if settled and settled[-1][0].value is value:
                        break
            if not settled or settled[-1][0].value is not value:
                users = [user for user in dict.fromkeys(value.users) if user.op and user not in seen]
                seen.update(users)
                waiting += users

    def _layouts(self, value: Value, rows: Axis) -> Iterator[tuple[Axis, ...]]:
        size = self.expansion.labels.size
        if quotient(size(rows), math.prod(value.shape)) != 1:
            return
        for order in itertools.islice(itertools.permutations(rows), 24):
            waiting, axes = list(order), []
            for wanted in value.shape:
                taken = next((n for n in range(len(waiting) + 1) if size(waiting[:n]) == wanted), 0)
                axes.append(tuple(waiting[:taken]))
                del waiting[:taken]
            if not waiting:
                yield tuple(axes)
