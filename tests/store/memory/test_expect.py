"""Rows and views expect the very bytes that taking them reads."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import hpcload
from hpcload import DataError, Store
from hpcload.store.memory.maps import Maps
from hpcload.store.rows import Walk
from hpcload.store.store import rows_of
from tests.store.sources.test_sample_files import shard

N = 400
LISTS = [[k] * (1 + k % 9 + 60 * (k % 50 == 3)) for k in range(N)]


class Spy:
    """The bytes of files that have been expected, and that have been read."""

    def __init__(self, monkeypatch):
        self.strict = False  # whether a read must have been expected
        self.clear()
        monkeypatch.setattr(Maps, "ahead_bytes", 1 << 22)
        for name in "expect", "read":
            monkeypatch.setattr(Maps, name, self._recorded(name, getattr(Maps, name)))

    def clear(self):
        self.bytes = {"expect": set(), "read": set()}
        self.order = []

    def _recorded(self, name, method):
        def recorded(maps, *spans):
            for file, start, length in zip(*(each.tolist() for each in spans), strict=True):
                self.bytes[name].update((id(maps), file, start + k) for k in range(length))
            self.order.append(name)
            assert not self.strict or self.bytes["read"] <= self.bytes["expect"]
            return method(maps, *spans)

        return recorded


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


def opened(world, folder, kind):
    x = np.arange(N * 6, dtype=np.int32).reshape(N, 2, 3)
    path = folder / "x-*.npy"
    if kind in ("parts", "fortran", "flat"):
        x = x.reshape(-1) if kind == "flat" else x
        np.save(folder / "x-0.npy", x[:150])
        np.save(folder / "x-1.npy", np.asfortranarray(x[150:]) if kind == "fortran" else x[150:])
    elif kind == "tar":
        members = {f"{k:03}.x": bytes(1 + k % 90) for k in range(N)}
        return Store.open(world, shard(folder / "a.tar", members), placement="mapped")
    else:
        path = folder / "a.arrow"
        table = pa.table({"x": LISTS, "y": np.arange(N)})
        pa.feather.write_feather(table, path, compression="uncompressed", chunksize=64)
        store = Store.open(world, path, placement="mapped")
        return store.map(dict, to=folder / "made") if kind == "offsets" else store
    return Store.open(world, {"x": path}, placement="mapped")


def packed(store):
    return store.packed("x", 16, method="concat")


@pytest.mark.parametrize(
    ("kind", "view"),
    [
        *((kind, None) for kind in ("parts", "fortran", "tar", "arrow", "offsets")),
        ("parts", lambda store: store.split([0.5, 0.5])[1]),
        ("parts", lambda store: store.windows({"a": ("x", [-3, 0]), "b": ("x", 2)})),
        (
            "parts",
            lambda store: hpcload.mix({"a": store.subset(slice(9)), "b": store}, {"a": 1, "b": 1}),
        ),
        ("flat", packed),
        ("flat", lambda store: packed(store.subset(slice(7, None)))),
        ("flat", lambda store: packed(store.subset(slice(7, None, 2)))),
        ("tar", packed),
        ("arrow", packed),
        ("offsets", lambda store: store.subset(slice(5, None)).packed(["x", "y"], 16)),
    ],
)
def test_what_is_expected_is_what_is_read(alone, tmp_path, spy, kind, view):
    store = opened(alone, tmp_path, kind)
    rows = rows_of(view(store) if view else store)
    indices = np.array([len(rows) - 1, 3, 8, 9, 71])
    spy.clear()
    spy.strict = True
    assert rows.ahead_bytes and rows.expect(indices) > 0
    assert rows.expect(indices[:0]) == 0
    rows.take(indices)
    assert spy.bytes["expect"] == spy.bytes["read"]


@pytest.mark.parametrize(
    "walk",
    [
        lambda store: store.moments("x"),
        lambda store: store.map(dict, batch_size=7)[:]["x"].values,
        lambda store: rows_of(store.split([1.0])[0]).column("x").values,
        lambda store: rows_of(store.split([1.0])[0]).column("y"),
    ],
    ids=["moments", "map", "ragged column", "column"],
)
def test_a_walk_expects_its_rows(alone, tmp_path, spy, monkeypatch, walk):
    store = opened(alone, tmp_path, "arrow")
    spy.clear()
    spy.strict = True
    result = walk(store)
    spy.strict = False
    assert spy.bytes["read"]
    monkeypatch.setattr(Maps, "ahead_bytes", 0)
    spy.clear()
    assert np.array_equal(result, walk(store)) and "expect" not in spy.order


def test_a_walk_keeps_ahead_within_its_bytes():
    class Counted:
        ahead_bytes = 8000
        expected = 0

        def expect(self, indices, names):
            assert indices[0] == self.expected
            self.expected += len(indices)
            return 10 * len(indices)

    rows = Counted()
    leads = [rows.expected - some[0] for some in Walk(rows, range(5000)).pieces(10)]
    assert leads[0] <= 64 and max(leads) <= 800 and min(leads[20:400]) >= 500
    assert rows.expected == 5000


@pytest.mark.parametrize("kind", ["parts", "arrow"])
def test_only_taking_a_row_raises(alone, tmp_path, kind):
    rows = rows_of(opened(alone, tmp_path, kind))
    for path in tmp_path.iterdir():
        os.truncate(path, 10)
    assert rows.expect(np.array([N - 1])) == 0
    with pytest.raises(DataError, match="truncated"):
        rows.take(np.array([N - 1]))
