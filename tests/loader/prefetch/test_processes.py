"""`Loader(processes=n)`. Data sets are local classes, which travel by value as `__main__`'s do."""

import gc
import itertools
import os
import random
import re
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

import hpcload
from hpcload import DataError, Loader, Store

pytestmark = pytest.mark.slow


def samples(n, make):
    class Samples:
        def __len__(self):
            return n

        def __getitem__(self, k):
            return make(k)

    return Samples()


def gone(pids):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if all(
                not psutil.pid_exists(p) or psutil.Process(p).status() == "zombie" for p in pids
            ):
                return True
        except psutil.NoSuchProcess:
            time.sleep(0.01)
    return False


@pytest.mark.mpi
def test_global_generators_give_the_same_on_any_ranks_and_after_a_resume(world, alone, joined):
    data = samples(9, lambda k: {"y": [k, random.random(), np.random.normal()]})
    with Loader(alone, data, global_batch_size=4, processes=1) as loader:
        expected = [batch["y"].tolist() for _ in loader.epochs(2) for batch in loader]
    assert len({x for batch in expected for row in batch for x in row[1:]}) == 36
    with Loader(world, data, global_batch_size=4, processes=2) as loader:
        seen, state = joined(itertools.islice(loader, 2)), loader.state_dict()
    with Loader(world, data, global_batch_size=4, processes=1, pad=True) as loader:
        loader.load_state_dict(state)
        rest = [{"y": batch["y"][batch["valid"]]} for _ in loader.epochs(2) for batch in loader]
    assert seen + joined(rest) == expected


def listed(batch):
    return {name: [row.tolist() for row in rows] for name, rows in batch.items()}


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["replicated", "sharded", "mapped"])
def test_views_of_any_placement_serve_as_data_and_within_a_data_set(world, folder, placement):
    if world.rank == 0:
        np.save(folder / "x.npy", np.arange(21 * 4).reshape(21, 4))
    world.barrier()
    store = Store.open(world, {"x": folder / "x.npy"}, placement=placement)
    odd = store.subset(slice(1, None, 2))
    views = odd, store.windows({"x": ("x", [0, 1])}), store.packed("x", 8)
    mixed = hpcload.mix({"all": store, "odd": odd}, {"all": 1, "odd": 3}, samples=10)

    def make(k):
        return {f"{n}": view[k]["x"] for n, view in enumerate([*views, odd.subset(slice(10))])}

    within = samples(10, make)
    shift = {"transform": {"x": lambda row, rng: row + rng.random()}}
    for data, options in (views[1], {"weights": range(20), **shift}), (mixed, shift), (within, {}):
        expected = Loader(world, data, global_batch_size=9, workers=0, **options)
        with Loader(world, data, global_batch_size=9, processes=1, **options) as loader:
            assert [*map(listed, loader)] == [*map(listed, expected)]
    store.close()


def test_workers_map_stores_in_node_memory_while_descriptors_last(alone):
    def make(k):
        return {**part[k], "late": stores[-1][k]["y"]}

    x, before = np.arange(24.0).reshape(8, 3), psutil.Process().num_fds()
    fields = {"x": x, "y": np.arange(8), "none": x[:, :0], "ragged": [x[:k] for k in range(8)]}
    store = Store.from_arrays(alone, fields)
    stores = [Store.from_arrays(alone, {"y": np.arange(8) + k}) for k in range(200)]
    assert psutil.Process().num_fds() - before <= 128
    part = store.split([0.5, 0.5])[1].subset([3, 0, 1])
    options = {"batch_size": 3, "shuffle": False, "ragged": {"ragged": True}, "processes": 1}
    with Loader(alone, samples(3, make), **options) as loader:
        (batch,) = loader
        assert [each.stats().local_samples for each in (store, stores[-1])] == [0, 3]
        assert listed(batch) == listed({**part[[0, 1, 2]], "late": 199 + np.arange(3)})
        store.close()
        with pytest.raises(DataError, match="store has been closed"):
            list(loader)
    for each in stores:
        each.close()
    gc.collect()
    assert psutil.Process().num_fds() <= before


def test_workers_have_the_arguments_of_the_script(alone, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--size", "it's 5"])
    data = samples(1, lambda k: sys.argv)
    with Loader(alone, data, batch_size=1, collate=False, processes=1) as loader:
        assert loader.peek() == [sys.argv]


def test_a_killed_worker_is_noticed_though_its_child_lives(alone, tmp_path):
    def make(k):
        if child := os.fork():
            (tmp_path / "child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
        os._exit(0)

    with Loader(alone, samples(1, make), batch_size=1, processes=1, timeout=30) as loader:
        try:
            with pytest.raises(DataError, match=r"signal 9 .*while making sample 0"):
                list(loader)
        finally:
            os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_pytorch_is_seeded_though_imported_late_and_tensors_come_back(alone):
    def make(k):
        import torch

        return torch.rand(1 << 14).to(torch.bfloat16 if k else torch.float64)

    with Loader(alone, samples(2, make), batch_size=2, collate=False, processes=1) as loader:
        first, again = loader.peek(), loader.peek()
    assert {str(each.dtype) for each in first} == {"torch.bfloat16", "torch.float64"}
    assert all(a.equal(b) for a, b in zip(first, again, strict=True))


def test_large_arrays_and_mapped_files_are_not_copied_to_each_worker(alone, tmp_path):
    np.save(tmp_path / "x.npy", held := np.arange(6 * 50_000.0).reshape(6, -1))
    on_disk = np.load(tmp_path / "x.npy", mmap_mode="r")[::-1, 1:]

    def make(k):
        areas = " ".join(area.path for area in psutil.Process().memory_maps())
        assert "x.npy" in areas and not held.flags.owndata and "mpi4py.MPI" not in sys.modules
        return held[k, 1:] + on_disk[k]

    options = {"batch_size": 2, "shuffle": False, "normalize": {0: (1, 2)}, "processes": 1}
    with Loader(alone, samples(6, lambda k: (make(k),)), **options) as loader:
        kept = [batch for (batch,) in loader]
    np.testing.assert_array_equal(np.concatenate(kept), (held[:, 1:] + on_disk - 1) / 2)
    assert all(batch.flags.writeable for batch in kept)


def test_workers_last_until_the_data_set_changes_or_the_loader_goes(alone):
    offset = [0]
    data = samples(8, lambda k: (os.getpid(), k + offset[0]))
    loader = Loader(alone, data, batch_size=1, shuffle=False, processes=2)

    def one_pass():
        pids, values = np.array(list(loader))[..., 0].T
        assert values.tolist() == [k + offset[0] for k in range(8)]
        return set(pids.tolist())

    first = one_pass()
    assert len(first) == 2 and one_pass() <= first
    offset[0] = 10
    assert not (second := one_pass()) & first and gone(first)
    loader = None
    gc.collect()
    assert gone(second)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: {}["no such thing"], "sample 5 failed: KeyError: 'no such thing'.*Traceback"),
        (lambda: sys.exit(3), "sample 5 failed: SystemExit"),
        (lambda: os._exit(3), "exited with status 3 while making sample 5"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "signal 9 .*while making sample 5"),
        (lambda: hpcload.init(), "sample 5 failed.*never starts MPI"),
        (lambda: threading.Lock(), r"samples \[4 5\].*pickle"),
    ],
)
def test_a_worker_that_fails_names_the_sample(alone, tmp_path, act, message):
    fixed = tmp_path / "fixed"
    data = samples(6, lambda k: act() if k == 5 and not fixed.exists() else k)
    with Loader(alone, data, batch_size=2, shuffle=False, collate=list, processes=1) as loader:
        with pytest.raises(DataError, match=re.compile(message, re.S)):
            list(loader)
        fixed.touch()
        assert list(loader) == [[0, 1], [2, 3], [4, 5]]


def test_a_time_out_skips_nothing_and_closing_ends_a_stuck_worker(alone, tmp_path):
    def make(k):
        while not (tmp_path / str(k)).exists():
            time.sleep(0.01)
        return os.getpid()

    options = {"batch_size": 1, "shuffle": False, "processes": 2, "timeout": 0.1}
    with Loader(alone, samples(2, make), **options) as loader:
        with pytest.raises(TimeoutError):
            next(batches := iter(loader))
        (tmp_path / "0").touch()
        for _ in range(300):
            try:
                pid = int(next(batches)[0])
                break
            except TimeoutError:
                continue
        assert loader.indices.tolist() == [0]
        workers = [p.pid for p in psutil.Process().children() if "serve(" in str(p.cmdline())]
    assert pid in workers and gone(workers)


def test_workers_outlast_warning_signals_but_not_their_rank(start):
    job = start(
        """
        import signal

        class Stuck:
            def __len__(self):
                return 9

            def __getitem__(self, k):
                for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
                    signal.raise_signal(number)
                os.write(1, f"{os.getppid()} {os.getpid()}\\n".encode())
                sum(range(10**12))  # which never lets go of the GIL

        list(hpcload.Loader(hpcload.init(), Stuck(), batch_size=1, processes=2))
        """,
        1,
    )
    job.until(lambda: len(job.output().split()) == 4)
    rank, first, _, second = map(int, job.output().split())
    launchers = [job.process.pid, psutil.Process(rank).ppid()]
    for pid in launchers:  # which would otherwise clean up for us
        os.kill(pid, signal.SIGSTOP)
    os.kill(rank, signal.SIGKILL)
    assert gone([first, second])


def test_what_cannot_work_is_refused(alone):
    lock = threading.Lock()
    with pytest.raises(hpcload.ArgumentTypeError, match=r"pickles the data set.*lock"):
        Loader(alone, samples(2, lambda k: lock.locked()), batch_size=1, processes=1)
    store = Store.from_arrays(alone, {"x": np.ones(2)})
    for options in {"processes": 1, "workers": 2}, {"processes": 1, "pin": True}, {"processes": -1}:
        with pytest.raises(hpcload.ArgumentError, match="processes"):
            Loader(alone, store, batch_size=1, **options)
