"""CSV and TSV, as programs and spreadsheets save them."""

import collections
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.field import Field, as_text, changed, conversion
from hpcload.store.formats.source import Source
from hpcload.store.formats.tables import csv_cells, csv_flaws
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_header import find_header
from hpcload.store.formats.tables.csv_quotes import Quotes, without_spaces
from hpcload.store.formats.tables.lines import Block, Lines, Request, Survey
from hpcload.store.formats.tables.table import Column
from hpcload.store.schema import Name

_HEAD_BYTES = 4 << 20  # in which the header must lie
_SAMPLE_BYTES = 1 << 17  # of rows that tell the header from titles
_WIDE = 1000  # characters of a first line that are enough to tell the delimiter
_END = "\x1e"  # fills a row that is put after a chunk: a quote left open swallows it
_QUOTE_ADVICE = "Quote each cell that holds a quote, and double the one within."


def _delimiter(lines: list[str]) -> str | None:
    sample = "".join(lines[:50])
    if lines and len(lines[0]) > _WIDE:  # CleverCSV would take longer than the parser
        sample = lines[0][:_WIDE]
    sample = re.sub(r"[\0'~\\]", "", sample)  # these neither quote nor escape here
    dialect = require("clevercsv", "parquet").Sniffer().sniff(sample, list(",;\t|"))
    return str(dialect.delimiter) if dialect else None


class Delimited(Lines):
    """A table under a header. Titles above the header are passed over."""

    format = "CSV"
    # By column, and the same in all files of a data set:
    kinds: Mapping[str, str] = {}
    flaws: Mapping[str, csv_flaws.Flaw | None] = {}
    totals: Mapping[str, np.void] = {}
    profiles: Sequence[Any] = ()  # of this file's chunks

    def __init__(self, path: str, zipped: bool) -> None:
        super().__init__(path, zipped)
        lines = self._first_lines()
        self.delimiter = _delimiter(lines) or ("," if ".csv" in path[-7:].lower() else "\t")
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

    def line_of(self, data: bytes, at: int, row: int) -> int:
        starts = self._row_starts(data)
        delimiter = self.delimiter.encode()
        kept = []
        for start, stop in zip(starts, [*starts[1:], len(data)], strict=True):
            text = data[start:stop]
            if text.replace(delimiter, b"").strip() or text.count(delimiter) == len(self.names) - 1:
                kept.append(start)
        return self._line(data, at, kept[row])

    def _columns(self, data: bytes, at: int, names: Sequence[str]) -> list[Any]:
        """Return columns of a chunk as text."""
        pa = arrow()
        reader = require("pyarrow.csv", "parquet")
        misfits = []

        def skip(row: Any) -> str:
            if row.text.replace(self.delimiter, "").strip():
                misfits.append(row)
            return "skip"

        data = without_spaces(data, self.delimiter)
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
        (batch,) = table.combine_chunks().to_batches()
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

    def _check_header_is_once(self, data: bytes, at: int, columns: Sequence[Any]) -> None:
        pc = arrow().compute
        same = np.ones(len(columns[0]), bool)
        for name, column in zip(self.names[: self.named], columns, strict=False):
            cells = pc.utf8_trim(column, " \ufeff")
            is_name = pc.is_in(cells, arrow().array([name, ""] if "Unnamed: " in name else [name]))
            same &= is_name.to_numpy(zero_copy_only=False)
            if not same.any():
                return
        line = self.line_of(data, at, int(same.argmax()))
        raise DataError(f"its header comes again at line {line:,}. Remove it there.")

    def _check_no_totals(self, data: bytes, at: int, columns: Sequence[Any]) -> None:
        """Refuse a last row that is named as a total, unless it may as well be a sample."""
        last = len(columns[0]) - 1
        while last >= 0 and not any(column[last].as_py().strip() for column in columns):
            last -= 1
        if last < 0:
            return
        row = [column[last].as_py() for column in columns]
        label = csv_flaws.total_label(row)
        if label is None:
            return
        sums = np.zeros(len(columns))
        labels = csv_cells.blank(1)
        with self.open() as reader:
            for k, place in enumerate(self.places[:-1].tolist()):
                above = self._columns(reader.text(k), place, self.names)
                if place == at:
                    above = [column[:last] for column in above]
                sums += csv_flaws.sums(above)
                csv_cells.join(labels, [0], csv_cells.profile([above[label]]))
        own = csv_flaws.sums([column[last : last + 1] for column in columns])
        adds_up = np.isclose(own, sums, rtol=1e-3, atol=0) & (own != 0)
        if adds_up.any() or csv_cells.kinds_of(labels)[0] not in ("string", "null"):
            raise DataError(
                f"line {self.line_of(data, at, last):,} begins with {row[label].strip()!r}, and is "
                "a row of totals, not a sample. Remove it."
            )

    def survey(self, data: bytes, at: int) -> Survey:
        self.decoded(data, at)
        columns = self._columns(data, at, self.names)
        self._check_quotes(data, at)
        if len(self.names) > 1:
            self._check_header_is_once(data, at, columns)
            if at == self.places[-2]:
                self._check_no_totals(data, at, columns)
        return Survey(len(columns[0]), csv_cells.profile(columns))

    def settle(self, files: Sequence[Any], surveys: Sequence[Sequence[Survey]]) -> None:
        names = list(dict.fromkeys(name for file in files for name in file.names))
        numbers = {name: k for k, name in enumerate(names)}
        total = csv_cells.blank(len(names))
        for file, chunks in zip(files, surveys, strict=True):
            places = np.array([numbers[name] for name in file.names])
            for chunk in chunks:
                csv_cells.join(total, places, chunk.columns)
        found = csv_cells.kinds_of(total)
        kinds = dict(zip(names, found, strict=True))
        flaws = dict(zip(names, csv_flaws.flaws_of(found, total, self.delimiter), strict=True))
        totals = dict(zip(names, total, strict=True))
        for file, chunks in zip(files, surveys, strict=True):
            kept = [n for k, n in enumerate(file.names) if k < file.named or kinds[n] != "null"]
            file.types = arrow().schema([(n, csv_cells.arrow_type(kinds[n])) for n in kept])
            file.kinds = kinds
            file.flaws = flaws
            file.totals = totals
            file.profiles = [chunk.columns for chunk in chunks]

    def source(self, name: Name, field: Field) -> Source:
        source = super().source(name, field)
        keys = self.stored_keys(source)
        if field.categories and not as_text(field) and not all(map(self._is_code, keys)):
            return self.source(name, changed(field, dtype=str))
        for key in keys:
            flaw = self._flaw(key, field)
            if flaw is not None:
                self._refuse(key, flaw)
            if flaw is csv_flaws.NO_NUMBER:
                self._refuse(key, csv_flaws.TWO_MARKS)
        self.requests[self.request(keys, field)] = None
        return source

    def _is_code(self, key: str) -> bool:
        """Return whether each value has one spelling, so that its number can name a category."""
        return bool(self.totals[key]["plain"]) or self.kinds[key] == "bool"

    def _flaw(self, key: str, field: Field) -> csv_flaws.Flaw | None:
        wanted = "" if field.dtype is None else field.dtype.kind
        if as_text(field) or wanted == "M":
            return None
        if self.kinds[key] == "string" and wanted:
            return csv_flaws.NO_NUMBER
        return None if wanted in ("f", "c") else self.flaws[key]

    def _refuse(self, key: str, flaw: csv_flaws.Flaw) -> None:
        """Raise if this file shows the flaw. If it does not, another of the data set does."""
        k = self.names.index(key)
        for number, profile in enumerate(self.profiles):
            if any(profile[trait][k] for trait in flaw.lacks):
                continue
            with self.open() as reader:
                data = reader.text(number)
            at = int(self.places[number])
            cells = csv_cells.trimmed(self._columns(data, at, [key])[0])
            row = csv_flaws.showing(flaw, cells)
            if row < 0 and flaw is csv_flaws.NO_NUMBER:
                continue
            raise DataError(
                f"line {self.line_of(data, at, row):,} of column {key!r} has "
                f"{cells[row].as_py()!r:.80}, {flaw.advice}"
            )

    def remark(self, column: Column) -> str | None:
        total = self.totals.get(column[0])
        if total is None or self.kinds[column[0]] != "string":
            return None
        if 2 * total["digits"] < total["filled"]:
            return None
        return (
            f"column {column[0]!r} is read as text, though it may be dates or times. Save them as "
            "ISO 8601; or, if it is text, give dtype=str."
        )

    def request(self, keys: Sequence[str], field: Field) -> Request:
        return tuple((key, self._read_as(key, field)) for key in keys)

    def _read_as(self, key: str, field: Field) -> str:
        """Return a kind, or "text" for the cells as they are."""
        kind = self.kinds[key]
        if kind != "string" and as_text(field) and field.categories:
            return "string"
        if as_text(field) or (kind == "string" and conversion(field) is None):
            return "text"
        return kind

    def parse(self, data: bytes, at: int, requests: Sequence[Request]) -> list[Any]:
        pa = arrow()
        wanted = dict.fromkeys(each for request in requests for each in request)
        names = list(dict.fromkeys(key for key, _ in wanted))
        text = dict(zip(names, self._columns(data, at, names), strict=True))
        rows = len(text[names[0]])
        by_kind = collections.defaultdict(list)
        for key, kind in wanted:
            by_kind[kind].append(key)
        arrays = {}
        for kind, keys in by_kind.items():
            cells = pa.concat_arrays([text[key] for key in keys])
            if kind != "text":
                cells = csv_cells.typed(csv_cells.trimmed(cells), kind)
            for k, key in enumerate(keys):
                arrays[key, kind] = cells.slice(k * rows, rows)
        return [
            pa.RecordBatch.from_arrays([arrays[each] for each in request], [k for k, _ in request])
            for request in requests
        ]

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        batch = super().chunk(handle, number, columns, field)
        if field.missing is None or not arrow().types.is_string(batch.column(0).type):
            return batch
        pc = arrow().compute  # an empty cell is else an empty text
        cells = [pc.if_else(pc.equal(column, ""), None, column) for column in batch.columns]
        return arrow().RecordBatch.from_arrays(cells, batch.schema.names)
