"""Quotients of polynomials in unknowns, their exponentials, logarithms of polynomials and sums over states.

Two expressions are equal if their cross products are. sympy can show the same, but its simplification has no
bound on time, and it takes 1.442695 * log(2) for another number than 1.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

Monomial = tuple[tuple[int, float], ...]  # symbols in order, each with its power
Polynomial = dict[Monomial, float]

UNKNOWN, EXP, LOG, SUM = "unknown", "exp", "log", "sum"
_MOST_TERMS = 2048
_MOST_WORK = 30_000  # terms and powers made in all; 16 states that are written out take 13,000


class NoProof(Exception):
    """The expression leaves what this algebra can hold."""


class OverBudget(NoProof):
    """The expression is too large to go on with."""


class Ratio(NamedTuple):
    """The bottom is 1, or has several terms and no common exponential factor."""

    top: Polynomial
    bottom: Polynomial


ONE: Polynomial = {(): 1.0}


class Algebra:
    def __init__(self, tolerance: float) -> None:
        """Constants that differ by less than `tolerance` of their size are the same."""
        self._tolerance = tolerance
        self._constants = [math.log(2), 1.0, 1 / math.log(2)]  # in order
        self._work = 0
        self._symbols: dict[Hashable, int] = {}
        self.meanings: list[tuple[str, Any]] = []

    def symbol(self, kind: str, of: Hashable) -> int:
        if (kind, of) not in self._symbols:
            self._symbols[kind, of] = len(self.meanings)
            self.meanings.append((kind, of))
        return self._symbols[kind, of]

    def snap(self, number: float) -> float:
        if not math.isfinite(number):
            raise NoProof
        place = bisect.bisect(self._constants, abs(number))
        for known in self._constants[max(place - 1, 0) : place + 1]:
            if math.isclose(abs(number), known, rel_tol=self._tolerance):
                return math.copysign(known, number)
        self._constants.insert(place, abs(number))
        return number

    def _collect(self, terms: Iterable[tuple[Any, float]]) -> dict[Any, float]:
        sums: dict[Any, float] = {}
        for key, number in terms:
            if key not in sums:
                sums[key] = number
            elif math.isclose(sums[key], -number, rel_tol=1e-14):
                del sums[key]
            else:
                sums[key] = self.snap(sums[key] + number)
        self._work += len(sums)
        if len(sums) > _MOST_TERMS or self._work > _MOST_WORK:
            raise OverBudget
        return sums

    def join(self, a: Monomial, b: Monomial, power: float = 1) -> Monomial:
        """a * b ** power."""
        return tuple(sorted(self._collect([*a, *((symbol, own * power) for symbol, own in b)]).items()))

    def _times(self, a: Polynomial, b: Polynomial) -> Polynomial:
        if ONE in (a, b):
            return a if b == ONE else b
        if len(a) * len(b) > _MOST_TERMS:
            raise OverBudget
        return self._collect((self.join(m, n), self.snap(x * y)) for m, x in a.items() for n, y in b.items())

    def part(self, monomial: Monomial, kind: str) -> Monomial:
        return tuple(factor for factor in monomial if self.meanings[factor[0]][0] == kind)

    def _lead(self, polynomial: Polynomial) -> tuple[Monomial, float]:
        """The factor to take out. Multiplying the polynomial by exponentials does not change whose it is."""
        if len(polynomial) == 1:
            return next(iter(polynomial.items()))
        symbols = sorted({symbol for monomial in polynomial for symbol, _ in monomial})
        lead = max(polynomial, key=lambda monomial: [dict(monomial).get(symbol, 0) for symbol in symbols])
        return self.part(lead, EXP), polynomial[lead]

    def _without(self, polynomial: Polynomial, lead: tuple[Monomial, float]) -> Polynomial:
        return self._times(polynomial, {self.join((), lead[0], -1): 1 / lead[1]})

    def _ratio(self, top: Polynomial, bottom: Polynomial) -> Ratio:
        if not bottom:
            raise NoProof
        lead = self._lead(bottom)
        return Ratio(self._without(top, lead), self._without(bottom, lead))

    def constant(self, number: float) -> Ratio:
        return Ratio({(): self.snap(number)} if number else {}, ONE)

    def single(self, symbol: int) -> Ratio:
        return Ratio({((symbol, 1.0),): 1.0}, ONE)

    def add(self, a: Ratio, b: Ratio, alpha: float = 1) -> Ratio:
        scaled = self._times(b.top, self.constant(alpha).top)
        if a.bottom == b.bottom:
            return Ratio(self._collect([*a.top.items(), *scaled.items()]), a.bottom)
        top = self._collect([*self._times(a.top, b.bottom).items(), *self._times(scaled, a.bottom).items()])
        return self._ratio(top, self._times(a.bottom, b.bottom))

    def multiply(self, a: Ratio, b: Ratio) -> Ratio:
        return self._ratio(self._times(a.top, b.top), self._times(a.bottom, b.bottom))

    def divide(self, a: Ratio, b: Ratio) -> Ratio:
        if a.bottom == b.bottom:
            return self._ratio(a.top, b.top)
        return self.multiply(a, Ratio(b.bottom, b.top))

    def scale(self, a: Ratio, number: float) -> Ratio:
        return Ratio(self._times(a.top, self.constant(number).top), a.bottom)

    def are_equal(self, a: Ratio, b: Ratio) -> bool:
        return not self.add(a, b, -1).top

    def exp(self, a: Ratio) -> Ratio:
        """Of a sum of unknowns and logarithms."""
        powers, result = [], self.constant(1)
        for monomial, number in a.top.items():
            if a.bottom != ONE or len(monomial) > 1 or any(power != 1 for _, power in monomial):
                raise NoProof
            kind, of = self.meanings[monomial[0][0]] if monomial else (UNKNOWN, ())
            if kind != LOG:
                powers.append((self.symbol(EXP, monomial), number))
            elif abs(number) == 1:
                result = (self.multiply if number > 0 else self.divide)(result, Ratio(dict(of), ONE))
            else:
                raise NoProof
        return self.multiply(result, Ratio({tuple(sorted(powers)): 1.0}, ONE))

    def log(self, a: Ratio) -> Ratio:
        return self.add(self._log(a.top), self._log(a.bottom), -1)

    def _log(self, polynomial: Polynomial) -> Ratio:
        if not polynomial:
            raise NoProof
        monomial, number = self._lead(polynomial)
        rest = self._without(polynomial, (monomial, abs(number)))
        terms: list[tuple[Monomial, float]] = [((), math.log(abs(number)))] * (abs(number) != 1)
        for symbol, power in monomial:
            kind, of = self.meanings[symbol]
            terms.append((of if kind == EXP else self._log_symbol(self.single(symbol).top), power))
        return Ratio(self._collect(terms + [(self._log_symbol(rest), 1.0)] * (rest != ONE)), ONE)

    def _log_symbol(self, polynomial: Polynomial) -> Monomial:
        return ((self.symbol(LOG, frozenset(polynomial.items())), 1.0),)

    def unknowns_in(self, symbol: int) -> list[Any]:
        """Those that are free in it: a sum binds its own."""
        kind, of = self.meanings[symbol]
        if kind in (UNKNOWN, SUM):
            return [of] if kind == UNKNOWN else []
        monomials = [of] if kind == EXP else [monomial for monomial, _ in of]
        return [found for monomial in monomials for inner, _ in monomial for found in self.unknowns_in(inner)]

    def sum(self, a: Ratio, varies: Callable[[Any], bool]) -> Ratio:
        """Over the states. `varies` tells whether an unknown differs between them; all else moves out."""

        def inside(monomial: Monomial) -> Monomial:
            return tuple(factor for factor in monomial if any(map(varies, self.unknowns_in(factor[0]))))

        if any(map(inside, a.bottom)) or not all(map(inside, a.top)):
            raise NoProof
        terms = (
            (
                self.join(
                    self.join(monomial, inside(monomial), -1), ((self.symbol(SUM, inside(monomial)), 1.0),)
                ),
                number,
            )
            for monomial, number in a.top.items()
        )
        return Ratio(self._collect(terms), a.bottom)
