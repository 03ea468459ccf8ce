import json

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from hpcload import DataError, Field
from hpcload.store.formats import kept
from hpcload.store.formats.tables import header
from tests.store.sources.reading import describe, one, read, same, texts


def parts(folder, *tables):
    for k, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{k}.parquet")
    return folder


def labelled(**names):
    features = {key: {"_type": "ClassLabel", "names": each} for key, each in names.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({key: [0, 1] for key in names}, metadata=metadata)


def partitioned(folder, values):
    for k, value in enumerate(values):
        (folder / f"code={value}").mkdir()
        pq.write_table(pa.table({"n": [k]}), folder / f"code={value}" / "0.parquet")
    return folder


def labels(path, key, categories=True):
    names = describe({"x": Field(path, key, categories=categories)})[0]["x"].form.categories
    return [names[code] for code in one(path, key, categories=categories)]


def test_folders_that_spell_one_number_in_several_ways(tmp_path):
    codes = ["001", "01", "1"]
    partitioned(tmp_path, codes)
    assert texts(one(tmp_path, "code")) == texts(one(tmp_path, "code", dtype=str)) == codes
    assert labels(tmp_path, "code") == labels(tmp_path, "code", codes[::-1]) == codes


def test_padded_folders_are_numbers_but_their_labels_keep_the_zeros(tmp_path):
    partitioned(tmp_path, ["01", "02", "10"])
    same(one(tmp_path, "code"), np.int32([1, 2, 10]))
    assert labels(tmp_path, "code") == texts(one(tmp_path, "code", dtype=str)) == ["01", "02", "10"]


def test_folders_with_nulls_and_escapes(tmp_path):
    partitioned(tmp_path, ["50%", "__HIVE_DEFAULT_PARTITION__", "a%2Fb+c=d"])
    assert texts(one(tmp_path, "code", missing="?")) == ["50%", "?", "a/b+c=d"]


def test_dictionaries_of_parts_are_aligned_by_name(tmp_path):
    words = [["dog", "cat"], ["cat", "eel", "dog"]]
    parts(tmp_path, *({"x": pa.array(each).dictionary_encode()} for each in words))
    assert labels(tmp_path, "x") == words[0] + words[1]


def tensors(names):
    kind = pa.fixed_shape_tensor(pa.int8(), [1, 1], dim_names=names)
    return pa.ExtensionArray.from_storage(kind, pa.array([[1]], kind.storage_type))


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ({"a": [1]}, {"b": [1]}, {}, "their column"),
        ({"x": ["a"]}, {"x": [["a"]]}, {}, "kind of value"),
        ({"x": ["a"]}, {"x": pa.array([[1]], pa.list_(pa.uint8()))}, {}, "kind of value"),
        ({"x": np.array([1], "M8[ms]")}, {"x": np.array([1], "M8[ns]")}, {"dtype": "i8"}, "unit"),
        ({"x": tensors(["y", "x"])}, {"x": tensors(["x", "y"])}, {}, "dimensions"),
        (labelled(x=["a", "b"]), labelled(x=["b", "a"]), {}, "class names"),
        ({"x": [0, 1]}, labelled(x=["a", "b"]), {"categories": True}, "class names"),
        ({"x": [[1]]}, {"x": [[None]]}, {}, "nulls"),
    ],
)
def test_parts_that_do_not_mean_the_same(tmp_path, first, second, options, message):
    with pytest.raises(DataError, match=message):
        one(parts(tmp_path, first, second), **options)


def test_a_part_whose_values_tell_no_type(tmp_path):
    known = {"chat": [[{"role": "a"}]], "id": [2**60 + 1]}
    parts(tmp_path, known, {"chat": [[]], "id": [None]})
    assert texts(one(tmp_path, "chat")) == ['[{"role": "a"}]', "[]"]
    same(one(tmp_path, "id", missing=2**60 + 3), np.array([2**60 + 1, 2**60 + 3]))


def test_class_names_of_a_list_of_keys(tmp_path):
    parts(tmp_path, labelled(a=["no", "yes"], b=["no", "yes"], c=["x", "y"], d=["yes", "no"]))

    def categories(keys):
        return describe({"x": Field(tmp_path, keys)})[0]["x"].form.categories

    assert categories(["a", "b"]) == ("no", "yes")
    assert categories(["a", "c"]) is None
    with pytest.raises(DataError, match="'yes' is 1 in 'a', and 0 in 'd'"):
        categories(["a", "d"])


def test_json_text_keeps_each_value(tmp_path):
    kind = pa.struct({"id": pa.uint64(), "at": pa.time64("ns"), "n": pa.int64()})
    parts(tmp_path, {"x": pa.array([[{"id": 2**64 - 1, "at": 1, "n": 3}]], pa.list_(kind))})
    assert texts(one(tmp_path)) == [f'[{{"id": {2**64 - 1}, "at": "00:00:00.000000001", "n": 3}}]']


def test_runs_of_equal_values(tmp_path):
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], [7, 8])
    feather.write_feather(pa.table({"x": runs}), tmp_path / "a.arrow")
    same(one(tmp_path / "a.arrow"), np.array([7, 7, 8]))


@pytest.mark.parametrize("write", [pq.write_table, feather.write_feather])
def test_the_schema_of_a_wide_file_is_worked_out_once(tmp_path, monkeypatch, write):
    columns = {f"c{k}": np.arange(3) + k for k in range(20)}
    write(pa.table(columns), path := tmp_path / "a")
    calls, init = [], header.Header.__init__
    monkeypatch.setattr(header.Header, "__init__", lambda *given: calls.append(init(*given)))
    for found in describe(path)[0].values():
        list(found.pieces(0, 3, found.form.empty))
    assert len(calls) == 1
    np.testing.assert_equal(read(path), columns)
    kept.close_all()


@pytest.mark.parametrize("nest", [str, lambda text: [{"text": text}]])
def test_repeated_text_counts_at_its_decoded_size(tmp_path, nest):
    rows = [nest(str(k % 5) * 500) for k in range(3000)]
    pq.write_table(pa.table({"x": rows}), tmp_path / "a.parquet", row_group_size=1000)
    assert describe(tmp_path)[0]["x"].nbytes == pytest.approx(3000 * 500, rel=0.1)
