"""What CSV and JSON have in common: text in chunks of whole rows, whose types must be inferred.

`line_index.index` prepares the files, with the work divided among the ranks:

1. `blocks` finds where rows end, which gives the chunks' `places`.
2. `survey` counts each chunk's rows, and summarises its values.
3. `settle` infers the columns' types from all surveys.

Then `parse` turns a chunk into Arrow record batches whenever it is read.
"""

import abc
import codecs
import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, Self

import numpy as np

from hpcload.errors import DataError
from hpcload.store import progress
from hpcload.store.formats.field import Field, conversion
from hpcload.store.formats.source import Source
from hpcload.store.formats.tables import read_ahead
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.table import Column, Columns, Table
from hpcload.store.schema import Indices
from hpcload.store.storage import open_bytes

CHUNK_BYTES = 1 << 20
LONGEST_ROW = 128 << 20  # bytes
ALL_BLOCKS = 2**62  # as a count of blocks: one rank reads the file from its start to its end

Request = tuple[tuple[str, str], ...]  # the columns of a field, each with what it is read as


class Survey(NamedTuple):
    """The summary of one chunk."""

    rows: int
    columns: Any  # what the format needs to infer their types
    empty: int = 0  # rows at its end that have no value


class Block(NamedTuple):
    """Where rows end in some whole lines, as byte positions in the file.

    A block is scanned without knowing what comes before it. So each pair has the answer for a block
    that begins outside a quoted cell, and for one that begins inside.
    """

    cuts: tuple[int | None, int | None]  # where its last row ends, if any does
    ends_quoted: tuple[bool, bool]
    filled: int  # where its last line that is not empty ends, or 0


class Text(NamedTuple):
    """A chunk of whole rows, from a file that is read from its start with no index."""

    data: bytes
    at: int  # its first byte in the file
    line: int  # its first line's number
    is_last: bool


class Reader(contextlib.ExitStack):
    """A text file that is opened when it is first read."""

    def __init__(self, file: "Lines") -> None:
        super().__init__()
        self._file = file
        self._stream: IO[bytes] | None = None

    def stream(self) -> IO[bytes]:
        """Return the open file."""
        if self._stream is None:
            self._stream = self.enter_context(open_bytes(self._file.path, not self._file.seekable))
        return self._stream

    def text(self, number: int) -> bytes:
        """Return a chunk as it is in the file."""
        if self._file.excerpt_text is not None:
            return self._file.excerpt_text.data
        start, stop = self._file.places[number : number + 2].tolist()
        progress.beat()
        self.stream().seek(start)
        return self.stream().read(stop - start)


class Lines(Table):
    """A text file of rows. `line_index.index` must prepare it before it is read.

    `blocks` and `survey` run in tasks of a `Spread`, and `settle` on every rank's main thread.
    `parse` runs on any thread, so it must not change the file.
    """

    indexed = True  # so the fields of a file share this object, and one parse serves them all
    untyped = True
    line_end = b"\n"
    has_lines = True  # at which it can be cut without reading all that comes before
    excerpt_text: Text | None = (
        None  # the rows of an excerpt, which then reads nothing from the file
    )

    def __init__(self, path: str, compressed: bool) -> None:
        super().__init__(path)
        self.seekable = not compressed
        with self.open() as reader:
            self.start = 3 if reader.stream().read(3) == codecs.BOM_UTF8 else 0  # of the first row
        self.places = np.zeros(1, np.int64)  # of the chunks, in bytes
        self.bounds = np.zeros(1, np.int64)  # and in rows
        self.types: Any = None
        self._requests: dict[tuple[Field, str], Request] = {}  # by field and first column

    @abc.abstractmethod
    def survey(self, data: bytes, at: int) -> Survey:
        """Check and summarise the chunk that begins at byte `at`."""

    @abc.abstractmethod
    def columns_to_json(self, columns: Any) -> Any:
        """Return a survey's `columns` in a form that cache_dir can keep."""

    @abc.abstractmethod
    def columns_from_json(self, kept: Any) -> Any:
        """Undo `columns_to_json`."""

    @abc.abstractmethod
    def settle(self, files: Sequence[Any], surveys: Sequence[Sequence[Survey]]) -> None:
        """Give all files of a data set, of which this is the first, the same `types`."""

    @abc.abstractmethod
    def read_as(self, key: str, field: Field) -> str:
        """Return how a field reads a column, in terms that `parse` knows."""

    @abc.abstractmethod
    def parse(self, data: bytes, at: int, requests: Sequence[Request]) -> list[Any]:
        """Return a record batch for each request, from the chunk that begins at byte `at`."""

    @abc.abstractmethod
    def line_of(self, data: bytes, at: int, row: int) -> int:
        """Return the line on which a row of a chunk begins, for a message."""

    def blocks(self, numbers: range) -> Iterator[Block]:
        """Yield a block for each of these pieces of CHUNK_BYTES in which a line ends."""
        with self.open() as reader:
            for at, data in self._whole_lines(reader.stream(), numbers):
                filled = len(data.rstrip(b"\r\n"))
                yield self.block(data, at)._replace(filled=at + filled if filled else 0)

    def block(self, data: bytes, at: int) -> Block:
        """Describe the whole lines that begin at byte `at`."""
        return Block((at + len(data), None), (False, False), 0)

    def row_ends(self, data: bytes) -> list[int]:
        """Return the places at which a chunk may be cut."""
        line_feeds = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        ends: list[int] = (line_feeds + 1).tolist()
        return ends

    def texts(self) -> Iterator[Text]:
        """Yield all rows in chunks, in one pass. It needs no index."""
        at = self.start
        line = self.line_at(at)
        waiting = b""
        for data in self._whole_rows():
            # Blank lines and empty cells stay with the rows above, since they may end the table.
            if waiting and (data.strip(b' \t\r\n,;|"') or len(waiting) > LONGEST_ROW):
                yield Text(waiting, at, line, is_last=False)
                at += len(waiting)
                line += waiting.count(self.line_end)
                waiting = b""
            waiting += data
        yield Text(waiting.rstrip(b"\r\n"), at, line, is_last=True)

    def _whole_rows(self) -> Iterator[bytes]:
        begun = b""
        quoted = False
        with self.open() as reader:
            for at, data in self._whole_lines(reader.stream(), range(ALL_BLOCKS)):
                progress.beat()
                block = self.block(data, at)
                cut = block.cuts[quoted]
                quoted = block.ends_quoted[quoted]
                if cut is not None:
                    yield begun + data[: cut - at]
                    begun = data[cut - at :]
                    continue
                begun += data
                if len(begun) > LONGEST_ROW:
                    raise self.too_long(at + len(data) - len(begun))
        yield begun

    def excerpt(self, text: Text, keys: Sequence[str] | None = None) -> Self:
        """Return a table of only these rows, with no types yet. It need only read `keys`."""
        other = self.unindexed()
        other.excerpt_text = text
        other.places = np.unique([text.at, text.at + len(text.data)])
        return other

    def unindexed(self) -> Self:
        """Return a copy that can be indexed on its own."""
        other = copy.copy(self)
        other._requests = {}  # noqa: SLF001 - of this class
        return other

    def presumed(self, key: str, field: Field) -> list[Survey]:
        """Return a made-up survey that gives an empty column the type that `field` implies."""
        return []

    def _whole_lines(self, stream: IO[bytes], numbers: range) -> Iterator[tuple[int, bytes]]:
        """Yield the first byte and the text of each block, from a line's start to a line's end."""
        begin = self.start + numbers.start * CHUNK_BYTES
        at = self._line_start(stream, begin)
        stream.seek(at)
        line = bytearray(stream.read(begin - at))
        for _ in numbers:
            data = stream.read(CHUNK_BYTES)
            is_last = len(data) < CHUNK_BYTES
            cut = len(data) if is_last else data.rfind(self.line_end) + 1
            if cut or is_last:
                yield at, b"".join([line, data[:cut]])
                at += len(line) + cut
                line.clear()
            if is_last:
                return
            line += data[cut:]
            if len(line) > LONGEST_ROW:
                raise self.too_long(at)

    def _line_start(self, stream: IO[bytes], at: int) -> int:
        stop = at
        while stop > self.start:
            if at - stop > LONGEST_ROW:
                raise self.too_long(stop)
            start = stream.seek(max(stop - CHUNK_BYTES, self.start))
            found = stream.read(stop - start).rfind(self.line_end)
            if found >= 0:
                return start + found + 1
            stop = start
        return self.start

    def too_long(self, at: int) -> DataError:
        """Return the error for a row that begins at byte `at`, and passes the limit."""
        return DataError(
            f"the row at line {self.line_at(at):,} is longer than the limit of "
            f"{LONGEST_ROW >> 20} MiB. Split it, or look for a quote that is never closed."
        )

    def open(self, loading: bool = False) -> Reader:
        reader = Reader(self)
        if not loading:  # now, since the stamp that is checked next must be of the open file
            reader.stream()
        return reader

    def schema(self, handle: Any) -> Any:
        return self.types

    def measure(self, handle: Any, columns: Sequence[Column]) -> tuple[Indices, int]:
        return self.bounds, int(self.places[-1])

    def chunk_spans(self, handle: Any, columns: Sequence[Column]) -> Indices:
        return np.column_stack([self.places[:-1], self.places[1:]])[:, np.newaxis]

    def is_parsed(self, number: int, columns: Sequence[Column], field: Field) -> bool:
        ahead = read_ahead.current.get()
        if ahead is None:
            return False
        return ahead.holds((self, number, self._requests[field, columns[0][0]]))

    def stored_keys(self, source: Source) -> list[str]:
        """Return the keys of a source that lie in the file, and not in its folders' names."""
        assert isinstance(source, Columns)
        return [place[0] for place in source.stored]

    def register(self, keys: Sequence[str], field: Field) -> None:
        """Record that a field will read these columns, so that one parse can serve all fields."""
        if keys:
            self._requests[field, keys[0]] = tuple((key, self.read_as(key, field)) for key in keys)

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        batch = self._parsed(handle, number, self._requests[field, columns[0][0]])
        if self.bounds[number + 1] == self.bounds[-1]:  # padding may follow the last row
            batch = batch[: int(self.bounds[-1] - self.bounds[number])]
        if field.missing is None:
            self._refuse_nulls(handle, number, batch, conversion(field))
        return batch

    def _parsed(self, reader: Reader, number: int, request: Request) -> Any:
        """Parse a chunk. While a store loads, also parse and keep the columns of later fields."""
        at = int(self.places[number])
        ahead = read_ahead.current.get()
        if ahead is None:
            return self.parse(reader.text(number), at, [request])[0]
        ahead.begun.add((self, request))
        batch = ahead.take((self, number, request))
        if batch is not None:
            return batch
        data = reader.text(number)
        later = []
        if ahead.has_room():
            asked = dict.fromkeys(self._requests.values())
            later = [each for each in asked if (self, each) not in ahead.begun]
        try:
            batch, *others = self.parse(data, at, [request, *later])
        except DataError:  # it may lie in a column of another field, which may never be loaded
            return self.parse(data, at, [request])[0]
        for each, other in zip(later, others, strict=True):
            ahead.put((self, number, each), other)
        return batch

    def _refuse_nulls(
        self, reader: Reader, number: int, batch: Any, dtype: np.dtype[Any] | None
    ) -> None:
        """The conversion to NumPy would refuse them too, but it does not know the line."""
        types = arrow().types
        if dtype is not None and dtype.kind in "fc":
            return
        if dtype is None and any(map(types.is_floating, batch.schema.types)):
            return
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if column.null_count and not types.is_null(column.type):
                row = column.is_null().index(True).as_py()
                line = self.line_of(reader.text(number), int(self.places[number]), row)
                raise DataError(
                    f"it has nulls (in column {name!r}, as at line {line:,}). Give "
                    f"Field(..., missing=) {_filler(column.type)}."
                )

    def line_at(self, at: int) -> int:
        """Return the number of the line at a byte, for a message."""
        if self.excerpt_text is not None and 0 <= at - self.excerpt_text.at <= len(
            self.excerpt_text.data
        ):
            return self.excerpt_text.line + self.excerpt_text.data.count(
                self.line_end, 0, at - self.excerpt_text.at
            )
        with self.open() as reader:
            sizes = [*[CHUNK_BYTES] * (at // CHUNK_BYTES), at % CHUNK_BYTES]
            return 1 + sum(reader.stream().read(size).count(self.line_end) for size in sizes)

    def decoded(self, data: bytes, at: int, final: bool = True) -> str:
        """Return the text that begins at byte `at`."""
        try:
            return codecs.getincrementaldecoder("utf-8")().decode(data, final)
        except UnicodeDecodeError as error:
            place = at + error.start
            raise DataError(
                f"it is not UTF-8: byte {place:,} is {data[error.start]:#04x}, in line "
                f'{self.line_at(place):,}. Save it as UTF-8 ("CSV UTF-8" in Excel), or convert it '
                "with iconv."
            ) from None


def _filler(kind: Any) -> str:
    """Return the advice for `missing=`, for a column of this type."""
    types = arrow().types
    if types.is_string(kind):
        return 'a text, such as ""'
    if types.is_list(kind):
        return "a list: missing=[] reads them as empty"
    if types.is_temporal(kind):
        return 'a value, such as "NaT"'
    return 'a value, or dtype="f4" for NaN'
