import os
import threading
import time

import numpy as np
import pytest

import hpcload
from hpcload import Loader
from hpcload.loader.prefetch import affinity
from hpcload.loader.prefetch.threads import WorkerThreads

pytestmark = pytest.mark.mpi


class Samples:
    def __init__(self, n, act):
        self.n, self.act = n, act

    def __len__(self):
        return self.n

    def __getitem__(self, k):
        self.act(k)
        return k


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("error", [KeyError, StopIteration, SystemExit])
def test_a_failing_sample_raises_in_its_place(alone, count, error):
    def act(k):
        if k == 5:
            raise error("no such thing")

    batches = iter(Loader(alone, Samples(20, act), batch_size=2, shuffle=False, workers=count))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    for _ in range(2):
        with pytest.raises(hpcload.DataError, match=r"sample 5 failed.*no such thing") as caught:
            next(batches)
    assert type(caught.value.__cause__) is error and caught.value.__cause__.__traceback__


def test_a_time_out_skips_nothing(alone):
    gate = threading.Event()
    data = Samples(4, lambda k: gate.wait())
    batches = iter(Loader(alone, data, batch_size=2, shuffle=False, workers=1, timeout=0.3))
    with pytest.raises(TimeoutError):
        next(batches)
    gate.set()
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]


def test_a_dead_worker_does_not_end_the_epoch_quietly(alone, monkeypatch):
    monkeypatch.setattr(WorkerThreads, "_run_task", lambda *_: 1 / 0)
    with pytest.raises(hpcload.HpcloadError, match="thread died"):
        list(Loader(alone, range(8), batch_size=2, workers=1))


def test_prefetch_is_bounded(alone):
    made = []
    batches = iter(Loader(alone, Samples(99, made.append), batch_size=2, workers=3, prefetch=2))
    next(batches)
    while len(made) < 6:
        time.sleep(0.01)
    time.sleep(0.1)
    assert len(made) == 6


def test_idle_workers_steal_and_it_is_counted(alone):
    both = threading.Barrier(2, timeout=30)
    loader = Loader(alone, Samples(2, lambda k: both.wait()), batch_size=2, workers=2)
    assert len(list(loader)) == 1
    stats = loader.stats()
    assert [worker.tasks for worker in stats.workers] == [1, 1]
    assert sum(worker.stolen for worker in stats.workers) == 1
    assert (stats.batches, stats.peak_buffer_bytes, stats.queue_lengths) == (1, 16, [0, 0, 0])
    assert min(stats.mean_batch_seconds, stats.wait_seconds, stats.workers[0].busy_seconds) > 0


@pytest.mark.parametrize(("count", "prefetch"), [(1, 1), (1, 4), (3, 2), (3, 64)])
def test_small_copies_on_threads_are_those_made_inline(alone, count, prefetch):
    x = np.random.default_rng(0).integers(0, 256, (20_000, 200), np.uint8)
    store = hpcload.Store.from_arrays(alone, {"x": x, "z": x[:, :70], "y": np.arange(len(x))})
    options = {"batch_size": 37, "normalize": {"z": (1, 2)}, "prefetch": prefetch}
    loader = Loader(alone, store, workers=count, pin=True, **options)
    for ours, plain in zip(loader, Loader(alone, store, workers=0, **options), strict=True):
        assert all(np.array_equal(ours[name], plain[name]) for name in plain)
    stats = loader.stats()
    assert 0 < sum(worker.tasks for worker in stats.workers) <= stats.batches == len(loader)
    assert stats.peak_buffer_bytes == (prefetch + 1) * 37 * 488
    assert store.stats().local_samples == 2 * len(x)


@pytest.mark.parametrize("count", [0, 2])
def test_a_store_closed_within_a_pass_is_named(alone, count):
    store = hpcload.Store.from_arrays(alone, {"x": np.ones((99, 99))})
    batches = iter(Loader(alone, store, batch_size=2, workers=count))
    store.close()
    with pytest.raises(hpcload.HpcloadError, match="store has been closed"):
        list(batches)


def test_pinning_stays_inside_the_mask(alone):
    masks, mask = [], os.sched_getaffinity(0)
    data = Samples(8, lambda k: masks.append(os.sched_getaffinity(0)))
    loader = Loader(alone, data, batch_size=2, workers=1, pin=True)
    list(loader)
    (worker,) = loader.stats().workers
    assert masks == [{worker.cpu}] * 8 and os.sched_getaffinity(0) == mask
    assert worker.cpu in loader.stats().numa_nodes[worker.numa_node]


def test_ranks_split_the_cores_that_they_share():
    assert [affinity.own_cpus([{0, 1, 2, 3}] * 2, rank) for rank in (0, 1)] == [[0, 1], [2, 3]]
    assert affinity.own_cpus([{0}, {1, 2}], 1) == [1, 2]
    assert affinity.own_cpus([{0}] * 3, 2) == [0]


def test_threads_bound_to_one_core_warn_once(alone):
    mask = os.sched_getaffinity(0)
    if os.cpu_count() == 1:
        pytest.skip("needs several cores")
    affinity._warn_bound.cache_clear()
    os.sched_setaffinity(0, {min(mask)})
    try:
        with pytest.warns(RuntimeWarning, match="bind-to none") as caught:
            for _ in range(2):
                Loader(alone, range(8), batch_size=2, workers=4)
    finally:
        os.sched_setaffinity(0, mask)
    assert len(caught) == 1
