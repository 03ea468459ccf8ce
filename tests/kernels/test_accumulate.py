import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload.kernels.accumulate import accumulate, blend, spread


@given(st.integers(0, 17), st.integers(1, 900), st.sampled_from("fd"), st.booleans(), st.data())
def test_any_alignment_and_length_with_or_without_the_caches(start, count, dtype, uncached, data):
    memory, values = np.full(1000, 7, dtype), np.arange(count, dtype=dtype)
    total, expected = memory[start : start + count], memory.copy()
    expected[start : start + count] = values / 2
    assert accumulate(total, values, 0, 0.5, uncached)
    np.testing.assert_array_equal(memory, expected)
    expected[start : start + count] = values
    assert accumulate(total, values, 1, 0.5, uncached)  # shows a block that is taken twice
    np.testing.assert_array_equal(memory, expected)
    values[data.draw(st.integers(0, count - 1))] = data.draw(st.sampled_from([np.nan, -np.inf]))
    assert not accumulate(total, values, 0, 0.5, uncached)


@given(st.integers(0, 17), st.integers(1, 900), st.sampled_from("fd"), st.integers(-1, 2))
def test_spread_writes_its_rows_and_nothing_else(start, count, dtype, uncached):
    memory, values = np.full((3, 1001), 7, dtype), np.arange(count, dtype=dtype)
    expected = memory.copy()
    expected[:, start : start + count] = values / 2
    spread(values, 0.5, memory[:, start : start + count], uncached)
    np.testing.assert_array_equal(memory, expected)


def test_the_mean_of_two_is_correctly_rounded_from_the_least_float_to_the_greatest():
    rng = np.random.default_rng(0)
    near = rng.choice([0, 0x00800000, 0x3F800000, 0x7E800000], 9999)
    sizes = near + rng.integers(0, 1 << 24, (2, 9999))
    rows = (sizes | rng.integers(0, 2, sizes.shape) << 31).astype(np.uint32).view(np.float32)
    exact = rows.mean(0, float)
    assert blend(rows, np.full(2, 0.5), rows) == pytest.approx(exact @ exact, 1e-7)
    np.testing.assert_array_equal(rows, [exact.astype(np.float32)] * 2)


@pytest.mark.parametrize("short", [np.ones(1, "f4"), np.ones(64, "f2")])
def test_arrays_of_another_size_are_refused(short):
    rows = np.ones((2, 64), "f4")
    for call in (
        lambda: accumulate(rows[0], short, 0, 1),
        lambda: blend(rows, np.ones(2), None, 1, short),
        lambda: blend(rows, np.ones(2), short[None]),
        lambda: spread(short, 1, rows),
    ):
        with pytest.raises(ValueError, match="came for"):
            call()
