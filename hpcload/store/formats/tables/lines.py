"""What CSV and JSON Lines have in common: cutting text into chunks, which the ranks survey."""

import abc
import codecs
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.store.formats.source import Spread, blame
from hpcload.store.formats.tables.table import Column, Table
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices
from hpcload.store.storage import open_bytes

CHUNK_BYTES = 1 << 20
_TASK = 16  # chunks that a rank takes at a time


def decoded(data: bytes, at: int = 0, final: bool = True) -> str:
    """Return text that begins at byte `at` of its file."""
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(data, final)
    except UnicodeDecodeError as error:
        raise DataError(
            f"it is not UTF-8: byte {at + error.start:,} is {data[error.start]:#04x}. Save it as "
            'UTF-8 ("CSV UTF-8" in Excel), or convert it with iconv.'
        ) from None


class Survey(NamedTuple):
    """What one chunk holds."""

    rows: int
    columns: Any  # what the format needs to settle their types


class Lines(Table):
    """A text file with a row a line. `index` must see it before it is read."""

    quote: bytes | None = None  # within which a line break does not end a row

    def __init__(self, path: str, zipped: bool) -> None:
        super().__init__(path)
        self.seekable = not zipped
        with self.open() as file:
            self.start = 3 if file.read(3) == codecs.BOM_UTF8 else 0  # of the first row
        self.places = self.bounds = np.zeros(1, np.int64)  # of the chunks, in bytes and in rows
        self.types: Any = None

    @abc.abstractmethod
    def survey(self, data: bytes, at: int) -> Survey:
        """Look through the chunk that begins at byte `at`."""

    @abc.abstractmethod
    def settle(self, files: Sequence[Any], surveys: Sequence[Survey]) -> None:
        """Give all files of a data set, of which this is the first, the same `types`."""

    def open(self, loading: bool = False) -> IO[bytes]:
        return open_bytes(self.path, not self.seekable)

    def schema(self, handle: Any) -> Any:
        return self.types

    def measure(self, handle: Any, columns: Sequence[Column]) -> tuple[Indices, int]:
        return self.bounds, int(self.places[-1])

    def text(self, handle: IO[bytes], number: int) -> bytes:
        """Return a chunk as it is in the file."""
        handle.seek(self.places[number])
        return handle.read(self.places[number + 1] - self.places[number])

    def line_at(self, at: int) -> int:
        """Return the number of the line at a byte, for a message."""
        with self.open() as file:
            sizes = [*[CHUNK_BYTES] * (at // CHUNK_BYTES), at % CHUNK_BYTES]
            return 1 + sum(file.read(size).count(b"\n") for size in sizes)


class _Block(NamedTuple):
    """A stretch of bytes: where it ends, its quotes, and its last line end after even and odd."""

    end: int
    quotes: int
    cuts: tuple[int | None, ...]


def _tasks(file: Lines, count: int) -> Iterator[tuple[Lines, range]]:
    step = _TASK if file.seekable else max(count, 1)  # gzip can only be read from its start
    return ((file, range(first, min(first + step, count))) for first in range(0, count, step))


def _blocks(task: tuple[Lines, range]) -> list[_Block]:
    (file, numbers), found = task, []
    with blame(file.path), file.open() as stream:
        at = stream.seek(file.start + numbers.start * CHUNK_BYTES)
        for _ in numbers:
            if not len(data := np.frombuffer(stream.read(CHUNK_BYTES), np.uint8)):
                break
            ends = np.flatnonzero(data == ord("\n"))
            quotes = np.flatnonzero(data == ord(file.quote)) if file.quote else ends[:0]
            odd = quotes.searchsorted(ends) % 2
            cuts = [at + 1 + int(e[-1]) if len(e := ends[odd == k]) else None for k in (0, 1)]
            found.append(_Block(at := at + len(data), len(quotes), tuple(cuts)))
    return found


def _surveys(task: tuple[Lines, range]) -> list[Survey]:
    file, numbers = task
    with blame(file.path), file.open() as stream:
        return [file.survey(file.text(stream, k), int(file.places[k])) for k in numbers]


def _by_file(work: Any, counts: dict[Lines, int], spread: Spread) -> dict[Lines, list[Any]]:
    tasks = [task for file, count in counts.items() for task in _tasks(file, count)]
    found: dict[Lines, list[Any]] = {file: [] for file in counts}
    for (file, _), results in zip(tasks, spread(work, tasks), strict=True):
        found[file] += results
    return found


def index(files: Sequence[Lines], spread: Spread) -> None:
    """Find the chunks of some files of one format, and the columns' types. Collective."""
    counts = {f: f.stamp.size // CHUNK_BYTES + 1 if f.seekable else 2**62 for f in files}
    for file, blocks in _by_file(_blocks, counts, spread).items():
        quotes = itertools.accumulate((block.quotes for block in blocks), initial=0)
        cuts = [block.cuts[before % 2] for block, before in zip(blocks[:-1], quotes, strict=False)]
        file.places = np.unique([file.start, *filter(None, cuts), *(b.end for b in blocks[-1:])])
    surveys = _by_file(_surveys, {file: len(file.places) - 1 for file in files}, spread)
    for file in files:
        file.bounds = offsets_of([survey.rows for survey in surveys[file]])
    with blame(files[0].path):
        files[0].settle(files, [survey for file in files for survey in surveys[file]])
