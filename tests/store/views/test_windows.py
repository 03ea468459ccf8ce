import datetime

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, ArgumentTypeError, DataError, Loader, Store

HOURS = np.r_[0:10, 14:20]
AROUND = {"w": ("t", [-1, 0, 1])}
ANCHORS = [*range(1, 9), *range(15, 19)]


@pytest.mark.parametrize(
    ("times", "step"),
    [
        (HOURS, 1),
        (HOURS.astype(np.uint8), 1),
        (np.float32(HOURS / 10), 0.1),
        (HOURS.astype("M8[h]").astype("M8[ns]"), np.timedelta64(1, "h")),
        (HOURS.astype("M8[h]"), datetime.timedelta(minutes=60)),
        (HOURS.astype("M8[M]"), np.timedelta64(31, "D")),
        (HOURS.astype("M8[M]"), np.timedelta64(1, "M")),
        (HOURS.astype("M8[Y]"), datetime.timedelta(days=366)),
    ],
)
def test_no_window_crosses_a_gap(alone, times, step):
    store = Store.from_arrays(alone, {"t": HOURS, "when": times})
    windows = store.windows(AROUND, time="when", step=step)
    assert windows[:]["w"].tolist() == [[k - 1, k, k + 1] for k in ANCHORS]
    assert HOURS[windows.indices].tolist() == ANCHORS


@pytest.mark.filterwarnings("ignore:There is no window")
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 2, 2, 3]), st.integers(0, 9), st.integers(0, 9))),
    st.lists(st.integers(-2, 2), min_size=1, max_size=3),
    st.integers(1, 3),
)
def test_against_a_loop(alone, rows, offsets, stride):
    rises, changes, drops = np.array([(1, 1, 1), *rows]).T
    t, series, kept = rises.cumsum(), (changes == 0).cumsum() % 2, drops > 0
    store = Store.from_arrays(alone, {"t": t, "series": series, "k": np.arange(len(t))})
    windows = store.subset(kept).windows(
        {"w": ("k", offsets), "now": ("k", 0)}, time="t", step=2, within="series", stride=stride
    )
    anchors, due = [], 0
    for k in range(len(t)):
        span = np.arange(k + min(*offsets, 0), k + max(*offsets, 0) + 1)
        fits = span[0] >= 0 and span[-1] < len(t) and kept[span].all()
        fits = fits and len(set(series[span])) == 1 and (np.diff(t[span]) <= 2).all()
        if not fits or rises[k] > 2 or series[k] != series[k - 1]:
            due = k
        if fits and k >= due:
            anchors.append(k)
            due = k + stride
    assert windows[:]["now"].tolist() == anchors
    assert windows[:]["w"].tolist() == [[k + each for each in offsets] for k in anchors]


def test_an_infinite_time_follows_a_gap(alone):
    store = Store.from_arrays(alone, {"t": np.array([0, 1, 2, np.inf])})
    assert store.windows(AROUND, time="t", step=1).indices.tolist() == [1]


def test_a_reversed_slice_makes_falling_times_rise(alone):
    rising = Store.from_arrays(alone, {"t": HOURS[::-1]}).subset(slice(None, None, -1))
    assert rising.windows(AROUND, time="t", step=1)[:]["w"][:, 1].tolist() == ANCHORS


def test_views_compose(alone):
    store = Store.from_arrays(alone, {"t": np.arange(20), "text": [b"x" * k for k in range(20)]})
    holed = store.subset(HOURS).subset(slice(None, None, 2))
    assert holed.windows(AROUND)[:]["w"][:, 1].tolist() == [2, 4, 6, 16]
    twice = store.subset(HOURS).windows(AROUND).windows({"ww": ("w", [0, 3])})
    assert twice[:]["ww"][:, :, 1].tolist() == [[k, k + 3] for k in (1, 2, 3, 4, 5, 15)]
    texts = store.windows({"next": ("text", 1)})
    assert texts.lengths("next").tolist() == texts[:]["next"].lengths.tolist() == [*range(1, 20)]
    assert len(texts.packed("next", 190)) == 1


def test_series_by_name_may_start_their_times_again(alone):
    fields = {"t": np.r_[0:3, 0:4], "name": ["a"] * 3 + ["bb"] * 4}
    store = Store.from_arrays(alone, fields)
    assert store.windows(AROUND, time="t", step=1, within="name").indices.tolist() == [1, 4, 5]
    with pytest.raises(DataError, match=r"'t' must rise, but row 2 has 2 and row 3 has 0.*within="):
        store.windows(AROUND, time="t", step=1)
    with pytest.raises(DataError, match="within each group of 'name'"):
        store.subset([0, 1, 3, 1]).windows(AROUND, time="t", step=1, within="name")


def test_what_is_refused(alone):
    fields = {"t": HOURS, "date": HOURS.astype("M8[h]"), "nan": HOURS * np.nan, "r": ["ab"] * 16}
    store = Store.from_arrays(alone, fields)
    for window, options, text in [
        (AROUND, {"time": "t"}, "go together"),
        (AROUND, {"step": 1}, "go together"),
        (AROUND, {"time": "date", "step": 1}, "timedelta64"),
        (AROUND, {"time": "date", "step": np.timedelta64(1, "M")}, "no fixed length"),
        (AROUND, {"time": "nan", "step": 1}, "must rise"),
        (AROUND, {"within": "nan"}, "has NaN"),
        (AROUND, {"stride": 0}, "stride"),
        ({"w": ("t", [0.5])}, {}, "must be an integer"),
        ({"w": ("t", [])}, {}, "needs an offset"),
        ({"w": ("r", [0, 1])}, {}, "cannot be stacked"),
        ({"w": "t"}, {}, "takes a dict like"),
    ]:
        with pytest.raises((ArgumentError, ArgumentTypeError, DataError), match=text):
            store.windows(window, **options)
    with pytest.raises(ArgumentError, match="Split by time"):
        store.split([0.5, 0.5])[0].subset(slice(4)).windows(AROUND)
    with pytest.warns(RuntimeWarning, match="spans 17 rows"):
        assert len(store.windows({"w": ("t", [16])})) == 0


GRID = np.arange(4000 * 64, dtype=np.float32).reshape(4000, 8, 8)
WINDOW = {"past": ("x", [-1, 0]), "future": ("x", [1, 2])}


def check_epoch(world, loader):
    seen = []
    for batch in loader:
        rows = np.concatenate([batch["past"], batch["future"]], 1)
        assert np.array_equal(rows, GRID[loader.indices[:, None] + np.arange(4)])
        seen += loader.indices.tolist()
    assert sorted(world.comm.allreduce(seen)) == list(range(len(GRID) - 3))


@pytest.mark.mpi
def test_windows_go_to_where_their_rows_lie(world, spread):
    store = spread({"x": GRID}, placement="sharded")
    check_epoch(world, Loader(world, store.windows(WINDOW), batch_size=128))
    stats = store.stats(total=True)
    assert stats.remote_samples < 0.1 * (stats.local_samples + stats.remote_samples)


@pytest.mark.mpi
def test_on_disk_windows_share_their_chunks(world, folder):
    if world.rank == 0:
        with h5py.File(folder / "x.h5", "w") as file:
            file.create_dataset("x", data=GRID, chunks=(20, 8, 8), compression="gzip")
    world.barrier()
    with Store.open(world, folder / "x.h5", placement="mapped") as store:
        check_epoch(world, Loader(world, store.windows(WINDOW), batch_size=64, shuffle="blocks"))
        assert store.stats(total=True).chunks_read <= 1.1 * 200 * world.num_nodes
