"""The syntax of a CSV file: its delimiter, its header, and the cells of its chunks as text."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_header import find_header
from hpcload.store.formats.tables.csv_quotes import Quotes, without_spaces
from hpcload.store.formats.tables.lines import Block, Lines

_HEAD_BYTES = 4 << 20  # in which the header must lie
_SAMPLE_BYTES = 1 << 17  # that are read to tell the header from title lines
_WIDE = 1000  # characters of a first line that are enough to detect the delimiter
_MANY_COLUMNS = 1000
_END = "\x1e"  # in a sentinel row after each chunk: if that is lost, a quote was left open
_QUOTE_ADVICE = "Quote each cell that holds a quote, and double the one within."


def _delimiter(lines: list[str]) -> str | None:
    """Return the delimiter of a file's first lines, or None if it cannot be detected."""
    sample = "".join(lines[:50])
    if lines and len(lines[0]) > _WIDE:  # CleverCSV would take longer than the parser
        sample = lines[0][:_WIDE]
    sample = re.sub(r"[\0'~\\]", "", sample)  # these neither quote nor escape here
    dialect = require("clevercsv", "parquet").Sniffer().sniff(sample, list(",;\t|"))
    if not dialect:
        return None
    return str(dialect.delimiter)


class CsvFile(Lines):
    """Splits a file into rows and cells of text. Title lines above the header are skipped."""

    def __init__(self, path: str, compressed: bool) -> None:
        super().__init__(path, compressed)
        lines = self._first_lines()
        by_extension = "," if ".csv" in path[-9:].lower() else "\t"
        self.delimiter = _delimiter(lines) or by_extension
        header = find_header(lines, self.delimiter)
        if header is None:
            raise DataError(f"it has no header within its first {_HEAD_BYTES >> 20} MiB.")
        self.names = header.names
        self.named = header.named
        self.start += len("".join(lines[: header.lines]).encode())
        # Python's csv module on Windows ends lines with CR CR LF, unless it is told not to.
        doubled = lines[header.lines : header.lines + 1] == ["\r\n"]
        ends_in_cr = lines[header.lines - 1].endswith("\r")
        if ends_in_cr and not doubled:
            self.line_end = b"\r"
        self.blank_is_row = len(self.names) == 1 and not (ends_in_cr and doubled)

    def _first_lines(self) -> list[str]:
        with self.open() as reader:
            reader.stream().seek(self.start)
            sample = reader.stream().read(_SAMPLE_BYTES)
            if len(sample.splitlines()) < 4:  # a wide table
                sample += reader.stream().read(_HEAD_BYTES - _SAMPLE_BYTES)
                sample = b"".join(sample.splitlines(keepends=True)[:5])
        lines = io.StringIO(self.decoded(sample, self.start, final=False), newline="").readlines()
        if len(sample) >= _SAMPLE_BYTES and not sample.endswith((b"\r", b"\n")):
            lines.pop()
        return lines[:1000]

    def block(self, data: bytes, at: int) -> Block:
        quotes = Quotes(data, self.delimiter)
        places = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(self.line_end))
        cuts = []
        ends_quoted = []
        for begins_quoted in False, True:
            quoted = quotes.within(np.append(places, len(data)), begins_quoted)
            row_ends = places[~quoted[:-1]]
            cuts.append(at + int(row_ends[-1]) + 1 if len(row_ends) else None)
            ends_quoted.append(bool(quoted[-1]))
        return Block((cuts[0], cuts[1]), (ends_quoted[0], ends_quoted[1]), 0)

    def _line(self, data: bytes, at: int, place: int) -> int:
        return self.line_at(at) + data.count(self.line_end, 0, place)

    def _row_starts(self, data: bytes) -> list[int]:
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(self.line_end))
        return [0, *(ends[~Quotes(data, self.delimiter).within(ends)] + 1).tolist()]

    def row_ends(self, data: bytes) -> list[int]:
        return self._row_starts(data)[1:]

    def line_of(self, data: bytes, at: int, row: int) -> int:
        starts = self._row_starts(data)
        delimiter = self.delimiter.encode()
        kept = []
        for start, stop in zip(starts, [*starts[1:], len(data)], strict=True):
            text = data[start:stop]
            has_values = bool(text.replace(delimiter, b"").strip())
            if has_values or text.count(delimiter) == len(self.names) - 1:  # else it was skipped
                kept.append(start)
        return self._line(data, at, kept[row])

    def _columns(self, data: bytes, at: int, names: Sequence[str]) -> list[Any]:
        """Return columns of a chunk as text."""
        data = without_spaces(data, self.delimiter)
        if len(names) >= _MANY_COLUMNS and b'"' not in data:
            rows = data.splitlines()
            if {row.count(self.delimiter.encode()) for row in rows} == {len(self.names) - 1}:
                return self._split(rows, names)
        return self._read(data, at, names)

    def _split(self, rows: list[bytes], names: Sequence[str]) -> list[Any]:
        """Split rows that have no quotes. In a wide table, `read_csv` takes five times as long."""
        pa = arrow()
        cells = pa.compute.split_pattern(pa.array(rows, pa.string()), self.delimiter).flatten()
        numbers = {name: k for k, name in enumerate(self.names)}
        places = np.add.outer(
            [numbers[name] for name in names], np.arange(len(rows)) * len(numbers)
        )
        cells = cells.take(places.ravel())
        return [cells.slice(k * len(rows), len(rows)) for k in range(len(names))]

    def _read(self, data: bytes, at: int, names: Sequence[str]) -> list[Any]:
        pa = arrow()
        reader = require("pyarrow.csv", "parquet")
        misfits = []  # rows with the wrong number of cells

        def skip(row: Any) -> str:
            if row.text.replace(self.delimiter, "").strip():
                misfits.append(row)
            return "skip"

        if not data.endswith((b"\r", b"\n")):
            data += self.line_end
        marked = data + f"{self.delimiter.join(_END * len(self.names))}\n".encode()
        table = reader.read_csv(
            pa.BufferReader(marked),
            reader.ReadOptions(
                use_threads=False, block_size=len(marked) + 1, column_names=self.names
            ),
            reader.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=not self.blank_is_row,
                invalid_row_handler=skip,
            ),
            reader.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
            ),
        )
        if misfits and _END not in misfits[0].text:
            row = misfits[0]
            whole_row = rb"(?<![^\r\n])%b[\r\n]" % re.escape(row.text[:1000].encode())
            found = re.search(whole_row, data)
            place = found.start() if found else data.find(row.text.encode())
            raise DataError(
                f"line {self._line(data, at, place):,} has {row.actual_columns} cells between "
                f"{self.delimiter!r}, and the header {len(self.names)}: {row.text[:60]!r}."
            )
        if misfits or not len(table) or table[0][-1].as_py() != _END:
            line = self._line(data, at, self._row_starts(data)[-1])
            raise DataError(f"a quote in the row at line {line:,} is never closed. {_QUOTE_ADVICE}")
        (batch,) = table.to_batches()  # as it is one block
        columns: list[Any] = batch.slice(0, len(batch) - 1).columns
        return columns

    def _check_quotes(self, data: bytes, at: int) -> None:
        """pyarrow takes a text that begins with a quote for a quoted cell, and may join rows."""
        if b'"' not in data:
            return
        data = without_spaces(data, self.delimiter)
        ends = rf"{self.delimiter}\r\n"
        cells = rf'^(?:(?:"(?:[^"]|"")*" *|[^"{ends}][^{ends}]*)?(?:[{ends}]|\z))*'
        pc = arrow().compute
        text = arrow().scalar(data)
        if not pc.match_substring_regex(text, rf"{cells}\z").as_py():
            rest = pc.replace_substring_regex(text, cells, "", max_replacements=1).as_py()
            raise DataError(
                f"a cell of line {self._line(data, at, len(data) - len(rest)):,} begins with a "
                f"quote, and goes on after the next one: {rest[:60].decode(errors='ignore')!r}. "
                f"{_QUOTE_ADVICE}"
            )
