"""The fields of compressed text, read file by file with the types that the first rows show.

Compressed text has no random access, and counting its rows would mean decompressing it all.
`Store.open` makes a `Stream` on every rank if it may stream and `is_stream` is true.
`store.memory.stream_batches` then reads its `chunks`. The *heads* are the first rows.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hpcload.errors import DataError
from hpcload.store.discovery.files import Found
from hpcload.store.discovery.finder import Finder
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats import registry, streams
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import File, Spread, alone
from hpcload.store.schema import Name, Values

Given = Field | Mapping[Name, Field]  # files that are opened whole, or the fields by name
# Stands for the rows of a field that cannot be read. It is lazy, since to find the line is slow.
Flaw = Callable[[], DataError]

_LOAD = 'If the data fits in memory, placement="replicated" reads all rows for the types.'


def fields_of(given: Given) -> list[Field]:
    """Return the `Field`s as the user gave them."""
    if isinstance(given, Field):
        return [given]
    return list(given.values())


def is_stream(given: Given, finder: Finder, spread: Spread) -> bool:
    """Tell whether all fields lie in one large set of compressed text files. Collective."""
    fields = fields_of(given)
    for field in fields:
        needs_all_rows = field.categories is True or field.offsets is not None
        if needs_all_rows or field.raw is not None or field.paths != fields[0].paths:
            return False
    return streams.is_stream(finder.listed(fields[0]).files, spread)


def _keys(name: Name, field: Field) -> list[str]:
    if isinstance(field.key, tuple):
        return list(field.key)
    if field.key is None:
        return [str(name)]
    return [field.key]


class Stream:
    """Fields whose rows are not counted. Collective to make, and then free of MPI."""

    def __init__(self, given: Given, finder: Finder, spread: Spread) -> None:
        self.given = given
        self._first = fields_of(given)[0]
        self._found = finder.listed(self._first)
        self.files = self._found.files
        # If files are opened whole, a bad field only raises once it is used.
        self.is_whole = isinstance(given, Field) and given.key is None
        self._heads = streams.Heads(self.files, self._found.root or "", spread)
        finder.assume(self._first, Found(self._heads.files, self._found.listed))
        fields = finder.by_name(given)
        for name, field in fields.items():
            for key in _keys(name, field):
                self._heads.presume(key, field)
        self.heads: dict[Name, Parts] = {}
        for name, field in fields.items():
            self._describe(name, field, finder)
        self._keys = [key for name in self.heads for key in self._keys_of(name)]

    def _describe(self, name: Name, field: Field, finder: Finder) -> None:
        try:
            self.heads[name] = finder.parts(name, field)
        except DataError as error:
            if "The keys are" in str(error):
                raise DataError(
                    f"{error} Those are of the first rows. For a key that first shows later, give "
                    "Field(..., dtype=, missing=)."
                ) from None
            raise

    def _keys_of(self, name: Name) -> list[str]:
        field = self.heads[name].field
        if field.key is not None:
            return _keys(name, field)
        return [str(name), *self._only_key(name)]

    def _only_key(self, name: Name) -> list[str]:
        """A field with no key and another name means the only column."""
        keys = self._heads.files[0].catalog().keys
        if len(keys) == 1:
            return keys
        return []

    def least_bytes(self) -> int:
        """Return a lower bound on the fields' bytes: their share of the compressed size."""
        taken = 0
        text = next(self._heads.texts(0))
        excerpt = self._heads.excerpt(0, text, self._keys)
        for name, head in self.heads.items():
            with contextlib.suppress(DataError):  # loading will raise it
                parts = Parts(name, head.field, [excerpt], alone)
                for rows in parts.pieces(0, parts.rows, parts.form.empty):
                    taken += len(parts.form.to_bytes(rows).values)
        size = sum(file.stamp.size for file in self.files)
        return size * min(taken, len(text.data)) // max(len(text.data), 1)

    def finder(self, spread: Spread) -> Finder:
        """Return a finder that indexes the very files of this stream, and so reads them all."""
        finder = Finder(spread)
        finder.assume(self._first, self._found._replace(files=streams.unindexed(self.files)))
        return finder

    def chunks(self, number: int) -> Iterator[tuple[int, dict[Name, list[Values] | Flaw]]]:
        """Yield the row count and the fields of each chunk of a file."""
        for text in self._heads.texts(number):
            excerpt = self._heads.excerpt(number, text, self._keys)
            count = streams.row_count(excerpt)
            if count:
                yield count, self._read(number, text, excerpt)

    def _read(self, number: int, text: streams.Text, excerpt: File) -> dict[Name, Any]:
        found: dict[Name, Any] = {}
        described = {}
        for name, head in self.heads.items():  # all first, so that one parse serves them all
            try:
                described[name] = Parts(name, head.field, [excerpt], alone)
            except DataError as error:
                found[name] = functools.partial(DataError, str(error))
        with registry.loading():
            for name, parts in described.items():
                if self._differs(parts):
                    found[name] = functools.partial(
                        contextvars.copy_context().run, self._change, number, text, parts
                    )
                    continue
                try:
                    found[name] = list(parts.pieces(0, parts.rows, parts.form.empty))
                except DataError as error:
                    found[name] = functools.partial(DataError, str(error))
        for each in found.values():
            if callable(each) and not self.is_whole:
                raise each()
        return {name: found[name] for name in self.heads}

    def _differs(self, parts: Parts) -> bool:
        """Tell whether a chunk has another type or meaning than the first rows."""
        head = self.heads[parts.name]
        meaning = parts.sources[0].meaning
        settled = head.sources[0].meaning
        shared = meaning.keys() & settled.keys()
        return parts.form != head.form or any(meaning[what] != settled[what] for what in shared)

    def _change(self, number: int, text: streams.Text, parts: Parts) -> DataError:
        """Return the error for a chunk that differs, with the line that causes it."""

        def shows(excerpt: File) -> bool:
            try:
                return self._differs(Parts(parts.name, parts.field, [excerpt], alone))
            except DataError:
                return True

        line, shown = self._heads.first_line(number, text, self._keys, shows)
        head = self.heads[parts.name]
        was = "text" if head.sources[0].text else str(head.form)
        if parts.sources[0].text and head.sources[0].text:
            fix = "another kind of value. Mend that line, or leave the field out."
        elif parts.sources[0].text:
            fix = 'text or JSON. Give Field(..., dtype=str, missing=""), or leave the field out.'
        else:
            fix = f'{parts.form}. Give Field(..., dtype="{parts.form.dtype}").'
        return DataError(
            f"field {parts.name!r} ({self.files[number].path}): the first rows of compressed text "
            f"settle its type as {was}, but line {line:,} ({shown!r}) has {fix} {_LOAD}"
        )
