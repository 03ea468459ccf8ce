import csv
import gzip
import io
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcload import DataError, Field
from hpcload.store.formats.tables import line_index, lines, read_ahead
from hpcload.store.formats.tables.csv_quotes import Quotes
from hpcload.store.formats.tables.delimited import Delimited
from tests.store.sources.reading import describe, one, read, same, texts

NAN = np.nan


@pytest.fixture(params=[7, 1000])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", request.param)
    monkeypatch.setattr(line_index, "_TASK", 2)

    def write(text, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("a,b\n1.0,1\n,\n\n4.0,4\n,\n", [1, NAN, 4, NAN]),
        ('a\n1.0\n""\n4.0\n', [1, NAN, 4]),
        ("a\r\n1.0\r\n\r\n\r\n4.0\r\n" + "\r\n" * 9, [1, NAN, NAN, 4]),
        ("a\r\r\n1.0\r\r\n4.0\r\r\n", [1, 4]),
        ("a,b\r\r\n1.0,1\r\r\n4.0,4\r\r\n", [1, 4]),
    ],
)
def test_a_row_of_missing_values_is_a_row(write, text, right):
    same(one(write(text), "a"), np.float64(right))


def test_codes_keep_their_spelling(write):
    path = write("code,n\n001,10\n01,9\n1,10\nNA,9\n")
    found, _ = describe({"code": Field(path, categories=True, missing=-1)})
    assert found["code"].form.categories == ("001", "01", "1")
    assert one(path, "code", categories=["1", "01", "001"], missing=-1).tolist() == [2, 1, 0, -1]
    assert one(path, "n", categories=True).tolist() == [1, 0, 1, 0]


def test_spaces_after_a_delimiter_are_not_data(write):
    whole = read(write('id, "the name"\n1, cat\n2,   "a, b"\n3," c"\n4, "two\n, lines"\n'))
    assert texts(whole["the name"]) == ["cat", "a, b", " c", "two\n, lines"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('id,x\n1,5.5\n\n2,"1,250.75"\n', "line 4 of column 'x' has '1,250.75'"),
        ("id;x\n1;5,5\n2;1.250,75\n", "line 3 of column 'x' has '1.250,75'"),
        ("id;x\n1;5.5\n2;1,25\n", "line 3 of column 'x' has '1,25', and others with a decimal"),
        ('id,x\n"a\nb",5.5\nc,#DIV/0!\nd,6.5\n', "line 4 of column 'x' has '#DIV/0!'"),
        ('id,x\n1,5\n2,"12,000"\n3,1000\n', "line 3 of column 'x' has '12,000', whose mark"),
        ("id,x\n1,5.5\n2,6.5\nTotal,7\n", "line 4 begins with 'Total'"),
        ("id,x\na,5.5\nb,6.5\nTotal,12.0\n,\n\n", "line 4 begins with 'Total'"),
        ("id,x\na,5\n\n,\nb,6\n", "nulls .* at line 4"),
        ("id,x\na,b\nc,d\nid,x\ne,f\n", "header comes again at line 4"),
        (f"id,x\na,1\nb,{2**64}\n", f"line 3 of column 'x' has '{2**64}'"),
        (f"id,x\na,-1\nb,{2**63}\n", f"line 3 of column 'x' has '{2**63}'"),
        (f"id,x\na,0.5\nb,{2**53 + 1}\n", f"line 3 of column 'x' has '{2**53 + 1}'"),
        ("id,x\na,inf\nb,1e999\n", "line 3 of column 'x' has '1e999'"),
        ('id,x\na,1\nb,"2\nc,3\n', "row at line 3 is never closed"),
    ],
)
def test_errors_name_the_cell_and_its_line(write, text, message):
    with pytest.raises(DataError, match=rf"a\.csv.*{message}"):
        one(write(text), "x")


def test_the_error_names_the_part_that_has_the_cell(write):
    write("id,x\n1,2\n3,4\n", "1.csv")
    path = write("x,id\n5,6\n#REF!,7\n", "2.csv")
    with pytest.raises(DataError, match=r"2\.csv.*line 3 of column 'x' has '#REF!'"):
        one(path.parent, "x", dtype="f4")


def test_a_word_list_may_end_in_total(write):
    assert one(write("word,n\ntop,5\ntoss,7\ntotal,3\n"), "n").tolist() == [5, 7, 3]


def test_one_field_under_two_names(write):
    field = Field(write("a,b\n1,2\n"))
    whole = read({"a": field, "b": field})
    assert [whole["a"].tolist(), whole["b"].tolist()] == [[1], [2]]


def test_large_integers(write):
    path = write(f"a,b,c\n1,-1,1\n{2**63 + 1},{2**63 - 1},{2**70}\n")
    same(one(path, "a"), np.uint64([1, 2**63 + 1]))
    same(one(path, "b"), np.int64([-1, 2**63 - 1]))
    assert texts(one(path, "c", dtype=str)) == ["1", str(2**70)]
    assert one(path, "c", dtype="f8").tolist() == [1, 2.0**70]


def test_an_inch_mark_does_not_join_chunks(write):
    path = write('n,text\n0,a 5" disk\n' + '1,"two\nlines"\n' * 200)
    found, _ = describe({"text": path})
    assert found["text"].chunk_rows < 80
    assert texts(one(path, "text")) == ['a 5" disk'] + ["two\nlines"] * 200


@settings(max_examples=200)
@given(st.text('a,"\n ', max_size=14).map(lambda text: re.sub("\n +", "\n", f"a{text}\n")))
def test_rows_end_where_the_csv_module_ends_them(text):
    reader = csv.reader(io.StringIO(text + "z"), skipinitialspace=True)
    right = [reader.line_num for _ in reader][:-1]
    ends = np.flatnonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n"))
    assert (1 + np.flatnonzero(~Quotes(text.encode(), ",").within(ends))).tolist() == right


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("row", ["x" * 5000, '"' + "x\n" * 2500])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, pack, row):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 16)
    monkeypatch.setattr(lines, "LONGEST_ROW", 1000)
    (tmp_path / "a.csv").write_bytes(pack(("a,b\n" + "1,2\n" * 3000 + f"1,{row}\n").encode()))
    with pytest.raises(DataError, match="row at line 3,002 is longer than the limit"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(("delimiter", "quote"), [(",", ""), (";", '"'), ("\t", "")])
def test_a_header_of_over_128_kib(tmp_path, delimiter, quote):
    names = [f"{'n' * 100}{k}" for k in range(1500)]
    header = delimiter.join(f"{quote}{name}{quote}" for name in names)
    rows = np.arange(3 * 1500).reshape(3, -1)
    np.savetxt(tmp_path / "a.csv", rows, "%d", delimiter, header=header, comments="")
    same(one(tmp_path / "a.csv", names[::100]), rows[:, ::100])
    same(one(tmp_path / "a.csv", names[:0:-1]), rows[:, :0:-1])


@pytest.mark.parametrize(("room", "passes"), [(1 << 20, 1), (0, 3)])
def test_text_is_parsed_once_for_all_fields(write, monkeypatch, room, passes):
    found, _ = describe(write("a,b,c\n" + "".join(f"{k},{k}.5,{-k}\n" for k in range(9))))
    parsed = []
    parse = Delimited.parse
    monkeypatch.setattr(Delimited, "parse", lambda *args: parsed.append(args[2]) or parse(*args))
    monkeypatch.setattr(read_ahead, "MOST_BYTES", room)
    with read_ahead.reading_ahead():
        a, b, c = (np.concatenate([*f.pieces(0, 9, f.form.empty)]) for f in found.values())
    assert [a.tolist(), (b - 0.5).tolist(), (-c).tolist()] == [list(range(9))] * 3
    assert len(parsed) == passes * len(set(parsed))


def test_a_bad_cell_stops_only_its_own_field(write):
    found, _ = describe(write("a,b\n1,1e999\n"))
    with read_ahead.reading_ahead():
        assert next(found["a"].pieces(0, 1, found["a"].form.empty)).tolist() == [1]
        with pytest.raises(DataError, match=r"field 'b'.*1e999"):
            next(found["b"].pieces(0, 1, found["b"].form.empty))


@pytest.mark.parametrize("rows", ["1,0.5\n2,1.5\n", "x,0.5\ny,1.5\n"])
def test_a_spreadsheets_padding_is_no_row(write, rows):
    whole = read(write("a,b\n" + rows + ",\n" * 9))
    assert len(whole["a"]) == 2
    assert whole["b"].tolist() == [0.5, 1.5]


def test_missing_measurements_at_the_end_are_rows(write):
    same(one(write("a,b\n1,3\n2,4\n,\n"), "a", dtype="f8"), np.float64([1, 2, NAN]))


@pytest.mark.parametrize("code", ["A/5 21171", "85123A", "10001-1234"])
def test_numbers_among_codes_are_text(write, code):
    whole = read(write(f"n,t\n1,02134\n2,{code}\n3,373450\n"))
    assert texts(whole["t"]) == ["02134", code, "373450"]
    with pytest.raises(DataError, match="no plain number"):
        read(write(f"n,t\n1,5\n2,{code}\n3,#DIV/0!\n"))


@pytest.mark.parametrize(
    ("rows", "line"), [("a,1\nb,2\nSubtotal,3\nc,4\n", 4), ("Total,3\na,1\nb,2\n", 2)]
)
def test_totals_above_the_last_row(tmp_path, rows, line):
    (tmp_path / "a.csv").write_text("name,n\n" + rows)
    with pytest.raises(DataError, match=f"line {line} begins with .* row of totals"):
        read(tmp_path / "a.csv")


def test_a_column_of_later_parts_is_named(write):
    write("a\n1\n", "1.csv")
    path = write("a,b\n2,3\n", "2.csv")
    assert list(read(path.parent, warns="'b': only some parts have it")) == ["a"]
