"""Sums of floats with no rounding until the end, so that their order does not matter."""

import math
from collections.abc import Sequence
from fractions import Fraction

_MAX_TERMS = 16
_HALF = 2**26  # numbers of up to half a float's bits have an exact product


def total(terms: Sequence[float]) -> float:
    """Return the correctly rounded sum."""
    try:
        return math.fsum(terms)
    except (ValueError, OverflowError):  # infinities of both signs, or an overflow on the way
        not_finite = [term for term in terms if not math.isfinite(term)]
        if not_finite:
            return sum(not_finite)
        exact = sum(map(Fraction, terms), Fraction())
        if abs(exact) < 2**1023:
            return float(exact)
        if exact > 0:
            return math.inf
        return -math.inf


def quotient(terms: Sequence[float], divisor: float) -> float:
    """Return the sum over `divisor`, rounded once. So the mean of equal values is that value."""
    rounded = total(terms)
    if not math.isfinite(rounded * divisor):
        return rounded / divisor
    rounding_error = total([*terms, -rounded])
    if not rounding_error:
        return rounded / divisor
    return float(sum(map(Fraction, terms)) / Fraction(divisor))


def product(value: float, count: float) -> tuple[float, float]:
    """Return two floats whose sum is `value * count`: exactly, if that is a count of rows."""
    if count % 1 or count >= _HALF or not abs(value) < 2.0**970:
        return value * count, 0.0
    scaled = value * (2 * _HALF + 1)  # Veltkamp's split
    high = scaled - (scaled - value)
    return high * count, (value - high) * count


def compact(terms: list[float]) -> list[float]:
    """Return a few floats with exactly the sum of `terms`."""
    if len(terms) <= _MAX_TERMS:
        return terms
    parts: list[float] = []
    while True:
        remainder = total([*terms, *(-each for each in parts)])
        if not remainder:
            return parts
        if not math.isfinite(remainder):
            return [remainder]
        parts.append(remainder)
