import numpy as np
import pytest

from hpcload import ArgumentError, ArgumentTypeError, HpcloadError, Loader, Permutation, Store

STORMS = np.random.default_rng(0).integers(0, 60, 1000)


@pytest.fixture
def store(alone):
    names = [f"storm {k}" for k in STORMS]
    return Store.from_arrays(alone, {"k": np.arange(1000), "storm": STORMS, "name": names})


def test_a_mask_picks_rows_and_a_subset_knows_them(store):
    some = store.subset(STORMS < 5)
    assert some.indices.tolist() == some[:]["k"].tolist() == np.flatnonzero(STORMS < 5).tolist()
    assert some.subset(slice(3, 0, -1)).indices.tolist() == [3, 2, 1]
    with pytest.raises(ArgumentError, match="each of 1,000 rows"):
        store.subset([True, False])
    with pytest.raises(HpcloadError, match="in a parent"):
        _ = store.indices
    assert not hasattr(store, "indices")


def test_taking_a_store_for_a_table_says_what_to_do(store):
    with pytest.raises(ArgumentTypeError, match=r"use column\('name'\)"):
        store["name"]
    with pytest.raises(ArgumentError, match="categories=True"):
        store.subset(store.column("name") == "storm 3")


def test_a_split_keeps_its_order(store):
    parts = store.split([0.9, 0.1], seed=3)
    assert np.hstack([part.indices for part in parts]).tolist() == [
        *Permutation(1000, 3, 2**64 - 2)
    ]


@pytest.mark.parametrize("groups", ["storm", "name", STORMS.astype(str)])
def test_a_split_keeps_groups_whole(store, groups):
    parts = store.split([0.7, 0, 0.3], groups=groups)
    assert not set(parts[0][:]["storm"]) & set(parts[2][:]["storm"]) and not len(parts[1])
    assert len(parts[0]) + len(parts[2]) == 1000 and abs(len(parts[0]) - 700) < 15
    assert (np.diff(parts[0].indices) > 0).all()


def test_missing_values_in_an_argument_are_refused(alone, store):
    storms = np.ma.masked_equal(STORMS, 3)
    for use in [
        lambda: store.subset(storms < 5),
        lambda: store.split([0.5, 0.5], groups=storms),
        lambda: Loader(alone, store, batch_size=4, weights=storms),
        lambda: Loader(alone, store, batch_size=4, cost=storms),
    ]:
        with pytest.raises(ArgumentError, match="masked values"):
            use()
    with pytest.raises(ArgumentTypeError, match=r"groups must be .* no None"):
        store.split([0.5, 0.5], groups=storms.tolist())


def test_too_few_groups_are_refused(store):
    with pytest.raises(ArgumentError, match="leave none for a part of 100 rows"):
        store.split([0.9, 0.1], groups=np.arange(1000) % 2)
    with pytest.raises(ArgumentError, match="a label for each"):
        store.split([0.9, 0.1], groups=[1, 2])
