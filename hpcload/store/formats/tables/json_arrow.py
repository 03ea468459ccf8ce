"""Survey JSON Lines with pyarrow, where all rows have the keys and the types of the first."""

import collections
import json
from collections.abc import Callable
from typing import Any

from hpcload.extras import require
from hpcload.store.formats.tables import json_values
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.json_values import Place, Values

_DEEPEST = 8


class _IrregularError(ValueError):
    """Only Python's parser tells enough of these rows."""


def _type_of(value: Any, depth: int = 0) -> Any:
    pa = arrow()
    plain = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    if type(value) in plain:
        return plain[type(value)]
    if not value or depth > _DEEPEST:
        raise _IrregularError
    if type(value) is list:
        return pa.list_(_type_of(value[0], depth + 1))
    return pa.struct([(key, _type_of(each, depth + 1)) for key, each in value.items()])


def _summary(array: Any, place: Place) -> Values:
    pa = arrow()
    if array.null_count:  # pyarrow does not tell a null from an absent key
        raise _IrregularError
    values = Values([], place)
    kind: type = bool
    if pa.types.is_struct(array.type):
        kind = dict
        for field, member in zip(array.type, array.flatten(), strict=True):
            values.members[field.name] = _summary(member, place)
    elif pa.types.is_list(array.type):
        kind = list
        values.lengths = set(pa.compute.min_max(array.value_lengths()).as_py().values())
        items = array.flatten()
        if pa.types.is_struct(items.type) or pa.types.is_string(items.type):
            values.items = json_values.items_of([{}], place, 0)
        else:
            values.items = _summary(items, place)
    elif pa.types.is_string(array.type):
        kind = str
        values.note_texts(array.filter(pa.compute.less(pa.compute.binary_length(array), 32)), place)
    elif pa.types.is_integer(array.type):
        kind = int
        extremes = pa.compute.min_max(array).as_py()
        values.note_integers(extremes["min"], extremes["max"], place)
    elif pa.types.is_floating(array.type):
        kind = float
        if not (abs(array.to_numpy()) < json_values.EXACT).all():  # NaN, or a rounded integer
            raise _IrregularError
    values.counts = collections.Counter({kind: len(array)})
    return values


def surveyed(
    data: bytes, place: Place, is_wanted: Callable[[str], bool] | None
) -> tuple[Any, Values] | None:
    """Return a chunk as an array of structs, and its summary, if pyarrow reads it as Python does.

    With `is_wanted`, other keys are passed over, whatever they hold.
    """
    pa = arrow()
    reader = require("pyarrow.json", "parquet")
    data = data.rstrip()
    end = data.find(b"\n")
    first = data[:end] if end >= 0 else data
    lines = data.count(b"\n") + 1
    between = b"}\r\n{" if first.endswith(b"\r") else b"}\n{"
    if not data.startswith(b"{") or data.count(between) != lines - 1:
        return None
    try:
        record = json.loads(first)
        if is_wanted is not None:
            record = {key: value for key, value in record.items() if is_wanted(key)}
        table = reader.read_json(
            pa.BufferReader(data),
            reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
            reader.ParseOptions(
                explicit_schema=pa.schema(list(_type_of(record))),
                unexpected_field_behavior="error" if is_wanted is None else "ignore",
            ),
        )
        table.validate(full=True)
        if len(table) != lines:
            return None
        rows = table.to_struct_array().chunk(0)
        return rows, _summary(rows, place)
    except (ValueError, RecursionError, pa.ArrowException):
        return None
