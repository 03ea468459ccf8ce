"""The values of xarray's variables, in dtypes that a store can hold."""

import datetime
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.source import BYTES
from hpcload.store.grids import lazy_arrays
from hpcload.store.schema import FieldInfo, raw


def plain(variable: Any) -> Any:
    """Convert a variable of a pandas dtype to one of NumPy's, and return any other as it is.

    It is converted whole, since a slice of nullable integers is float only if it has a null.
    """
    if isinstance(variable.dtype, np.dtype):
        return variable
    array = variable.data
    if hasattr(array, "to_timestamp"):  # periods
        array = array.to_timestamp()
    if getattr(array, "tz", None) is not None:
        array = array.tz_convert(None)
    if array.dtype.kind == "b" and array.isna().any():
        array = array.astype("Float32")
    return type(variable)(variable.dims, np.asarray(array))


def _is_date(value: Any) -> bool:
    return hasattr(value, "calendar")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and np.isnan(value)


def _since_1970(dates: NDArray[Any]) -> NDArray[Any]:
    """Return cftime dates as timedelta64, since datetime64 cannot hold other calendars."""
    spans = np.full(dates.shape, np.timedelta64("NaT", "us"))
    is_known = np.vectorize(_is_date, [bool])(dates)
    known = dates[is_known]
    if known.size:
        origin = known[0].replace(
            year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0
        )
        microseconds = (known - origin) // datetime.timedelta(microseconds=1)
        spans[is_known] = microseconds.astype(np.int64).view("m8[us]")
    return spans


def text(value: Any) -> bytes:
    """Return one value of a field of text."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    raise DataError(
        f"it holds Python objects, which must all be text, but one is {value!r}. Convert it with "
        "astype(), fill its gaps with fillna(), or leave it out with drop_vars()."
    )


def read(variable: Any, index: tuple[slice, ...]) -> NDArray[Any]:
    """Return some values. Any thread may call it."""
    values = lazy_arrays.read(variable, index)
    if values.dtype.hasobject:
        first = next((each for each in values.flat if not _is_nan(each)), None)
        if _is_date(first):
            return _since_1970(values)
    return values


def whole(variable: Any) -> NDArray[Any]:
    """Return all values."""
    return read(variable, (slice(None),) * variable.ndim)


def as_form(values: NDArray[Any], form: FieldInfo) -> NDArray[Any]:
    """Return values in their field's dtype, which dask only declares and does not check."""
    if form.ragged:
        return values
    if values.dtype.hasobject and form.dtype.kind == "m" and all(map(_is_nan, values.flat)):
        return _since_1970(values)
    are_floats = values.dtype.kind == form.dtype.kind == "f"
    if not are_floats and not np.can_cast(values.dtype, form.dtype):
        raise DataError(
            f"its dtype is {form.dtype}, but some of its values are computed as {values.dtype}. "
            "Declare that dtype, as with output_dtypes= of apply_ufunc, or convert the result."
        )
    return values.astype(form.dtype, copy=False)


def form_of(variable: Any, shape: tuple[int, ...]) -> FieldInfo:
    """Return the form of a variable's rows, which have this shape."""
    dtype = variable.dtype
    if dtype.hasobject:
        dtype = read(variable, (slice(0, 1),) * variable.ndim).dtype
    if dtype.kind in "OTU" and not shape:
        return BYTES
    if dtype.hasobject and not variable.size:  # with no value to tell, such as empty time bounds
        dtype = np.dtype("m8[us]")
    if dtype.hasobject:
        raise DataError(
            "it has several Python objects in a row. Convert texts with astype('U32') or the "
            "like, fill gaps with fillna(), or leave it out with drop_vars()."
        )
    return FieldInfo.of(dtype, shape)


def checksum(variable: Any) -> str:
    """Return a checksum of all values."""
    values = whole(variable)
    if values.dtype.kind == "M":
        values = values.astype("M8[us]")  # xarray's versions choose different units
    if values.dtype.kind in "OTU":
        return xxhash.xxh3_64_hexdigest(ascii([str(each) for each in values.flat]).encode())
    return xxhash.xxh3_64_hexdigest(raw(np.ascontiguousarray(values)).data)
