import itertools
import json
import math
import random

import numpy as np
import pytest
import torch

from hpcload import ArgumentError, ArgumentTypeError, Loader, Metrics, Ragged, Store, Summary

pytestmark = pytest.mark.mpi


def test_mean_min_max_and_count(world):
    metrics = Metrics(world)
    for value, weight in [(1.0, 10), (2.0, 100), (math.nan, 0)][world.rank :: world.size]:
        metrics.add("loss", value, weight)
    if world.rank == world.size - 1:
        metrics.add("rare", np.float32(0.5))
    assert metrics.reduce() == {
        "loss": Summary(210 / 110, 1, 2, 2, 110, 210),
        "rare": Summary(0.5, 0.5, 0.5, 1, 1, 0.5),
    }
    assert metrics.reduce() == {}


def test_the_bits_depend_on_neither_order_nor_ranks(world, alone):
    draw = random.Random(0)
    pairs = [(draw.gauss() * 10 ** draw.randint(-9, 9), draw.random()) for _ in range(3000)]
    ours, reference = Metrics(world), Metrics(alone)
    for pair in pairs[::-1][world.rank :: world.size]:
        ours.add("x", *pair)
    for pair in pairs:
        reference.add("x", *pair)
    assert ours.reduce() == reference.reduce()


def test_nan_shows_and_history_is_bounded(world):
    metrics = Metrics(world, history=2)
    for step in range(5):
        metrics.add("step", step)
        metrics.reduce()
    assert [each["step"].mean for each in metrics.history] == [3, 4]
    metrics.add("x", math.nan if world.rank == 0 else 1)
    summary = metrics.reduce()["x"]
    assert all(map(math.isnan, [summary.mean, summary.min, summary.max, summary.total]))


def test_bad_adds(world):
    metrics = Metrics(world)
    for name, value in (1, 1.0), ("x", "1"), ("x", np.ones(2, complex)):
        with pytest.raises(ArgumentTypeError):
            metrics.add(name, value)
    with pytest.raises(ArgumentError, match="weight"):
        metrics.add("x", 1, -1)
    for weight in [1, -1], [1, math.nan], [1, 1, 1]:
        with pytest.raises(ArgumentError, match="weight"):
            metrics.add("x", np.ones(2), np.array(weight))
    assert metrics.reduce() == {}


def test_an_array_adds_each_value(world, alone):
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(50, 3)).astype(np.float32), np.array([0.3, 0, 2])
    values[:, 1] = math.nan
    ours, reference = Metrics(world), Metrics(alone)
    ours.add("x", np.array_split(values, world.size)[world.rank], weights)
    ours.add("none", np.empty(0))
    for row in values:
        for pair in zip(row, weights, strict=True):
            reference.add("x", *pair)
    assert ours.reduce() == reference.reduce() and ours.history[0]["x"].count == 100


def test_masked_values_are_left_out(alone):
    metrics, values = Metrics(alone), np.ma.masked_less([-99.0, 1, 3], 0)
    metrics.add("values", values)
    metrics.add("values", values[0])
    metrics.add("weights", np.array([9, 2, 2]), weight=values)
    assert metrics.reduce() == {
        "values": Summary(2, 1, 3, 2, 2, 4),
        "weights": Summary(2, 2, 2, 2, 4, 8),
    }
    for given in values, [values]:
        with pytest.raises(ArgumentError, match="lose the mask"):
            metrics.gather(given, [0, 1, 2])


def test_the_total_is_exact_and_survives_a_resume(alone):
    metrics, resumed = Metrics(alone), Metrics(alone)
    metrics.add("right", np.arange(49) == 0)
    summary = metrics.reduce()["right"]
    assert summary.total == 1 != summary.mean * summary.weight
    resumed.load_state_dict(metrics.state_dict())
    assert resumed.history[0]["right"].total == 1


@pytest.mark.parametrize(("totals", "total"), [({}, 1 / 49 * 49), ({"totals": [{"x": 1.0}]}, 1)])
def test_states_of_version_1_open(alone, totals, total):
    history = [{"x": [1 / 49, 0.0, 1.0, 49, 49.0]}]
    sums = {"common": {"y": [[6.0], [2.0], 3.0, 3.0, 1]}, "mine": {}}
    metrics = Metrics(alone)
    metrics.load_state_dict({"version": 1, "history": history} | sums | totals)
    assert list(metrics.history) == [{"x": Summary(1 / 49, 0, 1, 49, 49, total)}]
    assert metrics.reduce() == {"y": Summary(3, 3, 3, 1, 2, 6)}


def test_a_value_that_gather_cannot_send_leaves_the_world_whole(world):
    with pytest.raises(Exception, match="pickle"):
        Metrics(world).gather([(lambda: 0) if world.rank == 0 else None], [world.rank])
    assert Metrics(world).gather([1], [world.rank]).tolist() == [1] * world.size


def test_gather_gives_the_data_sets_order(world):
    rows = np.array_split(np.arange(21), world.size)[world.rank]
    with Store.from_arrays(world, {"y": rows}) as store:
        loader, values, indices = Loader(world, store, global_batch_size=4), [], []
        for batch in loader:
            values.append(batch["y"][:, None] * [1.0, 2.0])
            indices.append(loader.indices)
    assert Metrics(world).gather(values, indices).tolist() == [[k, 2 * k] for k in range(21)]
    with pytest.raises(ArgumentError, match="Sample 3 came twice"):
        Metrics(world).gather([1, 1], [3, 3])


FORMS = {
    "Ragged": lambda batch: batch,
    "tensors": lambda batch: [torch.tensor(row) for row in batch],
    "lists": lambda batch: [row.tolist() for row in batch],
}


@pytest.mark.parametrize(
    ("form", "collect"), [*itertools.product(FORMS, ["append"]), ("tensors", "extend")]
)
def test_gather_gives_ragged_rows_in_order(world, form, collect):
    rows = [np.full((k % 3, 2), k) for k in range(9)]
    values, indices = [], []
    with Store.from_dataset(world, [{"boxes": row} for row in rows]) as store:
        loader = Loader(world, store, global_batch_size=4)
        for batch in loader:
            getattr(values, collect)(FORMS[form](batch["boxes"]))
            getattr(indices, collect)(loader.indices)
    found = Metrics(world).gather(values, indices)
    assert isinstance(found, Ragged) and found.values.dtype == np.int64
    assert [row.tolist() for row in found] == [row.tolist() for row in rows]


def test_gather_takes_text_and_rows_of_any_shape(world):
    mine = list(range(5))[::-1][world.rank :: world.size]
    metrics = Metrics(world)
    for make in (lambda k: "é" * k + "\0", lambda k: b"\0" * k, lambda k: {"k": k}):
        expected = [make(k) for k in range(5)]
        assert metrics.gather([make(k) for k in mine], mine).tolist() == expected
        assert metrics.gather([[make(k)] for k in mine], [[k] for k in mine]).tolist() == expected
    images = metrics.gather([np.ones((2, k + 1)) for k in mine], mine)
    assert [each.shape for each in images] == [(2, k + 1) for k in range(5)]
    # The first rank's one row of length 1 could also be a batch of one number.
    found = metrics.gather([np.ones(world.rank + 1)], [world.rank])
    assert [np.size(row) for row in found] == [*range(1, world.size + 1)]
    with pytest.raises(ArgumentError, match="3 values for 2 indices"):
        metrics.gather([np.ones(3)], [np.arange(2)])


def test_a_number_with_no_weight_is_of_the_batch_in_hand(world):
    metrics = Metrics(world)
    data = np.arange(9.0) ** 2
    training = Loader(world, data, global_batch_size=1)
    for _ in training.steps(1):
        for batch in Loader(world, data, global_batch_size=4):
            metrics.add("mean", batch.mean() if len(batch) else math.nan)
            metrics.add("sum", batch.sum())
            for each in batch:
                metrics.add("each", each)
        if world.rank == world.size - 1:
            metrics.add("alone", 5)
    metrics.load_state_dict(json.loads(json.dumps(metrics.state_dict())))
    found = metrics.reduce()
    assert (found["mean"].mean, found["mean"].weight) == (pytest.approx(data.mean()), 9)
    assert found["each"] == Summary(data.mean(), 0, 64, 9, 9, data.sum())
    assert found["sum"].total == data.sum()
    assert found["alone"] == Summary(5, 5, 5, 1, 1, 5)
