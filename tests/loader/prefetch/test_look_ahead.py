"""What a loader tells its rows of the steps to come."""

import itertools
import threading

import numpy as np
import pytest

import hpcload
from hpcload import Loader, Store
from hpcload.store.store import rows_of
from hpcload.store.views.subset import Subset

ROW = 100  # bytes
N = 3000


class Slow(Subset):
    """Rows that record their hints. With a `chunk`, only the first row of one costs anything."""

    def __init__(self, parent, ahead_rows, chunk):
        super().__init__(parent, range(len(parent)))
        self.most = ahead_rows * ROW
        self.calls = []
        self.held = set()
        self.chunk = chunk

    @property
    def ahead_bytes(self):
        return self.most

    @property
    def expected(self):
        return [row for call in self.calls for row in call]

    def expect(self, indices, names=None):
        if threading.current_thread().name != "hpcload-ahead":  # the fingerprint's
            return 0
        self.calls.append(indices.tolist())
        if not self.chunk:
            return ROW * len(indices)
        new = set((indices // self.chunk).tolist()) - self.held
        self.held |= new
        return ROW * self.chunk * len(new)


def slow(world, n=N, ahead_rows=400, block=1, chunk=0):
    mine = np.array_split(np.arange(n), world.size)[world.rank]
    store = Store.from_arrays(world, {"k": mine}, placement="sharded")
    rows = Slow(rows_of(store), ahead_rows, chunk)
    rows.block_rows = block
    rows.cached_blocks = n if block > 1 else None  # so that nodes keep to their lanes
    return Store(rows, rows_of(store)), rows


def looking():
    return [each for each in threading.enumerate() if each.name == "hpcload-ahead"]


def settle():
    for thread in looking():
        thread.join(20)
    assert not looking()


def take(batches, loader, *sources):
    """Return each step's rows, and check that each was expected by the step before."""
    taken = []
    for _ in batches:
        if taken:
            assert all(set(loader.indices - first) <= set(rows.expected) for rows, first in sources)
        settle()
        taken.append(loader.indices.tolist())
    return taken


def flat(steps):
    return [row for step in steps for row in step]


@pytest.mark.mpi
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 2, "pad": True},
        {"shuffle": False, "drop_last": True},
        {"shuffle": "local"},
        {"shuffle": "blocks"},
        {"cost": np.arange(N) % 17 + 1},
        {"weights": np.arange(N) % 5},
        {"micro_batch_size": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_step_is_expected_first_and_nothing_else_changes(world, options):
    store, rows = slow(world, block=20 if options.get("shuffle") == "blocks" else 1)
    with Loader(world, store, batch_size=32, **options) as loader:
        steps = len(loader) + 5
        taken = []
        for _ in loader.steps(steps):
            if taken:  # even the first of the next epoch, and once for each time that it comes
                counts = np.bincount(rows.expected, minlength=N)
                assert (counts[loader.indices] >= 1 + loader.epoch * is_once(options)).all()
            settle()
            taken.append(loader.indices.tolist())
        state = loader.state_dict()
    assert rows.calls[0] == sorted(set(taken[0]))
    rows.most = 0
    rows.calls.clear()
    with Loader(world, store, batch_size=32, **options) as plain:
        assert [plain.indices.tolist() for _ in plain.steps(steps)] == taken
        assert plain.state_dict() == state
    assert not rows.calls


def is_once(options):
    """Whether a rank has the same rows in each epoch."""
    return options.get("shuffle") in (False, "local")


def test_it_keeps_within_its_bytes_in_few_calls(alone):
    store, rows = slow(alone, ahead_rows=800)
    loader = Loader(alone, store, batch_size=10, workers=0)
    taken = []
    leads = []
    for _ in loader.epochs(2):
        for _ in loader:
            settle()
            leads.append(len(rows.expected) - len(taken))
            taken += loader.indices.tolist()
    assert max(leads) <= 800 and min(leads[:-80]) >= 500
    assert len(rows.calls) < 2 * N // 100 + 10
    assert sorted(rows.expected) == sorted(taken)  # none twice, and none of a third epoch


@pytest.mark.mpi
@pytest.mark.parametrize("scattered", [False, True])
def test_a_ranks_rows_of_a_block_come_in_one_call(world, scattered):
    store, rows = slow(world, n=64 * 3 * 30, ahead_rows=8000, block=30)
    if scattered:
        [store] = store.split([1.0])
    loader = Loader(world, store, batch_size=16, shuffle="blocks", workers=0)
    taken = []
    for _ in loader.epochs(1):
        for batch in loader:
            settle()
            taken += batch["k"].tolist()
    assert sorted(rows.expected) == sorted(taken)
    blocks = flat({row // 30 for row in call} for call in rows.calls[1:])
    assert len(blocks) == len(set(blocks))


def test_a_round_that_does_not_fit_is_expected_in_parts(alone):
    store, rows = slow(alone, n=64 * 2 * 30, ahead_rows=600, block=30)
    loader = Loader(alone, store, batch_size=16, shuffle="blocks", workers=0)
    for step, _ in enumerate(loader):
        settle()
        assert 16 * (step + 1) < len(rows.expected) <= 16 * step + 600


def test_it_runs_a_round_of_chunks_ahead(alone):
    store, rows = slow(alone, n=64 * 4 * 100, ahead_rows=3000, block=100, chunk=100)
    loader = Loader(alone, store, batch_size=64, shuffle="blocks", workers=0)
    for _ in itertools.islice(loader, 3):
        settle()
    assert len(rows.held) == 2 * 64  # though one round is already more than its bytes


def test_it_follows_a_restore_a_skip_a_resize_and_set_epoch(alone):
    store, rows = slow(alone, ahead_rows=100)
    first = Loader(alone, store, batch_size=10, seed=3)
    first.skip(150)
    loader = Loader(alone, store, batch_size=10, workers=0)
    moves = [
        lambda: loader.load_state_dict(first.state_dict()),
        lambda: loader.skip(70),
        lambda: loader.resize(batch_size=7),
        lambda: loader.set_epoch(5),
    ]
    for move in moves:
        move()
        rows.calls.clear()
        batches = iter(loader)
        settle()
        ahead = set(rows.expected)
        assert 50 <= len(ahead) <= 100
        for _ in range(5):
            assert set(next(batches)["k"].tolist()) <= ahead
        settle()


def test_a_sampler_is_iterated_no_sooner(alone):
    class Backwards:
        passes = 0

        def __len__(self):
            return 200

        def __iter__(self):
            self.passes += 1
            return iter(range(N - 1, N - 201, -1))

    store, rows = slow(alone)
    sampler = Backwards()
    loader = Loader(alone, store, batch_size=10, sampler=sampler)
    taken = flat(take(loader, loader, (rows, 0)))
    assert sorted(rows.expected) == sorted(taken) and sampler.passes == 1


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_mixture_goes_on_into_its_next_epoch(alone, shuffle):
    a, rows = slow(alone, block=10 if shuffle == "blocks" else 1)
    b = Store.from_arrays(alone, {"k": -1 - np.arange(50)})
    mixed = hpcload.mix({"a": a, "b": b}, {"a": 3, "b": 1}, samples=205)
    loader = Loader(alone, mixed, batch_size=20, drop_last=True, shuffle=shuffle, workers=0)
    for step, batch in enumerate(loader.steps(35)):
        assert not step or set(batch["k"][batch["k"] >= 0].tolist()) <= set(rows.expected)
        settle()
    assert len(rows.expected) == len(set(rows.expected))


def test_worker_processes_get_the_rows_that_the_rank_has_expected(alone):
    store, rows = slow(alone, n=200)
    with Loader(alone, store, batch_size=20, processes=1) as loader:
        assert sorted(flat(take(loader, loader, (rows, 0)))) == list(range(200))


def test_it_begins_once_the_rows_prove_slow(alone):
    store, rows = slow(alone, ahead_rows=0)
    batches = iter(Loader(alone, store, batch_size=10, workers=0, shuffle=False))
    list(itertools.islice(batches, 100))
    assert not rows.calls
    rows.most = 200 * ROW
    list(itertools.islice(batches, 33))
    settle()
    assert 1000 <= rows.expected[0] <= 1320


def test_close_ends_it_within_a_call(alone):
    store, rows = slow(alone)
    entered = threading.Event()
    go_on = threading.Event()
    expect = rows.expect

    def stalled(indices):
        if threading.current_thread().name == "hpcload-ahead":
            entered.set()
            go_on.wait(20)
        return expect(indices)

    rows.expect = stalled
    loader = Loader(alone, store, batch_size=10, workers=0)
    next(iter(loader))  # which a stalled hint does not hold up
    assert entered.wait(20)
    loader.close()
    go_on.set()
    settle()
    assert len(rows.calls) == 1
