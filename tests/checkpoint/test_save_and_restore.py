import errno
import json
import math
import random
import resource
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from hpcload import (
    ArgumentTypeError,
    CheckpointError,
    Gradients,
    Loader,
    Metrics,
    MismatchError,
    ParameterServer,
    Run,
    Summary,
    load_checkpoint,
)
from tests.checkpoint.jobs import flip, on_first

pytestmark = pytest.mark.mpi


def steps_kept(folder):
    return sorted(int(path.name.split("-")[-1]) for path in (folder / "checkpoints").iterdir())


def count_to(world, folder, n, **options):
    params = {"w": np.zeros(100)}
    with Run(world, folder, state={"params": params}, progress=False, **options) as run:
        began = run.global_step
        while run.global_step < n:
            params["w"] += 1
            run.step()
    assert params["w"][0] == n
    return began


def test_all_kinds_of_state_come_back_in_place(world, folder):
    def make(k):
        plain = {"n": k, "inf": k * math.inf, 3: (b"\xff" * k, None, "é" * k), "f": np.float16(k)}
        arrays = {
            "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3) * k),
            "big": np.full(2, k, ">i4"),
            "scalar": np.array(k == 1),
            "empty": np.empty((0, 2)),
            "own": np.full(2, k * world.rank),
        }
        return {"plain": plain, "arrays": arrays, "rng": np.random.default_rng([k, world.rank])}

    first, second = make(1), make(2)
    held = second["arrays"]["fortran"]
    with Run(world, folder, state=first):
        pass
    draws = random.random(), np.random.random(), first["rng"].random()
    with Run(world, folder, state=second):
        assert (random.random(), np.random.random(), second["rng"].random()) == draws
    assert second["plain"] == first["plain"]
    assert second["arrays"]["fortran"] is held
    np.testing.assert_equal(second["arrays"], first["arrays"])
    loaded = load_checkpoint(folder)["arrays"]
    assert loaded["own"].tolist() == [0, 0]
    assert loaded["fortran"].strides == held.strides


@pytest.mark.parametrize("beside", [0, np.zeros(1)])
def test_nested_containers_keep_their_identity(world, folder, beside):
    for k in range(2):
        losses, early = [], {"bad": 0, "once": 1}
        with Run(world, folder, state={"a": {"w": beside, "losses": losses, "b": [early]}}):
            losses.append(k)
            early["bad"] += early.pop("once", 10)
    assert (losses, early) == ([0, 1], {"bad": 11})


def test_entries_that_begin_as_one_object_are_restored_apart(world, folder):
    for first in True, False:
        held = dict.fromkeys(("best", "last"), {"loss": 9})  # noqa: RUF024
        with Run(world, folder, state={"held": held}):
            if first:
                held.update(best={"loss": 1}, last={"loss": 5})
    assert held == {"best": {"loss": 1}, "last": {"loss": 5}}


def test_a_save_waits_for_accumulated_gradients_of_any_rank(world, folder):
    grads = Gradients(world, like := {"w": np.zeros(1)})
    with Run(world, folder, state={}, save_every=2, keep=9) as run:
        for k in range(6):
            grads.add(like, weight=world.rank == 0)
            if k % 3 == 2:
                grads.reduce()
            else:
                with pytest.raises(ValueError, match="half accumulated"):
                    run.save()
            run.step()
    assert steps_kept(folder) == [3, 6]


def test_a_new_batch_size_and_a_change_not_yet_made_survive(world, folder):
    for resumed, size in enumerate([4, 4, 5]):
        loader = Loader(world, range(99), global_batch_size=size)
        with Run(world, folder, state={"loader": loader}) as run:
            run.register("lr", float, 1.0)
            if resumed:
                run.step()
                assert loader.global_batch_size == (9 if size == 4 else 5)
                assert run.changes() == [(1, 1, "lr", 0.5, f"rank {world.size - 1}")]
            else:
                loader.resize(global_batch_size=9)
                if world.rank == world.size - 1:
                    run.set("lr", 0.5)


def test_lost_checkpoints_are_told_of(world, folder, recwarn, capfd):
    with Run(world, folder, state={}) as run:
        best = run.save(1.0)
        run.log({"x": 7})
        run.step()
    on_first(world, lambda: shutil.rmtree(best))
    with Run(world, folder, state={}) as run:
        assert run.best_loss is None
    on_first(world, lambda: shutil.rmtree(folder / "checkpoints"))
    count_to(world, folder, 1)
    said = " ".join(str(each.message) for each in recwarn)
    assert world.rank or ("is gone" in said and "starts afresh" in capfd.readouterr().err)
    assert "afresh" not in said
    assert '"x": 7' in next(folder.glob("metrics-*.jsonl")).read_text()


def test_ranks_share_the_writing_of_a_snapshot(world, folder):
    params = {str(k): np.full(1 << 21, float(k)) for k in range(4)}
    with Run(world, folder, state={"params": params}) as run:
        path = run.save(wait=False)
        params["3"][:] = -1
        run.step()
    assert sum(part.stat().st_size > 1 << 24 for part in path.iterdir()) == world.size
    assert (load_checkpoint(path)["params"]["3"] == 3).all()


def test_saves_in_the_background_stay_apart_while_the_state_grows_and_shrinks(world, folder):
    params, lengths, paths = {}, [1 << 18, 1 << 18, 1 << 19, 5], []
    with Run(world, folder, state={"params": params}, keep=9) as run:
        for k, length in enumerate(lengths):
            params["w"] = np.full(length, k)
            paths.append(run.save(wait=False))
            run.step()
    for k, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        assert np.array_equal(load_checkpoint(path)["params"]["w"], np.full(length, k))


@pytest.mark.parametrize("length", [3, 1 << 18])
def test_small_states_of_the_ranks_share_a_file(world, folder, monkeypatch, length):
    monkeypatch.setattr("hpcload.checkpoint.format.GROUP", 2)
    state = {"own": {"w": np.full(length, world.rank + 1)}}
    with Run(world, folder, state=state) as run:
        files = len(list(run.save().glob("part-*")))
    assert files == (-(-world.size // 2) if length == 3 else world.size)
    state["own"]["w"][:] = 0
    with Run(world, folder, state=state):
        assert (state["own"]["w"] == world.rank + 1).all()


def test_the_last_and_the_best_are_kept(world, folder):
    state = {"at": {"step": 0}}
    with Run(world, folder, state=state, keep=2) as run:
        for loss in 5, 1, math.nan, 3, 4, 2:
            run.step()
            state["at"]["step"] = run.global_step
            run.save(loss)
    assert steps_kept(folder) == [2, 5, 6]
    assert load_checkpoint(folder, best=True) == {"at": {"step": 2}}
    with Run(world, folder, state=state) as run:
        assert (run.global_step, run.best_loss) == (6, 1)


@pytest.mark.parametrize("options", [{"save_every": 1}, {"save_seconds": 1e-9}])
def test_saves_by_steps_and_by_time(world, folder, options):
    count_to(world, folder, 5, **options)
    assert steps_kept(folder) == [3, 4, 5]


@pytest.mark.parametrize("name", ["manifest.json", "part-0.safetensors"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda p: p.write_bytes(p.read_bytes()[:-9])])
def test_only_a_resume_falls_back_from_damage(world, folder, name, harm):
    count_to(world, folder, 5, save_every=3)
    on_first(world, lambda: harm(next(folder.glob(f"checkpoints/*-step-5/{name}"))))
    with pytest.raises(CheckpointError, match=f"{name}.*For older weights, load") as refusal:
        load_checkpoint(folder)
    assert load_checkpoint(str(refusal.value).split()[-1].rstrip("."))["params"]["w"][0] == 3
    world.barrier()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert count_to(world, folder, 5) == 3
    assert world.rank or name in str(caught[0].message)
    assert count_to(world, folder, 5) == 5


@pytest.mark.parametrize("name", ["manifest.json", "part-0.safetensors"])
def test_a_read_error_names_the_file_and_is_not_taken_for_damage(world, folder, name):
    count_to(world, folder, 5, save_every=3)
    path = next(folder.glob(f"checkpoints/*-step-5/{name}"))
    on_first(world, lambda: path.rename(folder / "aside"))
    on_first(world, lambda: path.symlink_to("/proc/self/mem"))  # gives EIO, as a bad block does
    for read in lambda: load_checkpoint(folder), lambda: count_to(world, folder, 5):
        with pytest.raises(CheckpointError, match=f"{path} cannot be read: Input/output error"):
            read()
    on_first(world, lambda: (folder / "aside").rename(path))
    assert count_to(world, folder, 5) == 5


def test_a_read_error_after_the_checksums_names_the_file(world, folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    count_to(world, folder, 1)
    monkeypatch.setattr("hpcload.checkpoint.stored.SafetensorsFile.read", fail)
    for read in lambda: load_checkpoint(folder), lambda: count_to(world, folder, 1):
        with pytest.raises(CheckpointError, match=r"step-1/part-0\.safetensors cannot be read"):
            read()


def test_it_never_starts_afresh_in_silence(world, folder):
    count_to(world, folder, 2)
    on_first(world, lambda: flip(next(folder.glob("checkpoints/*/part-0*"))))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="No checkpoint is whole"):
            count_to(world, folder, 2)


def test_leftovers_of_a_kill_do_no_harm(world, folder):
    count_to(world, folder, 2)
    (good,) = folder.glob("checkpoints/*")
    on_first(world, lambda: shutil.copytree(good, good.with_name("000002-step-4.partial")))
    assert count_to(world, folder, 4) == 2
    assert steps_kept(folder) == [2, 4]


def test_a_write_that_fails_on_one_rank_raises_on_all_and_deletes_nothing(world, folder):
    params = {"own": np.full(1 << 18, float(world.rank))}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Run(world, folder, state={"params": params}, keep=1) as run:
        run.save(2.0)
        run.step()
        if world.rank == world.size - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        with pytest.raises(CheckpointError, match="cannot be written"):
            run.save(1.0)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        world.barrier()
        assert (steps_kept(folder), run.best_loss) == ([0], 2)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"w": np.zeros(99)}, r"'params/w' is float64 of shape \(99,\)"),
        ({"w": np.zeros(100, "f4")}, "'params/w' is float32"),
        ({"w": np.zeros(100), "b": np.zeros(1)}, "'params/b' is only in the program"),
    ],
)
def test_a_misfit_names_the_key(world, folder, params, message):
    count_to(world, folder, 1)
    with (
        pytest.raises(CheckpointError, match=message),
        Run(world, folder, state={"params": params}),
    ):
        pass
    assert not params["w"].any()


def test_what_needs_pickle_is_refused_at_once(world, folder):
    with pytest.raises(ArgumentTypeError, match="in place"):
        Run(world, folder, state={"n": 3})
    with pytest.raises(CheckpointError, match=r"state/a/b.*pickle"):
        Run(world, folder, state={"a": {"b": object()}}).__enter__()


def test_two_jobs_cannot_share_a_folder(world, folder):
    with Run(world, folder, state={}), pytest.raises(CheckpointError, match="in use"):
        Run(world, folder, state={}).__enter__()


def test_check_every_names_the_rank(world, folder, several):
    params = {"w": np.zeros(3)}
    with Run(world, folder, state={"params": params}, check_every=2) as run:
        params["w"][0] = 5e-324 * (world.rank == 1)
        run.step()
        with pytest.raises(MismatchError, match=r"At step 2 the state of rank 1 on.*params/w"):
            run.step()


def test_loader_metrics_and_server_resume_on_another_rank_count(world, alone, folder):
    def go(world, stop):
        loader, metrics = Loader(world, range(21), global_batch_size=4, workers=0), Metrics(world)
        with ParameterServer(world, {"w": np.zeros(1)}, lr=1) as server:
            state = {"loader": loader, "metrics": metrics, "server": server}
            with Run(world, folder, state=state) as run:
                for _ in loader.epochs(2):
                    for batch in loader:
                        for value in batch:
                            metrics.add("y", value)
                            server.push({"w": np.array([value])}, 0)
                        run.step()
                        if run.global_step == stop:
                            return run.epoch
        return metrics.reduce()["y"], server.pull()[0]["w"].tolist(), run.global_step

    assert go(world, 8) == 1
    world.barrier()
    assert world.rank or go(alone, None) == (Summary(10, 0, 20, 42, 42, 420), [-420], 12)


def test_a_newer_format_is_refused(world, folder):
    from hpcload.checkpoint import format as checkpoint

    count_to(world, folder, 1)
    (path,) = folder.glob("checkpoints/*")
    contents = json.loads((path / "manifest.json").read_text())
    del contents["checksum"]
    on_first(world, lambda: checkpoint.write_manifest(path, {**contents, "version": 99}))
    with pytest.raises(CheckpointError, match="format version 99"):
        count_to(world, folder, 1)
