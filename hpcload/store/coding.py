"""Track what `map` does to category codes, so that `mix` can give each category one code.

A field that the function returns may be a *copy* of a field of codes, and then keeps the category
names. Or it may be a *lookup*, a function of the code alone, which no mixture can renumber.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Name, Values, raw

_WATCHED_CODES = 256  # enough to tell a lookup by code from a lookup by category name

Pair = tuple[Name, Name]  # an output field of the function, and an input field of codes


@dataclass
class Lookup:
    """An output field whose row depends only on the input's code, as a one-hot row does."""

    categories: tuple[str, ...]
    hashes: dict[int, int] = field(default_factory=dict)  # of the row that each code became

    def clash(self, other: "Lookup") -> str | None:
        """Return a category that the two map to different rows, if they map codes alike."""
        if any(other.hashes.get(code, row) != row for code, row in self.hashes.items()):
            return None
        theirs = {other.categories[code]: row for code, row in other.hashes.items()}
        for code, row in sorted(self.hashes.items()):
            if theirs.get(self.categories[code], row) != row:
                return self.categories[code]
        return None


@dataclass
class Coding:
    """The output fields that are still codes, with their categories, and those that are lookups."""

    kept: dict[Name, tuple[str, ...]]
    lookups: dict[Pair, Lookup]

    def to_json(self) -> dict[str, Any]:
        """Return plain values, in which names may be integers."""
        lookups = [
            [*pair, lookup.categories, sorted(lookup.hashes.items())]
            for pair, lookup in self.lookups.items()
        ]
        return {"kept": list(self.kept.items()), "lookups": lookups}

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "Coding":
        """Undo `to_json`."""
        lookups = {
            (name, source): Lookup(tuple(categories), dict(hashes))
            for name, source, categories, hashes in given["lookups"]
        }
        return cls({name: tuple(categories) for name, categories in given["kept"]}, lookups)


def _flat(values: Values) -> NDArray[Any]:
    if isinstance(values, Ragged):
        return values.values.ravel()
    return values.ravel()


def _is_picked(made: NDArray[Any], given: NDArray[Any]) -> bool:
    """Tell whether values are those given, in order, with some left out or repeated."""
    if made.dtype.kind not in "iuf":
        return False
    rest = iter(given.tolist())
    return all(code in rest for code, _ in itertools.groupby(made.tolist()))


def _add(hashes: dict[int, int], code: int, row: int) -> bool:
    """Record the hash of a code's row, and tell whether that agrees with earlier ones."""
    return hashes.setdefault(code, row) == row


class CodeWatch:
    """Compares a function's input with its output, over one rank's calls. Not thread-safe."""

    def __init__(self, schema: Mapping[Name, FieldInfo]) -> None:
        self._categories = {
            name: info.categories for name, info in schema.items() if info.categories is not None
        }
        self._tried: set[tuple[Name, int]] = set()
        self.copies: dict[Pair, bool] = {}
        self.lookups: dict[Pair, dict[int, int] | None] = {}

    def codes_of(self, given: Mapping[Name, Values]) -> dict[Name, Values]:
        """Return copies of the fields of codes, since the function may write to its rows."""
        return {name: _flat(given[name]).copy() for name in self._categories}

    def see_batch(
        self, codes: Mapping[Name, Values], rows: int, made: Mapping[Name, Values]
    ) -> None:
        """Record a call's output, `made` from an input of `rows` rows that had `codes`."""
        for name, values in made.items():
            if len(values) == rows:
                self._see(codes, name, values)
            elif len(values):
                self._see_other_rows(codes, name, values)

    def untried(self, codes: Mapping[Name, Values]) -> list[tuple[Name, int]]:
        """Return the codes that may still keep their names, and that `see_trial` has not seen."""
        return [
            (name, code)
            for name, given in codes.items()
            if self.copies.get((name, name), True)
            for code in np.unique(_flat(given)).tolist()
            if code < _WATCHED_CODES and (name, code) not in self._tried
        ]

    def see_trial(self, name: Name, code: int, made: Mapping[Name, Values]) -> None:
        """Record the output of a trial call, whose input rows all had one code."""
        self._tried.add((name, code))
        if name in made and (_flat(made[name]) != code).any():
            self.copies[name, name] = False

    def _see_other_rows(self, codes: Mapping[Name, Values], name: Name, made: Values) -> None:
        """The row count has changed, so a field only counts as a copy of its namesake."""
        for source, given in codes.items():
            pair = (name, source)
            was_copy = self.copies.get(pair, True) and name == source
            self.copies[pair] = was_copy and _is_picked(_flat(made), _flat(given))
            self.lookups.setdefault(pair, {})

    def _see(self, codes: Mapping[Name, Values], name: Name, made: Values) -> None:
        for source, given in codes.items():
            pair = (name, source)
            if self.copies.get(pair, True):
                is_number = _flat(made).dtype.kind in "iuf"
                self.copies[pair] = is_number and np.array_equal(_flat(made), _flat(given))
            hashes = self.lookups.setdefault(pair, {})
            if hashes is not None and not self._extend(hashes, source, _flat(given), made):
                self.lookups[pair] = None

    def _extend(self, hashes: dict[int, int], source: Name, codes: Values, made: Values) -> bool:
        """Add the rows to a table by code. Return False if they are no function of the code."""
        if isinstance(made, Ragged) or len(made) != len(codes):
            return False
        limit = min(len(self._categories[source]), _WATCHED_CODES)
        numbers = np.asarray(codes)
        watched = np.flatnonzero((numbers >= 0) & (numbers < limit))
        distinct, first, inverse = np.unique(numbers[watched], True, True)
        rows = raw(np.ascontiguousarray(made[watched])).reshape(len(watched), made[:1].nbytes)
        if not np.array_equal(rows, rows[first[inverse]]):
            return False
        return all(
            _add(hashes, int(code), xxhash.xxh3_64_intdigest(rows[at].data))
            for code, at in zip(distinct, first, strict=True)
        )

    def to_json(self) -> list[Any]:
        """Return what it has seen, as plain values."""
        tables = {
            pair: None if hashes is None else sorted(hashes.items())
            for pair, hashes in self.lookups.items()
        }
        return [[*pair, copied, tables[pair]] for pair, copied in self.copies.items()]

    def load_json(self, given: list[Any]) -> None:
        """Resume from the result of `to_json`."""
        for name, source, copied, table in given:
            self.copies[name, source] = copied
            self.lookups[name, source] = None if table is None else dict(table)

    def conclude(self, watches: Sequence["CodeWatch"]) -> Coding:
        """Return what holds for the calls of all ranks."""
        coding = Coding({}, {})
        for pair in dict.fromkeys(pair for watch in watches for pair in watch.copies):
            name, source = pair
            categories = self._categories[source]
            if all(watch.copies.get(pair, True) for watch in watches):
                if name == source or name not in coding.kept:
                    coding.kept[name] = categories
                continue
            hashes = _joined([watch.lookups.get(pair, {}) for watch in watches])
            if hashes:
                coding.lookups[pair] = Lookup(categories, hashes)
        return coding


def _joined(tables: Sequence[dict[int, int] | None]) -> dict[int, int] | None:
    joined: dict[int, int] = {}
    for table in tables:
        if table is None or not all(_add(joined, code, row) for code, row in table.items()):
            return None
    return joined
