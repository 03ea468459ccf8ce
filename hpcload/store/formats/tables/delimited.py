"""CSV and TSV, as programs and spreadsheets save them."""

import collections
import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.field import Field, as_text
from hpcload.store.formats.source import Source
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.lines import Lines, Survey, decoded
from hpcload.store.formats.tables.table import Column, Columns
from hpcload.store.schema import Name

_SAMPLE = 1 << 17  # bytes in which the header must lie; the csv module takes no longer cell
_END = "\x1e"  # fills a row that is put after a chunk: a quote left open swallows it
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", r"\N"]
# What a column may be, in order of preference.
_KINDS = ("null", "int64", "uint64", "point", "comma", "bool", "date32", "s", "us", "UTC")
_NUMBER = r"^[\s'(+\-−$€£]*\d[\d\s.,'’/:\x{a0}\x{202f}]*[\s)%$€£-]*$"  # noqa: RUF001
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(%s\d{3})?$"


class _Cells(NamedTuple):
    """What the cells of a column of one chunk can be read as."""

    kinds: frozenset[str]
    filled: int  # of those that are not null
    numeric: int  # of those that look like numbers or dates
    example: str | None  # of one that is no plain number
    grouped: str | None  # one like 1,234, if all may be whole numbers with a thousands mark


def _typed(cells: Any, kind: str) -> Any:
    """Return trimmed cells as `kind`, or raise ArrowInvalid."""
    pa = arrow()
    if kind == "null":
        if cells.null_count < len(cells):
            raise pa.ArrowInvalid("The column has values.")
        return pa.nulls(len(cells))
    if kind == "comma":  # a point beside decimal commas marks thousands, and must not parse
        cells = pa.compute.replace_substring(cells, ".", "?")
        cells = pa.compute.replace_substring(cells, ",", ".")
    if kind in ("s", "us", "UTC"):
        return cells.cast(pa.timestamp("us", "UTC") if kind == "UTC" else pa.timestamp(kind))
    if "int" in kind:
        cells = pa.compute.ascii_ltrim(cells, "+")
    return cells.cast("float64" if kind in ("point", "comma") else kind)


def _trimmed(cells: Any) -> Any:
    pc = arrow().compute
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, arrow().array(_NULLS)), None, cells)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", cell.strip()))


def _used(row: list[str]) -> int:
    return max((k + 1 for k, cell in enumerate(row) if cell.strip()), default=0)


def _delimiter(lines: list[str]) -> str | None:
    """Return what parts the cells, if anything does."""
    sample = re.sub(r"[\0'~\\]", "", "".join(lines[:50]))  # these neither quote nor escape here
    dialect = require("clevercsv", "parquet").Sniffer().sniff(sample, list(",;\t|"))
    return str(dialect.delimiter) if dialect else None


def _two_headers(first: int, second: int) -> DataError:
    return DataError(
        f"its header may be line {first} or line {second}, which has more cells. Name every "
        "column that has a value, or remove the titles."
    )


def _header(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Return the first row that is as wide as most are, and the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter)
    if not (rows := [(row, reader.line_num) for row in reader if _used(row)]):
        return [], 0
    counts = collections.Counter(len(row) for row, _ in rows)
    width = max(counts, key=lambda width: (counts[width], width))
    full = [(row, line) for row, line in rows if len(row) == width]
    header, line = widest, widest_line = max(full, key=lambda each: _used(each[0]))
    above = [(row, end) for row, end in rows if end < line]
    # Above rows with numbers stands the true header, though it is of another width.
    while above and any(map(_is_number, header)) and (width == 1 or _used(above[-1][0]) > 1):
        header, line = above.pop()
    filled = collections.Counter(_used(row) for row, _ in full)
    usual = max(filled, key=lambda used: (filled[used], used))
    like = [end for row, end in above if len(row) == width and _used(row) >= usual]
    if len(like) > (usual == 1):  # they may be rows, above one with a note in a further cell
        raise _two_headers(like[0], line)
    next_below = next((end for _, end in rows if end > line), None)
    years = any(re.fullmatch(r"(1[89]|2[01])\d\d", cell.strip()) for cell in widest)
    if next_below == widest_line and len(header) == width and years:  # they may name columns
        raise _two_headers(line, widest_line)
    return header, line


class Delimited(Lines):
    """A table under a header. Titles above the header, and empty rows, are passed over."""

    format, quote, untyped = "CSV", b'"', True
    kinds: Mapping[str, str] = {}
    remarks: Mapping[str, str] = {}
    doubts: Mapping[str, str] = {}  # a value of each column whose mark may be of thousands

    def __init__(self, path: str, zipped: bool) -> None:
        super().__init__(path, zipped)
        with self.open() as file:
            file.seek(self.start)
            sample = file.read(_SAMPLE)
        lines = io.StringIO(decoded(sample, self.start, final=False), newline="").readlines()
        if "\0" in "".join(lines[:1]):
            raise DataError("it is not UTF-8, but UTF-16 or binary. Save it as UTF-8.")
        lines = lines[: -1 if len(sample) == _SAMPLE else None][:1000]
        self.delimiter = _delimiter(lines) or ("," if ".csv" in path[-7:].lower() else "\t")
        header, count = _header(lines, self.delimiter)
        if not header:
            raise DataError(f"it has no header within its first {_SAMPLE:,} bytes.")
        numbers = [cell.strip() for cell in header if _is_number(cell)]
        counted = numbers == list(map(str, range(len(numbers))))  # as pandas names columns
        if not counted and (len(numbers) == _used(header) or not "".join(numbers).isdigit()):
            raise DataError(
                f"line {count} should name the columns, but has numbers such as {numbers[0]}. Add "
                "a header."
            )
        self.start += len("".join(lines[:count]).encode())
        self.names = [cell.strip() or f"Unnamed: {k}" for k, cell in enumerate(header)]
        self.named = _used(header)
        if twice := [name for name, times in collections.Counter(self.names).items() if times > 1]:
            raise DataError(f"it has several columns named {twice[0]!r}. Rename them.")

    def _parse(self, data: bytes, at: int, names: Sequence[str]) -> Any:
        """Return columns of a chunk as text."""
        pa, reader, bad = arrow(), require("pyarrow.csv", "parquet"), []

        def misfit(row: Any) -> str:
            bad.extend([row] if row.text.replace(self.delimiter, "").strip() else [])
            return "skip"

        marked = data + f"\n{self.delimiter.join(_END * len(self.names))}\n".encode()
        table = reader.read_csv(
            pa.BufferReader(marked),
            reader.ReadOptions(
                use_threads=False, block_size=len(marked) + 1, column_names=self.names
            ),
            reader.ParseOptions(
                delimiter=self.delimiter, newlines_in_values=True, invalid_row_handler=misfit
            ),
            reader.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
            ),
        )
        if bad and _END not in bad[0].text:
            line = self.line_at(at + max((b"\n" + data).find(b"\n" + bad[0].text.encode()), 0))
            raise DataError(
                f"line {line:,} has {bad[0].actual_columns} cells between {self.delimiter!r}, and "
                f"the header {len(self.names)}: {bad[0].text[:60]!r}."
            )
        if bad or not len(table) or table[0][-1].as_py() != _END:
            raise DataError(
                f"a quote that opens a cell after line {self.line_at(at) - 1:,} is never closed. "
                "Quote each cell that holds a quote, and double the one within."
            )
        return table[:-1]

    def _filled(self, table: Any) -> Any:
        """Drop the rows with no value at all, which spreadsheets write."""
        pc, keep = arrow().compute, None
        for column in table.columns if len(self.names) > 1 else ():
            filled = pc.not_equal(pc.utf8_trim_whitespace(column), "")
            keep = filled if keep is None else pc.or_(keep, filled)
            if pc.all(keep).as_py() is not False:
                return table
        return table if keep is None else table.filter(keep)

    def _check_quotes(self, data: bytes, at: int) -> None:
        """pyarrow takes a text that begins with a quote for a quoted cell, and may join rows."""
        ends = rf"{self.delimiter}\r\n"
        cells = rf'^(?:(?:"(?:[^"]|"")*" *|[^"{ends}][^{ends}]*)?(?:[{ends}]|\z))*'
        pc, text = arrow().compute, arrow().scalar(data)
        if b'"' in data and not pc.match_substring_regex(text, rf"{cells}\z").as_py():
            rest = pc.replace_substring_regex(text, cells, "", max_replacements=1).as_py()
            raise DataError(
                f"a cell of line {self.line_at(at + len(data) - len(rest)):,} begins with a quote, "
                f"and goes on after the next one: {rest[:60].decode(errors='ignore')!r}. Quote "
                "each cell that holds a quote, and double the one within."
            )

    def survey(self, data: bytes, at: int) -> Survey:
        decoded(data, at)
        table = self._filled(self._parse(data, at, self.names))
        self._check_quotes(data, at)
        cells = {name: self._cells(_trimmed(table[name]).drop_null()) for name in self.names}
        if len(self.names) > 1 and all(cells[n].example == n for n in self.names[: self.named]):
            raise DataError("its header comes again among its rows. Remove it there.")
        return Survey(len(table), {k: v for k, v in cells.items() if v.filled or self._has(k)})

    def _has(self, name: str) -> bool:
        return self.names.index(name) < self.named

    def _cells(self, cells: Any) -> _Cells:
        pa, kinds = arrow(), set()
        for kind in _KINDS:
            try:
                _typed(cells[:8], kind)  # a failing cast goes through all cells, and slowly
                _typed(cells, kind)
                kinds.add(kind)
            except pa.ArrowInvalid:
                pass

        def matching(pattern: str) -> Any:
            return pa.compute.match_substring_regex(cells, pattern)

        def first(chosen: Any) -> str | None:
            return next(iter(cells.filter(chosen)[:1].to_pylist()), None)

        grouped = None
        # Sheets that part their cells by semicolons have decimal commas; all else has points.
        doubtful = (
            "point" in kinds if self.delimiter == ";" else kinds & {"point", "comma"} == {"comma"}
        )
        if doubtful and "int64" not in kinds:
            mark = r"\." if "point" in kinds else ","
            if pa.compute.all(matching(_THOUSANDS % mark + "|^0$")).as_py():
                grouped = first(matching(mark))
        if kinds - {"comma"}:
            return _Cells(frozenset(kinds), len(cells), len(cells), None, grouped)
        odd = first(pa.compute.invert(matching(r"^[+-]?\d*\.?\d+([eE][+-]?\d+)?$")))
        numeric = pa.compute.sum(matching(_NUMBER)).as_py()
        return _Cells(frozenset(kinds), len(cells), numeric, odd, grouped)

    def settle(self, files: Sequence[Any], surveys: Sequence[Survey]) -> None:
        pa, kinds, remarks, doubts, types = arrow(), {}, {}, {}, {}
        columns = collections.defaultdict(list)
        for survey in surveys:
            for name, cells in survey.columns.items():
                columns[name].append(cells)
        for name, seen in columns.items():
            kind = next((k for k in _KINDS if all(k in cells.kinds for cells in seen)), "string")
            kinds[name], types[name] = kind, _typed(pa.array([], pa.string()), kind).type
            fractions = [cells.grouped for cells in seen if "int64" not in cells.kinds]
            if kind in ("point", "comma") and fractions and all(fractions):
                doubts[name] = fractions[0]
            elif kind == "string" and 2 * sum(c.numeric for c in seen) >= sum(
                c.filled for c in seen
            ):
                example = next(filter(None, (cells.example for cells in seen)), None)
                remarks[name] = (
                    f"column {name!r} is read as text, because of values such as {example!r}. Save "
                    "plain numbers and ISO dates; or, if it is text, give dtype=str."
                )
        proven = {kind for name, kind in kinds.items() if name not in doubts}
        doubts = {name: value for name, value in doubts.items() if kinds[name] not in proven}
        for file in files:
            names = [name for k, name in enumerate(file.names) if k < file.named or name in kinds]
            file.types = pa.schema([(name, types.get(name, pa.null())) for name in names])
            file.kinds, file.remarks, file.doubts = kinds, remarks, doubts

    def source(self, name: Name, field: Field) -> Source:
        source = super().source(name, field)
        assert isinstance(source, Columns)
        for key in source.keys if field.dtype is None or field.dtype.kind not in "fU" else ():
            if key in self.doubts:
                raise DataError(
                    f"column {key!r} has values such as {self.doubts[key]!r}, whose mark may be of "
                    'thousands or of decimals. Save it with no thousands marks, or give dtype="f8" '
                    "if they are decimals."
                )
        return source

    def remark(self, column: Column) -> str | None:
        return self.remarks.get(column[0])

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        pa, names = arrow(), [column[0] for column in columns]
        data, at = self.text(handle, number), int(self.places[number])
        table = self._parse(data, at, names)
        if len(table) != self.bounds[number + 1] - self.bounds[number]:
            table = self._filled(self._parse(data, at, self.names))
        found = {}
        for name in names:
            cells, kind = table[name], self.kinds.get(name, "null")
            if not as_text(field) and (kind != "string" or field.dtype is not None):
                cells = _typed(_trimmed(cells), kind)
            elif field.missing is not None:  # an empty cell is else an empty text
                cells = pa.compute.if_else(pa.compute.equal(cells, ""), None, cells)
            found[name] = cells
        return pa.table(found)
