import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hpcload import ArgumentError, DataError, Store
from hpcload.store import storage
from hpcload.store.formats import listing
from hpcload.store.formats.samples import tar
from hpcload.store.formats.tables.delimited import Delimited
from hpcload.store.formats.tables.jsonl import JsonLines
from hpcload.store.storage import disk_cache
from hpcload.store.storage.disk_cache import PAGE, DiskCache, name_of
from hpcload.store.storage.fetcher import Fetcher
from tests.cloud import data

DATA = memoryview(np.random.default_rng(0).bytes(10 * PAGE + 7))


def entries(folder):
    return [path for path in Path(folder).glob("*/*/*") if path.is_file()]


def lacking(cache, name):
    out = memoryview(bytearray(len(DATA)))
    gaps = cache.read(name_of(name), len(DATA), 0, out)
    for start, stop in gaps:
        out[start:stop] = DATA[start:stop]
    assert out == DATA
    return gaps


def test_pages_across_slabs_and_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_SLAB", 4 * PAGE)
    cache = DiskCache(str(tmp_path), 0)
    cache.write(name_of("a"), len(DATA), 3 * PAGE, DATA[3 * PAGE :])
    assert lacking(cache, "a") == [(0, 3 * PAGE)]
    first, middle, last = sorted(entries(tmp_path))
    os.truncate(last, 2 * PAGE)
    with middle.open("r+b") as file:
        file.seek(PAGE + 100)
        file.write(b"rot")
    assert lacking(cache, "a") == [(0, 3 * PAGE), (5 * PAGE, 6 * PAGE), (9 * PAGE, len(DATA))]
    first.write_bytes(middle.read_bytes())  # whole pages, but of another place
    assert lacking(cache, "a")[0] == (0, 4 * PAGE)


def test_it_is_bounded_and_evicts_only_what_other_jobs_used(tmp_path):
    limit = 4 * len(DATA)
    for job in "old", "new":
        cache = DiskCache(str(tmp_path), limit)
        for k in range(6):
            cache.write(name_of(f"{job} {k}"), len(DATA), 0, DATA)
            assert sum(path.stat().st_blocks * 512 for path in entries(tmp_path)) <= limit
        assert not lacking(cache, f"{job} 0")
        assert lacking(cache, f"{job} 5")
        for path in entries(tmp_path):
            os.utime(path, (0, 0))


def test_writes_at_once_keep_within_the_limit(tmp_path, monkeypatch):
    def slow(*arguments, put=DiskCache._put):
        time.sleep(0.02)
        put(*arguments)

    monkeypatch.setattr(DiskCache, "_put", slow)
    cache = DiskCache(str(tmp_path), 4 * len(DATA))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda k: cache.write(name_of(str(k)), len(DATA), 0, DATA), range(16)))
    assert len(entries(tmp_path)) == 3


def test_it_fills_again_after_its_folder_was_deleted(tmp_path):
    cache = DiskCache(str(tmp_path / "cache"), 0)
    shutil.rmtree(tmp_path / "cache")
    cache.write(name_of("a"), len(DATA), 0, DATA)
    assert not lacking(cache, "a")
    shutil.rmtree(cache.folder)
    os.mkdir(cache.folder)
    os.chmod(cache.folder, 0o777)
    cache.write(name_of("a"), len(DATA), 0, DATA)
    assert not os.listdir(cache.folder)


def test_a_disk_without_locks_costs_no_descriptors(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(disk_cache.fcntl, "flock", refuse)
    cache = DiskCache(str(tmp_path), 0)
    before = len(os.listdir("/proc/self/fd"))
    cache.write(name_of("a"), len(DATA), 0, DATA)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_it_is_private(tmp_path):
    cache = DiskCache(str(tmp_path), 0)
    cache.save(name_of("a"), b"index")
    assert all(not path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    os.chmod(cache.folder, 0o777)
    with pytest.raises(ArgumentError, match="only you can use"):
        DiskCache(str(tmp_path), 0)


def test_a_damaged_index_is_absent(tmp_path):
    cache = DiskCache(str(tmp_path), 0)
    cache.save(name_of("a"), b"index")
    assert cache.load(name_of("a")) == b"index"
    os.truncate(entries(tmp_path)[0], 18)
    assert cache.load(name_of("a")) is None


@pytest.mark.mpi
def test_a_full_disk_is_no_error(world, folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    world.broadcast(None if world.rank else np.save(folder / "x.npy", data.X))
    monkeypatch.setattr(os, "pwrite", full)
    store = Store.open(world, folder / "x.npy", placement="mapped", cache_dir=folder / "cache")
    np.testing.assert_array_equal(store.column("x"), data.X)


@pytest.mark.mpi
def test_a_second_job_neither_indexes_nor_reads_the_files(world, folder, monkeypatch):
    monkeypatch.setattr(storage, "_SETTLED", 0)
    if world.rank == 0:
        (folder / "texts").mkdir()
        data._write_tables(folder)
        data.write_tar(folder / "a.tar", [9000] * 20)
        for k in range(5):
            (folder / "texts" / f"{k}.txt").write_text("word " * k)
    world.barrier()
    names = "a.tar", "a.jsonl", "a.csv", "texts", "parquet"
    local = [Store.open(world, folder / name)[:] for name in names]
    for job in range(2):
        for name, rows in zip(names, local, strict=True):
            store = Store.open(world, folder / name, placement="mapped", cache_dir=folder / "cache")
            data.assert_same(store[:], rows)
        world.barrier()
        spared = (tar, "members"), (listing, "_scan"), (Fetcher, "uncached")
        for owner, name in () if job else (*spared, (JsonLines, "survey"), (Delimited, "survey")):
            monkeypatch.setattr(owner, name, None)


@pytest.mark.mpi
def test_a_file_rewritten_between_jobs_is_never_served_stale(world, folder, monkeypatch):
    monkeypatch.setattr(storage, "_SETTLED", 0)
    path = folder / "texts" / "a.txt"

    def job(text):
        world.barrier()
        if world.rank == 0 and text:
            time.sleep(0.02)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            os.utime(path, (1, 1))  # as a copy that keeps times does
        world.barrier()
        return Store.open(world, path.parent, cache_dir=folder / "cache")[0]["bytes"].tobytes()

    assert job("one") == b"one"
    assert job("two") == b"two"
    with pytest.raises(DataError, match="has changed since it was indexed"):
        job("three")
    assert job(None) == b"three"
