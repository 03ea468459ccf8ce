"""The fields that a mixture's sources have in common, with one code for each category."""

import itertools
from collections.abc import Mapping

import numpy as np

from hpcload.errors import ArgumentError, DataError
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, unchecked_ragged

_ONE_NUMBERING = "Open the sources with one list, as Field(..., categories=names)."


def _check_forms(sources: Mapping[str, Rows]) -> None:
    first, model = next(iter(sources.items()))
    for name, rows in sources.items():
        for field in (*model.schema, *rows.schema):
            ours = model.schema.get(field)
            theirs = rows.schema.get(field)
            if ours is None or theirs is None or _without_names(ours) != _without_names(theirs):
                raise ArgumentError(
                    f"The sources need the same fields, but {field!r} is {ours or 'missing'} in "
                    f"{first!r} and {theirs or 'missing'} in {name!r}. Make them alike, "
                    "with the options of Field, or with map."
                )


def _without_names(info: FieldInfo) -> FieldInfo:
    """Return a form without its categories, which may differ between sources."""
    return info._replace(categories=None)


def _check_lookups(sources: Mapping[str, Rows]) -> None:
    """Refuse fields that `map` has computed from codes which mean different things."""
    mapped = [(name, rows.coding.lookups) for name, rows in sources.items() if rows.coding]
    mapped = [(name, lookups) for name, lookups in mapped if lookups]
    for (first, ours), (second, theirs) in itertools.combinations(mapped, 2):
        for field, source in (pair for pair in ours if pair in theirs):
            category = ours[field, source].clash(theirs[field, source])
            if category is not None:
                raise ArgumentError(
                    f"map has made {field!r} from the codes of {source!r}, which {first!r} and "
                    f"{second!r} number differently, so {category!r} has two values. "
                    + _ONE_NUMBERING
                )


def _common_categories(sources: Mapping[str, Rows], field: Name) -> tuple[str, ...] | None:
    """Return the names of a field's codes. They do not depend on the order of the sources."""
    named = {name: rows.schema[field].categories for name, rows in sources.items()}
    lists = {categories for categories in named.values() if categories is not None}
    if not lists:
        return None
    names = set[str]().union(*lists)
    longest = min(lists, key=lambda categories: (-len(categories), categories))
    bare = [name for name, categories in named.items() if categories is None]
    if not bare:
        if len(longest) == len(names):
            return longest
        return tuple(sorted(names))
    # `map` is how users renumber, so codes that it has passed on may stand beside bare numbers.
    coded = [name for name in sources if name not in bare]
    agree = all(longest[: len(categories)] == categories for categories in lists)
    if agree and all(sources[name].coding for name in coded):
        return None
    raise ArgumentError(
        f"{field!r} has categories in {coded[0]!r}, but bare numbers in {bare[0]!r}, so the same "
        f"number may mean two things. {_ONE_NUMBERING} Or renumber them with map."
    )


class CommonFields:
    """The `schema` of a mixture of `sources`, and how their codes become its own."""

    def __init__(self, sources: Mapping[str, Rows]) -> None:
        _check_forms(sources)
        _check_lookups(sources)
        self._names = tuple(sources)
        self._tables: dict[tuple[int, Name], Indices] = {}
        self.schema: dict[Name, FieldInfo] = {}
        for field, info in next(iter(sources.values())).schema.items():
            common = _common_categories(sources, field)
            self.schema[field] = info._replace(categories=common)
            if common is not None:
                self._add_tables(sources, field, common)

    def _add_tables(
        self, sources: Mapping[str, Rows], field: Name, common: tuple[str, ...]
    ) -> None:
        """Make a table from own code to common code, for each source in which they differ."""
        dtype = self.schema[field].dtype
        if np.array(len(common) - 1).astype(dtype) != len(common) - 1:
            raise ArgumentError(
                f"The sources have {len(common):,} categories of {field!r} in all, which {dtype} "
                "cannot number. Give it a wider dtype."
            )
        codes = {name: code for code, name in enumerate(common)}
        for number, rows in enumerate(sources.values()):
            own = rows.schema[field].categories or ()
            if own != common[: len(own)]:
                self._tables[number, field] = np.array([codes[name] for name in own], np.int64)

    def renumbered_fields(self, source: int) -> list[Name]:
        """Return a source's fields whose codes change."""
        return [field for field in self.schema if (source, field) in self._tables]

    def renumber(self, source: int, field: Name, rows: Values) -> Values:
        """Return a source's rows with the mixture's codes. Negative ones mean none, and stay."""
        table = self._tables.get((source, field))
        if table is None:
            return rows
        if isinstance(rows, Ragged):
            values = np.asarray(self.renumber(source, field, rows.values))
            return unchecked_ragged(values, rows.offsets)
        named = rows >= 0
        codes = rows[named].astype(np.int64)
        if (codes >= len(table)).any():
            raise DataError(
                f"field {field!r} of source {self._names[source]!r} has the code {codes.max()}, "
                f"but only {len(table):,} categories, so it has no place in the mixture."
            )
        rows[named] = table[codes]
        return rows
