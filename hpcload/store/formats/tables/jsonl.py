"""JSON Lines: an object a line."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import Catalog, Source
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.lines import Lines, Survey, decoded
from hpcload.store.formats.tables.table import Column
from hpcload.store.schema import Name

_MIXED = "its values are of several kinds, such as numbers and text"


def _parse(data: bytes, schema: Any = None) -> Any:
    reader = require("pyarrow.json", "parquet")
    others = "infer" if schema is None else "ignore"
    return reader.read_json(
        arrow().BufferReader(data),
        reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
        reader.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )


def _undated(kind: Any) -> Any:
    """Arrow takes text for times in a chunk where all of it looks so. Text stays text."""
    pa = arrow()
    if pa.types.is_struct(kind):
        return pa.struct([(member.name, _undated(member.type)) for member in kind])
    if pa.types.is_list(kind):
        return pa.list_(_undated(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


class JsonLines(Lines):
    """The members of the objects are the columns. One that a line lacks is null there."""

    format = "JSON Lines"
    mixed: Mapping[str, str] = {}

    def survey(self, data: bytes, at: int) -> Survey:
        if not (text := decoded(data, at)).strip():
            return Survey(0, {})
        try:
            table = _parse(data)
        except arrow().ArrowInvalid:
            return self._explain(text, at)
        return Survey(len(table), {field.name: _undated(field.type) for field in table.schema})

    def _explain(self, text: str, at: int) -> Survey:
        """Name the bad line; or else the columns that have no one type, and spare the others."""
        rows, kinds = [], {}
        for number, line in enumerate(text.split("\n")):
            try:
                rows += [json.loads(line)] if line.strip() else []
                if line.strip() and not isinstance(rows[-1], dict):
                    raise ValueError("it is no object")
            except ValueError as error:
                raise DataError(
                    f"line {self.line_at(at) + number:,} is not one whole JSON object "
                    f"({getattr(error, 'msg', error)}): {line.strip()[:60]!r}. JSON Lines has an "
                    "object a line, with no commas or brackets between them."
                ) from None
        for key in dict.fromkeys(key for row in rows for key in row):
            try:
                kinds[key] = arrow().array([row.get(key) for row in rows]).type
            except (arrow().ArrowException, OverflowError):
                kinds[key] = None
        return Survey(len(rows), kinds)

    def settle(self, files: Sequence[Any], surveys: Sequence[Survey]) -> None:
        pa, columns, mixed = arrow(), [], {}
        for key in dict.fromkeys(key for survey in surveys for key in survey.columns):
            kinds = dict.fromkeys(s.columns[key] for s in surveys if key in s.columns)
            try:
                schemas = [pa.schema([(key, kind)]) for kind in kinds]
                columns.append(pa.unify_schemas(schemas, promote_options="permissive").field(0))
            except (pa.ArrowException, TypeError):
                mixed[key] = _MIXED
        types = pa.schema(columns)
        for file in files:
            file.types, file.mixed = types, mixed

    def catalog(self) -> Catalog:
        keys, left_out = super().catalog()
        return Catalog(keys, {**left_out, **self.mixed})

    def source(self, name: Name, field: Field) -> Source:
        for key in field.key if isinstance(field.key, tuple) else [str(field.key or name)]:
            if key in self.mixed or key.split(".")[0] in self.mixed:
                raise DataError(f"column {key!r} cannot be read: {_MIXED}.")
        return super().source(name, field)

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        names = dict.fromkeys(column[0] for column in columns)
        schema = arrow().schema(map(self.types.field, names))
        data = self.text(handle, number)
        try:
            return _parse(data, schema)
        except arrow().ArrowInvalid:  # Python writes NaN and Infinity, which are not JSON
            rows = [json.loads(line) for line in data.split(b"\n") if line.strip()]
            return arrow().Table.from_pylist(rows, schema)
