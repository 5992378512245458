"""Index arithmetic that simplifies itself, so that equal places in memory compare equal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any


@dataclass(frozen=True)
class Atom:
    """A number from 0 to `top`: the variable `name`, or `inner / divisor` or `inner % divisor`."""

    name: str
    top: int
    inner: "Index | None" = None
    divisor: int = 1

    def __str__(self) -> str:
        return f"({self.inner}) {self.name} {self.divisor}u" if self.inner else self.name


@dataclass(frozen=True)
class Index:
    """A sum of atoms with positive factors, and a constant. `str` gives it in C++."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @classmethod
    def variable(cls, name: str, size: int) -> "Index":
        return cls(((Atom(name, size - 1), 1),)) if size > 1 else cls()

    @cached_property
    def text(self) -> str:
        parts = [f"{a} * {factor}u" if factor > 1 else str(a) for a, factor in self.terms]
        return " + ".join([*parts, f"{self.constant}u"] if self.constant or not parts else parts)

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    @cached_property
    def top(self) -> int:
        return self.constant + sum(atom.top * factor for atom, factor in self.terms)

    @cached_property
    def variables(self) -> frozenset[str]:
        inner = (a.inner.variables if a.inner else {a.name} for a, _ in self.terms)
        return frozenset().union(*inner)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        return _add(self, other)

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((atom, own * factor) for atom, own in self.terms if factor)
        return Index(terms, self.constant * factor)

    def __floordiv__(self, divisor: int) -> "Index":
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> "Index":
        return _divide(self, divisor)[1]

    def split(self, divisor: int) -> tuple["Index", "Index"]:
        """(a, b) with self = a * divisor + b, where b has the terms that do not divide."""
        whole = tuple((a, f // divisor) for a, f in self.terms if f % divisor == 0)
        rest = tuple((a, f) for a, f in self.terms if f % divisor)
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        def value(atom: Atom) -> Any:
            if atom.inner is None:
                return variables[atom.name]
            inner = atom.inner.evaluate(variables)
            return inner // atom.divisor if atom.name == "/" else inner % atom.divisor

        return sum((value(atom) * factor for atom, factor in self.terms), self.constant)


@lru_cache(1 << 14)
def _add(left: Index, right: Index) -> Index:
    factors, constant = dict(left.terms), left.constant + right.constant
    for atom, factor in right.terms:
        factors[atom] = factors.get(atom, 0) + factor
    for atom, factor in factors.items():  # x / d * d + x % d = x
        if atom.inner and atom.name == "%":
            quotient = atom.inner // atom.divisor * (atom.divisor * factor)
            if constant >= quotient.constant and all(
                factors.get(a) == f for a, f in quotient.terms
            ):
                used = {atom, *(a for a, _ in quotient.terms)}
                others = tuple(term for term in factors.items() if term[0] not in used)
                return Index(others, constant - quotient.constant) + atom.inner * factor
    return Index(tuple(sorted(factors.items(), key=lambda term: str(term[0]))), constant)


@lru_cache(1 << 14)
def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    whole, rest = index.split(divisor)
    if rest.top < divisor:
        return whole, rest
    for common in sorted({math.gcd(divisor, f) for _, f in rest.terms} - {1}, reverse=True):
        coarse, fine = rest.split(common)
        if fine.top < common:  # the fine part never carries, so it stays out of the division
            quotient, remainder = _divide(coarse, divisor // common)
            return whole + quotient, remainder * common + fine
    quotient = Index(((Atom("/", rest.top // divisor, rest, divisor), 1),))
    remainder = Index(((Atom("%", divisor - 1, rest, divisor), 1),))
    match rest:
        case Index(((Atom("/", _, Index() as inner, first), 1),), 0):
            quotient = inner // (first * divisor)
        case Index(((Atom("%", _, Index() as inner, first), 1),), 0) if first % divisor == 0:
            quotient, remainder = inner // divisor % (first // divisor), inner % divisor
    return whole + quotient, remainder
