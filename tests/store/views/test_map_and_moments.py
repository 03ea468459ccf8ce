import numpy as np
import pytest

from hpcload import ArgumentError, DataError, Loader, Ragged, Store

pytestmark = pytest.mark.mpi
TEXTS = ["" if k < 20 else "é" * (k % 7) for k in range(100)]


def test_map_runs_once_over_all_ranks(world, spread):
    calls = []

    def tokenise(rows):
        calls.append(rows["k"].tolist())
        ids = [[*map(ord, row.tobytes().decode())] for row in rows["text"]]
        return {"ids": ids, "twice": rows["k"][:, None] * [2.0], "text": rows["text"]}

    store = spread({"text": TEXTS, "k": np.arange(100)}).subset(slice(90))
    with store.map(tokenise, batch_size=16, placement="sharded") as mapped:
        assert [row.tolist() for row in mapped[:]["ids"]] == [[*map(ord, t)] for t in TEXTS[:90]]
        assert mapped[:]["twice"].tolist() == [[2 * k] for k in range(90)]
        assert (
            mapped.fields["ids"].dtype == np.int64 and mapped[22]["text"].tobytes() == "é".encode()
        )
    assert world.comm.allreduce(calls) == [[*range(k, min(k + 16, 90))] for k in range(0, 90, 16)]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda rows: {"y": [1 // int(k - 70) for k in rows["k"]]}, "rows 64 to 79: ZeroDivision"),
        (lambda rows: {"k": rows["k"], "y": rows["k"][1:]}, "has 15 rows but 'k' has 16"),
        (lambda rows: rows["k"], "must be a dict"),
        (lambda rows: {int(rows["k"][0] > 90): rows["k"]}, "gave the fields"),
        (lambda rows: {"y": np.zeros((len(rows["k"]),) * 2)}, "for earlier rows"),
    ],
)
def test_a_failing_map_fails_on_every_rank(spread, function, text):
    with pytest.raises(DataError, match=text):
        spread({"k": np.arange(100 + 16)}).map(function, batch_size=16)


def test_a_function_that_takes_text_for_str_is_told_of_the_bytes(spread):
    with pytest.raises(DataError, match=r"AttributeError.*row\.tobytes\(\)\.decode"):
        spread({"text": TEXTS}).map(lambda rows: {"n": [len(t.split()) for t in rows["text"]]})


def grids():
    x = np.random.default_rng(0).normal(1e6, [[[1.0]], [[5.0]]], (700, 2, 30, 40)).astype("f4")
    x[::3, :, 4], x[:, :, 0, 0], x[:, :, 0, 1] = np.nan, np.nan, 0.1
    return x


@pytest.mark.parametrize(("keep", "axes"), [((), None), (0, (0, 2, 3)), ([-1], (0, 1, 2))])
def test_moments_skip_nan_and_have_the_bits_of_one_rank(alone, spread, keep, axes):
    x = grids()
    ours = spread({"x": x}, placement="sharded").moments("x", keep)
    np.testing.assert_array_equal(ours, Store.from_arrays(alone, {"x": x}).moments("x", keep))
    for found, function in zip(ours, (np.nanmean, np.nanstd), strict=True):
        wanted = function(x.astype(np.float64), axes, keepdims=True)
        np.testing.assert_allclose(found + np.zeros_like(wanted), wanted, rtol=1e-11)


def test_moments_go_straight_into_normalize(world, spread):
    store = spread({"x": grids()}).subset(slice(200))
    mean, std = store.moments("x", keep=(0, 1, 2))
    assert (mean[0, 0, 0], std[0, 0, 0], std[0, 0, 1]) == (0, 1, 1)
    windows = store.windows({"w": ("x", [0])})
    loader = Loader(world, windows, global_batch_size=200, normalize={"w": (mean, std)})
    scaled = np.concatenate(world.comm.allgather(loader.peek()["w"]))[:, 0, :, 10:]
    assert abs(scaled.mean(0)).max() < 1e-5 and abs(scaled.std(0) - 1).max() < 1e-5


def test_moments_of_ragged_rows_and_of_bad_ones(spread):
    frames = np.arange(12).reshape(6, 2)
    fields = {
        "r": Ragged(frames, [0, 0, 1, 6]),
        "nan": np.full(3, np.nan),
        "inf": np.r_[0, 1, np.inf],
    }
    store = spread(fields)
    np.testing.assert_allclose(store.moments("r", keep=1), [frames.mean(0), frames.std(0)])
    for name, keep, text in (
        ("nan", (), "but NaN"),
        ("inf", (), "infinite"),
        ("r", 0, "cannot stay"),
    ):
        with pytest.raises((DataError, ArgumentError), match=text):
            store.moments(name, keep)
