import collections
import itertools

import numpy as np
import pytest

import hpcload
from hpcload import Loader, Store

pytestmark = pytest.mark.mpi
Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pair", [(73.0, 90.0), ([1, 2, 3], [2, 4, 8]), ([[1], [2]], 2)], ids=str)
def test_normalize(world, pair, workers):
    for dtype in "BhiLefd?":
        x = np.random.default_rng(0).integers(0, 100, (9, 400, 2, 3)).astype(dtype)
        with Store.from_arrays(world, {"x": x[: 9 * (world.rank == 0)]}) as store:
            loader = Loader(world, store, batch_size=4, normalize={"x": pair}, workers=workers)
            for batch in loader:
                expected = (x[loader.indices].astype(float) - pair[0]) / pair[1]
                assert batch["x"].dtype == np.float32
                np.testing.assert_allclose(batch["x"], expected, 1e-6)


def test_bad_normalize(world, numbers):
    for normalize in {"z": (0, 1)}, {"x": (0, 0)}, {"x": 3}, {"x": ([1, 2], 1)}:
        with pytest.raises(hpcload.HpcloadError, match="normalize"):
            Loader(world, numbers(4), batch_size=1, normalize=normalize)


def test_a_view_of_a_batch_is_the_users_to_keep(world, numbers):
    kept = [
        (batch["x"][:, 0, 0], batch["y"].copy())
        for batch in Loader(world, numbers(200), batch_size=2)
    ]
    assert all((view == y).all() for view, y in kept)


def test_samples_collate_to_their_own_shape(world):
    data = [{"pair": Pair(np.full(2, k), k), "name": f"s{k}"} for k in range(world.size + 1)]
    full, short = Loader(world, data, batch_size=1, shuffle=False)
    assert full["pair"].x.tolist() == [[world.rank] * 2] and full["name"] == [f"s{world.rank}"]
    assert short["pair"].x.shape == (int(world.rank == 0), 2)


def test_a_list_of_unlike_things_is_a_record(world):
    data = [[k, f"s{k}", [k, k]] for k in range(world.size)]
    ((number, text, pair),) = Loader(world, data, batch_size=1, shuffle=False)
    assert [number.item(), text[0], pair[0].tolist()] == data[world.rank]
    with Store.from_dataset(world, data) as store:
        assert store[:][0].tolist() == list(range(world.size))
    with Store.from_dataset(world, [[np.ones(3)] * k for k in (1, 2)]) as store:
        assert [row.shape for row in store[:][0]] == [(1, 3), (2, 3)]


@pytest.mark.parametrize(
    ("sample", "cause"), [(np.ma.masked_equal([1, 2], 2), "masked"), ([[1, 2], [3]], "inhomogen")]
)
def test_samples_that_are_no_arrays_are_named(alone, sample, cause):
    data = [np.ones(2, int), sample]
    with pytest.raises(hpcload.DataError, match=f"sample 1 .*{cause}"):
        list(Loader(alone, data, batch_size=2))
    with pytest.raises(hpcload.DataError, match=f"sample 1 .*{cause}"):
        Store.from_dataset(alone, data)


@pytest.mark.parametrize(
    ("x", "cause"), [(np.ma.masked_equal([1], 1), "masked"), ([1, "a"], "mix")]
)
def test_arrays_that_would_lose_their_meaning_are_refused(world, x, cause):
    with pytest.raises(hpcload.DataError, match=f"'x'.*{cause}"):
        Store.from_arrays(world, {"x": x})


def test_own_collation_or_none(world):
    options = {"batch_size": 2, "shuffle": False}
    data, first = range(2 * world.size), 2 * world.rank
    assert list(Loader(world, data, collate=False, **options)) == [[first, first + 1]]
    assert list(Loader(world, data, collate=sum, **options)) == [2 * first + 1]


def test_ragged_fields_come_as_ragged(world):
    rows = [np.arange(k % 3) + k for k in range(11)]
    with Store.from_dataset(world, [{"t": row} for row in rows], placement="sharded") as store:
        for transform in None, {"t": lambda row, rng: row}:
            loader = Loader(world, store, global_batch_size=5, transform=transform)
            for batch in loader:
                assert isinstance(batch["t"], hpcload.Ragged)
                assert [r.tolist() for r in batch["t"]] == [
                    rows[k].tolist() for k in loader.indices
                ]


def draws(world, store, workers, transform):
    loader = Loader(world, store, global_batch_size=6, workers=workers, transform={"x": transform})
    mine = {
        (epoch, int(y)): float(x)
        for epoch in loader.epochs(2)
        for batch in loader
        for x, y in zip(batch["x"], batch["y"], strict=True)
    }
    return dict(itertools.chain(*(each.items() for each in world.comm.allgather(mine))))


def draw(row, rng):
    return rng.random()


def test_random_numbers_depend_on_seed_epoch_and_sample_alone(world, alone, numbers):
    import numba

    store = numbers(20, placement="sharded")
    expected = draws(alone, Store.from_arrays(alone, store[:]), 0, draw)
    assert len(set(expected.values())) == 40
    assert draws(world, store, 3, draw) == expected
    assert draws(world, store, 2, numba.njit(draw)) == expected
