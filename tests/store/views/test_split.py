"""By default, no stored value ends up in two parts of a split."""

import numpy as np
import pytest

from hpcload import ArgumentError, Store

pytestmark = pytest.mark.mpi
AROUND = {"x": ("x", [-1, 0, 2])}


def series(world):
    return Store.from_arrays(world, {"x": np.arange(600), "storm": np.arange(600) // 20})


def patches(world, count, **options):
    arrays = list(np.arange(count * 22 * 26).reshape(count, 22, 26))
    return Store.from_patches(world, {"x": arrays}, (4, 4), **options)


SEPARABLE = {
    "windows of many series": lambda w: series(w).windows(AROUND, within="storm"),
    "some of those": lambda w: series(w).windows(AROUND, within="storm").subset(slice(1, None, 2)),
    "windows that do not touch": lambda w: series(w).windows(AROUND, stride=4),
    "every fourth window": lambda w: series(w).windows(AROUND).subset(slice(0, None, 4)),
    "repeated rows": lambda w: series(w).subset(np.arange(50).repeat(4)),
    "crops of many arrays": lambda w: patches(w, 20, stride=2),
    "strips of crops": lambda w: patches(w, 4, stride=(4, 1)),
    "tiles whose last is moved inwards": lambda w: patches(w, 2),
}
LINKED = {
    "windows": lambda w: series(w).windows(AROUND),
    "patches": lambda w: patches(w, 1, stride=2),
    "packed rows": lambda w: series(w).packed("x", 16, method="concat", overlap=8),
}


@pytest.mark.parametrize("view", SEPARABLE)
def test_rows_that_share_values_stay_together(alone, view):
    rows = SEPARABLE[view](alone)
    train, test = rows.split([0.75, 0.25])
    assert sorted([*train.indices, *test.indices]) == list(range(len(rows)))
    assert 0.15 < len(test) / len(rows) < 0.35
    assert not np.isin(test[:]["x"], train[:]["x"]).any()


@pytest.mark.parametrize("view", LINKED)
def test_rows_that_are_all_linked_need_groups(alone, view):
    rows = LINKED[view](alone)
    with pytest.raises(ArgumentError, match=f"would leak.*the {view} overlap"):
        rows.split([0.75, 0.25])
    assert len(rows.split([1.0])[0]) == len(rows)
    _, test = rows.split([0.75, 0.25], groups=np.arange(len(rows)))
    assert abs(len(test) - len(rows) / 4) <= 1


def test_windows_of_repeated_rows_are_refused(alone):
    twice = series(alone).subset(np.tile(np.arange(100), 2))
    with pytest.raises(ArgumentError, match=r"would leak.*repeats rows"):
        twice.windows(AROUND, stride=4).split([0.75, 0.25])
