"""Infer the types of CSV columns. All columns of a chunk are tested together, by pyarrow."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.store.formats.tables.arrow_values import arrow

Mask = NDArray[np.bool_]

# The types of a column, in order of preference. One that fits none is a "string". "point" and
# "comma" are floats with that decimal mark, and "s", "us" and "UTC" are timestamps.
KINDS = ("null", "int64", "uint64", "point", "comma", "bool", "date32", "s", "us", "UTC")
TIMES = KINDS[-4:]
# What all cells of a column may have in common besides.
_TRAITS = (
    "plain",  # integers in canonical form: 1, and not 01 or +1
    "exact",  # no whole number that float64 would round
    "grouped",  # numbers whose mark could be a thousands separator, like 1,234
)
_COUNTS = (
    "filled",  # not null
    "numbers",  # numbers, whether plain or formatted
    "shown",  # of those, the formatted ones, such as $1,200
    "digits",  # numbers, dates and such
    "codes",  # such as PC 17599, 85123A or 10001-1234
)
PROFILE = np.dtype([(k, bool) for k in KINDS + _TRAITS] + [(k, np.int64) for k in _COUNTS])

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", r"\N"]
_FLOAT = r"(?i)^[+-]?((\d+%s?\d*|%s\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
POINT = _FLOAT % (r"\.", r"\.")
COMMA = _FLOAT % (",", ",")
_LONG = r"^[+-]?\d{16,}([.,]0*)?$"
_PLAIN = r"^(0|-?[1-9]\d{0,14})$"
_WHOLE = r"^[+-]?\d+$"
_GROUPED = r"^[+-]?(\d+|[1-9]\d{0,2}[.,]\d{3})$"
# Numbers as a spreadsheet formats them, and its error values, such as #DIV/0!.
SHOWN = (
    r"^[\s'(+\-−$€£]*(\d+|\d{1,3}([,'’\s\x{a0}\x{202f}]\d{2,3})+|\d{1,3}(\.\d{3})+)"  # noqa: RUF001
    r"([.,]\d*)?([eE][+-]?\d+)?[\s\x{a0}\x{202f})%$€£-]*$|^#[A-Z/0]+[!?]$|^##+$"
)
_CODE = r"^([A-Z][A-Z./ -]*\d[A-Z\d./ -]*|\d{4,}[A-Z]{1,2}|\d{3,}(-\d{3,})+)$"
_DIGITS = r"^[\s(+-]*\d[\d\s.,/:]*$"


def matches(cells: Any, pattern: str) -> Any:
    """Return which cells match. A null gives a null."""
    return arrow().compute.match_substring_regex(cells, pattern)


def trimmed(cells: Any) -> Any:
    """Return cells without the space around them, and with nulls for NA and the like."""
    pc = arrow().compute
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, arrow().array(_NULLS)), None, cells)


def typed(cells: Any, kind: str) -> Any:
    """Return trimmed cells as `kind`, or raise ArrowInvalid."""
    pa = arrow()
    if kind == "null":
        return pa.nulls(len(cells))
    if kind == "comma":
        cells = pa.compute.replace_substring(cells, ",", ".")
    if kind in ("int64", "uint64"):
        cells = pa.compute.ascii_ltrim(cells, "+")
    return cells.cast(arrow_type(kind))


@functools.cache
def arrow_type(kind: str) -> Any:
    """Return the Arrow type of a kind of column."""
    pa = arrow()
    if kind in ("point", "comma"):
        return pa.float64()
    if kind == "UTC":
        return pa.timestamp("us", "UTC")
    if kind in ("s", "us"):
        return pa.timestamp(kind)
    return pa.type_for_alias(kind)


def rounded(cells: Any) -> Any:
    """Return which trimmed cells are integers of 2**53 or more, which float64 may round."""
    pc = arrow().compute
    long = pc.if_else(matches(cells, _LONG), cells, None)
    return pc.greater_equal(pc.abs(typed(long, "comma")), 2.0**53)


def _flags(array: Any, null: bool) -> Mask:
    flags: Mask = array.fill_null(null).to_numpy(zero_copy_only=False)
    return flags


class _Grid:
    """Trimmed columns of one length, end to end, since a call for each costs more than its work.

    `among` is a mask of the columns to test, and the results are masks or counts by column too.
    """

    def __init__(self, columns: Sequence[Any]) -> None:
        self.rows = len(columns[0])
        self.cells = trimmed(arrow().concat_arrays(columns))
        self.filled = _flags(self.cells.is_valid(), False).reshape(len(columns), self.rows)
        starts = np.arange(len(columns)) * self.rows
        self.firsts = self.cells.take(starts + self.filled.argmax(1))

    def column(self, k: int) -> Any:
        return self.cells.slice(k * self.rows, self.rows)

    def _matches(self, among: Mask, pattern: str, null: bool) -> Mask:
        cells = self.cells
        if not among.all():
            cells = cells.filter(among.repeat(self.rows))
        return _flags(matches(cells, pattern), null).reshape(-1, self.rows)

    def begin(self, among: Mask, pattern: str) -> Mask:
        """Return those of some columns whose first value matches."""
        return among & _flags(matches(self.firsts, pattern), False)

    def all(self, among: Mask, pattern: str) -> Mask:
        """Return those of some columns whose values all match."""
        found = self.begin(among, pattern)
        if found.any():
            found[found] = self._matches(found, pattern, True).all(1)
        return found

    def count(self, among: Mask, pattern: str) -> NDArray[np.int64]:
        """Return how many values of some columns match."""
        counts = np.zeros(len(among), np.int64)
        if among.any():
            counts[among] = self._matches(among, pattern, False).sum(1)
        return counts

    def cast(self, among: Mask, kind: str) -> Mask:
        """Return those of some columns that can be read as `kind`."""
        found = among.copy()
        for k in np.flatnonzero(among).tolist():
            try:
                typed(self.column(k)[:8], kind)  # a failing cast goes through all cells, and slowly
                typed(self.column(k), kind)
            except arrow().ArrowInvalid:
                found[k] = False
        return found

    def holds(self, compute: Any) -> Mask:
        """Return the columns in which `compute(cells)` is true of any value."""
        return np.asarray(_flags(compute(self.cells), False).reshape(-1, self.rows).any(1))


def blank(columns: int) -> NDArray[np.void]:
    """Return the profile of columns with no values, which can be read as anything."""
    found = np.zeros(columns, PROFILE)
    for name in KINDS + _TRAITS:
        found[name] = True
    return found


def profile(columns: Sequence[Any]) -> NDArray[np.void]:
    """Return a PROFILE for each column of text."""
    if not len(columns[0]):
        return blank(len(columns))
    pc = arrow().compute
    grid = _Grid(columns)
    found = np.zeros(len(columns), PROFILE)
    found["filled"] = grid.filled.sum(1)
    filled = found["filled"] > 0
    plain = grid.all(filled, _PLAIN)
    whole = plain | grid.all(filled & ~plain, _WHOLE)
    point = whole | grid.all(filled & ~whole, POINT)
    comma = whole | grid.all(filled & ~whole, COMMA)
    found["plain"] = plain
    found["point"] = point
    found["comma"] = comma
    numbers = point | comma
    found["grouped"] = whole | grid.all(numbers & ~whole, _GROUPED)
    found["bool"] = grid.all(filled, "(?i)^(0|1|true|false)$")

    long = numbers & ~plain & grid.holds(lambda cells: pc.greater(pc.binary_length(cells), 15))
    long = grid.count(long, _LONG) > 0
    found["exact"] = True
    for k in np.flatnonzero(long).tolist():
        found["exact"][k] = not pc.any(rounded(grid.column(k))).as_py()
    signed = grid.holds(lambda cells: pc.starts_with(cells, "-"))
    found["int64"] = (whole & ~long) | grid.cast(whole & long, "int64")
    found["uint64"] = (whole & ~long & ~signed) | grid.cast(whole & long, "uint64")

    dated = grid.begin(filled, r"^\d{4}-\d\d-\d\d")
    for kind in TIMES:
        found[kind] = grid.cast(dated, kind)
    other = filled & ~numbers
    found["numbers"] = np.where(numbers, found["filled"], grid.count(other, f"{SHOWN}|{POINT}"))
    found["digits"] = np.where(numbers, found["filled"], grid.count(other, _DIGITS))
    mixed = other & (found["numbers"] > 0)
    found["shown"] = np.where(mixed, found["numbers"] - grid.count(mixed, POINT), 0)
    found["codes"] = grid.count(other, _CODE)
    found[~filled] = blank(1)
    return found


def join(total: NDArray[np.void], places: Any, more: NDArray[np.void]) -> None:
    """Add the profiles of more rows to those of the columns at `places`."""
    for name in KINDS + _TRAITS:
        total[name][places] &= more[name]
    for name in _COUNTS:
        total[name][places] += more[name]


def kinds_of(profiles: NDArray[np.void]) -> list[str]:
    """Return what each column is read as."""
    return list(map(str, np.select([profiles[kind] for kind in KINDS], KINDS, "string")))
