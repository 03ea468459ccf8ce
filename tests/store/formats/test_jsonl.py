import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcload import DataError, Field
from hpcload.store.formats.tables import json_values, lines
from tests.store.sources.reading import describe, one, read, same, texts

SAVED = {
    "lines": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "array": lambda rows: json.dumps(rows).encode(),
    "indented": lambda rows: gzip.compress(f"\ufeff{json.dumps(rows, indent=1)}\r\n".encode()),
}


@pytest.fixture(params=[("lines", 9), ("lines", 1000), ("array", 1000), ("indented", 9)], ids=str)
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "CHUNK_BYTES", request.param[1])

    def write(rows):
        (tmp_path / "a.json").write_bytes(SAVED[request.param[0]](rows))
        return tmp_path / "a.json"

    return write


@pytest.mark.parametrize(
    "values",
    [
        [[{"arguments": {"city": "Oslo"}}], [{"arguments": {"minutes": 5}}]],
        [{"value": 3}, {"value": 0.5}, {"value": 2**70}],
        ['}]\\", [', [{"type": "text"}], 3, True],
        [[0, 5, "PER"], ["\ud83d"]],
        [[[1, 2], [3]], [[4]]],
    ],
)
def test_nested_and_mixed_members_are_each_rows_own_json(write, values):
    assert texts(one(write([{"m": value} for value in values]), "m")) == list(
        map(json.dumps, values)
    )


def test_numbers_and_their_lists(write):
    rows = [
        {"id": 1, "box": [], "x": 1, "big": 1, "meta": {"ids": [2**63 + 1]}},
        {"id": 2**63 + 1, "box": [[1, 2], [3, 4]], "x": 0.5, "big": 2**70, "meta": {"ids": []}},
    ]
    path = write(rows)
    same(one(path, "id"), np.uint64([1, 2**63 + 1]))
    same(one(path, "x"), np.float64([1, 0.5]))
    assert one(path, "box") == [[], [[1, 2], [3, 4]]]
    assert one(path, "meta.ids") == [[2**63 + 1], []]
    assert texts(one(path, "big", dtype=str)) == ["1", str(2**70)]
    assert one(path, "big", dtype="f8").tolist() == [1, 2.0**70]


def test_a_word_for_missing_does_not_make_numbers_text(write):
    with pytest.raises(DataError, match="column 'x' has 'n/a', which is text among numbers"):
        read(write([{"x": 0.5}, {"x": "n/a"}]))


def test_keys_that_only_some_rows_have(write):
    rows = [{"t": "a", "call": {"city": "Oslo"}}, {"t": "b", "note": "c", "x": 0.5, "call": {}}]
    path = write(rows)
    whole = read(path, warns="'note': only some rows have it")
    assert list(whole) == ["t", "call", "x"]
    assert texts(whole["call"]) == ['{"city": "Oslo"}', "{}"]
    same(whole["x"], np.array([np.nan, 0.5]))
    assert texts(one(path, "note", missing="")) == ["", "c"]
    assert texts(read(Field(write([{"a": "x"}, {"b": "y"}]), missing=""))["b"]) == ["", "y"]


def test_new_keys_in_each_row_make_no_columns(write, monkeypatch):
    monkeypatch.setattr(json_values, "MOST_OPTIONAL", 5)
    path = write([{"meta": {"n": k, f"id{k}": 0.5}} for k in range(20)])
    found, _ = describe(path)
    assert list(found) == ["meta", "meta.n"]
    assert one(path, "meta.n").tolist() == list(range(20))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('"#DIV/0!"', "line 4 of column 'x' has '#DIV/0!'"),
        (str(2**64), f"line 4 of column 'x' has {2**64}"),
        ("null", "nulls .* at line 4"),
        ("1,", "line 4 is not one whole JSON object"),
        ("[" * 300 + "]" * 300, "line 4 is nested deeper than the limit of 256"),
        ("[" * 50000 + "]" * 50000, "line 4 is nested deeper than the limit of 256"),
    ],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("form", ["{}\n\n{}\n{}\n", "[\n{},\n{},\n{}]"])
def test_errors_name_the_line(tmp_path, monkeypatch, form, value, message):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 20 + len(value) // 4)
    (tmp_path / "a.json").write_text(form.format('{"x": 1}', '{"x": 2}', f'{{"x": {value}}}'))
    with pytest.raises(DataError, match=rf"a\.json.*{message}"):
        one(tmp_path / "a.json", "x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": "a"}\n{"x": "b\\ud83d"}\n', "line 2 of column 'x' .* half a surrogate pair"),
        ('[{"x": 1},\n{"x": 2}', "truncated: its array is open at line 2"),
        ('[{"x": 1},\n{"x": ', "line 2 is not one whole JSON object"),
        ('[{"x": 1}]\n[{"x": 2}]', "goes on after the array that ends at line 1"),
        ('[{"x": 1},\n2]', "line 2 is not one whole JSON object"),
        ('[{"x": 1},\n{"x": "' + "a" * 5000 + '"}]', "longer than the limit"),
    ],
    ids=range(6),
)
def test_damage(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(lines, "CHUNK_BYTES", 16)
    monkeypatch.setattr(lines, "LONGEST_ROW", 1000)
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "a.json")


WORDS = st.text('a"\\[]{},\né', max_size=5)
NESTED = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=40)
@given(st.lists(st.tuples(WORDS, NESTED), min_size=1, max_size=5), st.sampled_from(list(SAVED)))
def test_any_records_come_back(tmp_path_factory, pairs, form):
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_bytes(SAVED[form]([{"t": text, "m": {"v": value}} for text, value in pairs]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "CHUNK_BYTES", 30)
        whole = read({"t": path, "m": path})
    assert texts(whole["t"]) == [text for text, _ in pairs]
    assert texts(whole["m"]) == [json.dumps({"v": v}, ensure_ascii=False) for _, v in pairs]


@pytest.mark.parametrize("value", ["1e999", "[-1E+999]", '{"a": [1e999]}'])
def test_a_number_past_float64_is_refused(tmp_path, value):
    path = tmp_path / "a.jsonl"
    path.write_text(f'{{"y": 1e300}}\n{{"x": {value}, "y": Infinity}}\n')
    with pytest.raises(DataError, match=r"line 2 of column 'x' has .*999, which float64"):
        one(path, "x", missing=[])
    assert one(path, "y").tolist() == [1e300, np.inf]


def test_nan_among_texts_is_a_null(write):
    path = write([{"t": "a"}, {"t": np.nan}, {"t": np.nan}])
    assert texts(one(path, "t", missing="")) == ["a", "", ""]


@pytest.mark.parametrize(
    "frame",
    [
        {"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}},
        {"columns": ["a"], "index": [0, 1], "data": [[1], [2]]},
    ],
)
def test_a_data_frame_in_one_object_is_no_row(tmp_path, frame):
    (tmp_path / "a.json").write_text(json.dumps(frame))
    with pytest.raises(DataError, match='orient="records"'):
        read(tmp_path / "a.json")
