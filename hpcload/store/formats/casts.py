"""Change the dtype of numbers and times, and refuse a value that the new one cannot hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError

Array = NDArray[Any]

OUT_OF_RANGE = "its times lie outside the range of that dtype. Choose a coarser unit."


def convert(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values` as the `dtype` that a user asked for.

    A float dtype may round, and a coarser unit of time may truncate. Any other change of a value
    raises DataError.
    """
    if values.dtype.newbyteorder("=") == dtype:
        return values.astype(dtype, copy=False)
    if dtype.kind in "mM":
        return _to_times(values, dtype)
    if values.dtype.kind not in "biufcmM" or (values.dtype.kind == "c" and dtype.kind != "c"):
        raise _other_kind(values, dtype)
    if values.dtype.kind in "mM":
        return _from_times(values, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
    if np.can_cast(values.dtype, dtype):
        return result
    if dtype.kind in "fc":
        _refuse(values, np.isinf(result) & ~np.isinf(values), dtype)
        return result
    lost = result != values
    if values.dtype.kind == "f" and dtype.kind in "iu":
        # Some processors saturate, and the largest integer compares equal to the float above it.
        lost |= values >= np.float64(np.iinfo(dtype).max + 1)
    _refuse(values, lost, dtype)
    return result


def common_dtype(keys: Sequence[str], dtypes: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the dtype of keys that are stacked with no `dtype=`. See `check_promotion`."""
    families = ["number" if dtype.kind in "biufc" else dtype.kind for dtype in dtypes]
    for key, dtype, family in zip(keys, dtypes, families, strict=True):
        if family != families[0]:
            raise DataError(
                f"{key!r} is {dtype} and {keys[0]!r} is {dtypes[0]}, which no one dtype holds. "
                "Make them fields of their own."
            )
    return np.result_type(*set(dtypes))


def check_promotion(values: Array, dtype: np.dtype[Any], what: str) -> None:
    """Refuse integers that a float `dtype`, which the user did not ask for, would round."""
    if values.dtype.kind not in "iu" or dtype.kind not in "fc":
        return
    exact = 2 ** (np.finfo(dtype).nmant + 1)
    large = values[(values > exact) | (values < -exact)]
    for value in large.tolist():
        if int(dtype.type(value).real) != value:
            raise DataError(
                f"{what} has the value {value}, which would be rounded in {dtype}, the type that "
                "it shares with the others. Make it a field of its own, or give it that dtype."
            )


def _refuse(values: Array, lost: NDArray[np.bool_], dtype: np.dtype[Any]) -> None:
    if lost.any():
        raise DataError(f"it has the value {values[lost][0]}, which dtype={dtype} cannot hold.")


def _other_kind(values: Array, dtype: np.dtype[Any]) -> DataError:
    return DataError(f"its values are {values.dtype}, which dtype={dtype} cannot hold.")


def _from_times(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return times as counts of their unit."""
    absent = np.isnat(values)
    if dtype.kind not in "fc":
        _refuse(values, absent, dtype)
    counts = convert(np.where(absent, 0, values.astype(np.int64)), dtype)
    if absent.any():
        counts[absent] = np.nan
    return counts


def _counts_as_times(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return counts of the unit as times. The least int64 is no time, but NaT."""
    wide = values
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)
    if ((wide >= 2**63) | (wide <= -(2**63))).any():
        raise DataError(OUT_OF_RANGE)
    with np.errstate(invalid="ignore"):
        return wide.astype(dtype)


def _to_times(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype.kind in "iuf":
        return _counts_as_times(values, dtype)
    if values.dtype.kind in "SU" and dtype.kind == "M":
        return _text_as_times(values, dtype)
    if values.dtype.kind not in "SUO" + dtype.kind:
        raise _other_kind(values, dtype)
    try:
        result = values.astype(dtype)
    except OverflowError:  # as some versions of NumPy do. Others wrap round
        raise DataError(OUT_OF_RANGE) from None
    finer = values.dtype.kind == dtype.kind and np.can_cast(values.dtype, dtype)
    if finer and (result.astype(values.dtype) != values)[~np.isnat(values)].any():
        raise DataError(OUT_OF_RANGE)
    return result


def _text_as_times(values: Array, dtype: np.dtype[Any]) -> Array:
    """Parse dates. NumPy's parser overflows silently, which shows as a wrong year."""
    result = values.astype(dtype)
    years = values.astype("M8[Y]")
    is_fine = np.can_cast(np.dtype("M8[s]"), dtype)
    if is_fine and (result.astype("M8[Y]") != years)[~np.isnat(years)].any():
        raise DataError(OUT_OF_RANGE)
    return result
