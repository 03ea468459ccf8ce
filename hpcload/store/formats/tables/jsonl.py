"""JSON Lines, with an object a line, and JSON files that are one array of objects."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.field import Field, as_text
from hpcload.store.formats.source import Catalog, Source
from hpcload.store.formats.tables import json_arrow, json_values, lines
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_cells import matches
from hpcload.store.formats.tables.json_members import Member, catalog_of, members_of
from hpcload.store.formats.tables.json_values import Place, ValueSummary
from hpcload.store.formats.tables.lines import Block, Lines, Request, Survey, Text
from hpcload.store.schema import Name

_DEEPEST = 256  # levels of lists and objects. Python's parser gives up at about 1,000
_decode = json.JSONDecoder().raw_decode
_decode_huge = json.JSONDecoder(parse_float=json_values.float_or_huge).raw_decode
_LONG_EXPONENT = r"\d[eE]\+?\d{3,}\s*[,\]}]"


def _column(records: list[Any], steps: Sequence[str]) -> list[Any]:
    """Return the member that `steps` lead to in each record, or None where it is absent."""
    for step in steps:
        records = [None if each is None else each.get(step) for each in records]
    return records


def _member(structs: Any, name: str) -> Any:
    return structs.flatten()[structs.type.get_field_index(name)]  # with the structs' own nulls


def _struct_of(members: Sequence[tuple[Sequence[str], Any]]) -> Any:
    """Return the type that has just these members, each given by its steps and its type."""
    groups = collections.defaultdict(list)
    for steps, kind in members:
        if not steps:
            return kind
        groups[steps[0]].append((steps[1:], kind))
    return arrow().struct([(name, _struct_of(group)) for name, group in groups.items()])


class JsonLines(Lines):
    """The members of the objects are the columns. One that a row lacks is null there."""

    format = "JSON Lines"
    _between = re.compile(r"[ \t\r\n]*")
    _advice = "JSON Lines has an object a line, with no commas or brackets between them."
    members: Mapping[str, Member] = {}
    listing = Catalog([])
    # Of an excerpt, which is parsed only once:
    _keys: Sequence[str] | None = None
    _structs: Any = None
    _dicts: list[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_structs": None, "_dicts": None}

    def excerpt(self, text: Text, keys: Sequence[str] | None = None) -> Self:
        other = super().excerpt(text)
        other._keys = keys  # noqa: SLF001 - of this class
        return other

    def _is_wanted(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self._keys or ())

    def presumed(self, key: str, field: Field) -> list[Survey]:
        member = self.members.get(key)
        if key in self.partition or (member is not None and member.values.filled):
            return []
        value: Any = 0
        if as_text(field) or (field.dtype is None and isinstance(field.missing, str)):
            value = ""
        elif field.dtype is None or (member is None and field.missing is None):
            return []
        elif isinstance(field.missing, list):
            value = []
        if member is None and field.missing is None:  # it is more likely misspelt
            return []
        steps = key.split(".") if member is None else member.steps
        for step in reversed(steps):
            value = {step: value}
        return [Survey(0, ValueSummary([value], ("", 0)))]

    def _records(self, data: bytes, at: int, decode: Any = _decode) -> Iterator[tuple[int, Any]]:
        """Yield the objects of a chunk, each with its place in the decoded text."""
        text = self.decoded(data, at)
        skip: Any = self._between.match
        start = skip(text).end()
        while start < len(text):
            try:
                record, end = decode(text, start)
                if type(record) is not dict:
                    raise ValueError("it is no object")
            except RecursionError:
                raise self._too_deep(self.line_at(at) + text.count("\n", 0, start)) from None
            except ValueError as error:
                line = self.line_at(at) + text.count("\n", 0, start)
                shown = text[start : start + 60].partition("\n")[0]
                raise DataError(
                    f"line {line:,} is not one whole JSON object ({getattr(error, 'msg', error)}): "
                    f"{shown!r}. {self._advice}"
                ) from None
            yield start, record
            start = skip(text, end).end()

    def _objects(self, data: bytes, at: int) -> list[Any]:
        """Return the objects of a chunk: in one call, if each has a line of its own."""
        rows = self.decoded(data, at).rstrip().split("\n")
        with contextlib.suppress(ValueError, RecursionError):  # `_records` finds the line
            found: list[Any] = json.loads(f"[{','.join(rows)}]")
            if len(found) == len(rows) and set(map(type, found)) == {dict}:
                return found
        return [record for _, record in self._records(data, at)]

    def _too_deep(self, line: int) -> DataError:
        return DataError(
            f"line {line:,} is nested deeper than the limit of {_DEEPEST} levels. Remove or "
            "flatten that member."
        )

    def line_of(self, data: bytes, at: int, row: int) -> int:
        start = [start for start, _ in self._records(data, at)][row]
        return self.line_at(at) + self.decoded(data, at).count("\n", 0, start)

    def survey(self, data: bytes, at: int) -> Survey:
        self.decoded(data, at)  # which refuses invalid UTF-8
        is_wanted = None
        if self._keys is not None:
            is_wanted = functools.cache(self._is_wanted)
        regular = None
        if self.has_lines:
            regular = json_arrow.surveyed(data, (self.path, at), is_wanted)
        if regular is not None:
            structs, values = regular
            if self.excerpt_text is not None:
                self._structs = structs
            return Survey(len(structs), values)
        records = self._objects(data, at)
        places, depths = json_values.brackets(data)
        too_deep = places[depths > _DEEPEST]
        if len(too_deep):
            raise self._too_deep(self.line_at(at + int(too_deep[0])))
        if is_wanted is not None:
            records = [{k: v for k, v in each.items() if is_wanted(k)} for each in records]
        if self.excerpt_text is not None:
            self._dicts = records
        return Survey(len(records), ValueSummary(records, (self.path, at)))

    def columns_to_json(self, columns: ValueSummary) -> Any:
        return columns.to_json()

    def columns_from_json(self, kept: Any) -> ValueSummary:
        return ValueSummary.from_json(kept)

    def settle(self, files: Sequence[Any], surveys: Sequence[Sequence[Survey]]) -> None:
        root = ValueSummary([], (self.path, 0))
        for chunks in surveys:
            for chunk in chunks:
                root.join(chunk.columns)
        members = members_of(root)
        listing = catalog_of(members, root)
        text = arrow().string()
        types = arrow().schema(
            [(key, text if each.kind is None else each.kind) for key, each in members.items()]
        )
        for file in files:
            file.members = members
            file.listing = listing
            file.types = types

    def catalog(self) -> Catalog:
        folders = [key for key in self.partition if key not in self.members]
        return self.listing._replace(keys=[*self.listing.keys, *folders])

    def source(self, name: Name, field: Field) -> Source:
        source = super().source(name, field)
        keys = self.stored_keys(source)
        if not as_text(field):
            for key in keys:
                self._check_numbers(key, field)
        self.register(keys, field)
        spellings = {f"spelling of {key!r}": self.read_as(key, field) for key in keys}
        source.meaning = {**source.meaning, **spellings}
        return source

    def _check_numbers(self, key: str, field: Field) -> None:
        values = self.members[key].values
        self._refuse(
            key,
            values.stray_text_at(),
            lambda value: type(value) is str,
            "which is text among numbers. Write a number or null there, or give dtype=str for each "
            "row's own JSON.",
        )
        if field.dtype is None or field.dtype.kind not in "fc":
            self._refuse(
                key,
                values.rounded_at(),
                json_values.is_wide,
                "which float64 may round, and no integer dtype holds the whole column. Give "
                'dtype=str to keep the digits, or dtype="f8" to round them.',
            )

    def _refuse(
        self, key: str, place: Place | None, shows: Callable[[Any], bool], advice: str
    ) -> None:
        """Raise for the first value that `shows` a flaw, if its place is in this file."""
        if place is None or place[0] != self.path or place[1] not in self.places[:-1]:
            return
        at = place[1]
        with self.open() as reader:
            data = reader.text(int(self.places.searchsorted(at)))
        values = _column([each for _, each in self._records(data, at)], self.members[key].steps)
        row = next(k for k, value in enumerate(values) if shows(value))
        line = self.line_of(data, at, row)
        raise DataError(f"line {line:,} of column {key!r} has {values[row]!r:.80}, {advice}")

    def read_as(self, key: str, field: Field) -> str:
        member = self.members[key]
        if member.kind is None or (as_text(field) and member.values.types != {str}):
            return "json"
        return "typed"

    def parse(self, data: bytes, at: int, requests: Sequence[Request]) -> list[Any]:
        wanted = list(dict.fromkeys(each for request in requests for each in request))
        arrays = self._from_survey(wanted)
        if arrays is None and self._dicts is None:
            arrays = self._by_arrow(data, wanted)
        if arrays is None:
            arrays = self._by_python(data, at, wanted)
        found = dict(zip(wanted, arrays, strict=True))
        batches = []
        for request in requests:
            columns = [found[each] for each in request]
            batches.append(arrow().RecordBatch.from_arrays(columns, [key for key, _ in request]))
        return batches

    def _from_survey(self, wanted: Sequence[tuple[str, str]]) -> list[Any] | None:
        """Return the columns of an excerpt, if pyarrow has parsed them all as they are wanted."""
        if self._structs is None:
            return None
        arrays = []
        for key, how in wanted:
            array = self._structs
            for step in self.members[key].steps:
                if not arrow().types.is_struct(array.type) or array.type.get_field_index(step) < 0:
                    return None
                array = _member(array, step)
            if how == "json" or array.type != self.members[key].kind:
                return None
            arrays.append(array)
        return arrays

    def _by_arrow(self, data: bytes, wanted: Sequence[tuple[str, str]]) -> list[Any] | None:
        """Parse plain columns without the GIL, if pyarrow can."""
        pa = arrow()
        members = [self.members[key] for key, _ in wanted]
        for (_, how), member in zip(wanted, members, strict=True):
            if how == "json" or re.search("null|fixed", str(member.kind)):
                return None
        reader = require("pyarrow.json", "parquet")
        schema = pa.schema(list(_struct_of([(member.steps, member.kind) for member in members])))
        with contextlib.suppress(pa.ArrowInvalid):  # at a repeated key or half a surrogate pair
            table = reader.read_json(
                pa.BufferReader(data),
                reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
                reader.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            )
            table.validate(full=True)
            structs = table.to_struct_array().combine_chunks()
            return [functools.reduce(_member, member.steps, structs) for member in members]
        return None

    def _check_range(self, data: bytes, at: int, keys: Sequence[str]) -> None:
        """Refuse a number such as 1e999, which Python's parser makes infinite."""
        if not matches(arrow().scalar(data), _LONG_EXPONENT).as_py():
            return
        records = [record for _, record in self._records(data, at, _decode_huge)]
        for key in keys:
            values = _column(records, self.members[key].steps)
            for row, digits in enumerate(map(json_values.huge_in, values)):
                if digits is not None:
                    raise DataError(
                        f"line {self.line_of(data, at, row):,} of column {key!r} has {digits:.80}, "
                        "which float64 cannot hold. Write it as text, or as Infinity."
                    )

    def _by_python(self, data: bytes, at: int, wanted: Sequence[tuple[str, str]]) -> list[Any]:
        self._check_range(data, at, [key for key, _ in wanted])
        records = self._dicts or self._objects(data, at)
        arrays = []
        for key, how in wanted:
            values = _column(records, self.members[key].steps)
            if how == "json":
                arrays.append(json_values.as_json(values))
                continue
            try:
                arrays.append(json_values.as_array(values, self.members[key].kind))
            except UnicodeEncodeError as error:
                line = self.line_of(data, at, values.index(error.object))
                raise DataError(
                    f"line {line:,} of column {key!r} has {error.object[error.start]!r}, which is "
                    "half a surrogate pair and has no UTF-8. Remove it, or the line."
                ) from None
        return arrays


class JsonArray(JsonLines):
    """One array of objects, on any number of lines."""

    format = "JSON"
    has_lines = False
    _between = re.compile(r"[ \t\r\n]*,?[ \t\r\n]*")
    _advice = "A JSON file must be one array of objects, or have an object a line."

    def __init__(self, path: str, compressed: bool) -> None:
        super().__init__(path, compressed)
        with self.open() as reader:
            self.start = reader.stream().read(4096).index(b"[") + 1

    def blocks(self, numbers: range) -> Iterator[Block]:
        at = self.start
        data = b""
        with self.open() as reader:
            stream = reader.stream()
            stream.seek(at)
            while True:
                # Doubling, so that a long row is scanned in linear time.
                more = stream.read(max(lines.CHUNK_BYTES, len(data)))
                data += more
                places, depths = json_values.brackets(data)
                array_ends = places[depths < 0]
                if len(array_ends):
                    end = int(array_ends[0])
                    if (data[end + 1 :] + stream.read(4096)).strip():
                        line = self.line_at(at + end)
                        raise DataError(f"it goes on after the array that ends at line {line:,}.")
                    yield Block((None, None), (False, False), at + end)
                    return
                row_ends = places[depths == 0]
                if len(row_ends):
                    end = int(row_ends[-1])
                    at += end + 1
                    data = data[end + 1 :]
                    yield Block((at, None), (False, False), at)
                if len(data) >= lines.LONGEST_ROW:
                    raise self.too_long(at)
                if not more:
                    list(self._records(data, at))  # which names the row that is not whole
                    raise DataError(
                        f"it is truncated: its array is open at line {self.line_at(at):,}."
                    )

    def _objects(self, data: bytes, at: int) -> list[Any]:
        return [record for _, record in self._records(data, at)]

    def _by_arrow(self, data: bytes, wanted: Sequence[tuple[str, str]]) -> None:
        return None
