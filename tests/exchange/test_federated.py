import numpy as np
import pytest

import hpcload
from hpcload import federated_average

pytestmark = pytest.mark.mpi


def test_weighted_by_samples_with_a_rank_sitting_out(world):
    weights = np.array([1000, 1500, 2000, 0][: world.size])
    weight = weights[world.rank]
    arrays = {
        "w": np.eye(4, dtype=np.float32)[world.rank] if weight else np.full(4, np.nan, np.float32),
        "count": np.array(-9 + world.rank, np.int32),
        "frozen": np.array([0.1, -np.inf], np.float32),
    }
    w = arrays["w"]
    assert federated_average(world, arrays, weight=weight) is arrays
    np.testing.assert_allclose(w[: world.size], weights / weights.sum(), 1e-7)
    assert arrays["count"] == -9 + min(world.size - 1, 2) and arrays["count"].dtype == np.int32
    assert arrays["frozen"].tolist() == [np.float32(0.1), -np.inf]


def test_the_equal_mean_of_tied_arrays(world):
    shared = np.full((2, 3), float(world.rank)).T
    federated_average(world, {"a": shared, "b": shared})
    np.testing.assert_allclose(shared, (world.size - 1) / 2)


def test_bad_rounds_change_nothing(world):
    arrays = {"a": np.full(2, float(world.rank)), "b": np.full(2, 1.0 if world.rank else np.nan)}
    with pytest.raises(hpcload.NonFiniteError, match="'b' holds NaN"):
        federated_average(world, arrays)
    with pytest.raises(hpcload.ArgumentError, match="weight above 0"):
        federated_average(world, arrays, weight=0)
    assert arrays["a"][0] == world.rank


def test_one_diverged_client_is_refused(world, several):
    with pytest.raises(hpcload.NonFiniteError, match="infinities"):
        federated_average(world, {"a": np.array([1.0 if world.rank else np.inf])})


def test_infinities_of_another_sign_or_place_are_refused(world, several):
    for other in [-np.inf, 0], [0, np.inf]:
        arrays = {"w": np.array(other if world.rank else [np.inf, 0])}
        with pytest.raises(hpcload.NonFiniteError, match="'w' holds infinities"):
            hpcload.federated_average(world, arrays)
