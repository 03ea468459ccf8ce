"""Call the user's function on one batch, and check that all calls give the same forms.

`from_map` makes one `Mapper` on each rank. Every call of the function goes through `Mapper.call`,
which is local.
"""

import array
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError, DataError, HpcloadError
from hpcload.store.formats.source import BYTES
from hpcload.store.ragged import Ragged, join_bytes, join_rows, offsets_of
from hpcload.store.rows import Rows, Stretch
from hpcload.store.schema import FieldInfo, Name, Values
from hpcload.store.sources.arrays import array_field
from hpcload.store.sources.inputs import check_fields
from hpcload.trees.arrays import kind_of

WHAT = "store.map"
Function = Callable[[dict[Any, Any]], Any]
Batch = dict[Name, Values]
_NO_ROWS = np.empty(0)  # stands for an empty list, which has no form


def readable(batch: Batch) -> Batch:
    """Leave out the fields that a stream could not read, which fail only if they are asked for."""
    if isinstance(batch, UserDict):
        return {name: rows for name, rows in batch.data.items() if not callable(rows)}
    return batch


def row_count(batch: Batch) -> int:
    """Return the rows of a batch, which may have no fields."""
    return len(next(iter(readable(batch).values()), ()))


def form_of(rows: Values) -> FieldInfo:
    """Return the form of one field of a batch."""
    if isinstance(rows, Ragged):
        return FieldInfo.of(rows.values.dtype, rows.values.shape[1:], ragged=True)
    return FieldInfo.of(rows.dtype, rows.shape[1:])


def elements(rows: Values) -> Any:
    """Return a fixed field's rows, or a ragged field's values."""
    if isinstance(rows, Ragged):
        return rows.values
    return rows


def _integer_lists(given: list[Any]) -> Ragged | None:
    """Join lists of ints, as tokenizers give, several times faster than by an array a row."""
    first = next(filter(None, given), [None])
    if type(first[0]) is not int:
        return None
    values = array.array("q")
    try:
        for row in given:
            values.fromlist(row)
    except (TypeError, OverflowError):
        return None
    return Ragged(np.frombuffer(values, np.int64), offsets_of(list(map(len, given))))


def _on_host(given: Any) -> Any:
    """Return a tensor of any device as an array. Floats that NumPy lacks become float32."""
    if isinstance(given, np.ndarray | np.generic) or not hasattr(given, "device"):
        return given
    kind = kind_of(given)
    if kind.NAME != "tensor":
        return given
    numbers = kind.numbers(given)
    if kind.dtype_name(given) == "float16":
        return numbers.astype(np.float16)
    return numbers


def _as_rows(name: Name, given: Any) -> Values:
    if isinstance(given, Ragged):
        given = Ragged(np.asarray(_on_host(given.values)), given.offsets)
    elif isinstance(given, list | tuple):
        kinds = set(map(type, given))
        if kinds == {str}:
            return join_bytes([text.encode() for text in given])
        if kinds == {list}:
            integers = _integer_lists(list(given))
            if integers is not None:
                return integers
        given = list(map(_on_host, given))
    form, rows = array_field(name, _on_host(given))
    if form is None:
        return _NO_ROWS
    values: Values = join_rows(rows) if isinstance(rows, list) else rows
    return values


def _as_batch(made: Any) -> Batch:
    if isinstance(made, Mapping) and not made:
        return {}
    check_fields(made)
    if len(set(map(str, made))) < len(made):
        raise ArgumentError(f"The fields {list(made)} must be spelled differently.")
    batch = {name: _as_rows(name, made[name]) for name in made}
    first = next(iter(batch))
    for name, rows in batch.items():
        if len(rows) != len(batch[first]):
            raise DataError(
                f"field {name!r} has {len(rows):,} rows but {first!r} has {len(batch[first]):,}. "
                "All fields of one call need as many rows."
            )
    return batch


class Forms:
    """The forms of the function's output. A field is in `sure` once it has had any values."""

    def __init__(self) -> None:
        self.forms: dict[Name, FieldInfo | None] = {}
        self.sure: set[Name] = set()
        self.has_rows = False

    def see(self, batch: Batch) -> None:
        """Add one call's fields, unless they differ from those of earlier calls."""
        other = Forms()
        other.has_rows = row_count(batch) > 0
        for name, rows in batch.items():
            other.forms[name] = None if rows is _NO_ROWS else form_of(rows)
            if len(elements(rows)):
                other.sure.add(name)
        self.add(other)

    def add(self, other: "Forms") -> None:
        """Add those of later rows. Calls without rows count only while there are no others."""
        if not self.has_rows and (other.has_rows or not self.forms):
            self.forms = dict(other.forms)
            self.sure = set(other.sure)
            self.has_rows = other.has_rows
        if not other.has_rows:
            return
        if other.forms.keys() != self.forms.keys():
            raise DataError(f"it gave the fields {list(other.forms)}, not {list(self.forms)}.")
        for name, form in other.forms.items():
            known = self.forms[name]
            assert form is not None and known is not None
            both_sure = name in self.sure and name in other.sure
            if form.ragged != known.ragged or (both_sure and form != known):
                raise DataError(f"field {name!r} is {form}, but was {known} for earlier rows.")
        for name in other.sure - self.sure:
            self.forms[name] = other.forms[name]
            self.sure.add(name)

    def settled(self, source: Mapping[Name, FieldInfo]) -> dict[Name, FieldInfo]:
        """Return the result's forms. Where no call has shown one, it is the source's."""
        if not self.forms:
            return dict(source)
        return {
            name: form or source.get(name) or form_of(_NO_ROWS) for name, form in self.forms.items()
        }


def _cause(error: BaseException, rows: Rows) -> str:
    """Describe an error of the function, with a hint for the commonest: taking bytes for str."""
    if isinstance(error, HpcloadError):
        return str(error)
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, TypeError | AttributeError | ValueError) and BYTES in rows.schema.values():
        text += " (Text comes as UTF-8 bytes: use row.tobytes().decode() on each row.)"
    return text


class Mapper:
    """A function, and the rows that it is to be given. Only the main thread calls it."""

    def __init__(self, rows: Rows, function: Function, batch_size: int) -> None:
        self.rows = rows
        self.function = function
        self.batch_size = batch_size
        self.stretches = rows.stretches(batch_size)
        self.size = sum(stretch.size for stretch in self.stretches)

    def call(self, batch: Batch, stretch: Stretch, first_row: int, forms: Forms) -> Batch:
        """Return what the function makes of a batch that begins at that row of its stretch."""
        count = row_count(batch)
        try:
            made = _as_batch(self.function(batch))
            forms.see(made)
        except (Exception, SystemExit) as error:
            where = stretch.describe(first_row, count)
            raise DataError(f"map failed on {where}: {_cause(error, self.rows)}") from error
        return made
