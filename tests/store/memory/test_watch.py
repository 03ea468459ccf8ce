"""No row from a file that has changed goes unnoticed, and few looks at files find that out."""

import contextlib
import os

import numpy as np
import pytest
import zarr

import hpcload
from hpcload import DataError, Loader, Store
from hpcload.store import storage
from hpcload.store.memory import build
from tests.store.memory.test_mapped import mapped, write
from tests.store.sources.reading import texts


def write_into(path):
    """Change a file's middle, and not its size."""
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\1")


def aged(path):
    write(path, np.arange(4000))
    os.utime(path, (1, 1))
    return path


@pytest.mark.mpi
@pytest.mark.parametrize("ends", [False, True], ids=["open", "closed"])
def test_no_save_records_rows_of_a_changed_file(world, folder, ends):
    path = folder / "x.npy"
    if world.rank == 0:
        aged(path)
    world.barrier()
    state = {"w": np.zeros(1)}
    with (
        Store.open(world, path, placement="mapped") as store,
        pytest.raises(DataError, match=r"x\.npy has changed"),
        hpcload.Run(world, folder / "run", state=state) as run,
    ):
        store[[0]]
        run.step()
        run.save()
        if world.rank == world.size - 1:
            write_into(path)
            store[[2000]]
        if ends:
            store.close()
        run.step()
        run.save()
    with hpcload.Run(world, folder / "run", state=state) as run:
        assert run.global_step == 1


def test_a_loader_checks_before_its_state_and_at_its_end(alone, tmp_path):
    path = aged(tmp_path / "x.npy")
    with Store.open(alone, path, placement="mapped") as store:
        loader = Loader(alone, store, batch_size=2000, workers=0)
        batches = iter(loader)
        next(batches)
        loader.state_dict()
        write_into(path)
        next(batches)
        for ask in loader.state_dict, batches.__next__:
            with pytest.raises(DataError, match="has changed"):
                ask()


def test_only_files_that_were_read_are_looked_at_and_only_once(tmp_path, monkeypatch):
    for k in range(5):
        aged(tmp_path / f"{k}.npy")
    store = mapped({"x": tmp_path})
    looks = []
    fresh_stamp = storage.fresh_stamp
    monkeypatch.setattr(storage, "fresh_stamp", lambda p: looks.append(p) or fresh_stamp(p))
    for _ in range(10):
        store.take(np.array([0, 1, 8000]))
    store.watch.check_reads()
    store.watch.check_reads()
    assert looks == [str(tmp_path / "0.npy"), str(tmp_path / "2.npy")]


def test_a_chunk_of_a_changed_file_is_never_given(tmp_path):
    path = aged(tmp_path / "a.parquet")
    store = mapped({"x": path})
    store.take(np.array([0]))
    write_into(path)
    with pytest.raises(DataError, match="has changed"):
        store.take(np.array([3999]))


@pytest.mark.parametrize("change", ["replaced", "written", "written, with an older time"])
def test_a_file_of_a_folder_changes_but_not_in_size(tmp_path, change):
    for name in "abc":
        (tmp_path / f"{name}.wav").write_text(name * 4)
        os.utime(tmp_path / f"{name}.wav", (5, 5))
    store = mapped({"bytes": tmp_path})
    os.chmod(tmp_path / "a.wav", 0o600)
    if change == "replaced":
        os.replace(tmp_path / "c.wav", tmp_path / "b.wav")
    else:
        write_into(tmp_path / "b.wav")
    if change.endswith("older time"):
        os.utime(tmp_path / "b.wav", (1, 1))
    assert texts(store.take(np.array([0]))["bytes"]) == ["aaaa"]
    with pytest.raises(DataError, match=r"b\.wav has changed"):
        store.take(np.array([1]))


def test_a_file_changes_while_it_loads(alone, tmp_path, monkeypatch):
    path = aged(tmp_path / "x.npy")
    allocate = build.allocate
    monkeypatch.setattr(build, "allocate", lambda *given: write_into(path) or allocate(*given))
    with pytest.raises(DataError, match=r"x\.npy has changed"):
        Store.open(alone, path)


@pytest.mark.parametrize("change", [lambda path: path.write_bytes(bytes(80)), os.remove])
def test_a_zarr_chunk_changes_before_it_is_first_read(tmp_path, change):
    zarr.create_array(tmp_path / "a", data=np.arange(1, 31), chunks=(10,), compressors=None)
    store = mapped({"x": tmp_path / "a"})
    change(tmp_path / "a/c/2")
    with pytest.raises(DataError, match=r"a/c.* since the store was opened"):
        store.take(np.array([25]))


@pytest.mark.parametrize("name", ["x.npy", "x.parquet"])
@pytest.mark.parametrize("written", [False, True])
def test_a_deleted_file_stops_a_save_only_if_it_was_written_first(tmp_path, name, written):
    path = aged(tmp_path / name)
    store = mapped({"x": path})
    store.take(np.array([0]))
    if written:
        write_into(path)
    path.unlink()
    with pytest.raises(DataError, match="deleted") if written else contextlib.nullcontext():
        store.watch.check_reads()


def test_an_older_folder_takes_the_place_of_a_folder_of_files(tmp_path):
    for version in "ab":
        (tmp_path / version).mkdir()
        (tmp_path / version / "0.wav").write_text(version * 4)
    store = mapped({"bytes": tmp_path / "a"})
    (tmp_path / "a/notes.txt").touch()
    assert texts(store.take(np.array([0]))["bytes"]) == ["aaaa"]
    store.watch.check_reads()
    os.rename(tmp_path / "a", tmp_path / "old")
    os.rename(tmp_path / "b", tmp_path / "a")
    with pytest.raises(DataError, match="has changed"):
        store.take(np.array([0]))
        store.watch.check_reads()


@pytest.mark.mpi
def test_one_ranks_loader_state_answers_for_its_node(world, folder):
    path = folder / "x.npy"
    if world.rank == 0:
        aged(path)
    world.barrier()
    with Store.open(world, path, placement="mapped") as store:
        loader = Loader(world, store, batch_size=1, workers=0)
        loader.state_dict()  # or the fingerprint's reads would stop a later run on the first node
        world.barrier()
        if world.rank == world.size - 1:
            store[[0]]
            write_into(path)
        world.barrier()
        if world.node == world.num_nodes - 1:
            with pytest.raises(DataError, match="has changed"):
                loader.state_dict()


@pytest.mark.parametrize("within_the_run", [False, True])
def test_a_store_that_failed_and_was_closed_stops_only_its_own_run(alone, tmp_path, within_the_run):
    path = aged(tmp_path / "x.npy")

    def fail():
        with Store.open(alone, path, placement="mapped") as store:
            store[[0]]
            os.truncate(path, 200)
            with pytest.raises(DataError) as kept:
                store[[3999]]
        return kept  # as a notebook keeps the last error, and all that its frames hold

    errors = [] if within_the_run else [fail()]
    with (
        pytest.raises(DataError) if within_the_run else contextlib.nullcontext(),
        hpcload.Run(alone, tmp_path / "run", state={"w": np.zeros(1)}) as run,
    ):
        if within_the_run:
            errors.append(fail())
        run.step()
        run.save()


def test_zarr_that_was_just_written_to_a_server_whose_clock_is_ahead(tmp_path, monkeypatch):
    touched = storage.touched
    monkeypatch.setattr(storage, "touched", lambda file: touched(file) + 60 * 10**9)
    zarr.create_array(tmp_path / "a", data=np.arange(1, 31), chunks=(10,), compressors=None)
    store = mapped({"x": tmp_path / "a"})
    assert store.take(np.array([0]))["x"].tolist() == [1]
    (tmp_path / "a/c/2").write_bytes(bytes(80))
    with pytest.raises(DataError, match="since the store was opened"):
        store.take(np.array([25]))
