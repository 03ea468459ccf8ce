import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcload import DataError
from hpcload.store.formats.casts import convert
from hpcload.store.samples import plain
from hpcload.store.sources.arrays import array_field
from tests.store.sources.reading import one, same, texts

ODD = 2**60 + 1  # which no float64 holds


def saved(tmp_path, **columns):
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    return path


def decimals(values, precision=38, scale=0):
    given = [None if value is None else decimal.Decimal(value) for value in values]
    return pa.array(given, pa.decimal128(precision, scale))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.uint64([2**63]), "i8"),
        (np.int64([-1]), "u8"),
        (np.float64([2**63]), "i8"),
        (np.float32([2**31]), "i4"),
        (np.float64([0.5]), "i8"),
        (np.float64([1e300]), "f4"),
        (np.int64([70_000]), "f2"),
        (np.int64([2]), "?"),
        (np.float64([1e30]), "M8[s]"),
        (np.float64([np.inf]), "m8[s]"),
        (np.uint64([2**63 + 5]), "M8[ns]"),
        (np.int64([-(2**63)]), "M8[ns]"),
        (np.array(["NaT"], "M8[s]"), "i8"),
        (np.array(["2100-01-01"], "M8[s]"), "i4"),
        (np.array(["9999-12-31"], "M8[D]"), "M8[ns]"),
        (np.array([b"9999-12-31"]), "M8[ns]"),
        (np.array([1], "m8[s]"), "M8[s]"),
    ],
)
def test_a_value_outside_its_new_type_is_refused(values, dtype):
    with pytest.raises(DataError, match=r"cannot hold|outside the range"):
        convert(values, np.dtype(dtype))


def test_values_at_the_edge_of_their_new_type():
    same(convert(np.uint64([2**63 - 1]), np.dtype("i8")), np.int64([2**63 - 1]))
    same(convert(np.float64([-(2**63)]), np.dtype("i8")), np.int64([-(2**63)]))
    same(convert(np.uint8([200]), np.dtype("m8[s]")), np.array([200], "m8[s]"))
    same(convert(np.array([5, "NaT"], "m8[s]"), np.dtype("f8")), np.array([5, np.nan]))
    same(convert(np.array([b"2001-02-03"]), np.dtype("M8[ns]")), np.array(["2001-02-03"], "M8[ns]"))


def test_decimals(tmp_path):
    path = saved(
        tmp_path,
        id=decimals([ODD, None]),
        wide=decimals([2**64 - 1, 0]),
        price=decimals(["0.25", "3.00"], 9, 2),
        ids=pa.ListArray.from_arrays([0, 1, 2], decimals([ODD, 2], scale=9)),
    )
    same(one(path, "id", dtype="i8", missing=-1), np.array([ODD, -1]))
    same(one(path, "wide", dtype="u8"), np.uint64([2**64 - 1, 0]))
    same(one(path, "price"), np.array([0.25, 3]))
    same(one(path, "id", dtype="f8"), np.array([2.0**60, np.nan]))
    assert one(path, "ids", dtype="i8") == [[ODD], [2]]
    assert texts(one(path, "wide", dtype=str)) == [str(2**64 - 1), "0"]
    for key in "id", "ids", ["price", "id"]:
        with pytest.raises(DataError, match=f"{ODD}.*would round"):
            one(path, key)
    for key in "wide", "price":
        with pytest.raises(DataError, match="dtype=int64 cannot hold"):
            one(path, key, dtype="i8")


@pytest.mark.parametrize(
    ("text", "dtype"), [("0xFF", "i1"), ("1e300", "f4"), ("1e999", "f8"), ("9999-12-31", "M8[ns]")]
)
def test_text_outside_its_new_type_is_refused(tmp_path, text, dtype):
    with pytest.raises(DataError, match=r"cannot hold|is text, and not"):
        one(saved(tmp_path, x=[text]), dtype=dtype)


def test_text_may_spell_infinity(tmp_path):
    same(one(saved(tmp_path, x=["-Inf", "2"]), dtype="f4"), np.float32([-np.inf, 2]))


@pytest.mark.parametrize("kind", ["parquet", "npz"])
def test_a_list_of_keys_of_unlike_types(tmp_path, kind):
    arrays = {
        "id": np.int64([ODD]),
        "round": np.int64([2**60]),
        "unsigned": np.uint64([1]),
        "half": np.float32([0.5]),
        "late": np.array(["9999-12-31"], "M8[ms]"),
        "fine": np.array([1], "M8[ns]"),
        "span": np.array([1], "m8[ms]"),
    }
    path = saved(tmp_path, **arrays)
    if kind == "npz":
        np.savez(path := tmp_path / "a.npz", **arrays)
    same(one(path, ["round", "half"]), np.array([[2**60, 0.5]]))
    same(one(path, ["id", "unsigned"], dtype="i8"), np.array([[ODD, 1]]))
    for keys, message in [
        (["id", "half"], "would be rounded"),
        (["id", "unsigned"], "would be rounded"),
        (["late", "fine"], "outside the range"),
        (["id", "span"], "no one dtype"),
    ]:
        with pytest.raises(DataError, match=message):
            one(path, keys)


def test_parts_whose_times_would_be_counted_in_two_units(tmp_path):
    for k, unit in enumerate(["s", "ms"]):
        np.save(tmp_path / f"t-{k}.npy", np.array([1], f"M8[{unit}]"))
    same(one(tmp_path, dtype="M8[ms]"), np.array([1000, 1], "M8[ms]"))
    with pytest.raises(DataError, match="unit of time"):
        one(tmp_path, dtype="i8")


def test_sparks_times(tmp_path):
    times = np.array(["1960-01-01T00:00:00.000001", "9999-12-31"], "M8[us]")
    table = pa.table({"near": times[[0, 0]], "far": times, "list": [[t] for t in times.tolist()]})
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    same(one(path, "near"), times[[0, 0]].astype("M8[ns]"))
    same(one(path, "far", dtype="M8[us]"), times)
    for key in "far", "list":
        with pytest.raises(DataError, match=r"outside the range.*datetime64\[us\]"):
            one(path, key)


def test_python_integers_are_not_rounded():
    same(plain([2**60, 0.5]), np.array([2**60, 0.5]))
    for values in [ODD, 0.5], [[2**63 + 1], [-1]]:
        with pytest.raises(DataError, match="would be rounded"):
            plain(values)
    with pytest.raises(DataError, match=r"field 'x'.*would be rounded"):
        array_field("x", [np.int64([ODD]), np.uint64([1, 2])])
