"""Match rows by a column: one that names files, or ids that two tables have.

Only `pairing.pair` calls this, within its one task of the spread. It reads the columns itself, and
is not collective.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.discovery import names
from hpcload.store.discovery.groups import Group
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats import registry
from hpcload.store.formats.derived import names_in
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import alone, blame, listed
from hpcload.store.schema import Values

_NAMING = re.compile(r"file|path|(?<!un)name|image|img|(?<![a-z])(id|key)(?![a-z])|id$", re.I)
_ID = re.compile(r"(.*[\W_])?(id|ID|uid|uuid|key)|.*[a-z]I[dD]|Id|(file_?)(name|path)?|path")
_TIME = re.compile(r"date|time|datetime|timestamp", re.I)
_LABELS = re.compile(r"class|label|categor|target", re.I)
_STEM = "__key__"  # of a tar's samples
_OTHER_COLUMNS = 16  # that are tried as file names although their own names do not suggest it
_FIRST_ROWS = 64  # that tell whether a column names files
_COMPARED_ROWS = 1 << 16
_LIST_THEM = "list the files in the order of the rows, in Field([...])."


class _Column:
    """A column of text, whole numbers or times."""

    def __init__(self, table: Group, key: str) -> None:
        self.key = key
        self._table = table
        files = table.files
        if table.order is not None:
            files = table.arranged(table.order)
        self._parts = Parts(key, Field(table.parts.field.paths, key), files, alone)
        self.rows = self._parts.rows
        form = self._parts.form
        self.is_text = self._parts.sources[0].text or form.dtype.kind in "SU"
        self.is_time = form.dtype.kind == "M"
        if form.shape or not (self.is_text or (form.dtype.kind in "iufM" and not form.ragged)):
            raise DataError("it holds no names.")

    def may_name_files(self, group: Group) -> bool:
        """Numbers may equal the files' names by chance, so their column needs a fitting name."""
        if self.is_text or self.key == group.parts.name:
            return True
        return bool(_NAMING.search(self.key) and not _LABELS.search(self.key))

    def __str__(self) -> str:
        return f"column {self.key!r} of {self._table.parts.pattern}"

    def cells(self, most: int | None = None) -> list[str]:
        parts = self._parts
        pieces = parts.pieces(0, min(parts.rows, most or parts.rows), parts.form.empty)
        if self.is_time:
            times = np.concatenate([np.asarray(piece) for piece in pieces])
            return list(map(str, np.datetime_as_string(times, "auto")))
        if parts.form.dtype.kind == "f":  # as pandas saves whole numbers that once had a gap
            pieces = map(_whole_numbers, pieces)
        return [cell for piece in pieces for cell in names_in(piece)]


def _whole_numbers(piece: Values) -> Values:
    numbers = np.asarray(piece, np.float64)
    if not ((np.abs(numbers) < 2**53) & (numbers == np.round(numbers))).all():
        raise DataError("it holds no names.")
    return numbers.astype(np.int64)


def _keys(group: Group) -> list[str]:
    """Return the columns that could tell the samples apart."""
    first = group.files[0]
    if group.samples or not first.keyed or not group.parts.rows:
        return []
    if group.parts.sample_name(0) is not None:
        return [_STEM]
    with blame(first.path):
        return first.catalog().keys


def _columns(group: Group, keys: Sequence[str], most: int) -> Iterator[tuple[_Column, list[str]]]:
    """Yield those of some columns that hold names, with their first cells."""
    for key in keys:
        try:
            column = _Column(group, key)
            cells = column.cells(most)
        except (DataError, UnicodeDecodeError):  # such as nulls, which name nothing
            continue
        if column.rows == group.parts.rows:
            yield column, cells


class _Spelling(NamedTuple):
    """A way in which cells name files: `files` has each file's number by what `of_cell` gives."""

    files: dict[str, int]
    of_cell: Callable[[str], str]
    numbers: bool  # whether it suits a column of numbers


def _tail(depth: int, path: str) -> str:
    return "/".join(path.replace("\\", "/").split("/")[-depth:])


def _stem(depth: int, path: str) -> str:
    return names.stem(_tail(depth, path))


def _spellings(paths: Sequence[str]) -> Iterator[_Spelling]:
    """Yield the spellings in which no two files are the same, from the fullest on."""
    root = storage.common_folder(map(os.path.dirname, paths))
    deepest = max(path.count("/") for path in paths) - root.rstrip("/").count("/")
    for depth in range(deepest + 1, 0, -1):
        tail = functools.partial(_tail, depth)
        stem = functools.partial(_stem, depth)
        for of_path, of_cell in (tail, tail), (stem, tail), (stem, stem):
            files = {of_path(path): number for number, path in enumerate(paths)}
            if len(files) == len(paths):
                yield _Spelling(files, of_cell, numbers=False)
    cores = names.cores([os.path.basename(path) for path in paths])
    if len(set(cores)) == len(paths):  # such as 7 for img_007.png
        yield _Spelling(
            {core: k for k, core in enumerate(cores)}, names.without_zeros, numbers=True
        )


def _candidates(group: Group, table: Group) -> list[tuple[_Column, list[str]]]:
    """Return the columns that are worth a look, with their first cells."""
    keys = _keys(table)
    likely = [key for key in keys if _NAMING.search(key) or key == group.parts.name]
    others = itertools.islice((key for key in keys if key not in likely), _OTHER_COLUMNS)
    found = _columns(table, [*likely, *others], _FIRST_ROWS)
    return [(column, cells) for column, cells in found if not column.is_time]


def _is_an_attribute(group: Group, column: _Column, cells: list[str]) -> bool:
    """Tell whether a table has a row a file, and a column's few values only equal some names."""
    if column.rows != group.count or any(names.stem(cell) != cell for cell in cells):
        return False
    return 2 * len(set(column.cells())) <= group.count


def _naming_columns(group: Group, table: Group) -> tuple[list[_Column], _Spelling | None]:
    """Return the columns whose first cells name the most files, and how they spell them."""
    columns = _candidates(group, table)
    columns = [(column, cells) for column, cells in columns if column.may_name_files(group)]
    if not columns:
        return [], None
    attributes = functools.cache(lambda k: _is_an_attribute(group, *columns[k]))
    best: list[_Column] = []
    chosen = None
    most = 0
    for spelling in _spellings(group.paths):
        for place, (column, cells) in enumerate(columns):
            if not (column.is_text or spelling.numbers):
                continue
            hits = sum(spelling.of_cell(cell) in spelling.files for cell in cells)
            if not hits or attributes(place):
                continue
            if hits > most:
                best = [column]
                chosen = spelling
                most = hits
            elif hits == most and spelling is chosen:
                best.append(column)
        if most == len(columns[0][1]):
            break
    return best, chosen


def _order(group: Group, column: _Column, spelling: _Spelling) -> list[int]:
    """Return the file that each row names. Raises DataError unless all are named, and exist."""
    order: list[int] = []
    for cell in column.cells():
        number = spelling.files.get(spelling.of_cell(cell))
        if number is None:
            raise DataError(
                f"{column} names the files of field {group}, but its row {len(order):,} has "
                f"{cell!r}, and there is no such file. Mend the table, or {_LIST_THEM}"
            )
        order.append(number)
    unnamed = sorted(set(range(group.count)).difference(order))
    if unnamed:
        raise DataError(
            f"{column} names the files of field {group}, but not {len(unnamed):,} of them, such "
            f"as {group.paths[unnamed[0]]}. To leave those out, {_LIST_THEM}"
        )
    return order


def check_other_numbers(group: Group, table: Group) -> None:
    """Refuse a column such as `idx` that has the files' numbers in an order of its own."""
    cores = set(names.cores([os.path.basename(path) for path in group.paths]))
    own = table.parts.field.key or table.parts.name
    for column, cells in _candidates(group, table):
        is_label = column.key == own or _LABELS.search(column.key)
        if column.is_text or is_label or not cores.issuperset(cells):
            continue
        every = column.cells()
        if len(every) == len(cores) and set(every) == cores and every != sorted(every, key=int):
            raise DataError(
                f"{column} has the numbers of the files of field {group}, in another order. If it "
                f"names them, call that field {column.key!r} too. Or else {_LIST_THEM}"
            )


def join(group: Group, table: Group) -> None:
    """Put files in the order of a table's column that names them, if it has one."""
    columns, spelling = _naming_columns(group, table)
    if spelling is None:
        return
    columns = [column for column in columns if column.key == group.parts.name] or columns
    orders = []
    errors = []
    for column in columns:
        try:
            orders.append(_order(group, column, spelling))
        except DataError as error:
            errors.append(error)
    if not orders:
        raise errors[0]
    if any(order != orders[0] for order in orders):
        raise DataError(
            f"columns {listed([column.key for column in columns])} of {table.parts.pattern} could "
            f"each name the files of field {group}. Name the field as its column, or {_LIST_THEM}"
        )
    group.arrange(orders[0])


def _id_keys(group: Group) -> list[str]:
    if not registry.is_table(group.files[0]) and group.parts.sample_name(0) is None:
        return []
    keys = _keys(group)
    return [key for key in keys if key == _STEM or _ID.fullmatch(key) or _TIME.fullmatch(key)]


def check_ids(one: Group, other: Group) -> None:
    """Refuse two tables, or tars, that have the same ids or times in other rows."""
    ours = _id_keys(one)
    if not ours:
        return
    theirs = _id_keys(other)
    pairs = [
        (our_key, their_key)
        for our_key, their_key in itertools.product(ours, theirs)
        if our_key.lower() == their_key.lower() or _STEM in (our_key, their_key)
    ]
    fault = None
    for our_key, their_key in pairs:
        found = [
            *_columns(one, [our_key], _COMPARED_ROWS),
            *_columns(other, [their_key], _COMPARED_ROWS),
        ]
        if len(found) < 2:
            continue
        left, right = (cells for _, cells in found)
        if _STEM in (our_key, their_key):
            left = [names.without_zeros(names.stem(os.path.basename(cell))) for cell in left]
            right = [names.without_zeros(names.stem(os.path.basename(cell))) for cell in right]
        unique = len(set(left)) == len(left) and len(set(right)) == len(right)
        if unique and left == right:
            return  # whatever other columns say
        is_one_name = our_key.lower() == their_key.lower()
        if left != right and (unique or is_one_name) and not set(left).isdisjoint(right):
            row = next(k for k in range(len(left)) if left[k] != right[k])
            fault = fault or (
                f"fields {one} and {other} have their samples in different orders: row {row:,} has "
                f"{our_key} {left[row]!r} in one and {their_key} {right[row]!r} in the other. Save "
                "both in one order. To pair them as they lie, give each path as Field([path])."
            )
    if fault:
        raise DataError(fault)
