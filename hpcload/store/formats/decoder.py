"""From the numbers in a file to those of a field: nulls, packing, time scales and dtypes."""

import dataclasses
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.casts import OUT_OF_RANGE, convert

Array = NDArray[Any]
Mask = NDArray[np.bool_]


def null_value(dtype: np.dtype[Any], missing: Any, cause: str) -> Array:
    """Return what a null of `dtype` becomes, or refuse it."""
    if missing is None and dtype.kind not in "fc":
        other = ""
        if dtype.kind in "biu":
            other = ', or dtype="f4" for NaN'
        elif dtype.kind in "mM":
            other = ', such as "NaT"'
        raise DataError(f"it has nulls ({cause}). Give Field(..., missing=) a value{other}.")
    given = missing
    if missing is None or isinstance(missing, list):
        given = np.nan
    try:
        return convert(np.array([given]), dtype)
    except ValueError as error:
        raise DataError(
            f"missing={missing!r} is no value of {dtype}. Give another, or a wider dtype=."
        ) from error


def fill(
    values: Array, nulls: Mask | None, dtype: np.dtype[Any], missing: Any, cause: str
) -> Array:
    """Return `values` as `dtype`, with `missing` in place of nulls, and of NaN if it is given."""
    if missing is not None and values.dtype.kind == "f":
        nulls = np.isnan(values) if nulls is None else nulls | np.isnan(values)
    if nulls is None or not nulls.any():
        return convert(values, dtype)
    result = convert(np.where(nulls, np.zeros((), values.dtype), values), dtype)
    result[nulls] = null_value(dtype, missing, cause)
    return result


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The steps from stored values to a field's, in the order of the attributes. Thread-safe."""

    packed: np.dtype[Any] | None = None  # view the stored bits as this, for CF's _Unsigned
    fills: tuple[Any, ...] = ()  # stored values that mean null
    low: Any = None  # values outside `low` to `high` are null
    high: Any = None
    packing: tuple[np.dtype[Any], Any, Any] | None = None  # the dtype, scale and offset
    times: tuple[Fraction, Fraction] | None = None  # the factor and shift to another time scale
    dtype: np.dtype[Any] | None = None
    missing: Any = None

    def result(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype of the field."""
        if self.dtype is not None:
            return self.dtype
        if self.packing:
            return self.packing[0]
        if self.packed is not None:
            return self.packed
        return stored.newbyteorder("=")

    def __call__(self, stored: Array) -> Array:
        values = stored.astype(stored.dtype.newbyteorder("="), copy=False)
        dtype = self.result(values.dtype)
        # Each test is a mask of nulls, and their cause for a message.
        tests = [(values == each, f"its fill value {each}") for each in self.fills]
        if self.packed is not None:
            values = values.view(self.packed)
        for limit, outside in (self.low, np.less), (self.high, np.greater):
            if limit is not None:
                tests.append((outside(values, limit), f"values beyond its valid limit {limit}"))
        if self.times and values.dtype.kind == "f":
            tests.append((np.isnan(values), "NaN"))
        tests = [(mask, cause) for mask, cause in tests if mask.any()]
        nulls = None
        cause = "NaN"
        if tests:
            nulls = np.logical_or.reduce([mask for mask, _ in tests])
            cause = tests[0][1]
        if nulls is not None and (self.packing or self.times):
            values = np.where(nulls, np.zeros((), values.dtype), values)
        if self.packing:
            values = values.astype(self.packing[0])
            values *= self.packing[1]
            values += self.packing[2]
        if self.times:
            values = _rescale(values, *self.times, whole=dtype.kind == "M")
            if dtype.kind == "M":
                values = values.view(rounded_to(dtype))
        return fill(values, nulls, dtype, self.missing, cause)


def rounded_to(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the unit that times are rounded to: seconds at the coarsest.

    A coarser `dtype` then truncates, so that an afternoon stays in its own day.
    """
    return np.promote_types(dtype, "datetime64[s]")


def _rescale(values: Array, factor: Fraction, shift: Fraction, whole: bool) -> Array:
    """Return `values * factor + shift`: as int64 if that is exact, or if `whole` asks for it."""
    largest = max(abs(values.min(initial=0).item()), abs(values.max(initial=0).item()))
    integers = values.dtype.kind in "iu" and factor.denominator == shift.denominator == 1
    if integers and largest * factor + abs(shift) < 2**63:  # float64 would lose nanoseconds
        return values.astype(np.int64) * int(factor) + int(shift)
    scaled = values.astype(np.float64) * factor.numerator / factor.denominator + float(shift)
    if not whole:
        return scaled
    if not (np.abs(scaled) < 2**63).all():
        raise DataError(OUT_OF_RANGE)
    return np.rint(scaled).astype(np.int64)
