"""The batches and the position that trainers get, against a loader of one process."""

import itertools
import json

import numpy as np
import pytest

import hpcload
from hpcload.trainers.batches import Batches


class Drawn:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return 13

    def __iter__(self):
        return iter(self.rng.permutation(13).tolist())


def make(world, kind):
    data = hpcload.Store.from_arrays(world, {"x": np.arange(13)[world.rank :: world.size]})
    options = {}
    if kind == "mixture":
        other = hpcload.Store.from_arrays(
            world, {"x": np.arange(100, 105)[world.rank :: world.size]}
        )
        data = hpcload.mix({"a": data, "b": other}, {"a": 1, "b": 1})
        options = {"drop_last": True}
    elif kind == "sampler":
        options = {"sampler": Drawn()}
    elif kind == "weights":
        options = {"weights": np.arange(13) + 1.0, "workers": 2}
    return hpcload.Loader(world, data, global_batch_size=4, **options)


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["plain", "mixture", "sampler", "weights"])
@pytest.mark.parametrize("stop", [2, 4])
def test_a_resume_goes_on_after_what_was_trained_on(world, kind, stop):
    plain = make(world, kind)
    expected = [[batch["x"].tolist() for batch in plain] for _ in range(3)]
    first = Batches(make(world, kind))
    seen = []
    for epoch in range(2):
        steps = first.train(epoch)
        fetched = list(steps)
        assert steps.totals(0, 99) == [step.total for step in fetched]
        for step in fetched[: stop if epoch else None]:
            assert len(step.batch["x"]) == max(step.rows, 1)
            first.trained(step)
            seen.append(step.batch["x"][: step.rows].tolist())
    second = Batches(make(world, kind))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for epoch in (1, 2):
        seen += [step.batch["x"][: step.rows].tolist() for step in second.train(epoch)]
    assert seen == list(itertools.chain(*expected))


@pytest.mark.mpi
def test_set_epoch_keeps_the_position_of_the_present_epoch_only(world):
    plain = make(world, "plain")
    expected = [[batch["x"].tolist() for batch in plain] for _ in range(3)]
    loader = make(world, "plain")
    loader.set_epoch(2)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(2)
    assert [batch["x"].tolist() for batch in loader] == expected[2][1:]
    loader.set_epoch(1)
    assert [batch["x"].tolist() for batch in loader] == expected[1]
    for _ in loader.epochs(3):
        with pytest.raises(hpcload.ArgumentError, match=r"loader\.epochs"):
            loader.set_epoch(0)
