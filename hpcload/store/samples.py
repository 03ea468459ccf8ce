"""Read the samples of a Python data set, and name the one that fails."""

import base64
import contextlib
import datetime
import decimal
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError


def check_dataset(data: Any) -> int:
    """Return the length of a map-style data set, or raise ArgumentTypeError if it is none."""
    if (
        isinstance(data, dict | str)
        or not hasattr(data, "__len__")
        or not hasattr(data, "__getitem__")
    ):
        raise ArgumentTypeError(
            f"The data must be a Store or have __len__ and __getitem__ by number, which a "
            f"{type(data).__name__} has not. Store.from_arrays and Store.open take dicts."
        )
    return len(data)


def failure(index: int, error: BaseException) -> DataError:
    """Return the error for a sample that could not be made."""
    kind = "" if type(error) is DataError else f"{type(error).__name__}: "
    return DataError(f"sample {index} failed: {kind}{error}")


@contextlib.contextmanager
def blame(index: int) -> Iterator[None]:
    """Name the sample in any error, even one that would end an epoch or a thread quietly."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise failure(index, error) from error


def unmasked(what: str, given: Any) -> Any:
    """Return an argument, unless it has a mask, which making it an array would lose."""
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        raise ArgumentError(f"There are masked values in {what}. Fill them in, with `filled`.")
    return given


def plain(value: Any) -> NDArray[Any]:
    """Return a value as an array, unless that would lose a mask or turn numbers into text."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError("it has masked values. Fill them in first, with `filled`.")
    array = np.asarray(value)
    if array.dtype.kind in "US" and isinstance(value, list | tuple) and _is_mixed(value):
        raise DataError("it mixes text and numbers.")
    if array.dtype == np.float64 and isinstance(value, list | tuple):
        _check_integers(value, array)
    return array


def _check_integers(items: Sequence[Any], array: NDArray[Any]) -> None:
    """NumPy rounds large integers that stand beside floats, or fit neither int64 nor uint64."""
    large = np.abs(array) >= 2**53
    if not large.any():
        return
    for item in np.asarray(items, object)[large]:
        if isinstance(item, int | np.integer) and int(item) != float(item):
            raise DataError(
                f"it has the integer {item}, which would be rounded to float64, the type that it "
                "shares with the others. Give an array of the dtype that you mean."
            )


def _is_mixed(items: Sequence[Any]) -> bool:
    """Tell whether a list has different kinds of items: text, sequences, mappings or numbers."""
    return any(
        issubclass(kind, family) != isinstance(items[0], family)
        for kind in set(map(type, items))
        for family in (str | bytes, list | tuple, Mapping)
    )


def is_record(sample: Any) -> bool:
    """Tell whether a sample is a sequence of fields, and not the numbers of one."""
    if not isinstance(sample, list):
        return isinstance(sample, tuple)
    return _is_mixed(sample) or any(getattr(each, "shape", ()) for each in sample)


def _json_default(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return value.item()
    as_text = datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | uuid.UUID
    if isinstance(value, as_text):
        return str(value)
    raise DataError(
        f"it has a value of type {type(value).__name__} within a record, which JSON text cannot "
        "hold. Make that a field of its own."
    )


def json_text(value: Any) -> str:
    """Return nested lists and records as a store holds them. Bytes within them become base64."""
    return json.dumps(value, ensure_ascii=False, default=_json_default)


def is_nested(value: Any) -> bool:
    """Tell whether a value is held as JSON text: a dict, or a list with text or dicts in it."""
    if not isinstance(value, list | tuple):
        return isinstance(value, dict)
    kinds = set(map(type, value))
    if any(issubclass(kind, str | dict) for kind in kinds):
        return True
    return any(issubclass(kind, list | tuple) for kind in kinds) and any(map(is_nested, value))


def as_row(value: Any) -> NDArray[Any]:
    """Return a value as an array; text and bytes become uint8, text as UTF-8."""
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return plain(value)
