"""Which batches a step consumes, and how `steps` and `skip` move a loader."""

import gc
import itertools

import numpy as np
import pytest

from hpcload import Gradients, HpcloadError, Loader, Sampler, Store, mix

pytestmark = pytest.mark.mpi


def counting(world, n=12, **options):
    return Loader(world, range(n), global_batch_size=2, shuffle=False, **options)


@pytest.fixture
def step(world):
    """Takes a step, and returns the first sample of the global batch."""
    grads = Gradients(world, like := {"w": np.zeros(1)})

    def step(batch):
        grads.add(like)
        grads.reduce()
        return world.broadcast(int(batch[0]) if world.rank == 0 else None)

    return step


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("kind", ["loader", "sampler"])
def test_a_new_pass_starts_after_the_last_step(world, step, kind, kept):
    sampler = Sampler(12, world.rank, world.size, global_batch_size=2, shuffle=False)
    loader, seen, held = sampler if kind == "sampler" else counting(world), [], []
    for _ in range(4):
        held = [*held, iter(loader)] if kept else [iter(loader)]
        seen += [step(next(held[-1])) for _ in range(2)]
        next(iter(loader))
        gc.collect(0)
    assert seen == [0, 2, 4, 6, 8, 10, 0, 2] and loader.epoch == 1


def test_a_batch_that_no_step_followed_comes_again(world, step):
    loader = counting(world)
    for k, batch in enumerate(loader):
        if k == 2:
            break
        step(batch)
    assert [step(next(iter(loader))) for _ in range(5)] == [4, 6, 8, 10, 0]


@pytest.mark.parametrize("where", ["before", "after"])
def test_steps_do_not_consume_a_validation_loader(world, step, where):
    loader, validation, looks = counting(world), counting(world), []

    def look(k, now):
        if k % 2 == 0 and where == now:
            looks.append([batch.tolist() for batch in itertools.islice(validation, 2)])

    next(iter(validation))
    for k, batch in enumerate(loader):
        look(k, "before")
        step(batch)
        look(k, "after")
    assert looks == looks[:1] * 3 and len(list(validation)) == 6


def test_a_second_source_of_each_step_goes_on(world, step):
    loader, other = counting(world), counting(world, 8)
    seen = []
    for _ in loader:
        seen.append(step(next(iter(other))))
    assert seen == [0, 2, 4, 6, 0, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_steps_are_the_epochs_end_to_end(world, workers):
    def make():
        return Loader(world, range(10), global_batch_size=4, workers=workers)

    plain, loader = make(), make()
    expected = [batch.tolist() for _ in range(3) for batch in plain]
    seen = [batch.tolist() for batch in loader.steps(4)]
    assert list(loader.steps(4)) == []
    (resumed := make()).load_state_dict(loader.state_dict())
    assert seen + [batch.tolist() for batch in resumed.steps(9)] == expected
    assert resumed.epoch == 3


def test_steps_refuse_a_loader_without_batches(world):
    loader = counting(world, 1, drop_last=True)
    with pytest.raises(HpcloadError, match="its epochs are empty"):
        next(iter(loader.steps(1)))
    with pytest.raises(HpcloadError, match="its epochs are empty"):
        loader.skip(1)


ORDERS = {
    "plain": {},
    "drop_last": {"drop_last": True},
    "weights": {"weights": np.arange(10)},
    "sampler": {"sampler": [3, 1, 4, 1, 5, 9, 2, 6, 5]},
    "mixture": {"drop_last": True},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("n", [0, 1, 2, 7])
@pytest.mark.parametrize("loop", ["steps", "epochs", "passes"])
def test_skip_leaves_out_just_those_batches(world, order, n, loop):
    store = Store.from_arrays(world, {"x": np.arange(0 if world.rank else 10)})
    data = mix({"a": store, "b": store}, {"a": 2, "b": 1}, samples=10)

    def make():
        return Loader(
            world, data if order == "mixture" else store, global_batch_size=4, **ORDERS[order]
        )

    expected = [batch["x"].tolist() for batch in make().steps(16)]
    loader, seen = make(), []
    outer = loader.epochs(99) if loop == "epochs" else itertools.count()
    batches = loader.steps(6) if loop == "steps" else (x for _ in outer for x in loader)
    for batch in itertools.islice(batches, 6):
        seen.append(batch["x"].tolist())
        if len(seen) == 1:
            loader.skip(n)
    assert seen == expected[:1] + expected[1 + n : 6 + n]


def test_skipped_batches_are_not_read(alone):
    class Failing:
        def __len__(self):
            return 8

        def __getitem__(self, k):
            assert k >= 4
            return k

    loader = Loader(alone, Failing(), batch_size=2, shuffle=False, workers=0)
    loader.skip(2)
    assert [batch.tolist() for batch in loader.steps(2)] == [[4, 5], [6, 7]]


def test_a_state_of_version_2_counts_whole_epochs(world):
    loader = counting(world)
    old = {**loader.state_dict(), "version": 2, "epoch": 1, "position": 4}
    del old["batches"]
    loader.load_state_dict(old)
    assert len(list(loader.steps(10))) == 2
