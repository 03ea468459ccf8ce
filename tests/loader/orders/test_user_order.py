"""A sampler with state of its own resumes the unbroken stream."""

import itertools
import json
import random
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from hpcload import ArgumentError, CheckpointError, Loader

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


class Slotted:
    __slots__ = ("passes",)

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes = getattr(self, "passes", 0)
        return iter(count(self))


class SavesItself(Made):
    """Its iterator is covered by its own state."""

    def __init__(self):
        self.load_state_dict({"taken": [0]})

    def __iter__(self):
        self.taken[0] += 12
        return itertools.islice(self.stream, 12)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]
        self.stream = (k % 7 for k in itertools.count(self.taken[0]))


class Skips(Made):
    """Loading its state makes the next pass skip what was yielded, as torchdata's samplers do."""

    def __init__(self):
        self.yielded = 0
        self.skip = None

    def __iter__(self):
        self.yielded = self.skip or 0
        self.skip = None
        for index in np.random.permutation(12)[self.yielded :]:
            self.yielded += 1
            yield index

    def state_dict(self):
        return {"yielded": self.yielded}

    def load_state_dict(self, state):
        self.skip = state["yielded"]


def scratch(sampler):
    sampler.rest = iter(count(sampler))
    return sampler.rest


def seeded(sampler):
    sampler.rng = torch.Generator().manual_seed(int(count(sampler)[0]))
    return torch.randperm(12, generator=sampler.rng).tolist()


SAMPLERS = {
    "slots": Slotted,
    "state_dict": SavesItself,
    "skips": Skips,
    "scratch": lambda: Made(scratch, passes=0),
    "new generator": lambda: Made(seeded, passes=0),
    "wrapped": lambda: Made(lambda s: s.inner[0], inner=[Made(count, passes=0)]),
    "count": lambda: Made(count, passes=0),
    "own": lambda: Made(in_place, indices=list(range(12)), rng=np.random.default_rng(0)),
    "global": lambda: Made(in_place, indices=np.arange(12)),
    "classes": lambda: Made(by_class, classes={0: [*range(6)], 1: [*range(6, 12)]}),
    "tensor": lambda: Made(roll, indices=torch.arange(12)),
    "set_epoch": lambda: Told(lambda self: self.indices, indices=list(range(12))),
    "closure": closure,
    "torch": lambda: RandomSampler(range(12), generator=torch.Generator().manual_seed(1)),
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
    for epochs, steps in (1, None), (2, None), (4, 2), (4, 6), (4, 7):
        first, saved = run(make(world, SAMPLERS[kind]()), epochs, steps, peeks=True)
        second, saved = run(resume(make(world, SAMPLERS[kind]()), saved), 4, 2)
        third, _ = run(resume(make(world, SAMPLERS[kind]()), saved), 4)
        assert first + second + third == expected


@pytest.mark.parametrize("kind", SAMPLERS)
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


class Curriculum(Made):
    level = 0

    def __init__(self, **attributes):
        super().__init__(None, weights=np.ones(12), **attributes)

    def __iter__(self):
        return iter((self.weights.argsort(kind="stable") + self.level) % 12)


def test_what_the_loop_changes_at_any_step_comes_back(world):
    def job(saved=None, stop=None):
        sampler = Curriculum()
        loader = make(world, sampler)
        weights = sampler.weights
        if saved:
            loader.load_state_dict(saved)
        assert sampler.weights is weights
        seen = []
        for batch in itertools.islice((b for _ in loader.epochs(3) for b in loader), stop):
            seen.append(batch.tolist())
            sampler.level += 1
            weights[sampler.level * 5 % 12] -= sampler.level
        return seen, json.loads(json.dumps(loader.state_dict()))

    for stop in range(1, 9):
        first, saved = job(stop=stop)
        assert first + job(saved)[0] == job()[0]


def test_an_order_that_was_made_before_the_save_is_not_drawn_twice(world):
    def begin(loader):
        return [batch.tolist() for batch in loader], np.random.random()

    expected = begin(make(world, SAMPLERS["global"]()))
    loader = make(world, SAMPLERS["global"]())
    loader._ordering._user_order.order(0, None)
    saved = loader.state_dict(), np.random.get_state(), random.getstate()
    assert begin(resume(make(world, SAMPLERS["global"]()), saved)) == expected


@pytest.mark.parametrize(
    "value",
    [
        (1, 2.5, None, "a", b"b", float("inf"), range(3), 2**70, True),
        {(1, 2): {1, 2}, 3: deque([1], 4), 4: Counter("aab")},
        defaultdict(list, a=[*range(-20, 20)], b=[0.1] * 20, c=list(np.arange(20))),
        [(str(k), k, 0.5) for k in range(20)],
        [np.float32(0.1), np.array(["ab"]), np.ones((2, 0)), torch.ones(2, dtype=torch.bfloat16)],
    ],
)
def test_values_keep_their_types(alone, value):
    sampler = Curriculum(gone=1)
    loader = make(alone, sampler)
    sampler.value = value
    del sampler.gone
    state = json.loads(json.dumps(loader.state_dict(), allow_nan=False))
    resumed = Curriculum(gone=1)
    make(alone, resumed).load_state_dict(state)
    assert not hasattr(resumed, "gone")
    assert repr(resumed.value) == repr(value)


def test_objects_that_the_program_holds_too_stay_the_samplers(alone):
    def build():
        phases = [np.zeros(3), np.ones(3)]
        sampler = Curriculum(phases=phases, phase=phases[0], config=SimpleNamespace(top=1))
        loader = make(alone, sampler)
        sampler.losses = np.zeros(3)
        sampler.loader = loader
        return sampler, loader

    sampler, loader = build()
    run(loader, 1)
    sampler.phase = sampler.phases[1]
    sampler.losses += 2
    sampler.config.top = 5
    resumed, other = build()
    losses = resumed.losses
    other.load_state_dict(loader.state_dict())
    assert resumed.phase is resumed.phases[1] and not resumed.phases[0].any()
    assert resumed.losses is losses and losses.tolist() == [2, 2, 2]
    assert resumed.config.top == 5 and resumed.loader is other


def test_what_never_changed_takes_no_room_and_keeps_the_new_programs_value(alone):
    sampler = Made(count, passes=0, weights=np.random.rand(10**6), ids=[*range(10**5)], top=1)
    _, saved = run(make(alone, sampler), 2, 4)
    assert len(json.dumps(saved[0])) < 1000
    resumed = Made(count, passes=0, top=2)
    resume(make(alone, resumed), saved)
    assert (resumed.passes, resumed.top) == (2, 2)


def test_a_resume_makes_no_earlier_pass(alone):
    _, saved = run(make(alone, Made(count, passes=0)), 5)
    sampler = Made(None, passes=0)  # which cannot be iterated
    resume(make(alone, sampler), saved)
    assert sampler.passes == 5


def test_weights_that_the_loop_replaces_come_back(world):
    def build():
        return WeightedRandomSampler([1] * 12, 12, generator=torch.Generator().manual_seed(1))

    sampler = build()
    loader = make(world, sampler)
    run(loader, 1)
    sampler.weights = torch.arange(12.0)
    _, saved = run(loader, 1)
    assert run(resume(make(world, build()), saved), 3)[0] == run(resume(loader, saved), 3)[0]


def test_an_order_that_a_model_gave_is_stored(world):
    def build():
        model = torch.nn.Linear(12, 1)
        model.weight.data = torch.arange(12.0)
        return Made(lambda s: s.model.weight.argsort().tolist(), model=model)

    sampler = build()
    loader = make(world, sampler)
    batches = iter(loader)
    next(batches)
    sampler.model.weight.data.neg_()
    state = json.loads(json.dumps(loader.state_dict()))
    resumed = build()
    resumed.model.weight.data.neg_()
    other = make(world, resumed)
    other.load_state_dict(state)
    assert [each.tolist() for each in other] == [each.tolist() for each in batches]


def test_an_iterator_is_refused_only_when_the_state_is_asked_for(world):
    sampler = Made(lambda s: itertools.islice(s.it, 12), it=itertools.cycle(range(7)))
    loader = make(world, sampler)
    with pytest.raises(CheckpointError, match=r"sampler\.it is an iterator"):
        loader.state_dict()
    seen = [index for _ in range(2) for batch in loader for index in batch.tolist()]
    assert sum(world.comm.allgather(sum(seen))) == sum(k % 7 for k in range(24))


OUTSIDE = SimpleNamespace(passes=0)


def lazy(sampler):
    if not hasattr(sampler, "it"):
        sampler.it = itertools.cycle(range(7))
    return itertools.islice(sampler.it, 12)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda _: count(OUTSIDE), "state elsewhere"), (lazy, r"sampler\.it .* type cycle")],
)
def test_state_that_cannot_be_saved_is_refused_at_the_first_batch(world, function, cause):
    with pytest.raises(CheckpointError, match=cause):
        run(make(world, Made(function)), 1, 1)


def test_an_object_that_the_loop_puts_in_is_refused(world):
    sampler = Made(lambda s: s.inner, inner=range(12))
    loader = make(world, sampler)
    sampler.inner = RandomSampler(range(12))
    with pytest.raises(CheckpointError, match=r"sampler\.inner .* type RandomSampler"):
        loader.state_dict()


def test_a_sampler_with_other_parts_is_refused(world):
    _, saved = run(make(world, SAMPLERS["global"]()), 1)
    with pytest.raises(ArgumentError, match=r"holds sampler\.indices"):
        resume(make(world, Made(in_place, indices=np.arange(13))), saved)


STORED = json.loads((Path(__file__).parents[2] / "stored/sampler-states-2.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_states_of_version_2_resume(alone, name):
    loader = make(alone, SAMPLERS[name.split()[0]]())
    loader.load_state_dict(STORED[name]["state"])
    migrated = json.loads(json.dumps(loader.state_dict()))
    for state in STORED[name]["state"], migrated:
        loader = make(alone, SAMPLERS[name.split()[0]]())
        for _ in range(2):
            loader.load_state_dict(state)
            seen = [batch.tolist() for _ in loader.epochs(3) for batch in loader]
            assert seen == STORED[name]["next"]


def test_a_state_of_version_1_finds_its_pass(alone):
    stored = STORED["count 4"]
    state = {key: value for key, value in stored["state"].items() if key != "passes"}
    loader = make(alone, SAMPLERS["count"]())
    loader.load_state_dict(state | {"version": 1})
    assert [batch.tolist() for _ in loader.epochs(3) for batch in loader] == stored["next"]


def test_old_passes_are_not_repeated_for_a_sampler_that_the_user_has_restored(alone):
    sampler = Made(count, passes=2)
    make(alone, sampler).load_state_dict(STORED["count end"]["state"])
    assert sampler.passes == 2


def test_old_passes_that_do_not_repeat_are_refused(alone):
    with pytest.raises(ArgumentError, match="gave another order"):
        make(alone, Made(count, passes=7)).load_state_dict(STORED["count end"]["state"])
