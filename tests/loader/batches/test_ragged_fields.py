"""Whether what a transform makes is ragged."""

import numpy as np
import pytest

import hpcload
from hpcload import Loader, Ragged, Store
from tests.photos import encoded, photo, store_of

ROWS = [np.arange(k % 4 + 1) for k in range(9)]


def test_a_stated_fixed_result_of_a_ragged_field(alone):
    store, transform = Store.from_arrays(alone, {"x": ROWS}), {"x": lambda *_: np.ones((32, 32, 3))}
    options = {"batch_size": 4, "transform": transform}
    assert Loader(alone, store, **options).peek()["x"].values.shape == (128, 32, 3)
    batches = Loader(alone, store, ragged={"x": False}, pad=True, **options)
    assert [batch["x"].shape for batch in batches] == [(4, 32, 32, 3)] * 3
    with pytest.raises(hpcload.DataError, match=r"sample 1 has int64 of shape \(2,\)"):
        list(Loader(alone, store, batch_size=4, shuffle=False, ragged={"x": False}))


def test_built_in_steps_give_plain_arrays(alone):
    def shape(store, *steps):
        return Loader(alone, store, batch_size=2, transform={"x": steps}).peek()["x"].shape

    arrays = Store.from_arrays(alone, {"x": [np.ones((k, 9, 3)) for k in (8, 9)]})
    assert shape(arrays, hpcload.random_crop(5, 5)) == (2, 5, 5, 3)
    files, decode = store_of(alone, x=[encoded(photo(k)) for k in (0, 1)]), hpcload.decode_image()
    assert shape(files, decode) == shape(files, decode, lambda x, rng: x / 2) == (2, 150, 200, 3)
    with pytest.raises(hpcload.DataError, match="Crop images to one size"):
        shape(store_of(alone, x=[encoded(photo(0, (8, k))) for k in (8, 9)]), decode)


@pytest.mark.parametrize("options", [{"workers": 0}, {"processes": 1}], ids=str)
def test_a_transform_makes_a_new_ragged_field(alone, options):
    def add(sample, rng):
        return {**sample, "new": list(range(sample["n"] % 4)), "fixed": np.ones(3)}

    store = Store.from_arrays(alone, {"n": np.arange(9)})
    batches = list(Loader(alone, store, batch_size=4, shuffle=False, transform=add, **options))
    assert [batch["new"].lengths.tolist() for batch in batches] == [[0, 1, 2, 3]] * 2 + [[0]]
    assert batches[0]["new"].values.tolist() == [0, 0, 1, 0, 1, 2]
    assert batches[0]["new"].values.dtype == np.int64 and batches[0]["fixed"].shape == (4, 3)


@pytest.mark.mpi
def test_a_stated_field_is_ragged_in_every_share(world):
    data = [(row, 1) for row in ROWS[: world.size + 1]]
    loader = Loader(world, data, batch_size=1, ragged={0: True})
    for rows, _ in loader:
        assert type(rows) is Ragged
        assert [row.tolist() for row in rows] == [ROWS[k].tolist() for k in loader.indices]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ragged": ["x"]}, "True or False"),
        ({"ragged": {"z": True}}, "no field 'z'"),
        ({"ragged": {"x": True}, "collate": list}, "own collation"),
        ({"ragged": {"x": True}}, "first axis alone"),
    ],
)
def test_bad_ragged(alone, options, cause):
    with pytest.raises(hpcload.HpcloadError, match=cause):
        list(Loader(alone, [{"x": np.ones((k, k))} for k in (1, 2)], batch_size=2, **options))
