import shutil

import numpy as np
import pytest

from hpcload import CheckpointError
from tests.checkpoint.jobs import flip, job, noise, on_first, steps_kept

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::RuntimeWarning")]


def state():
    return {"base": noise(1 << 17)}


@pytest.fixture
def saved(world, folder):
    """The checkpoints of the run "parent" by step. Step 2 is completed, and step 3 is not."""
    with job(world, folder / "parent", state()) as ours:
        on_first(world, lambda: (folder / "parent/metrics.jsonl").write_text("1\n2\n3\n"))
        paths = {1: ours.save(1, length=2, loss=0.5), 2: ours.save(2, "early", resumable=False)}
        ours.save(2, length=4, completes=True)
        paths[3] = ours.save(3, length=6, resumable=False)
    return paths


def inventory(folder):
    found = {path: path.stat() for path in [folder, *folder.rglob("*")]}
    return {path: (x.st_size, x.st_nlink, x.st_ctime_ns) for path, x in found.items()}


@pytest.mark.parametrize(("start", "step"), [(1, 1), (2, 2), ("", 2), ("checkpoints", 2)])
def test_a_branch_takes_the_state_and_the_log_and_changes_nothing(
    world, folder, saved, start, step
):
    before = inventory(folder / "parent")
    start_from = saved.get(start) or folder / "parent" / start
    with job(world, folder / "branch", state(), start_from=start_from) as ours:
        assert (ours.mark, ours.resumed.branched, ours.resumed.path) == (step, True, saved[step])
        assert ours.checkpointer.best_loss is None
        assert ours.resumed.facts["monitor"]["length"] == 2 * step
        assert (folder / "branch/metrics.jsonl").read_text() == "1\n2\n"[: 2 * step]
        ours.save(step, completes=True)
        ours.save(9)
    assert inventory(folder / "parent") == before
    on_first(world, lambda: shutil.rmtree(folder / "parent"))
    with job(world, folder / "branch", state(), start_from=start_from) as ours:
        assert (ours.mark, ours.resumed.branched) == (9, False)


def test_a_branch_that_has_not_saved_starts_again(world, folder, saved):
    log = folder / "branch/metrics.jsonl"
    for _ in range(2):
        with job(world, folder / "branch", state(), start_from=saved[1]) as ours:
            assert log.read_text()[: ours.resumed.facts["monitor"]["length"]] == "1\n"
            on_first(world, lambda: log.write_text("1\nmore\n"))
    assert list(log.parent.glob("metrics*")) == [log]


def test_a_copy_has_no_log_to_give(world, folder, saved):
    on_first(world, lambda: shutil.copytree(saved[2], folder / "copy"))
    with job(world, folder / "branch", state(), start_from=folder / "copy") as ours:
        assert (ours.mark, ours.resumed.facts["monitor"]["length"]) == (2, 0)


def test_restoring_again_outlasts_the_parents_pruning(world, folder, saved):
    with job(world, folder / "branch", state(), start_from=saved[2]) as ours:
        on_first(world, lambda: shutil.rmtree(saved[2]))
        ours.state["base"][:] = 0
        ours.checkpointer.restore_again(None)
    assert np.array_equal(ours.state["base"], state()["base"])


def test_damage_in_the_parent_is_passed_over_but_not_renamed(world, folder, saved, recwarn):
    on_first(world, lambda: flip(saved[2] / "completion-1/part-0.safetensors"))
    before = inventory(folder / "parent")
    with job(world, folder / "branch", state(), start_from=folder / "parent") as ours:
        assert ours.mark == 1
    assert world.rank or "altered" in str(recwarn[0].message)
    refused(world, folder / "other", "no whole checkpoint", saved[2])
    assert inventory(folder / "parent") == before


def refused(world, directory, message, start_from=None):
    with (
        pytest.raises(CheckpointError, match=message),
        job(world, directory, state(), start_from=start_from),
    ):
        pass


def test_a_checkpoint_that_was_never_completed_is_refused(world, folder, saved):
    refused(world, folder / "branch", f"not been completed.*Use start_from={saved[2]}", saved[3])


def test_nothing_to_start_from_is_refused(world, folder):
    refused(world, folder / "branch", "does not exist", folder / "typo")
    refused(world, folder / "branch", "holds no checkpoint", folder)
    assert not list(folder.iterdir())


def test_a_run_cannot_start_from_itself(world, folder, saved):
    for start_from in saved[1], folder / "parent", folder / "parent/../parent":
        refused(world, folder / "parent", "To roll back, give the Run a new folder", start_from)
    assert steps_kept(folder / "parent") == [1, 2, 3]


def test_a_run_cannot_live_among_checkpoints(world, folder, saved):
    on_first(world, lambda: shutil.copytree(saved[1], folder / "copy"))
    before = inventory(folder)
    among = saved[1].parent
    for directory in saved[1], saved[1] / "a/b", among, among / "000009-step-9", folder / "copy":
        refused(world, directory, "start_from=")
    assert inventory(folder) == before


def test_a_run_can_live_beside_what_only_looks_like_checkpoints(world, folder):
    on_first(world, lambda: (folder / "manifest.json").write_text("{}"))
    for expected in None, 1:
        with job(world, folder / "checkpoints") as ours:
            assert ours.mark == expected
            ours.save(1)
