"""The fast survey of JSON Lines, by pyarrow, where the first rows show all keys and types."""

import collections
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcload.extras import require
from hpcload.store.formats.tables import json_values
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_cells import matches
from hpcload.store.formats.tables.json_values import Place, ValueSummary

_DEEPEST = 8
_FIRST_ROWS = 16
_NULL = r"[:,\[]\s*null"  # or a text that looks like one


class _IrregularError(ValueError):
    """pyarrow may read these rows otherwise than Python, so Python's parser must survey them."""


def _type_of(values: list[Any], depth: int = 0) -> Any:
    pa = arrow()
    types = set(map(type, values))
    if types == {int, float}:
        return pa.float64()
    if len(types) != 1 or depth > _DEEPEST:
        raise _IrregularError
    if types == {list}:
        return pa.list_(_type_of([item for each in values for item in each], depth + 1))
    if types == {dict}:
        members = json_values.by_key(values)
        if not 0 < len(members) <= json_values.MOST_OPTIONAL:
            raise _IrregularError
        return pa.struct([(key, _type_of(each, depth + 1)) for key, each in members.items()])
    if types == {type(None)}:
        raise _IrregularError
    return {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}[types.pop()]


def _summary(array: Any, place: Place, has_null: Callable[[], bool]) -> ValueSummary:
    pa = arrow()
    if array.null_count:
        if has_null():  # pyarrow does not tell a null from an absent key
            raise _IrregularError
        array = array.drop_null()
    values = ValueSummary([], place)
    kind: type = bool
    if pa.types.is_struct(array.type):
        kind = dict
        for field, member in zip(array.type, array.flatten(), strict=True):
            values.members[field.name] = _summary(member, place, has_null)
    elif pa.types.is_list(array.type):
        kind = list
        values.lengths = set(pa.compute.min_max(array.value_lengths()).as_py().values())
        items = array.flatten()
        if pa.types.is_struct(items.type) or pa.types.is_string(items.type):
            values.items = json_values.items_of([{}], place, 0)
        else:
            values.items = _summary(items, place, has_null)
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
) -> tuple[Any, ValueSummary] | None:
    """Return a chunk as an array of structs, and its summary, if pyarrow reads it as Python does.

    With `is_wanted`, other keys are skipped, whatever they hold.
    """
    pa = arrow()
    reader = require("pyarrow.json", "parquet")
    data = data.rstrip()
    text = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(text == ord("\n"))
    if not data.startswith(b"{") or (text[ends + 1] != ord("{")).any():
        return None
    try:
        first = data[: ends[_FIRST_ROWS]] if len(ends) > _FIRST_ROWS else data
        records = list(map(json.loads, first.split(b"\n")))
        if is_wanted is not None:
            records = [{k: v for k, v in each.items() if is_wanted(k)} for each in records]
        table = reader.read_json(
            pa.BufferReader(data),
            reader.ReadOptions(use_threads=False, block_size=len(data) + 1),
            reader.ParseOptions(
                explicit_schema=pa.schema(list(_type_of(records))),
                unexpected_field_behavior="error" if is_wanted is None else "ignore",
            ),
        )
        table.validate(full=True)
        if len(table) != len(ends) + 1:
            return None
        rows = table.to_struct_array().chunk(0)
        has_null = functools.cache(lambda: matches(pa.scalar(data), _NULL).as_py())
        return rows, _summary(rows, place, has_null)
    except (ValueError, RecursionError, pa.ArrowException):
        return None
