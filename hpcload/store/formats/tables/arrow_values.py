"""From Arrow arrays to NumPy's. Lists, text and binary data are ragged; text is UTF-8."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.casts import check_promotion
from hpcload.store.formats.decoder import fill, null_value
from hpcload.store.samples import json_text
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
    if arrow().types.is_dictionary(kind) or arrow().types.is_run_end_encoded(kind):
        return _plain(kind.value_type)
    if isinstance(kind, arrow().BaseExtensionType):
        return _plain(kind.storage_type)
    return kind


def _is_bytes(kind: Any) -> bool:
    return str(kind).startswith(_BYTES)


def _is_numeric(kind: Any) -> bool:
    """Tell whether a type is numbers or times, within however many lists."""
    kind = _plain(kind)
    if hasattr(kind, "value_type"):
        return _is_numeric(kind.value_type)
    return not arrow().types.is_nested(kind) and not _is_bytes(kind)


def _decimal128(kind: Any) -> Any:
    return arrow().decimal128(kind.precision, kind.scale)


def _innermost(kind: Any) -> Any:
    kind = _plain(kind)
    if hasattr(kind, "value_type"):
        return _innermost(kind.value_type)
    return kind


def meaning_of(kind: Any, dtype: np.dtype[Any] | None) -> dict[str, str]:
    """Return a column's `Source.meaning`: what its NumPy dtype and shape do not show."""
    types = arrow().types
    inner = _innermost(kind)
    meaning = {}
    if types.is_timestamp(inner):
        meaning["time zone"] = "UTC or another" if inner.tz else "none"
    if types.is_temporal(inner) and dtype is not None and dtype.kind not in "mM":
        days = "D" if types.is_date32(inner) else "ms"
        meaning["unit of time"] = getattr(inner, "unit", days)
    if getattr(kind, "dim_names", None):
        order = kind.permutation or range(len(kind.dim_names))
        meaning["dimensions"] = repr([kind.dim_names[k] for k in order])
    if dtype is None and not _is_numeric(kind):
        meaning["kind of value"] = "text" if _is_bytes(_plain(kind)) else "lists or records"
    elif dtype is None and types.is_nested(_plain(kind)):
        meaning["kind of value"] = "lists of numbers"
    return meaning


def _type_for_json(kind: Any) -> Any:
    """Replace time64[ns] by text within a type, since Python's `time` has only microseconds."""
    pa = arrow()
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_type_for_json(member.type)) for member in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        inner = _type_for_json(kind.value_type)
        if inner != kind.value_type:
            return pa.large_list(inner)
    if kind == pa.time64("ns"):
        return pa.string()
    return kind


def json_texts(array: Any) -> Any:
    """Return each row as JSON text."""
    kind = _type_for_json(array.type)
    if kind != array.type:
        array = array.cast(kind)
    texts = [None if row is None else json_text(row) for row in array.to_pylist()]
    return arrow().array(texts, arrow().large_string())


class Converter(NamedTuple):
    """Converts the arrays of one column. What is neither numbers nor text becomes JSON text."""

    key: str
    dtype: np.dtype[Any] | None
    missing: Any
    promoted: bool = False  # `dtype` is not the user's choice, so it may round no integer
    digits: bool = False  # decimals become text

    def is_text(self, kind: Any) -> bool:
        """Tell whether rows of this type become bytes."""
        if self.digits and arrow().types.is_decimal(kind):
            return True
        return self.dtype is None and not _is_numeric(kind)

    def __call__(self, array: Any) -> Converted:
        kind = array.type
        types = arrow().types
        if self.digits and types.is_decimal(kind):
            return self._text(array.cast(arrow().string()))
        if types.is_run_end_encoded(kind):
            return self(arrow().compute.run_end_decode(array))
        if types.is_primitive(kind) or types.is_null(kind) or types.is_decimal(kind):
            return self._numbers(array), None
        if _is_bytes(kind):
            if self.dtype is None:
                return self._text(array)
            return self._parsed(array), None
        if types.is_dictionary(kind):
            return self(array.dictionary_decode())
        if isinstance(kind, arrow().BaseExtensionType):
            values, lengths = self(array.storage)
            if isinstance(kind, arrow().FixedShapeTensorType):
                values = values.reshape(len(values), *kind.shape)
                axes = kind.permutation or range(len(kind.shape))
                values = values.transpose(0, *(1 + axis for axis in axes))
            return values, lengths
        if _is_numeric(kind):
            return self._lists(array)
        if self.dtype is not None:
            raise DataError(f"column {self.key!r} is {kind}, which dtype={self.dtype} cannot hold.")
        return self._text(json_texts(array))

    def _nulls(self, array: Any) -> NDArray[np.bool_] | None:
        if not array.null_count:
            return None
        nulls: NDArray[np.bool_] = array.is_null().to_numpy(zero_copy_only=False)
        return nulls

    def _numbers(self, array: Any) -> NDArray[Any]:
        pa = arrow()
        kind = array.type
        nulls = self._nulls(array)
        if pa.types.is_null(kind):
            array = array.cast(pa.float64())
        elif pa.types.is_decimal(kind):
            array = self._decimals(array)
        elif pa.types.is_time(kind):  # the time since midnight
            array = array.cast(f"int{kind.bit_width}").cast("int64").cast(pa.duration(kind.unit))
        elif pa.types.is_interval(kind):
            raise DataError(f"column {self.key!r} is {kind}, which NumPy has no dtype for.")
        kind = array.type
        if nulls is not None and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            array = array.fill_null(pa.scalar(0).cast(kind))  # or they would pass through floats
        values = array.to_numpy(zero_copy_only=False)
        dtype = values.dtype if self.dtype is None else self.dtype
        if self.promoted:
            check_promotion(values, dtype, f"column {self.key!r}")
        return fill(values, nulls, dtype, self.missing, f"in column {self.key!r}")

    def _decimals(self, array: Any) -> Any:
        """Return decimals as 64-bit integers if the field has no fractions, or else as floats."""
        pa = arrow()
        if self.dtype is not None and self.dtype.kind not in "fc":
            if array.type.bit_width < 128:
                array = array.cast(_decimal128(array.type))
            try:
                return array.cast(pa.uint64() if self.dtype.kind == "u" else pa.int64())
            except pa.ArrowInvalid as error:
                raise DataError(
                    f"column {self.key!r} has a value that dtype={self.dtype} cannot hold: {error}."
                ) from error
        floats = array.cast(pa.float64())
        if self.dtype is None or self.promoted:  # a fraction may be rounded, but no whole digit
            large = pa.compute.greater_equal(pa.compute.abs(floats), 2.0**53)
            for value, rounded in zip(array.filter(large), floats.filter(large), strict=True):
                if value.as_py() != rounded.as_py():
                    raise DataError(
                        f"column {self.key!r} has the value {value.as_py()}, which float64 would "
                        'round. Give dtype="i8" or "u8", str for its digits, or "f8" to round it.'
                    )
        return floats

    def _parsed(self, array: Any) -> NDArray[Any]:
        """Parse text as numbers of `dtype`."""
        assert self.dtype is not None
        pa = arrow()
        try:
            # At full width, since pyarrow takes "0xFF" for an int8 of -1.
            wide = self.dtype
            if wide.kind in "iu":
                wide = np.dtype(f"{wide.kind}8")
            numbers = array.cast(pa.from_numpy_dtype(wide))
        except pa.ArrowException as error:
            raise DataError(
                f"column {self.key!r} is text, and not {self.dtype}: {error}."
            ) from error
        if self.dtype.kind == "f":
            for text in array.filter(pa.compute.is_inf(numbers)).cast(pa.large_string()).unique():
                if "inf" not in text.as_py().lower():
                    raise DataError(
                        f"column {self.key!r} has the value {text.as_py():.60}, which "
                        f"dtype={self.dtype} cannot hold."
                    )
        return self._numbers(numbers)

    def _text(self, array: Any) -> Converted:
        narrow = not array.null_count and array.type in (arrow().binary(), arrow().string())
        if not narrow:
            array = array.cast(arrow().large_binary())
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
        values = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
        return values, offsets[1:] - offsets[:-1]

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
            filled = np.full((len(array), *shape), filler[0])
            filled[~nulls] = values
            return filled, None
        return values, None


def uneven_lists(key: str) -> DataError:
    """Return the error for a column whose rows differ in more than their length."""
    return DataError(
        f"the inner lists of column {key!r} differ in length. Only the outer ones may."
    )
