import numpy as np
import pytest

import hpcload
from hpcload import Gradients

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]
LIKE = {"g": np.zeros(2, np.float32)}
SHAPES = {"w": ((70, 300), "f"), "b": ((3,), "d"), "s": ((), "f"), "none": ((0, 2), "f")}


@pytest.fixture(params=[False, True], ids=["ordinary", "reproducible"])
def make(request, world):
    return lambda like=LIKE, **options: Gradients(
        world, like, reproducible=request.param, **options
    )


def full(value):
    return {"g": np.full(2, value, np.float32)}


def draw(k, scale=1.0):
    rng = np.random.default_rng(k)
    return {name: np.array(scale * rng.standard_normal(s), t) for name, (s, t) in SHAPES.items()}


def test_weights_over_ranks_or_over_adds(world, make):
    grads = make()
    for ranks in (0, 0), (0, world.size - 1):
        for rank, value, weight in zip(ranks, (1, 2), (10, 100), strict=True):
            if rank == world.rank:
                grads.add(full(value), weight)
        np.testing.assert_allclose(grads.reduce()["g"], 210 / 110, 2e-7)


@pytest.mark.parametrize("algorithm", ["auto", "mpi", "ring", "hierarchical"])
def test_equals_one_process(world, make, algorithm):
    grads, weights = make(draw(0), max_norm=3.0, algorithm=algorithm), [5, 0.25, 64, 7, 1]
    for scale in 1.0, 1e-3:
        for k in range(world.rank, 5, world.size):
            grads.add(dict(reversed(draw(k, scale).items())), weights[k])
        mean = grads.reduce()
        exact = {
            name: np.average([draw(k, scale)[name] for k in range(5)], 0, np.array(weights, float))
            for name in SHAPES
        }
        norm = np.sqrt(sum((each**2).sum() for each in exact.values()))
        assert list(mean) == list(SHAPES) and grads.norm == pytest.approx(norm, 1e-6)
        for name, (shape, dtype) in SHAPES.items():
            assert (mean[name].shape, mean[name].dtype) == (shape, dtype)
            np.testing.assert_allclose(
                mean[name], exact[name] * min(3 / norm, 1), 1e-5, 1e-7 * scale
            )
        assert hpcload.check_replicas(world, {**mean, "norm": np.array(grads.norm)}) == []


@pytest.mark.parametrize(("dtype", "size"), [("f", 1e20), ("f", 8e37), ("d", 1e200)])
def test_clipping_survives_huge_values(make, dtype, size):
    values = {"g": np.array([3 * size, 4 * size], dtype)}
    grads = make(values, max_norm=1)
    for _ in range(3):
        grads.add(values, 1000)
    np.testing.assert_allclose(grads.reduce()["g"], [0.6, 0.8], 1e-6)
    assert grads.norm == pytest.approx(5 * size, 1e-6)


def test_weight_zero_adds_nothing_even_nan(world, make):
    grads = make()
    grads.add(full(np.nan), 0)
    with pytest.raises(hpcload.ArgumentError, match="No rank has added"):
        grads.reduce()
    grads.add(full(np.nan if world.rank else 3), 0 if world.rank else 1)
    assert grads.reduce()["g"].tolist() == [3, 3]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_ranks_nan_raises_on_all_or_skips(world, make, bad):
    last, raising, skipping = world.size - 1, make(), make(nonfinite="skip")
    for grads in raising, skipping:
        grads.add(full(bad if world.rank == last else 1))
        grads.add(full(1))
    with pytest.raises(hpcload.NonFiniteError, match=f"'g' .* rank {last} on"):
        raising.reduce()
    assert skipping.reduce() is None and skipping.skipped == 1
    for grads in raising, skipping:
        grads.add(full(2))
        assert grads.reduce()["g"].tolist() == [2, 2]


def test_bad_adds_change_nothing(make):
    like = {"a": np.ones(2), "b": np.ones(2, np.float16)}
    grads = make(like)
    grads.add(like)
    nine = np.full(2, 9.0)
    for arrays, weight, message in [
        ({"a": nine}, 1, "'b' is missing"),
        ({"a": nine, "b": nine, "c": nine}, 1, "no array 'c'"),
        ({"a": nine, "b": np.ones(3)}, 1, r"shape \(3,\), not \(2,\)"),
        ({"a": nine, "b": nine * 1j}, 1, "not real"),
        ({"a": nine, "b": nine}, -1, "weight"),
        ({"a": nine, "b": nine}, np.nan, "weight"),
    ]:
        with pytest.raises(hpcload.HpcloadError, match=message):
            grads.add(arrays, weight)
    for name, mean in grads.reduce().items():
        np.testing.assert_array_equal(mean, like[name], strict=True)


def test_bad_options(world):
    for options in (
        {"max_norm": 0},
        {"algorithm": "tree"},
        {"compression": "bfloat16", "reproducible": True},
    ):
        with pytest.raises(hpcload.ArgumentError, match=next(iter(options))):
            Gradients(world, LIKE, **options)


def test_the_result_is_each_ranks_own(world, make):
    grads = make()
    grads.add(full(1))
    mean = grads.reduce()
    mean["g"] += world.rank
    world.barrier()
    assert mean["g"][0] == 1 + world.rank


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_compression_keeps_the_range_of_float32(world, algorithm):
    values = {"g": np.resize(np.array([3e38, 1e-30, -1.2345, 7e4], np.float32), 5000)}
    grads = Gradients(world, values, compression="bfloat16", algorithm=algorithm)
    grads.add(values)
    mean = grads.reduce()
    np.testing.assert_allclose(mean["g"], values["g"], 2**-6)
    assert (not (mean["g"].view(np.uint32) & 0xFFFF).any()) == (world.num_nodes > 1)
    assert hpcload.check_replicas(world, mean) == []


@pytest.mark.parametrize("algorithm", ["auto", "mpi", "ring"])
def test_reproducible_bits_are_those_of_one_process(world, alone, algorithm):
    options = {"max_norm": 0.7, "reproducible": True}
    one, many = (
        Gradients(alone, draw(0), **options),
        Gradients(world, draw(0), algorithm=algorithm, **options),
    )
    for seed in range(4):
        rng = np.random.default_rng(seed)
        adds = [(draw(k, 10.0 ** rng.integers(-6, 6)), rng.uniform(0.1, 9)) for k in range(9)]
        for k, owner in zip(rng.permutation(9), rng.integers(world.size, size=9), strict=True):
            if owner == world.rank:
                many.add(*adds[k])
        for add in adds:
            one.add(*add)
        ours, theirs = many.reduce(), one.reduce()
        assert all(ours[name].tobytes() == theirs[name].tobytes() for name in SHAPES)
        assert many.norm == one.norm


def test_reproducible_refuses_whole_batches(world):
    grads = Gradients(world, LIKE, reproducible=True)
    next(iter(hpcload.Loader(world, range(8), batch_size=2)))
    grads.add(full(1))
    with pytest.raises(hpcload.ArgumentError, match="micro_batch_size"):
        grads.reduce()


def test_the_step_before_changes_no_bit(world, make):
    means = []
    for before in 1e-6, 1.0:  # clipped or not
        grads = make({"w": draw(0)["w"]}, max_norm=3.0)
        for scale in before, 1.0, before, 1e-3:
            grads.add({"w": draw(world.rank, scale)["w"]}, 3)
            means.append(grads.reduce()["w"].tobytes())
    assert means[1::2][:2] == means[1::2][2:]
    assert np.linalg.norm(np.frombuffer(means[1], np.float32)) == pytest.approx(3)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 9])
def test_float32_alone_has_the_bits_of_one_process(world, alone, count):
    """A rank's only add takes a short cut, which float64 arrays beside it would turn off."""
    like, wide = {"w": draw(0)["w"]}, {"b": draw(0)["b"]}
    spread = Gradients(world, like, reproducible=True)
    single = Gradients(alone, like | wide, reproducible=True)
    for k in range(count):
        values = {"w": draw(k, 10.0 ** (k % 3 * 9))["w"]}
        single.add(values | wide, k + 0.7)
        if k % world.size == world.rank:
            spread.add(values, k + 0.7)
    assert spread.reduce()["w"].tobytes() == single.reduce()["w"].tobytes()


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_compression_rounds_each_node_once_and_the_sum_once(world, nodes, algorithm):
    def rounded(x):
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)

    rows = np.random.default_rng(0).normal(1, 1, (world.size, 300_001)).astype(np.float32)
    grads = Gradients(world, {"g": rows[0]}, compression="bfloat16", algorithm=algorithm)
    grads.add({"g": rows[world.rank]})
    node_of = np.array(world.comm.allgather(world.node))
    shares = [rows[node_of == k].sum(0, np.float64) / world.size for k in range(world.num_nodes)]
    expected = rounded(sum(rounded(share.astype(np.float32)) for share in shares))
    assert (grads.reduce()["g"] != expected).mean() < 1e-4  # float32 may round a tie otherwise
