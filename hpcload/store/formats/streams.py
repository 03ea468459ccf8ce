"""Compressed text that is read from its start with no index, a chunk at a time.

Each chunk is an *excerpt*: a small table of its own, which has the checks and conversions of any
other. Its types are inferred together with those of the *heads*, the first chunks of a few files.
"""

import bisect
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from hpcload.store import storage
from hpcload.store.formats.field import Field
from hpcload.store.formats.series import models
from hpcload.store.formats.source import File, Spread, blame
from hpcload.store.formats.tables.lines import Lines, Survey
from hpcload.store.formats.tables.lines import Text as Text
from hpcload.store.formats.tables.table import set_partitions
from hpcload.store.ragged import offsets_of

SMALL_BYTES = 32 << 20  # of uncompressed text, up to which it is loaded and not streamed
_HEADS = 8


def _is_large(paths: Sequence[str]) -> bool:
    left = SMALL_BYTES
    for path in paths:
        with blame(path), storage.open_bytes(path, compressed=True) as file:
            left -= file.seek(left + 1)
        if left < 0:
            return True
    return False


def is_stream(files: Sequence[File], spread: Spread) -> bool:
    """Tell whether files are CSV or JSON Lines, with too much compressed to load now."""
    kind = type(files[0])
    if not issubclass(kind, Lines) or not kind.has_lines:
        return False
    if any(type(file) is not kind for file in models(files)):
        return False
    compressed = [file for file in cast(Sequence[Lines], files) if not file.seekable]
    if sum(file.stamp.size for file in compressed) > SMALL_BYTES:
        return True
    if not compressed:
        return False
    [is_large] = spread(_is_large, [[file.path for file in compressed]])
    return is_large


def unindexed(files: Sequence[File]) -> list[File]:
    """Return copies of a stream's files, to index."""
    return [file.unindexed() for file in cast(Sequence[Lines], files)]


def row_count(file: File) -> int:
    """Return the rows of an excerpt, or of an indexed file."""
    return int(cast(Lines, file).bounds[-1])


def _surveyed(file: Lines, text: Text, keys: Sequence[str] | None) -> tuple[Lines, list[Survey]]:
    excerpt = file.excerpt(text, keys)
    surveys = []
    if text.data:
        surveys.append(excerpt.survey(text.data, text.at))
    excerpt.bounds = offsets_of([survey.rows for survey in surveys])
    return excerpt, surveys


def _head(file: Lines) -> tuple[Lines, list[Survey]]:
    with blame(file.path):
        return _surveyed(file, next(file.texts()), None)


class Heads:
    """What the beginnings of a stream's files say of its columns. Collective to make."""

    def __init__(self, files: Sequence[File], root: str, spread: Spread) -> None:
        self._all = cast(Sequence[Lines], files)
        set_partitions(self._all, root)
        numbers = np.unique(np.linspace(0, len(files) - 1, _HEADS).astype(int))
        found = spread(_head, [self._all[number] for number in numbers])
        self.files = [file for file, _ in found]
        self._surveys = [surveys for _, surveys in found]
        self._settle()

    def _settle(self) -> None:
        with blame(self.files[0].path):
            self.files[0].settle(self.files, copy.deepcopy(self._surveys))

    def presume(self, key: str, field: Field) -> None:
        """Let a field's options give the type of a column that has no value in the heads."""
        surveys = self.files[0].presumed(key, field)
        if surveys:
            self.files.append(self._all[0].excerpt(Text(b"", 0, 1, is_last=False)))
            self._surveys.append(surveys)
            self._settle()

    def texts(self, number: int) -> Iterator[Text]:
        """Yield the chunks of a file."""
        with blame(self._all[number].path):
            yield from self._all[number].texts()

    def excerpt(self, number: int, text: Text, keys: Sequence[str]) -> File:
        """Return a chunk of a file as a table that has these keys."""
        with blame(self._all[number].path):
            excerpt, surveys = _surveyed(self._all[number], text, keys)
            heads = [head.unindexed() for head in self.files]
            earlier = [[each._replace(empty=0) for each in some] for some in self._surveys]
            excerpt.settle([*heads, excerpt], [*copy.deepcopy(earlier), surveys])
        return excerpt

    def first_line(
        self, number: int, text: Text, keys: Sequence[str], shows: Callable[[File], bool]
    ) -> tuple[int, str]:
        """Find the first line with which a chunk `shows` a flaw: its number, and its first text."""
        file = self._all[number]
        ends = [*file.row_ends(text.data), len(text.data)]

        def shows_by(end: int) -> bool:
            rows = text._replace(data=text.data[:end], is_last=False)
            return shows(self.excerpt(number, rows, keys))

        start = [0, *ends][bisect.bisect_left(ends[:-1], True, key=shows_by)]
        shown = text.data[start : start + 60].partition(file.line_end)[0]
        return text.line + text.data.count(file.line_end, 0, start), shown.decode(errors="ignore")
