"""A sampler with state of its own resumes the unbroken stream."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from hpcload import Loader

pytestmark = pytest.mark.mpi


class Made:
    """Twelve indices a pass, from a function of the sampler."""

    def __init__(self, make, **attributes):
        vars(self).update(attributes, make=make)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.make(self))


class Told(Made):
    def set_epoch(self, epoch):
        np.random.default_rng(epoch).shuffle(self.indices)


def count(sampler):
    sampler.passes += 1
    return np.random.default_rng(sampler.passes).permutation(12)


def in_place(sampler):
    getattr(sampler, "rng", np.random).shuffle(sampler.indices)
    return sampler.indices


def by_class(sampler):
    for indices in sampler.classes.values():
        random.shuffle(indices)
    return itertools.chain(*sampler.classes.values())


def roll(sampler):
    return sampler.indices.copy_(sampler.indices.roll(5)).tolist()


def closure():
    rng = np.random.default_rng(0)
    return Made(lambda _: rng.permutation(12))


SAMPLERS = {
    "count": lambda: Made(count, passes=0),
    "own": lambda: Made(in_place, indices=list(range(12)), rng=np.random.default_rng(0)),
    "global": lambda: Made(in_place, indices=np.arange(12)),
    "classes": lambda: Made(by_class, classes={0: [*range(6)], 1: [*range(6, 12)]}),
    "tensor": lambda: Made(roll, indices=torch.arange(12)),
    "set_epoch": lambda: Told(lambda self: self.indices, indices=list(range(12))),
    "iterator": lambda: Made(lambda s: itertools.islice(s.it, 12), it=itertools.cycle(range(7))),
    "closure": closure,
}


def make(world, sampler):
    np.random.seed(0)
    random.seed(0)
    return Loader(world, range(12), global_batch_size=4, sampler=sampler, workers=0)


def run(loader, epochs, steps=None, peeks=False):
    """Return the batches, and the state with the global generators, which a Run would save."""
    seen = []
    for batch in itertools.islice((b for _ in loader.epochs(epochs) for b in loader), steps):
        seen.append((batch.tolist(), np.random.random(), random.random()))
        if peeks:
            loader.peek()
    state = json.loads(json.dumps(loader.state_dict()))
    return seen, (state, np.random.get_state(), random.getstate())


def resume(loader, saved):
    np.random.set_state(saved[1])
    random.setstate(saved[2])
    loader.load_state_dict(saved[0])
    return loader


@pytest.mark.parametrize("kind", SAMPLERS)
def test_resumes_at_any_step_and_again(world, kind):
    expected, _ = run(make(world, SAMPLERS[kind]()), 4)
    peeks = kind != "closure"
    for epochs, steps in (1, None), (2, None), (4, 2), (4, 6), (4, 7):
        first, saved = run(make(world, SAMPLERS[kind]()), epochs, steps, peeks)
        second, saved = run(resume(make(world, SAMPLERS[kind]()), saved), 4, 2)
        third, _ = run(resume(make(world, SAMPLERS[kind]()), saved), 4)
        assert first + second + third == expected


@pytest.mark.parametrize("kind", ["count", "own", "global", "set_epoch"])
@pytest.mark.parametrize("stop", [(0, None), (2, None), (4, 4)])
def test_a_loader_in_use_goes_back(world, kind, stop):
    _, saved = run(loader := make(world, SAMPLERS[kind]()), *stop)
    expected, _ = run(resume(loader, saved), 4)
    assert run(resume(loader, saved), 4)[0] == expected


def test_one_that_the_user_restores_is_not_moved_twice(world):
    _, saved = run(make(world, Made(count, passes=0)), 2)
    resume(make(world, sampler := Made(count, passes=2)), saved)
    assert sampler.passes == 2


def test_the_state_is_the_same_on_all_ranks(world):
    state = run(make(world, Made(count, passes=0, rank=world.rank)), 2)[1][0]
    assert world.comm.allgather(state) == [state] * world.size


def test_one_that_the_loop_fills_is_not_run_by_a_resume(world):
    loader = make(world, sampler := Made(lambda self: self.indices))
    sampler.indices = list(range(12))
    assert resume(make(world, Made(lambda self: self.indices)), run(loader, 1)[1]).epoch == 1


def test_passes_that_do_not_repeat_are_warned_of(alone):
    _, saved = run(make(alone, Made(count, passes=0)), 2)
    with pytest.warns(RuntimeWarning, match=r"departs from an unbroken.*set_epoch"):
        resume(make(alone, Made(count, passes=7)), saved)


def test_samplers_without_such_state_list_no_passes(alone):
    for kind in RandomSampler, SequentialSampler, list, lambda x: DistributedSampler(x, 1, 0):
        assert "passes" not in run(make(alone, kind(range(12))), 2)[1][0]
