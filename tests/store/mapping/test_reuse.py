"""A folder is reused only by a job that would have made the same rows."""

import errno
import os
import shutil

import numpy as np
import pytest

from hpcload import CapacityError, DataError, Store
from hpcload.store.mapping import writing
from hpcload.store.mapping.folder import ResultFolder
from hpcload.store.mapping.turns import shares_by_size
from hpcload.store.rows import Rows
from tests.store.mapping.test_results import contents

mpi = pytest.mark.mpi
X = np.random.default_rng(0).normal(size=(96, 3)).astype("f4")


def scaled(by, calls=None):
    calls = [] if calls is None else calls

    def function(rows):
        calls.append(len(rows["x"]))
        return {"y": rows["x"] * by}

    return function


def by_environment(rows):
    """Stands for a function whose tokenizer or weights no description shows."""
    return {"y": rows["x"] * np.float32(os.environ["FACTOR"])}


def opened(world, path, values=None):
    world.barrier()
    if world.rank == 0 and values is not None:
        np.save(path, values)
    world.barrier()
    return Store.open(world, {"x": path})


@mpi
def test_the_next_job_makes_only_a_few_batches(world, folder):
    source = opened(world, folder / "x.npy", X)
    source.map(scaled(2), to=folder / "out", batch_size=8)
    before = contents(folder / "out")
    calls = []
    made = source.map(scaled(2, calls), to=folder / "out", batch_size=8)
    assert world.comm.allreduce(len(calls)) == 3 and (made.column("y") == X * 2).all()
    for other, function, size, cause in (
        (source, scaled(3), 8, "`by` was 2, and is 3 now"),
        (source, lambda rows: {"y": rows["x"] * 2}, 8, "its code differs"),
        (source, scaled(2), 4, "batch_size=8, not 4"),
        (source.subset(slice(8, None)), scaled(2), 8, "other data"),
        (source.subset(slice(None, None, -1)), scaled(2), 8, "other data"),
    ):
        with pytest.raises(DataError, match=cause):
            other.map(function, to=folder / "out", batch_size=size)
    assert contents(folder / "out") == before


@mpi
def test_a_copy_is_compared_once_and_an_edit_is_refused(world, folder, monkeypatch):
    opened(world, folder / "x.npy", X).map(scaled(2), to=folder / "old", batch_size=8)
    world.barrier()
    if world.rank == 0:
        shutil.move(folder / "old", folder / "out")
    copy = opened(world, folder / "copy.npy", X)
    scans = []
    scan = Rows.scan
    monkeypatch.setattr(Rows, "scan", lambda *given: scans.append(1) or scan(*given))
    for count in 12 + 3, 3:
        scans.clear()
        copy.map(scaled(2), to=folder / "out", batch_size=8)
        assert world.comm.allreduce(len(scans)) == count
    edited = X.copy()
    edited[20, 1] += 1
    with pytest.raises(DataError, match="differs in rows 16 to 23"):
        opened(world, folder / "x.npy", edited).map(scaled(2), to=folder / "out", batch_size=8)


@mpi
def test_noise_passes_and_other_weights_do_not(spread, folder, monkeypatch):
    source = spread({"x": X})
    for factor in "1", "1.000002":
        monkeypatch.setenv("FACTOR", factor)
        assert (source.map(by_environment, to=folder).column("y") == X).all()
    monkeypatch.setenv("FACTOR", "1.01")
    with pytest.raises(DataError, match="other values in 'y'"):
        source.map(by_environment, to=folder)


@mpi
def test_random_numbers_must_be_seeded_by_the_rows(spread, folder):
    source = spread({"k": np.arange(8)})
    own = np.random.default_rng(0)
    with pytest.raises(DataError, match="gives other rows each time"):
        source.map(lambda rows: {"y": own.random(8)}, to=folder / "a")
    for _ in range(2):
        source.map(lambda rows: {"y": np.random.default_rng(rows["k"]).random(8)}, to=folder / "a")

    def unseeded(rows):
        return {"y": np.random.default_rng().random(8)}

    with pytest.raises(DataError, match="gives other rows each time"):
        source.map(unseeded, to=folder / "b")


@mpi
def test_a_function_that_remembers_earlier_batches_is_refused(spread, folder):
    seen = set()

    def deduplicate(rows):
        new = sorted(set(rows["k"].tolist()) - seen)
        seen.update(new)
        return {"k": new}

    with pytest.raises(DataError, match="must not remember"):
        spread({"k": np.arange(8) % 4}).map(deduplicate, to=folder, batch_size=4)


@mpi
def test_a_full_disk_loses_only_the_last_batches(world, spread, folder, monkeypatch):
    def ragged(calls):
        def function(rows):
            calls.append(1)
            return {"y": [np.arange(k % 4) for k in rows["k"]], "k": rows["k"]}

        return function

    source = spread({"k": np.arange(64)})
    source.map(ragged([]), to=folder / "whole", batch_size=1)
    calls = []
    pwrite = os.pwrite

    def filling(fd, data, at):
        if len(calls) > 6:
            pwrite(fd, b"torn" * 99, at)
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(fd, data, at)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", filling)
        patch.setattr(writing, "_LONGEST_GAP", 0)
        with pytest.raises(CapacityError, match="No space left"):
            source.map(ragged(calls), to=folder / "out", batch_size=1)
    calls.clear()
    source.map(ragged(calls), to=folder / "out", batch_size=1)
    assert world.comm.allreduce(len(calls)) <= 64 - 5 + 3 + world.size
    assert contents(folder / "out") == contents(folder / "whole")


@mpi
def test_a_second_job_is_refused_while_the_first_writes(world, spread, folder, monkeypatch):
    monkeypatch.setattr("hpcload.comm.claim._DYING", 0)
    first = ResultFolder(str(folder))
    if world.rank == 0:
        first.claim()
    with pytest.raises(DataError, match="in use by a live job"):
        spread({"x": X}).map(dict, to=folder)
    first.release()
    assert len(spread({"x": X}).map(dict, to=folder)) == len(X)


def test_shards_of_unlike_size_are_balanced():
    assert shares_by_size({0: 1, 1: 9, 2: 4, 3: 2, 4: 3}, 2) == [[1, 0], [2, 4, 3]]


@mpi
def test_a_model_gives_tensors_and_is_known_by_its_weights(spread, folder):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(3, 2)
    torch.nn.init.constant_(model.weight, 0.5)
    torch.nn.init.zeros_(model.bias)

    def embed(rows):
        y = model(torch.from_numpy(rows["x"]))
        return {"y": y, "low": y.bfloat16(), "some": [row[: k % 3] for k, row in enumerate(y)]}

    source = spread({"x": X})
    for _ in range(2):
        made = source.map(embed, to=folder, batch_size=48)
        np.testing.assert_allclose(made.column("y")[:, 0], X.sum(1) / 2, atol=1e-6)
    assert made.fields["low"].dtype == np.float32 and made.lengths("some")[:3].tolist() == [0, 1, 2]
    torch.nn.init.constant_(model.bias, 1e-7)
    with pytest.raises(DataError, match=r"`model\.parameters\(\)` was"):
        source.map(embed, to=folder, batch_size=48)
