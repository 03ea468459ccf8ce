"""A table's column names the files that its rows belong to."""

import numpy as np
import pytest

from hpcload import DataError, Field
from tests.store.discovery.layouts import files, part
from tests.store.sources.reading import read, texts
from tests.store.sources.test_sample_files import shard

NAMES = ["x/10.png", "x/1.png", "x/2.png"]


def table(root, *lines, name="labels.csv"):
    (root / name).write_text("\n".join(lines) + "\n")
    return root / name


@pytest.mark.parametrize("column", ["id", "Image"])
@pytest.mark.parametrize("cell", ["{}.png", "{}", "{:03}", "x/{}.png", r"C:\x\{}.png", "./{}.jpg"])
def test_files_take_the_tables_order(tmp_path, column, cell):
    files(tmp_path, *NAMES)
    rows = [f"{label},{cell.format(k)}" for label, k in ((1, 10), (2, 1), (10, 2))]
    whole = read({"x": tmp_path / "x", "label": table(tmp_path, f"label,{column}", *rows)})
    assert texts(whole["x"]) == NAMES and whole["label"].tolist() == [1, 2, 10]


def test_other_kinds_of_files_and_several_rows_a_file(tmp_path):
    files(tmp_path, "x/a/1.wav", "x/b/1.wav")
    part(tmp_path / "z/p.npy", [7])
    part(tmp_path / "z/q.npy", [8])
    labels = table(tmp_path, "clip,array,y", "b/1.wav,p,0", "a/1.wav,q,1", "b/1.wav,q,2")
    folder = tmp_path / "x"
    whole = read({"bytes": folder, "label": folder, "z": tmp_path / "z", "y": labels})
    assert texts(whole["bytes"]) == ["x/b/1.wav", "x/a/1.wav", "x/b/1.wav"]
    assert whole["label"].tolist() == [1, 0, 1] and whole["z"].tolist() == [7, 8, 8]


def test_files_in_several_folders(tmp_path):
    files(tmp_path, "one/b.png", "two/a.png", "two/c.png")
    labels = table(tmp_path, "image_id,y", "a,0", "b,1", "c,2")
    whole = read({"x": Field([tmp_path / "one", tmp_path / "two"]), "y": labels})
    assert texts(whole["x"]) == ["two/a.png", "one/b.png", "two/c.png"]


def test_two_columns_that_name_files(tmp_path):
    files(tmp_path, "l/1.png", "l/2.png", "r/1.png", "r/2.png")
    fields = {"a": tmp_path / "l", "b": tmp_path / "r", "y": tmp_path / "labels.csv"}
    table(tmp_path, "p,q,y", "l/1.png,r/2.png,0", "l/2.png,r/1.png,1")
    assert texts(read(fields)["b"]) == ["r/2.png", "r/1.png"]
    table(tmp_path, "p,q,y", "1.png,2.png,0", "2.png,1.png,1")
    with pytest.raises(DataError, match=r"'p', 'q' .* could each name"):
        read(fields)
    table(tmp_path, "a,b,y", "1.png,2.png,0", "2.png,1.png,1")
    assert texts(read(fields)["b"]) == ["r/2.png", "r/1.png"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1.png 2.png 3.png", "row 2 has '3.png', and there is no such file"),
        ("1.png 2.png 2.png", r"not 1 of them, such as .*10.png"),
        ("1.png 2.png", "not 1 of them"),
        ("a b c", "nothing in 'y' .* names those files"),
    ],
)
def test_what_does_not_match_needs_a_list(tmp_path, cells, message):
    files(tmp_path, *NAMES)
    labels = table(tmp_path, "file,y", *(f"{cell},0" for cell in cells.split()))
    with pytest.raises(DataError, match=message):
        read({"x": tmp_path / "x", "y": labels})
    names = NAMES[: len(cells.split())]
    assert texts(read({"x": Field([tmp_path / n for n in names]), "y": labels})["x"]) == names


def test_tables_and_tars_whose_ids_disagree(tmp_path):
    features = table(tmp_path, "id,x", "5,50", "6,60", name="x.csv")
    tar = shard(tmp_path / "a.tar", {"005.txt": b"", "006.txt": b""})
    labels = table(tmp_path, "id,y", "6,1", "5,0")
    for other in features, tar:
        with pytest.raises(DataError, match=r"different orders: row 0 has .*'5'.*'6'"):
            read({"x": other, "y": labels})
    table(tmp_path, "id,y", "5,0", "6,1")
    for other in features, tar:
        assert read({"x": other, "y": labels})["y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("column", "cells"), [("covid", "0 1 1 0"), ("patient_id", "2 2 3 3"), ("answer", "2 no no 2")]
)
def test_a_column_of_few_values_names_no_files(tmp_path, column, cells):
    names = [f"x/{k}.png" for k in range(4)]
    files(tmp_path, *names)
    labels = table(tmp_path, f"{column},y", *(f"{cell},7" for cell in cells.split()))
    assert texts(read({"x": tmp_path / "x", "y": labels})["x"]) == names


@pytest.mark.parametrize("column", ["idx", "Unnamed: 0"])
def test_numbers_of_files_under_another_name(tmp_path, column):
    names = [f"x/{k}.png" for k in range(3)]
    files(tmp_path, *names)
    labels = table(tmp_path, f"{column},y", "2,7", "0,7", "1,7")
    with pytest.raises(DataError, match=f"call that field '{column}'"):
        read({"x": tmp_path / "x", "y": labels})
    assert texts(read({column: tmp_path / "x", "y": labels})[column]) == names[2:] + names[:2]
    assert texts(read({"x": Field([tmp_path / n for n in names]), "y": labels})["x"]) == names


@pytest.mark.parametrize(
    ("ours", "theirs", "cell"), [("Id", "id", "{}"), ("date", "date", "2020-01-0{}")]
)
def test_tables_whose_ids_or_dates_disagree(tmp_path, ours, theirs, cell):
    rows = [f"{cell.format(k)},{k}" for k in (5, 6)]
    features = table(tmp_path, f"{ours},x", *rows, name="x.csv")
    labels = table(tmp_path, f"{theirs},y", *reversed(rows))
    with pytest.raises(DataError, match="different orders"):
        read({"x": features, "y": labels})
    assert read({"x": Field([features]), "y": Field([labels])})["y"].tolist() == [6, 5]
    table(tmp_path, f"{theirs},y", *rows)
    assert read({"x": features, "y": labels})["y"].tolist() == [5, 6]


def test_names_that_are_floats_or_lie_in_an_archive_of_arrays(tmp_path):
    files(tmp_path, "x/0.png", "x/1.png", "x/2.png")
    np.savez(tmp_path / "a.npz", name=["2.png", "0.png", "1.png"], y=[7, 8, 9])
    for labels in table(tmp_path, "id,y", "2.0,7", "0.0,8", "1.0,9"), tmp_path / "a.npz":
        whole = read({"x": tmp_path / "x/*.png", "y": labels})
        assert texts(whole["x"]) == ["x/2.png", "x/0.png", "x/1.png"]
