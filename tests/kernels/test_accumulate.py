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


@given(
    st.lists(st.sampled_from([0, 0.25, 1 / 3, 0.7]), min_size=1, max_size=9),
    st.integers(0, 150),
    st.sampled_from("fd"),
    st.sampled_from([1, 0.3, 1e-40]),
    st.sampled_from(["none", "one", "others", "all"]),
)
def test_a_blend_has_the_bits_of_a_sum_in_rank_order(shares, count, dtype, factor, written):
    memory = np.random.default_rng(count).normal(size=(len(shares), count + 3)).astype(dtype)
    rows, shares, mean = memory[:, 1 : count + 1], np.array(shares), np.zeros(count)
    rows[shares == 0] = np.nan
    for share, row in zip(shares, rows, strict=True):
        mean += share * row.astype(float) if share else 0
    lanes = np.zeros(32)
    np.add.at(lanes, np.arange(count) % 32, mean * mean)
    chosen = {"none": slice(0), "one": slice(1), "others": slice(1, None), "all": slice(None)}
    expected, lent = memory.copy(), rows[0].copy()
    times = np.array(factor, dtype if factor > 1e-30 else float)
    expected[chosen[written], 1 : count + 1] = mean.astype(dtype) * times
    out = None if written == "none" else rows[:1] if written == "one" else rows
    assert blend(rows, shares, out, factor, lent, 0, written == "others") == lanes.cumsum()[-1]
    assert memory.tobytes() == expected.tobytes()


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
