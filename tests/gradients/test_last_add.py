import numpy as np
import pytest

import hpcload
from hpcload import Gradients

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]
SHAPES = {"a": (7,), "b": (33, 61), "c": (0,), "d": (3,), "e": (301,), "f": (1205,), "g": ()}


@pytest.fixture(autouse=True, params=[0, 1 << 25], ids=["uncached", "cached"])
def small_limits(monkeypatch, request):
    """So that small arrays take the paths of large ones."""
    monkeypatch.setattr("hpcload.gradients.accumulators.weighted._CACHED", request.param)
    monkeypatch.setattr("hpcload.gradients.transports.node._MIN_SPAN", 50)
    monkeypatch.setattr("hpcload.gradients.transports.node._BLOCK", 333)


def draw(k, scale=1.0):
    rng = np.random.default_rng(k)
    return {name: np.array(scale * rng.standard_normal(s), "f") for name, s in SHAPES.items()}


def flat(arrays):
    return np.concatenate([arrays[name].ravel() for name in SHAPES])


@pytest.mark.parametrize("weights", [[4, 4, 4, 4], [1, 7, 0.3, 2], [5, 0, 0, 1]])
@pytest.mark.parametrize("who", ["all", "the first"])
def test_it_changes_no_bit_and_leaves_the_arrays_alone(world, weights, who):
    plain, lending = (Gradients(world, draw(0), max_norm=3.0) for _ in range(2))
    for scale in 1, 1, 1e-3, 1e-3, 1:  # every guess of whether it clips, with every outcome
        mine = draw(world.rank, scale)
        plain.add(mine, weights[world.rank])
        lending.add(mine, weights[world.rank], last=who == "all" or world.rank == 0)
        mean = flat(lending.reduce())
        assert (mean.tobytes(), lending.norm) == (flat(plain.reduce()).tobytes(), plain.norm)
        rows = np.array([flat(draw(k, scale)) for k in range(world.size)], float)
        exact = np.average(rows, 0, weights[: world.size])
        exact *= min(3 / np.linalg.norm(exact), 1)
        np.testing.assert_allclose(mean, exact, 1e-5, 1e-6 * scale)
        np.testing.assert_equal(mine, draw(world.rank, scale))


def test_it_may_follow_other_adds_but_none_may_follow_it(world):
    grads = Gradients(world, draw(0))
    for _ in range(2):
        grads.add(draw(0), 3)
        grads.add(draw(1), 1, last=True)
        with pytest.raises(hpcload.ArgumentError, match="last=True"):
            grads.add(draw(2))
        exact = 0.75 * flat(draw(0)) + 0.25 * flat(draw(1))
        np.testing.assert_allclose(flat(grads.reduce()), exact, 0, 1e-6)


@pytest.mark.parametrize(("name", "at"), [("b", 0), ("b", 1500), ("f", 1204)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_is_found_in_any_ranks_slice(world, name, at, bad):
    raising = Gradients(world, draw(0), max_norm=1e9)
    skipping = Gradients(world, draw(0), nonfinite="skip")
    for culprit in range(world.size):
        mine = draw(0)
        if world.rank == culprit:
            mine[name].flat[at] = bad
        for grads in raising, skipping:
            grads.add(mine, last=True)
        with pytest.raises(hpcload.NonFiniteError, match=f"'{name}' .* rank {culprit} on"):
            raising.reduce()
        assert (skipping.reduce(), skipping.norm, skipping.skipped) == (None, None, culprit + 1)
        for grads in raising, skipping:
            grads.add(draw(1), last=True)
            np.testing.assert_allclose(flat(grads.reduce()), flat(draw(1)), 1e-6)
