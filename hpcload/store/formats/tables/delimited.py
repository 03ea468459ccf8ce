"""CSV and TSV, as programs and spreadsheets save them: type inference and checks over `CsvFile`."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.store.formats.field import Field, as_text, changed, conversion
from hpcload.store.formats.source import Catalog, Source
from hpcload.store.formats.tables import csv_cells, csv_flaws, csv_margins
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_file import CsvFile
from hpcload.store.formats.tables.lines import Request, Survey
from hpcload.store.formats.tables.table import Column
from hpcload.store.schema import Name


class Delimited(CsvFile):
    """A table whose columns have the types that all their cells allow."""

    format = "CSV"
    # By column, and the same in all files of a data set:
    kinds: Mapping[str, str] = {}
    flaws: Mapping[str, csv_flaws.Flaw | None] = {}
    totals: Mapping[str, np.void] = {}
    profiles: Sequence[Any] = ()  # of this file's chunks

    def _check_header_is_once(self, data: bytes, at: int, columns: Sequence[Any]) -> None:
        pc = arrow().compute
        same = np.ones(len(columns[0]), bool)
        for name, column in zip(self.names[: self.named], columns, strict=False):
            cells = pc.utf8_trim(column, " \ufeff")
            spellings = [name, ""] if "Unnamed: " in name else [name]
            is_name = pc.is_in(cells, arrow().array(spellings))
            same &= is_name.to_numpy(zero_copy_only=False)
            if not same.any():
                return
        line = self.line_of(data, at, int(same.argmax()))
        raise DataError(f"its header comes again at line {line:,}. Remove it there.")

    def _totals_error(self, data: bytes, at: int, row: int, label: str) -> DataError:
        return DataError(
            f"line {self.line_of(data, at, row):,} begins with {label.strip()!r}, and is a row of "
            "totals, not a sample. Remove it."
        )

    def _check_last_row(self, data: bytes, at: int, columns: Sequence[Any], last: int) -> None:
        """Refuse a last row that is named as a total, unless it may as well be a sample."""
        row = [column[last].as_py() for column in columns]
        label = csv_margins.total_label(row)
        if label is None:
            return
        sums = np.zeros(len(columns))
        labels = csv_cells.blank(1)
        for text in self.texts():
            above = self._columns(text.data, text.at, self.names)
            if text.is_last:
                above = [column[: len(column) - len(columns[0]) + last] for column in above]
            sums += csv_margins.sums(above)
            csv_cells.join(labels, [0], csv_cells.profile([above[label]]))
        adds_up = csv_margins.adds_up([column[last : last + 1] for column in columns], sums)
        if adds_up or csv_cells.kinds_of(labels)[0] not in ("string", "null"):
            raise self._totals_error(data, at, last, row[label])

    def survey(self, data: bytes, at: int) -> Survey:
        self.decoded(data, at)  # which refuses invalid UTF-8
        columns = self._columns(data, at, self.names)
        self._check_quotes(data, at)
        rows = len(columns[0])
        empty = 0
        if len(self.names) > 1:
            self._check_header_is_once(data, at, columns)
            may_end = self.excerpt_text is None or self.excerpt_text.is_last
            if may_end:
                empty = csv_margins.empty_rows_at_end(columns)
            if may_end and at == self.places[-2] and rows > empty:
                self._check_last_row(data, at, columns, rows - empty - 1)
            total = csv_margins.inner_total(columns)
            if total is not None:
                raise self._totals_error(data, at, total, columns[0][total].as_py())
        return Survey(rows, csv_cells.profile(columns), empty)

    def columns_to_json(self, columns: Any) -> Any:
        return columns.tolist()

    def columns_from_json(self, kept: Any) -> Any:
        return np.array(list(map(tuple, kept)), csv_cells.PROFILE)

    def drop_padding(self, chunks: Sequence[Survey]) -> None:
        """End the table above the empty rows that a spreadsheet saves below it."""
        rows = int(self.bounds[-1])
        for chunk in reversed(chunks):
            rows -= chunk.empty
            if chunk.empty < chunk.rows:
                break
        if rows in (0, self.bounds[-1]):
            return
        kinds = np.array([self.kinds[name] for name in self.names])
        filled = np.sum([chunk.columns["filled"] for chunk in chunks], axis=0)
        complete = filled == rows
        if self.excerpt_text is not None and self.excerpt_text.at > self.start:
            complete &= self._complete_above()
        if csv_margins.is_padded(kinds.tolist(), kinds[complete].tolist()):
            self.bounds = np.append(self.bounds[self.bounds < rows], rows)

    def _complete_above(self) -> Any:
        """Return which columns have a value in all rows above the last chunk."""
        complete = np.ones(len(self.names), bool)
        for text in self.texts():
            if not text.is_last:
                columns = self._columns(text.data, text.at, self.names)
                complete &= [not csv_cells.trimmed(column).null_count for column in columns]
        return complete

    def presumed(self, key: str, field: Field) -> list[Survey]:
        if self.kinds.get(key) != "null" or key not in self.names:
            return []
        if field.dtype is not None or not isinstance(field.missing, str):
            return []
        cells = [arrow().array(["text" * (name == key)]) for name in self.names]
        return [Survey(0, csv_cells.profile(cells))]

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
            kept = [
                name
                for k, name in enumerate(file.names)
                if k < file.named or kinds[name] != "null"  # not unnamed empty columns at the end
            ]
            file.types = arrow().schema([(n, csv_cells.arrow_type(kinds[n])) for n in kept])
            file.kinds = kinds
            file.flaws = flaws
            file.totals = totals
            file.profiles = [chunk.columns for chunk in chunks]
            file.drop_padding(chunks)

    def catalog(self) -> Catalog:
        own = super().catalog()
        known = {*self.names, *own.keys}
        others = [key for key, kind in self.kinds.items() if key not in known and kind != "null"]
        left_out = dict.fromkeys(others, "only some parts have it")
        return own._replace(left_out={**own.left_out, **left_out})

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
        self.register(keys, field)
        return source

    def _is_code(self, key: str) -> bool:
        """Tell whether each value has one form as text, so that its number can name a category."""
        return bool(self.totals[key]["plain"]) or self.kinds[key] == "bool"

    def _flaw(self, key: str, field: Field) -> csv_flaws.Flaw | None:
        wanted = "" if field.dtype is None else field.dtype.kind
        if as_text(field) or wanted == "M":
            return None
        if self.kinds[key] == "string" and wanted:
            return csv_flaws.NO_NUMBER
        if wanted in ("f", "c"):  # the user has asked for floats, and so accepts rounding
            return None
        return self.flaws[key]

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
        if 2 * total["numbers"] >= total["filled"]:  # among codes, or it would have been refused
            return None
        if 2 * total["digits"] < total["filled"]:
            return None
        return (
            f"column {column[0]!r} is read as text, though it may be dates or times. Save them as "
            "ISO 8601; or, if it is text, give dtype=str."
        )

    def read_as(self, key: str, field: Field) -> str:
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
                trimmed = csv_cells.trimmed(cells)
                cells = csv_cells.typed(trimmed, kind)
                place = csv_flaws.overflow(trimmed, cells)
                if place >= 0:
                    raise DataError(
                        f"line {self.line_of(data, at, place % rows):,} of column "
                        f"{keys[place // rows]!r} has {trimmed[place].as_py()!r:.80}, which "
                        "float64 cannot hold. If the column is text, give dtype=str."
                    )
            for k, key in enumerate(keys):
                arrays[key, kind] = cells.slice(k * rows, rows)
        batches = []
        for request in requests:
            columns = [arrays[each] for each in request]
            batches.append(pa.RecordBatch.from_arrays(columns, [key for key, _ in request]))
        return batches

    def chunk(self, handle: Any, number: int, columns: Sequence[Column], field: Field) -> Any:
        batch = super().chunk(handle, number, columns, field)
        if field.missing is None or not arrow().types.is_string(batch.column(0).type):
            return batch
        pc = arrow().compute  # with missing=, an empty cell is a null and not an empty text
        cells = [pc.if_else(pc.equal(column, ""), None, column) for column in batch.columns]
        return arrow().RecordBatch.from_arrays(cells, batch.schema.names)
