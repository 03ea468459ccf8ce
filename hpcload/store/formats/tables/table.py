"""What Parquet, Arrow, CSV and JSON Lines have in common: Arrow columns in chunks of rows."""

import abc
import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.casts import common_dtype, convert
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.derived import shared_categories
from hpcload.store.formats.field import Field, as_text, conversion, refuse
from hpcload.store.formats.source import Batches, Catalog, File, Into, Source, pick_key
from hpcload.store.formats.tables.arrow_values import (
    Converter,
    arrow,
    json_texts,
    meaning_of,
    uneven_lists,
)
from hpcload.store.formats.tables.header import Column as Column
from hpcload.store.formats.tables.header import Header
from hpcload.store.formats.tables.partitions import Partition, partitions_of
from hpcload.store.ragged import Ragged, join_rows, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name, Values, unchecked_ragged
from hpcload.store.storage import Extent


class Table(File):
    """A file of columns, which `Columns` reads. `handle` is what `open` gives.

    `chunk` and `batches` are called from several threads at once, each with a handle of its own.
    The other methods are called while the store is opened, as those of any `File` are.
    """

    partition: Mapping[str, Partition] = {}  # columns that the folders' names give
    seekable = True
    untyped = False  # its columns are text, whose types are inferred
    _header: Header | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_header": None}

    @abc.abstractmethod
    def open(self, loading: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Open the file: for one pass if `loading`, or else for as long as a store lives."""

    @abc.abstractmethod
    def schema(self, handle: Any) -> Any:
        """Return the Arrow schema."""

    @abc.abstractmethod
    def measure(self, handle: Any, columns: Sequence[Column]) -> tuple[Indices, int]:
        """Return the bounds of the chunks, and about how many bytes the columns hold."""

    @abc.abstractmethod
    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        """Return a table or record batch that has at least these columns."""

    def joined_chunks(
        self, handle: Any, numbers: Sequence[int], columns: Sequence[Column], field: Field
    ) -> Any:
        """Return some chunks as one table, or None if that is no faster than `chunk` for each."""
        return None

    def batches(
        self, handle: Any, number: int, columns: Sequence[Column], field: Field, ragged: bool
    ) -> Iterator[Any]:
        """Yield the rows of `chunk` in smaller record batches, if the format can."""
        yield self.chunk(handle, number, columns, field)

    def layout(self, handle: Any, column: Column) -> Batches | None:
        """Return where a column's values lie, if they need no decoding and have no nulls."""
        return None

    @abc.abstractmethod
    def chunk_spans(self, handle: Any, columns: Sequence[Column]) -> Indices:
        """Return the bytes that `chunk` reads, in an array of (chunks, spans, start and stop)."""

    def is_parsed(self, number: int, columns: Sequence[Column], field: Field) -> bool:
        """Tell whether `chunk` will read nothing, since it was parsed along with another field."""
        return False

    def remark(self, column: Column) -> str | None:
        """Return what to warn of, if a column may not be what its writer meant."""
        return None

    def header(self, handle: Any) -> Header:
        """Return what the schema says of the columns."""
        schema = self.schema(handle)
        if self._header is None or self._header.schema is not schema:
            self._header = Header(schema)
        return self._header

    def narrowed(self, columns: Sequence[Column]) -> "Table":
        """Return a copy with only the metadata of these columns, for one field's source to hold."""
        return self

    def columns(self, handle: Any) -> Mapping[str, tuple[Column, Any]]:
        """Return the path and the Arrow type of each key, partitions included."""
        stored = self.header(handle).columns
        folders: dict[str, tuple[Column, Any]] = {
            key: ((key,), value.scalar().type) for key, value in self.partition.items()
        }
        if not folders:
            return stored
        return collections.ChainMap(stored, folders)

    def catalog(self) -> Catalog:
        with self.open(True) as handle:
            columns = self.columns(handle)
            stored = list(self.header(handle).columns)
        types = arrow().types
        keys = []
        left_out = {}
        for key in dict.fromkeys([*stored, *columns]):
            place, kind = columns[key]
            # Hugging Face's images and sounds are "bytes" beside a "path" that is often null.
            if len(place) > 1 and place[-1] == "path" and key[:-4] + "bytes" in columns:
                continue
            if types.is_null(kind) and key not in self.partition:
                left_out[key] = "it holds only nulls"
            elif not types.is_struct(kind):
                keys.append(key)
        return Catalog(keys, left_out)

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "the columns of a table", "along")
        with self.open(True) as handle:
            return Columns(self, handle, name, field)


def set_partitions(tables: Sequence[Table], root: str) -> None:
    """Give the tables the columns that folders such as year=2024 below `root` stand for."""
    partitions = partitions_of([table.path for table in tables], root)
    for table, partition in zip(tables, partitions, strict=True):
        table.partition = partition


def _pick(known: Mapping[str, Any], key: str | None, name: Name) -> str:
    """Do as `pick_key` does, without listing the keys of a wide table unless that is needed."""
    meant = name if key is None else key
    if isinstance(meant, str) and meant in known:
        return meant
    return pick_key(list(known), key, name)


class Columns(Source):
    """One column of a table, or several as a matrix.

    `places` has the path of each key. Those that are `stored` lie in the file, and the `constant`
    ones are partitions.
    """

    decodes_ahead = True

    def __init__(self, file: Table, handle: Any, name: Name, field: Field) -> None:
        super().__init__(file)
        self.file = file
        self.field = field
        self.seekable = file.seekable
        known = file.columns(handle)
        header = file.header(handle)
        self.matrix = isinstance(field.key, tuple)
        given = field.key if isinstance(field.key, tuple) else [field.key]
        if field.key is None and name not in known and len(header.schema) == 1:
            given = header.schema.names
        self.keys = [_pick(known, key, name) for key in given]
        self.places = [known[key][0] for key in self.keys]
        self.stored = [place for place in self.places if place[0] in header.counts]
        self.constant = {place[0] for place in self.places if place[0] not in header.counts}
        for place in self.stored:
            if header.counts[place[0]] > 1:
                raise DataError(f"it has several columns named {place[0]!r}. Rename them.")
        self._bounds, self._nbytes = file.measure(handle, self.stored)
        self.rows = int(self._bounds[-1])
        self.chunk_rows = int(np.diff(self._bounds).max(initial=1))
        if field.dtype is None:
            self.remark = file.remark(self.places[0])
        self.dtype = conversion(field)
        self.promoted = False  # whether `dtype` is the columns' common one, and not the user's
        kinds = [self._type(key, known[key][1]) for key in self.keys]
        if as_text(field) and file.untyped:
            self._find_form(handle, [arrow().string()])
        else:
            self._find_form(handle, kinds)
        names = [header.class_names(place) for place in self.places]
        self.form = self.form._replace(categories=shared_categories(self.keys, names))
        self.meaning = self._meaning(kinds, names)
        if self.stored and not self.matrix and self.form_is_known:
            self._use_layout(file.layout(handle, self.places[0]), kinds[0])
        self._spans: Indices | None = None
        if self.stored and self.seekable and storage.is_supplied(self.path):
            self._spans = file.chunk_spans(handle, self.stored)
        self.file = file.narrowed(self.stored)

    def _type(self, key: str, kind: Any) -> Any:
        if key in self.constant:
            return self.file.partition[key].scalar(self.field).type
        return kind

    def _meaning(self, kinds: list[Any], names: list[tuple[str, ...] | None]) -> dict[str, str]:
        """Return what the parts must agree on, beyond the form of their rows."""
        meaning = {"column": repr(self.keys[0])}
        for key, kind, classes in zip(self.keys, kinds, names, strict=True):
            found = {}
            if self.form_is_known:
                found = meaning_of(kind, conversion(self.field))
            if classes or (self.field.categories and self.form_is_known):
                found["class names"] = repr(classes)
            suffix = f" of {key!r}" if self.matrix else ""
            meaning.update({what + suffix: value for what, value in found.items()})
        return meaning

    def _use_layout(self, layout: Batches | None, kind: Any) -> None:
        needs_parsing = self.dtype is not None and Converter("", None, None).is_text(kind)
        if layout is not None and not needs_parsing:
            self.layout = layout
            self.chunk_rows = 1
            self.decoder = Decoder(dtype=self.form.dtype, missing=self.field.missing)

    def _find_form(self, handle: Any, kinds: list[Any]) -> None:
        """Set `form` and `text`, by converting empty arrays of the columns' types."""
        empty = [arrow().nulls(0, kind) for kind in kinds]
        self.text = not self.matrix and self._converter(0).is_text(empty[0].type)
        if self.matrix and self.dtype is None:
            self.dtype = self._convert(empty)[0].dtype
            self.promoted = True
        values, lengths = self._convert(empty)
        self.form = FieldInfo.of(values.dtype, (), ragged=True)  # for now, to read little at a time
        self.form_is_known = self.matrix or not str(empty[0].type).rstrip(">").endswith("null")
        if 0 in values.shape[1:]:  # lists within lists: only the data tells their length
            for batch in self._batches(handle, 0, self.rows, True):
                values, _ = self._convert(batch)
                if values.size:
                    break
            self.form_is_known = lengths is None or values.size > 0
        self.form = FieldInfo.of(values.dtype, values.shape[1:], lengths is not None)

    @property
    def nbytes(self) -> int:
        if self.form.ragged:
            return self._nbytes
        return super().nbytes

    def bounds(self) -> Indices:
        return self._bounds

    def extents(self, start: int, stop: int) -> list[Extent]:
        if self._spans is None:
            return []
        first = bisect.bisect(self._bounds, start) - 1
        chunks = range(first, bisect.bisect_left(self._bounds, stop, first))
        unread = [k for k in chunks if not self.file.is_parsed(k, self.stored, self.field)]
        return self.extents_at(*self._spans[unread].reshape(-1, 2).T)

    def steps(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        inner = self._bounds[(self._bounds > start) & (self._bounds < stop)]
        return itertools.pairwise([start, *np.unique(inner).tolist(), stop])

    def reconcile(self, parts: Sequence[Any]) -> None:
        """Give files whose column has only nulls or empty lists the form that the others have."""
        model = next((part for part in parts if part.form_is_known), self)
        for part in parts:
            if not part.form_is_known:
                part.form = model.form
                part.text = model.text
                part.dtype = None if model.text else model.form.dtype

    def _converter(self, k: int) -> Converter:
        return Converter(
            self.keys[k], self.dtype, self.field.missing, self.promoted, as_text(self.field)
        )

    def _arrays(self, batch: Any, rows: int) -> list[Any]:
        """Return the Arrow array of each key, from a record batch or a table."""
        is_batch = isinstance(batch, arrow().RecordBatch)
        if self.matrix and is_batch and batch.schema.names == self.keys:
            return list(batch.columns)  # much faster than by name
        arrays = []
        for name, *members in self.places:
            if name in self.constant:
                arrays.append(arrow().repeat(self.file.partition[name].scalar(self.field), rows))
                continue
            array = batch.column(name)
            if hasattr(array, "chunks"):
                array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
            for member in members:  # unlike `field`, `flatten` applies the struct's own nulls
                array = array.flatten()[array.type.get_field_index(member)]
            arrays.append(array)
        return arrays

    def _convert_each(self, arrays: list[Any]) -> list[tuple[NDArray[Any], Indices | None]]:
        """Convert plain columns of one type together: a call for each costs more than its work."""
        groups = collections.defaultdict(list)
        for k, array in enumerate(arrays):
            groups[array.type].append(k)
        found: dict[int, tuple[NDArray[Any], Indices | None]] = {}
        for kind, members in groups.items():
            if not arrow().types.is_primitive(kind):
                continue
            joined = arrow().concat_arrays([arrays[k] for k in members])
            with contextlib.suppress(DataError):  # it is raised below, and names the right column
                values = self._converter(members[0])(joined)[0]
                for k, column in zip(members, values.reshape(len(members), -1), strict=True):
                    found[k] = (column, None)
        return [found.get(k) or self._converter(k)(array) for k, array in enumerate(arrays)]

    def _convert(self, arrays: list[Any]) -> tuple[NDArray[Any], Indices | None]:
        if not self.matrix:
            return self._converter(0)(arrays[0])
        columns = self._convert_each(arrays)
        for key, (values, lengths) in zip(self.keys, columns, strict=True):
            if lengths is not None or values.shape != columns[0][0].shape:
                raise DataError(
                    f"column {key!r} holds text or lists, and a matrix needs numbers in columns of "
                    "one shape. Make it a field of its own."
                )
        matrix = [values for values, _ in columns]
        dtype = common_dtype(self.keys, [values.dtype for values in matrix])
        return np.stack(matrix, 1, dtype=dtype), None

    def _batches(self, handle: Any, start: int, stop: int, small: bool) -> Iterator[list[Any]]:
        """Yield the keys' arrays for rows `start` to `stop`: by chunk, or in `small` batches."""
        first = bisect.bisect(self._bounds, start) - 1  # searchsorted would give up the GIL
        for k in range(first, bisect.bisect_left(self._bounds, stop, first)):
            at, end = self._bounds[k : k + 2].tolist()
            if not self.stored:
                yield self._arrays(None, min(end, stop) - max(at, start))
                continue
            if small:
                batches = self.file.batches(handle, k, self.stored, self.field, self.form.ragged)
            else:
                batches = iter([self.file.chunk(handle, k, self.stored, self.field)])
            for batch in batches:
                wanted = batch
                if at < start or at + len(batch) > stop:
                    wanted = batch[max(start - at, 0) : stop - at]
                at += len(batch)
                if len(wanted):
                    yield self._arrays(wanted, len(wanted))
                if at >= stop and at < end:
                    return
            if at != end:
                raise DataError(f"chunk {k:,} ends at row {at:,}, and no longer at {end:,}.")

    def _rows(self, arrays: list[Any]) -> Values:
        if not self.form_is_known and arrow().types.is_null(arrays[0].type):
            kind = arrow().binary() if self.text else arrow().from_numpy_dtype(self.form.dtype)
            if self.form.ragged and not self.text:
                kind = arrow().list_(kind)
            arrays = [arrow().nulls(len(arrays[0]), kind)]
        if not self.form_is_known and self.text and arrow().types.is_nested(arrays[0].type):
            arrays = [json_texts(arrays[0])]  # empty lists, where other parts have lists of text
        values, lengths = self._convert(arrays)
        if len(values) and values.shape[1:] != self.form.shape:
            raise uneven_lists(self.keys[0])
        values = convert(values.reshape(len(values), *self.form.shape), self.form.dtype)
        if lengths is None:
            return values
        return unchecked_ragged(values, offsets_of(lengths))

    def open(self) -> contextlib.AbstractContextManager[Any]:
        return self.file.open()

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        k = bisect.bisect(self._bounds, start) - 1
        if self.stored and self._bounds[k : k + 2].tolist() == [start, stop]:  # one whole chunk
            chunk = self.file.chunk(handle, k, self.stored, self.field)
            return self._rows(self._arrays(chunk, stop - start))
        batches = self._batches(handle, start, stop, small=False)
        found: list[Any] = [self._rows(arrays) for arrays in batches]
        if len(found) == 1:
            return found[0]  # type: ignore[no-any-return]
        if self.form.ragged:
            return join_rows([row for piece in found for row in piece])
        return np.concatenate(found)

    def read_chunks(self, handle: Any, chunks: Sequence[tuple[int, int]]) -> list[Values]:
        table = None
        if self.stored and len(chunks) > 1:
            numbers = [bisect.bisect(self._bounds, start) - 1 for start, _ in chunks]
            table = self.file.joined_chunks(handle, numbers, self.stored, self.field)
        bounds = [0, *itertools.accumulate(stop - start for start, stop in chunks)]
        if table is None or len(table) != bounds[-1]:
            return super().read_chunks(handle, chunks)
        rows = self._rows(self._arrays(table, len(table)))
        return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        step = self.form.piece_rows
        with self.file.open(loading=True) as handle:
            for arrays in self._batches(handle, start, stop, small=True):
                for first in range(0, len(arrays[0]), step):
                    piece = arrays
                    if len(arrays[0]) > step:
                        piece = [array[first : first + step] for array in arrays]
                    rows = self._rows(piece)
                    if isinstance(rows, Ragged):
                        yield rows
                    else:
                        out = into(len(rows))
                        out[...] = rows
                        yield out
