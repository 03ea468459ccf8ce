"""What Parquet, Arrow, CSV and JSON Lines have in common: Arrow columns in chunks of rows."""

import abc
import bisect
import contextlib
import json
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.field import Field, as_text, conversion, refuse
from hpcload.store.formats.source import Batches, Catalog, File, Into, Source, pick_key
from hpcload.store.formats.tables.arrow_values import Converter, arrow, uneven_lists
from hpcload.store.ragged import Ragged, join_rows, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name, Values, unchecked_ragged

Column = tuple[str, ...]  # a column's name, and the members of structs below it


class Table(File):
    """A file of columns. `handle` is what `open` gives."""

    partition: Mapping[str, int | str | None] = {}  # columns that the folders' names give
    seekable = True
    untyped = False  # its columns are text, whose types are inferred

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

    def batches(
        self, handle: Any, number: int, columns: Sequence[Column], field: Field, ragged: bool
    ) -> Iterator[Any]:
        """Yield the same in pieces, if the format has smaller ones."""
        yield self.chunk(handle, number, columns, field)

    def layout(self, handle: Any, column: Column) -> Batches | None:
        """Return where a column's values lie, if they need no decoding and have no nulls."""
        return None

    def remark(self, column: Column) -> str | None:
        """Return what to warn of, if a column may not be what its writer meant."""
        return None

    def columns(self, handle: Any) -> dict[str, tuple[Column, Any]]:
        """Return the place and the type of each key."""
        found: dict[str, tuple[Column, Any]] = {}
        level: list[tuple[Column, Any]] = [((f.name,), f.type) for f in self.schema(handle)]
        for place, kind in level:  # it grows, so that a name with a dot comes before a member
            found.setdefault(".".join(place), (place, kind))
            if arrow().types.is_struct(kind):
                level += [((*place, member.name), member.type) for member in kind]
        for key, value in self.partition.items():
            found.setdefault(key, ((key,), _partition_type(value)))
        return found

    def catalog(self) -> Catalog:
        with self.open(True) as handle:
            columns, types = self.columns(handle), arrow().types
        keys, left_out = [], {}
        for key, (place, kind) in columns.items():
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


def _partition_type(value: int | str | None) -> Any:
    return arrow().int32() if type(value) is int else arrow().scalar(value).type


def set_partitions(tables: Sequence[Table], root: str) -> None:
    """Give the tables the columns that folders such as year=2024 below `root` stand for."""
    named = []
    for table in tables:
        steps = [step.partition("=") for step in table.path.removeprefix(root).split("/")[:-1]]
        named.append({k: urllib.parse.unquote(v) for k, equals, v in steps if equals})
    partitions: list[dict[str, int | str | None]] = [{} for _ in tables]
    for key in dict.fromkeys(key for each in named for key in each):
        texts = [None if (v := n.get(key)) == "__HIVE_DEFAULT_PARTITION__" else v for n in named]
        whole = all(t is None or (t.removeprefix("-").isdecimal() and len(t) < 10) for t in texts)
        for partition, text in zip(partitions, texts, strict=True):
            partition[key] = int(text) if whole and text is not None else text
    for table, partition in zip(tables, partitions, strict=True):
        table.partition = partition


def _class_names(schema: Any, column: Column) -> tuple[str, ...] | None:
    """Return the names of a ClassLabel of Hugging Face's."""
    feature = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    for step in ("info", "features", *column):
        feature = feature.get(step) if isinstance(feature, dict) else None
    while isinstance(feature, dict) and "feature" in feature:  # a list of labels
        feature = feature["feature"]
    labelled = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    return tuple(feature["names"]) if labelled else None


class Columns(Source):
    """One column of a table, or several as a matrix."""

    def __init__(self, file: Table, handle: Any, name: Name, field: Field) -> None:
        super().__init__(file)
        self.file, self.field, self.seekable = file, field, file.seekable
        known, schema = file.columns(handle), file.schema(handle)
        self.matrix = isinstance(field.key, tuple)
        given = field.key if isinstance(field.key, tuple) else [field.key]
        if field.key is None and name not in known and len(schema.names) == 1:
            given = schema.names
        self.keys = [pick_key(list(known), key, name) for key in given]
        self.places = [known[key][0] for key in self.keys]
        self.stored = [place for place in self.places if place[0] in schema.names]
        self.constant = {place[0] for place in self.places if place not in self.stored}
        for place in self.stored:
            if schema.names.count(place[0]) > 1:
                raise DataError(f"it has several columns named {place[0]!r}. Rename them.")
        self._bounds, self._nbytes = file.measure(handle, self.stored)
        self.rows, self.chunk_rows = (
            int(self._bounds[-1]),
            int(np.diff(self._bounds).max(initial=1)),
        )
        self.remark = None if field.dtype is not None else file.remark(self.places[0])
        self.dtype = conversion(field)
        kinds = [known[key][1] for key in self.keys]
        self._find_form(handle, [arrow().string()] if as_text(field) and file.untyped else kinds)
        self.form = self.form._replace(categories=_class_names(schema, self.places[0]))
        meaning = {"class names": repr(self.form.categories)} if self.form.categories else {}
        if hasattr(kinds[0], "tz"):
            meaning["time zone"] = "UTC or another" if kinds[0].tz else "none"
        self.meaning = meaning
        if self.stored and not self.matrix and self.sure:
            self._use(file.layout(handle, self.places[0]), kinds[0])

    def _use(self, layout: Batches | None, kind: Any) -> None:
        parsed = self.dtype is not None and Converter("", None, None).is_text(kind)
        if layout is not None and not parsed:
            self.layout, self.chunk_rows = layout, 1
            self.decoder = Decoder(dtype=self.form.dtype, missing=self.field.missing)

    def _find_form(self, handle: Any, kinds: list[Any]) -> None:
        empty = [arrow().nulls(0, kind) for kind in kinds]
        self.text = not self.matrix and self._converter(0).is_text(empty[0].type)
        values, lengths = self._convert(empty)
        self.form = FieldInfo.of(values.dtype, (), ragged=True)  # for now, to read little at a time
        self.sure = not str(empty[0].type).rstrip(">").endswith("null")
        if 0 in values.shape[1:]:  # lists within lists: only the data tells their length
            for batch in self._batches(handle, 0, self.rows, True):
                if (values := self._convert(batch)[0]).size:
                    break
            self.sure = lengths is None or values.size > 0
        self.form = FieldInfo.of(values.dtype, values.shape[1:], lengths is not None)
        self.dtype = self.form.dtype if self.matrix else self.dtype

    @property
    def nbytes(self) -> int:
        return self._nbytes if self.form.ragged else super().nbytes

    def bounds(self) -> Indices:
        return self._bounds

    def reconcile(self, parts: Sequence[Any]) -> None:
        told = next((part for part in parts if part.sure), self)
        for part in parts:
            if not part.sure:
                part.form, part.text = told.form, told.text

    def _converter(self, k: int) -> Converter:
        return Converter(self.keys[k], self.dtype, self.field.missing)

    def _arrays(self, batch: Any, rows: int) -> list[Any]:
        arrays = []
        for name, *members in self.places:
            if name in self.constant:
                value = self.file.partition[name]
                arrays.append(arrow().repeat(arrow().scalar(value, _partition_type(value)), rows))
                continue
            array = batch.column(name)
            if hasattr(array, "chunks"):
                array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
            for member in members:  # flatten hands the struct's own nulls down
                array = array.flatten()[array.type.get_field_index(member)]
            arrays.append(array)
        return arrays

    def _convert(self, arrays: list[Any]) -> tuple[NDArray[Any], Indices | None]:
        if not self.matrix:
            return self._converter(0)(arrays[0])
        columns = [self._converter(k)(array) for k, array in enumerate(arrays)]
        for key, (values, lengths) in zip(self.keys, columns, strict=True):
            if lengths is not None or values.shape != columns[0][0].shape:
                raise DataError(
                    f"column {key!r} holds text or lists, and a matrix needs numbers in columns of "
                    "one shape. Make it a field of its own."
                )
        return np.stack([values for values, _ in columns], 1), None

    def _batches(self, handle: Any, start: int, stop: int, small: bool) -> Iterator[list[Any]]:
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
                inside = start <= at and at + len(batch) <= stop
                wanted, at = (
                    batch if inside else batch[max(start - at, 0) : stop - at],
                    at + len(batch),
                )
                if len(wanted):
                    yield self._arrays(wanted, len(wanted))
                if at >= stop and at < end:
                    return
            if at != end:
                raise DataError(f"chunk {k:,} ends at row {at:,}, and no longer at {end:,}.")

    def _rows(self, arrays: list[Any]) -> Values:
        if not self.sure and arrow().types.is_null(arrays[0].type):
            kind = arrow().binary() if self.text else arrow().from_numpy_dtype(self.form.dtype)
            lists = self.form.ragged and not self.text
            arrays = [arrow().nulls(len(arrays[0]), arrow().list_(kind) if lists else kind)]
        values, lengths = self._convert(arrays)
        if len(values) and values.shape[1:] != self.form.shape:
            raise uneven_lists(self.keys[0])
        values = values.reshape(len(values), *self.form.shape).astype(self.form.dtype, copy=False)
        return values if lengths is None else unchecked_ragged(values, offsets_of(lengths))

    def open(self) -> contextlib.AbstractContextManager[Any]:
        return self.file.open()

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        k = bisect.bisect(self._bounds, start) - 1
        if self.stored and self._bounds[k : k + 2].tolist() == [start, stop]:  # as the cache asks
            chunk = self.file.chunk(handle, k, self.stored, self.field)
            return self._rows(self._arrays(chunk, stop - start))
        found: list[Any] = [self._rows(a) for a in self._batches(handle, start, stop, False)]
        if len(found) == 1:
            return found[0]  # type: ignore[no-any-return]
        return (
            join_rows([r for f in found for r in f]) if self.form.ragged else np.concatenate(found)
        )

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        with self.file.open(True) as handle:
            for arrays in self._batches(handle, start, stop, True):
                for first in range(0, len(arrays[0]), step := self.form.piece_rows):
                    rows = self._rows([array[first : first + step] for array in arrays])
                    if not isinstance(rows, Ragged):
                        rows, values = into(len(rows)), rows
                        rows[...] = values
                    yield rows
