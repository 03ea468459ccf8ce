"""Columns of Parquet files. Lists, text and binary data are ragged; text is UTF-8."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.ragged import Ragged, join_bytes, offsets_of
from hpcload.store.schema import PIECE_BYTES, FieldInfo, Values
from hpcload.store.sources.source import Into, Source, pick_key

_RAGGED_ROWS = 256  # at a time: a group's mean row says little of its longest


class Parquet(Source):
    """One column of a file."""

    def __init__(self, path: str, key: str | None, field: object) -> None:
        self.path = path
        with self._open() as file:
            self.key = pick_key(file.schema_arrow.names, key, field)
            groups = [file.metadata.row_group(g) for g in range(file.num_row_groups)]
            self.bounds = [0, *itertools.accumulate(group.num_rows for group in groups)]
            self.rows = self.bounds[-1]
            self.form = self._form(file)

    def _open(self) -> Any:
        parquet = require("pyarrow.parquet", "parquet")
        return parquet.ParquetFile(
            self.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )

    def _columns(self, file: Any, groups: range, ragged: bool) -> Iterator[Any]:
        for g in groups:
            group = file.metadata.row_group(g)
            nbytes = sum(
                max(chunk.total_uncompressed_size, 8 * chunk.num_values)
                for chunk in map(group.column, range(group.num_columns))
                if f"{chunk.path_in_schema}.".startswith(f"{self.key}.")
            )
            step = max(group.num_rows * PIECE_BYTES // max(nbytes, PIECE_BYTES), 1)
            step = min(step, _RAGGED_ROWS) if ragged else step
            for batch in file.iter_batches(step, [g], [self.key], use_threads=False):
                yield batch.column(self.key)

    def _form(self, file: Any) -> FieldInfo:
        empty = require("pyarrow", "parquet").nulls(0, file.schema_arrow.field(self.key).type)
        values, lengths = self._convert(empty)
        self.sure = not str(empty.type).endswith(": null>")
        if 0 in values.shape[1:]:  # lists within lists: only the data tells their length
            for column in self._columns(file, range(file.num_row_groups), True):
                if (values := self._convert(column)[0]).size:
                    break
            self.sure = lengths is None or values.size > 0
        return FieldInfo.of(values.dtype, values.shape[1:], lengths is not None)

    def _convert(self, column: Any) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return the values of an Arrow array, and the rows' lengths if they may vary."""
        arrow = require("pyarrow", "parquet")
        kind, types = column.type, arrow.types
        if column.null_count:
            raise DataError(f"column {self.key!r} has nulls. Fill them in or drop those rows.")
        if types.is_dictionary(kind):
            return self._convert(column.dictionary_decode())
        if isinstance(kind, arrow.FixedShapeTensorType) and len(column):
            self._convert(column.storage)
            return column.to_numpy_ndarray(), None
        if isinstance(kind, arrow.BaseExtensionType):
            values, lengths = self._convert(column.storage)
            if isinstance(kind, arrow.FixedShapeTensorType):
                values = values.reshape(0, 0)
            return values, lengths
        if hasattr(kind, "value_type"):
            values, inner = self._convert(column.flatten())
            if inner is not None:
                if (inner != inner[:1]).any():
                    raise DataError(f"the inner lists of column {self.key!r} differ in length.")
                values = values.reshape(len(inner), inner.max(initial=0), *values.shape[1:])
            if types.is_fixed_size_list(kind):
                return values.reshape(len(column), kind.list_size, *values.shape[1:]), None
            return values, column.value_lengths().to_numpy()
        if types.is_primitive(kind):
            return column.to_numpy(zero_copy_only=False), None
        if types.is_null(kind):  # the type of a column whose lists are all empty
            return np.empty(0), None
        if not types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary")):
            text = join_bytes(column.cast(arrow.large_binary()).to_pylist())
            return text.values, text.lengths
        raise DataError(f"column {self.key!r} is {kind}, not numbers, text or lists of numbers.")

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        groups = range(
            bisect.bisect_right(self.bounds, start) - 1, bisect.bisect_left(self.bounds, stop)
        )
        at = self.bounds[groups.start]
        with self._open() as file:
            for column in self._columns(file, groups, self.form.ragged):
                wanted, at = column[max(start - at, 0) : stop - at], at + len(column)
                if len(wanted):
                    yield self._piece(wanted, into)
                if at >= stop:
                    return

    def _piece(self, column: Any, into: Into) -> Values:
        values, lengths = self._convert(column)
        if len(values) and values.shape[1:] != self.form.shape:
            raise DataError(f"the inner lists of column {self.key!r} differ in length.")
        if lengths is not None:
            return Ragged(values.reshape(len(values), *self.form.shape), offsets_of(lengths))
        out = into(len(values))
        out[...] = values
        return out
