import datetime
import gzip
import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcload import DataError, Field
from tests.store.sources.reading import describe, one, read, same, texts


def ipc(new):
    def write(table, path):
        with new(path, table.schema) as writer:
            writer.write_table(table, 2)

    return write


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "arrow file": ipc(pa.ipc.new_file),
    "arrow stream": ipc(pa.ipc.new_stream),
}
formats = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
CHAT = [[{"role": "user", "content": "é"}], [], [{"role": "a", "content": ""}] * 2]


@formats
def test_kinds_of_column(tmp_path, write):
    columns = {
        "f": [1.5, None, 3.0],
        "n": [2**62 + 1, None, 3],
        "image": [{"bytes": bytes([k] * k), "path": None} for k in range(3)],
        "kind": pa.array(["b", "a", None]).dictionary_encode(),
        "chat": CHAT,
        "words": [["a", "b"], [], ["c"]],
        "lists": [[1], None, [2, 3]],
        "at": [datetime.time(0, 0, k) for k in range(3)],
    }
    write(pa.table(columns), path := tmp_path / "a")
    same(one(path, "f"), np.array([1.5, np.nan, 3]))
    same(one(path, "n", missing=-1), np.array([2**62 + 1, -1, 3]))
    same(one(path, ["f", "n"], dtype="f4", missing=0), np.float32([[1.5, 2**62], [0, 0], [3, 3]]))
    assert one(path, "image.bytes") == [[], [1], [2, 2]]
    assert texts(one(path, "kind", missing="?")) == ["b", "a", "?"]
    assert one(path, "kind", categories=True, missing=-1).tolist() == [1, 0, -1]
    assert one(path, "kind", categories=["b", "c", "a"], missing="c").tolist() == [0, 2, 1]
    assert list(map(json.loads, texts(one(path, "chat")))) == CHAT
    assert list(map(json.loads, texts(one(path, "words")))) == columns["words"]
    assert one(path, "lists", missing=[]) == [[1], [], [2, 3]]
    assert (one(path, "at") == np.arange(3).astype("m8[s]")).all()
    for key in "n", "kind", "lists":
        with pytest.raises(DataError, match=f"nulls.*{key}.*missing="):
            one(path, key)
    with pytest.raises(DataError, match="'a', which is not among 'b'"):
        one(path, "kind", categories=["b"], missing=0)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="truncated"):
        one(path, "f")


@formats
def test_columns_that_lie_plainly_in_arrow_files(tmp_path, write):
    grid, lists = np.arange(30, dtype="f2").reshape(5, 3, 2), [[[1, 2]], [], [], [], [[3, 4]] * 2]
    pairs = pa.list_(pa.int16(), 2)
    columns = {
        "grid": pa.FixedSizeListArray.from_arrays(
            pa.FixedSizeListArray.from_arrays(grid.ravel(), 2), 3
        ),
        "lists": pa.array(lists, pa.large_list(pairs)),
        "inner": [{"text": "7" * k} for k in range(1, 6)],
    }
    write(pa.table(columns), path := tmp_path / "a")
    same(one(path, "grid"), grid)
    assert one(path, "lists", dtype="i8") == lists and texts(one(path, "inner.text"))[2] == "777"
    assert one(path, "inner.text", dtype="i4").tolist() == [7, 77, 777, 7777, 77777]
    by_row = [parts.chunk_rows == 1 for parts in describe(path)[0].values()]
    assert by_row == [write is not WRITERS["parquet"]] * 3


def test_what_datasets_saves(tmp_path):
    import datasets

    features = {"label": datasets.ClassLabel(names=["no", "yes"]), "image": datasets.Image()}
    features["grid"] = datasets.Array2D((2, 3), "float32")
    grid = np.arange(30, dtype="f4").reshape(5, 2, 3)
    images = [{"bytes": bytes([k]), "path": None} for k in range(5)]
    rows = {"label": [0, 1, 1, 0, 1], "image": images, "grid": grid}
    data = datasets.Dataset.from_dict(rows, datasets.Features(features))
    datasets.DatasetDict(train=data).save_to_disk(tmp_path, num_shards={"train": 2})
    whole = read(tmp_path / "train")
    assert whole["label"].tolist() == rows["label"] and whole["image.bytes"][4] == [4]
    same(np.asarray(whole["grid"], "f4"), grid)
    assert describe(tmp_path / "train")[0]["label"].form.categories == ("no", "yes")
    with pytest.raises(DataError, match=r"several splits.*train"):
        read(tmp_path)


def test_a_folder_gives_pyarrows_rows(tmp_path):
    folder = tmp_path / "runs [*] é?"
    frame = pd.DataFrame({"x": range(24), "year": [2, 10, 1] * 8, "place": ["a/b", "c d"] * 12})
    frame.to_parquet(folder, partition_cols=["year", "place"])
    inner = next(folder.glob("*/*"))
    for name in "b.PARQUET", "part-10", "part-2", "_temporary/0.parquet", ".hidden":
        (inner / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"x": [100 + len(name)]}), inner / name)
    (folder / "_SUCCESS").touch()
    expected = pq.read_table(folder).to_pydict()
    (folder / "README.md").write_text("# Data")
    whole = read(folder)
    assert (whole["x"].tolist(), whole["year"].tolist()) == (expected["x"], expected["year"])
    assert texts(whole["place"]) == expected["place"]
    assert set(one(folder / "year=1*/*/*.parquet", "year")) == {1, 10}


def test_parts_of_a_table(tmp_path):
    pd.DataFrame({"x": [1, 2], "k": ["z", "b"]}).to_parquet(tmp_path / "1.parquet")
    pd.DataFrame({"x": [np.nan], "k": ["a"]}).to_parquet(tmp_path / "2.parquet")
    same(one(tmp_path, "x", dtype="f4"), np.float32([1, 2, np.nan]))
    assert one(tmp_path, "k", categories=True).tolist() == [2, 1, 0]
    with pytest.raises(DataError, match=r"same shape and dtype.*dtype="):
        one(tmp_path, "x")


CLEAN = 'id,size,name\n1,0.5,"a, b"\n2,,é\n3,-12.25,"two\nlines"\n'
SAVED = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n").replace("two\r", "two"),
    "no last line end": CLEAN[:-1],
    "semicolons": 'id;size;name\n1;0,5;a, b\n2;;é\n3;-12,25;"two\nlines"\n',
    "tabs": 'id\tsize\tname\n1\t0.5\ta, b\n2\t\té\n3\t-12.25\t"two\nlines"\n',
    "empty lines": "\n" + CLEAN.replace("\n2", "\n\n\n2") + "\n\n",
    "title": "Sizes, by name\n\n" + CLEAN,
    "padded title": "Sizes,,\nExported,2024,\n,,\n" + CLEAN,
    "lines that end in CR": CLEAN.replace("\n", "\r").replace("two\r", "two\n"),
    "title over semicolons": 'A, b\nid;size;name\n1;0,5;a, b\n2;;é\n3;-12,25;"two\nlines"\n',
    "empty column": 'id,size,name,\n1,0.5,"a, b",\n2,,é,\n3,-12.25,"two\nlines",\n',
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("chunk", [5, 1000])
def test_csv_as_it_is_saved(tmp_path, monkeypatch, text, chunk):
    monkeypatch.setattr("hpcload.store.formats.tables.lines.CHUNK_BYTES", chunk)
    (tmp_path / "a.csv").write_bytes(text.encode())
    whole = read(tmp_path / "a.csv")
    assert list(whole) == ["id", "size", "name"]
    same(whole["id"], np.array([1, 2, 3]))
    same(whole["size"], np.array([0.5, np.nan, -12.25]))
    assert texts(whole["name"]) == ["a, b", "é", "two\nlines"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", CLEAN.encode("utf-16"), "UTF-16"),
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8: byte 29 is 0xe9"),
        ("a.csv", b"a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 cells"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "never closed"),
        ("a.tsv", b'a\tb\nw\t0\n"x\t1\ny" z\t2\n', "line 3 begins with a quote, and goes on"),
        ("a.csv", b'a,b\n"x" ,1\n2,"y" z', "line 3 begins with a quote, and goes on"),
        ("a.csv", b"a,b,\nu,v,\nw,x,\ny,z,note\n", "header may be line 1 or line 4"),
        ("a.csv", b"a,\nu,\nw,\ny,note\n", "header may be line 1 or line 4"),
        ("a.csv", b"People,Europe,\nland,2020,2021\nx,1,2\n", "header may be line 1 or line 2"),
        ("a.csv", b"0.5,1.5\n2.5,3.5\n", "Add a header"),
        ("a.csv", b"a,a\n1,2\n", "several columns named 'a'"),
        ("a.jsonl", b'{"a": 1}\n{"a": 2\n', "line 2 is not one whole JSON object"),
        ("a.json", b"[\n1]", "one JSON document"),
    ],
)
def test_text_that_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("noted", [{2}, {2, 3, 4}])
def test_a_row_with_a_note_beside_it_is_not_the_header(tmp_path, noted):
    rows = "".join(f"w,{k},{'note' * (k in noted)}\n" for k in range(5))
    (tmp_path / "a.csv").write_text(f"Title,,\nname,n,\n{rows}")
    same(one(tmp_path / "a.csv", "n"), np.arange(5))


def test_times_that_a_finer_unit_cannot_hold(tmp_path):
    times = np.array(["2001-01-01", "NaT", "9999-12-31"], "M8[ms]")
    pq.write_table(pa.table({"t": times}), path := tmp_path / "a.parquet")
    same(one(path, dtype="M8[us]", missing="NaT"), times.astype("M8[us]"))
    with pytest.raises(DataError, match="outside the range"):
        one(path, dtype="M8[ns]", missing="NaT")


def test_data_named_like_a_note_is_read(tmp_path):
    for name in "cars.parquet", "license_plates.parquet":
        pq.write_table(pa.table({"n": [1]}), tmp_path / name)
    (tmp_path / "LICENSE.txt").write_text("Free")
    assert one(tmp_path).tolist() == [1, 1]


def test_numbers_that_may_not_be_what_they_seem(tmp_path):
    (path := tmp_path / "a.csv").write_text("a;b;c\n1.234;12 %;007\n56;3 %;010\n")
    with pytest.raises(DataError, match=r"'1.234', whose mark may be of thousands"):
        one(path, "a")
    assert one(path, "a", dtype="f8").tolist() == [1.234, 56]
    with pytest.raises(DataError, match="line 2 of column 'b' has '12 %'"):
        one(path, "b")
    assert texts(one(path, "c", dtype=str)) == ["007", "010"]


WORDS = st.text(st.sampled_from('ab é,;"\n\t\\'), max_size=6).map(lambda text: f"w{text}")
ROWS = st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(width=32), WORDS), min_size=1)


@settings(max_examples=25)
@given(ROWS, st.sampled_from([(",", "."), (";", ","), ("\t", ".")]))
def test_what_pandas_writes(tmp_path_factory, rows, dialect):
    folder, frame = tmp_path_factory.mktemp("pandas"), pd.DataFrame(rows, columns=["n", "f", "t"])
    frame.to_csv(folder / "a.csv", sep=dialect[0], decimal=dialect[1], index=False)
    frame.to_parquet(folder / "a.parquet", row_group_size=3)
    frame.to_feather(folder / "a.feather", chunksize=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hpcload.store.formats.tables.lines.CHUNK_BYTES", 64)
        for path in folder.iterdir():
            whole = read({"n": path, "f": Field(path, dtype="f8"), "t": path})
            same(whole["n"], frame.n.values)
            same(whole["f"], frame.f.values)
            assert texts(whole["t"]) == frame.t.tolist()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_json_lines_have_one_type_over_all_chunks(tmp_path, monkeypatch, pack):
    monkeypatch.setattr("hpcload.store.formats.tables.lines.CHUNK_BYTES", 150)
    rows = [
        {"x": 1, "ids": [], "text": "2020-01-01", "meta": {"n": 1}, "chat": CHAT[0], "odd": 1},
        {
            "x": math.inf,
            "ids": [],
            "text": "é\u2028",
            "meta": {"n": 2},
            "chat": CHAT[1],
            "odd": "a",
        },
        {"x": 2.5, "ids": [4, 5], "text": "", "meta": {"n": 3}, "chat": CHAT[2]},
    ]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (tmp_path / "1.jsonl").write_bytes(pack(f"\ufeff{lines[0]}\r\n\r\n{lines[1]}\r\n".encode()))
    (tmp_path / "2.jsonl").write_bytes(pack(lines[2].encode()))
    whole = read(tmp_path, warns="'odd': only some rows have it")
    assert whole["x"].tolist() == [1, math.inf, 2.5] and whole["ids"] == [[], [], [4, 5]]
    assert texts(whole["text"]) == [row["text"] for row in rows]
    assert whole["meta.n"].tolist() == [1, 2, 3]
    assert list(map(json.loads, texts(whole["chat"]))) == CHAT
