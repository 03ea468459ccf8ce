"""From Arrow arrays to NumPy's. Lists, text and binary data are ragged; text is UTF-8."""

import base64
import functools
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.decoder import fill, null_value
from hpcload.store.schema import Indices

Converted = tuple[NDArray[Any], Indices | None]  # the values, and the rows' lengths if they vary
_BYTES = ("string", "binary", "large_string", "large_binary", "fixed_size_binary")


@functools.cache
def arrow() -> Any:
    """Return pyarrow."""
    require("pyarrow.compute", "parquet")
    return require("pyarrow", "parquet")


def _plain(kind: Any) -> Any:
    """Return the type that a dictionary or an extension stands for."""
    if arrow().types.is_dictionary(kind):
        return _plain(kind.value_type)
    return _plain(kind.storage_type) if isinstance(kind, arrow().BaseExtensionType) else kind


def _is_bytes(kind: Any) -> bool:
    return str(kind).startswith(_BYTES)


def _is_numeric(kind: Any) -> bool:
    """Tell whether a type is numbers or times, within however many lists."""
    kind = _plain(kind)
    if hasattr(kind, "value_type"):
        return _is_numeric(kind.value_type)
    return not arrow().types.is_nested(kind) and not _is_bytes(kind)


def _spelled(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


class Converter(NamedTuple):
    """Converts the arrays of one column. What is neither numbers nor text becomes JSON text."""

    key: str
    dtype: np.dtype[Any] | None
    missing: Any

    def is_text(self, kind: Any) -> bool:
        """Tell whether rows of this type become bytes."""
        return self.dtype is None and not _is_numeric(kind)

    def __call__(self, array: Any) -> Converted:
        kind, types = array.type, arrow().types
        if types.is_primitive(kind) or types.is_null(kind) or types.is_decimal(kind):
            return self._numbers(array), None
        if _is_bytes(kind):
            return self._text(array) if self.dtype is None else (self._parsed(array), None)
        if types.is_dictionary(kind):
            return self(array.dictionary_decode())
        if isinstance(kind, arrow().BaseExtensionType):
            values, lengths = self(array.storage)
            if isinstance(kind, arrow().FixedShapeTensorType):
                values = values.reshape(len(values), *kind.shape)
                values = values.transpose(
                    0, *(1 + k for k in kind.permutation or range(len(kind.shape)))
                )
            return values, lengths
        if _is_numeric(kind):
            return self._lists(array)
        if self.dtype is not None:
            raise DataError(f"column {self.key!r} is {kind}, which dtype={self.dtype} cannot hold.")
        spell = functools.partial(json.dumps, ensure_ascii=False, default=_spelled)
        texts = [None if row is None else spell(row) for row in array.to_pylist()]
        return self._text(arrow().array(texts, arrow().large_string()))

    def _nulls(self, array: Any) -> NDArray[np.bool_] | None:
        return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None

    def _numbers(self, array: Any) -> NDArray[Any]:
        pa, kind, nulls = arrow(), array.type, self._nulls(array)
        if pa.types.is_null(kind) or pa.types.is_decimal(kind):
            array = array.cast(pa.float64())
        elif pa.types.is_time(kind):  # the time since midnight
            array = array.cast(f"int{kind.bit_width}").cast("int64").cast(pa.duration(kind.unit))
        elif pa.types.is_interval(kind):
            raise DataError(f"column {self.key!r} is {kind}, which NumPy has no dtype for.")
        if nulls is not None and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            array = array.fill_null(pa.scalar(0).cast(kind))  # or they would pass through floats
        values = array.to_numpy(zero_copy_only=False)
        dtype = values.dtype if self.dtype is None else self.dtype
        return fill(values, nulls, dtype, self.missing, f"in column {self.key!r}")

    def _parsed(self, array: Any) -> NDArray[Any]:
        assert self.dtype is not None
        try:
            return self._numbers(array.cast(arrow().from_numpy_dtype(self.dtype)))
        except arrow().ArrowException as error:
            raise DataError(
                f"column {self.key!r} is text, and not {self.dtype}: {error}."
            ) from error

    def _text(self, array: Any) -> Converted:
        narrow = not array.null_count and array.type in (arrow().binary(), arrow().string())
        array = array if narrow else array.cast(arrow().large_binary())
        if array.null_count:
            if not isinstance(self.missing, str | bytes | list):
                raise DataError(
                    f"it has nulls (in column {self.key!r}). Give Field(..., missing=) a text, "
                    'such as "".'
                )
            array = array.fill_null(arrow().scalar(self.missing or b"", array.type))
        if not len(array):
            return np.empty(0, np.uint8), np.empty(0, np.int64)
        _, places, data = array.buffers()
        size = 4 if narrow else 8
        offsets = np.frombuffer(places, f"i{size}", len(array) + 1, size * array.offset)
        return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets[
            1:
        ] - offsets[:-1]

    def _lists(self, array: Any) -> Converted:
        values, inner = self(array.flatten())
        if inner is not None:
            if (inner != inner[:1]).any():
                raise uneven_lists(self.key)
            values = values.reshape(len(inner), inner.max(initial=0), *values.shape[1:])
        nulls = self._nulls(array)
        if not arrow().types.is_fixed_size_list(array.type):
            if nulls is not None and self.missing is None:
                raise DataError(
                    f"it has nulls (in place of lists of column {self.key!r}). Give "
                    "Field(..., missing=[]) to read them as empty."
                )
            return values, array.value_lengths().fill_null(0).to_numpy()
        shape = (array.type.list_size, *values.shape[1:])
        values = values.reshape(len(array) - array.null_count, *shape)
        if nulls is not None:
            filler = null_value(values.dtype, self.missing, f"in column {self.key!r}")
            values, present = np.full((len(array), *shape), filler[0]), values
            values[~nulls] = present
        return values, None


def uneven_lists(key: str) -> DataError:
    """Return the error for a column whose rows differ in more than their length."""
    return DataError(
        f"the inner lists of column {key!r} differ in length. Only the outer ones may."
    )
