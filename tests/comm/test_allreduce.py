import itertools

import numpy as np
import pytest

import hpcload

pytestmark = pytest.mark.mpi
ALGORITHMS = ["auto", "mpi", "ring", "hierarchical"]
FOLDS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def everyones(world, length, dtype):
    values = np.random.default_rng(length).integers(-20, 20, (world.size, length))
    return (values + 1j * values[:, ::-1] if np.dtype(dtype).kind == "c" else values).astype(dtype)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_dtype_and_op(world, algorithm):
    for dtype in [*"?bBhHiIlLefdgFD", ">f4", ">i2"]:
        kind = np.dtype(dtype).kind
        ops = {"c": ["sum", "mean"], "f": FOLDS}.get(kind, ["sum", "min", "max"])
        for op in ops:
            for length in 3, 4200:
                values = everyones(world, length, dtype)
                mine = values[world.rank].copy()
                assert world.allreduce(mine, op, algorithm) is mine
                expected = FOLDS[op](values, 0).astype(dtype)
                if op == "mean":
                    np.testing.assert_allclose(mine, expected, 1e-3 if dtype == "e" else 1e-6)
                else:
                    np.testing.assert_array_equal(mine, expected, f"{dtype} {op}")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("shared", [False, True])
def test_every_length_leaves_the_same_bits_on_all_ranks(world, algorithm, shared):
    small = 0, 1, 2, 1024, 1025, 16234, 16235, 32484, 32485, 65536, 70001
    for length in *small, 196_608, 196_609, 1 << 20, (1 << 20) + 1, 2_300_003:
        values = np.random.default_rng(length).standard_normal((world.size, length), np.float32)
        mine = world.empty(length) if shared else np.empty(length, np.float32)
        mine[:] = values[world.rank]
        world.allreduce(mine, "mean", algorithm)
        np.testing.assert_allclose(mine, values.mean(0), atol=1e-6)
        assert hpcload.check_replicas(world, {"mine": mine}) == []


@pytest.mark.parametrize("dtype", "fd")
def test_shared_buffers_larger_than_the_caches_sum_each_element_once(world, dtype):
    for length in 1 << 18, 1 << 19, 777_777:
        mine = world.empty(length, dtype)
        mine[:] = np.arange(length)
        np.testing.assert_array_equal(world.allreduce(mine), np.arange(length) * world.size)


def test_every_memory_layout(world):
    base = np.arange(6000.0).reshape(60, 100)
    unaligned = np.zeros(48001, np.uint8)[1:].view(float).reshape(60, 100)
    unaligned[:] = base
    for array in base.copy("F"), base.copy()[::-2, 1::3], unaligned, np.array(3.0):
        expected = array * world.size
        np.testing.assert_array_equal(world.allreduce(array), expected)
    mixed = base.copy("F" if world.rank else "C")
    np.testing.assert_array_equal(world.allreduce(mixed), base * world.size)


def test_parts_of_shared_buffers_that_differ_between_ranks(world):
    buffers = world.empty(9000), world.empty(9000)
    for each in buffers:
        each[:] = 1
    world.allreduce(buffers[0][100:5000])
    assert buffers[0].sum() == 9000 + 4900 * (world.size - 1)
    buffers[0][:] = 1
    chosen = [*buffers, np.ones(9000, np.float32)][world.rank % 3]
    assert (world.allreduce(chosen) == world.size).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nan_wins_min_and_max(world, algorithm):
    for op in "min", "max":
        values = np.ones(2000)
        values[world.rank] = np.nan
        assert np.isnan(world.allreduce(values, op, algorithm)).sum() == world.size


def test_a_bad_argument_on_one_rank_raises_on_all(world):
    last = world.rank == world.size - 1
    with pytest.raises(hpcload.ArgumentError, match="op must be one of"):
        world.allreduce(np.ones(3), "prod" if last else "sum")
    with pytest.raises(hpcload.ArgumentError, match="algorithm must be one of"):
        world.allreduce(np.ones(3), algorithm=["ring"] if last else "ring")
    with pytest.raises(TypeError, match="not a list"):
        world.allreduce([1.0] if last else np.ones(1))
    with pytest.raises(TypeError, match="cannot hold a mean"):
        world.allreduce(np.ones(3, int), "mean")
    assert world.allreduce(np.ones(1)) == world.size


def test_different_calls_name_both_sides(world, several):
    with pytest.raises(hpcload.MismatchError, match=r"rank 0 .*\(3,\).*rank 1 .*\(4,\)"):
        world.allreduce(np.ones(4 if world.rank else 3))
    with pytest.raises(hpcload.MismatchError, match=r"float32.*int32"):
        world.allreduce(np.ones(4, np.int32 if world.rank else np.float32))
    with pytest.raises(hpcload.MismatchError, match=r"world\.barrier.*world\.allreduce"):
        world.allreduce(np.ones(4)) if world.rank else world.barrier()


def test_a_call_much_like_the_last_gets_its_own_result(world):
    shapes = (3000,), (3001,), (30, 100), (100, 30), (), (0,), (300, 250)
    for _ in range(2):
        for shape in shapes:
            for dtype in "fdeD":
                for op, expected in ("sum", world.size**2), *[("mean", world.size)] * 2:
                    for mine in np.empty(shape, dtype), world.empty(shape, dtype):
                        mine[...] = 2 * world.rank + 1
                        assert (world.allreduce(mine, op) == expected).all()


def test_a_call_much_like_the_last_is_still_checked(world, several):
    mine = world.allreduce(np.ones((30, 100)))
    with pytest.raises(hpcload.MismatchError, match="shape"):
        world.allreduce(mine.T.copy() if world.rank else mine)
    with pytest.raises(hpcload.MismatchError, match="algorithm"):
        world.allreduce(mine, algorithm="ring" if world.rank else "auto")
    mine.flags.writeable = world.rank > 0
    with pytest.raises(hpcload.HpcloadError, match="read-only"):
        world.allreduce(mine)


@pytest.mark.parametrize("odd", [0, -1])
def test_a_refused_call_leaves_every_array_as_it_was(world, several, odd):
    mine = world.rank == odd % world.size
    lengths = 1, 5000, 20000, 65536, 70001
    for ours, theirs in itertools.permutations(lengths, 2):
        array = np.ones(ours if mine else theirs, np.float32)
        with pytest.raises(hpcload.MismatchError, match="shape"):
            world.allreduce(array)
        assert (array == 1).all()
    for length in lengths:
        array = np.ones(length, np.float32)
        with pytest.raises(hpcload.MismatchError, match=r"world\.barrier"):
            world.barrier() if mine else world.allreduce(array)
        with pytest.raises(hpcload.ArgumentError, match="op must be"):
            world.allreduce(array, "prod" if mine else "sum")
        assert (world.allreduce(array) == world.size).all()


@pytest.mark.parametrize("length", [2, 70001])
def test_zeros_of_either_sign_end_alike_on_all_ranks(world, length):
    for op in "min", "max":
        zeros = world.allreduce(np.full(length, -0.0 if world.rank % 2 else 0.0), op)
        assert hpcload.check_replicas(world, {"zeros": zeros}) == []
