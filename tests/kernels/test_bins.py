from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpcload.kernels.bins import align, deposit, withdraw

WIDTH = 300


def terms(rng, count, dtype, spread):
    centre = rng.uniform(spread - 30, 30 - spread, WIDTH)
    sizes = 10.0 ** (centre + rng.uniform(-spread, spread, (count, WIDTH)))
    values = sizes * rng.choice([-1, 0, 1, 1], sizes.shape)
    values[:, :20] = 2.0 ** rng.integers(-70, 70, (count, 20))  # ties at the digits' edges
    return values.astype(dtype), rng.uniform(0.5, 64, count).round(1)


def summed(values, weights, groups, aligned=False):
    levels = np.zeros((len(groups), WIDTH), np.uint8)
    digits = np.zeros((len(groups), 2 if values.itemsize == 4 else 3, WIDTH))
    for g, group in enumerate(groups):
        for k in group:
            assert deposit(levels[g], digits[g], values[k], weights[k], k == group[0])
    if aligned:
        highest = levels.max(0)
        for g in range(len(groups)):
            align(levels[g], digits[g], highest)
        levels, digits = highest[None], digits.sum(0)[None]
    out = np.empty((1, WIDTH), values.dtype)
    withdraw(levels, digits, 1 / weights.sum(), out)
    return out[0]


@given(st.integers(0, 999), st.integers(1, 20), st.sampled_from("fd"), st.sampled_from([1, 10, 30]))
def test_no_order_or_grouping_changes_a_bit(seed, count, dtype, spread):
    rng = np.random.default_rng(seed)
    values, weights = terms(rng, count, dtype, spread)
    expected = summed(values, weights, [range(count)]).tobytes()
    for aligned in False, True:
        groups = np.split(rng.permutation(count), np.sort(rng.integers(0, count + 1, 3)))
        assert summed(values, weights, groups, aligned).tobytes() == expected


@given(st.integers(0, 3), st.sampled_from("fd"), st.sampled_from([1, 30]))
def test_is_at_least_as_accurate_as_plain_summation(seed, dtype, spread):
    values, weights = terms(np.random.default_rng(seed), 16, dtype, spread)
    weights[:] = 1
    exact = [sum(map(Fraction, column.tolist())) / 16 for column in values.T]
    scale = np.abs(values).max(0).astype(float)

    def errors(mean):
        return np.array(
            [float(abs(Fraction(float(m)) - e)) for m, e in zip(mean, exact, strict=True)]
        )

    ours, plain = errors(summed(values, weights, [range(16)])), errors(values.sum(0) / 16)
    assert (ours <= np.finfo(dtype).eps * scale).all()
    assert (ours / scale).mean() <= (plain / scale).mean()


def test_infinity_and_nan_are_reported():
    for bad in np.inf, -np.inf, np.nan:
        levels, digits = np.zeros(2, np.uint8), np.zeros((2, 2))
        assert not deposit(levels, digits, np.array([1, bad], np.float32), 1.0, True)
