import errno
import os
import shutil
from pathlib import Path

import pytest

from hpcload import load_checkpoint
from hpcload.run.checkpointer import Reason
from tests.checkpoint.jobs import flip, job, on_first, steps_kept

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::RuntimeWarning")]


def mark_in(path, **options):
    return load_checkpoint(path, **options)["at"]["mark"]


@pytest.mark.parametrize(("keep", "kept"), [(2, [3, 3, 4]), (None, [1, 2, 2, 3, 3, 4])])
def test_all_saves_of_the_last_steps_stay(world, folder, keep, kept):
    with job(world, folder, keep=keep) as ours:
        for step in 1, 2, 2, 3, 3, 4:
            ours.save(step)
    assert steps_kept(folder) == kept


def test_milestones_stay_through_later_jobs_and_take_no_place(world, folder):
    with job(world, folder, keep=2) as ours:
        for step in range(1, 7):
            ours.save(step, reason=Reason.ASKED if step % 3 else Reason.MILESTONE)
    assert steps_kept(folder) == [3, 4, 5, 6]
    with job(world, folder, keep=1) as ours:
        ours.save(7)
    assert steps_kept(folder) == [3, 6, 7]


@pytest.mark.parametrize("keep", [2, None])
def test_timed_saves_keep_one_of_their_own(world, folder, keep):
    with job(world, folder, keep=keep) as ours:
        ours.save(1)
        ours.save(2)
        for step in 3, 4, 5:
            ours.save(step, reason=Reason.TIMED)
        assert steps_kept(folder) == [1, 2, 5]
        ours.save(6, resumable=False)
        assert steps_kept(folder)[-3:] == [2, 5, 6]
        ours.confirm()
        assert steps_kept(folder)[-2:] == [2, 6]


def test_what_a_rerun_needs_outlasts_saves_that_it_cannot_use(world, folder):
    with job(world, folder, keep=1) as ours:
        ours.save(1, loss=3.0)
        ours.save(2)
        ours.save(3, loss=2.0, resumable=False)
        ours.save(4, resumable=False)
        ours.save(5, resumable=False)
    assert steps_kept(folder) == [1, 2, 3, 5]
    assert (mark_in(folder), mark_in(folder, best=True)) == (5, 3)
    with job(world, folder, keep=1) as ours:
        assert (ours.mark, ours.checkpointer.best_loss) == (2, 3.0)
        ours.save(3, "again", reason=Reason.TIMED)
    assert (mark_in(folder), mark_in(folder, best=True)) == ("again", 1)


@pytest.mark.parametrize("reason", [Reason.ASKED, Reason.MILESTONE])
def test_an_abandoned_save_stays_until_a_rerun_has_made_it_again(world, folder, reason):
    with job(world, folder) as ours:
        ours.save(1)
        abandoned = ours.save(4, reason=reason, resumable=False)
    for step in 2, 3:
        with job(world, folder) as ours:
            ours.save(step)
    assert steps_kept(folder) == [1, 4, 2, 3]
    with job(world, folder) as ours:
        ours.save(4, reason=Reason.TIMED)
        assert abandoned.exists()
        ours.save(4, reason=reason)
    assert not abandoned.exists()
    assert steps_kept(folder)[-3:] == [2, 3, 4]


def test_a_completion_goes_into_the_folder_that_was_returned(world, folder):
    with job(world, folder, keep=1) as ours:
        path = ours.save(1, "first", loss=1.0, resumable=False, reason=Reason.MILESTONE)
        assert ours.save(1, "second", completes=True, reason=Reason.TIMED) == path
        assert ours.save(1, "third", completes=True) == path
    assert list(folder.glob("checkpoints/*")) == [path]
    assert len(list(path.glob("completion-*"))) == 1
    assert [mark_in(path), mark_in(folder, best=True), mark_in(folder)] == ["first"] * 2 + ["third"]
    with job(world, folder, keep=1) as ours:
        assert (ours.mark, ours.resumed.path, ours.checkpointer.best_loss) == ("third", path, 1.0)
        assert ours.save(1, "fourth", completes=True) == path
        assert ours.save(2, completes=True) != path
        ours.save(3, loss=0.5)
    assert steps_kept(folder) == [1, 3]


def test_a_checkpoint_that_was_moved_away_is_not_completed(world, folder):
    with job(world, folder / "run") as ours:
        path = ours.save(1, "first", resumable=False)
        on_first(world, lambda: shutil.move(path, folder / "mine"))
        assert mark_in(ours.save(1, "second", completes=True)) == "second"
    assert mark_in(folder / "mine") == "first"


@pytest.mark.parametrize(("resumable", "mark"), [(True, "first"), (False, 1)])
def test_a_damaged_completion_leaves_its_checkpoint(world, folder, recwarn, resumable, mark):
    with job(world, folder) as ours:
        ours.save(1)
        path = ours.save(2, "first", resumable=resumable)
        ours.save(2, "second", completes=True)
    on_first(world, lambda: flip(path / "completion-1/part-0.safetensors"))
    with job(world, folder) as ours:
        assert ours.mark == mark
        assert mark_in(path) == "first"
        ours.save(2, "third", completes=True)
    assert world.rank or "completion-1/part-0" in str(recwarn[0].message)
    assert mark_in(folder) == "third"


def test_only_a_confirmed_or_named_checkpoint_is_resumed(world, folder):
    with job(world, folder) as ours:
        ours.start(1, resumable=False)
        ours.checkpointer.confirm()
        final = ours.save(2, resumable=False)
    for named, mark in (None, 1), (final, 2), (None, 1):
        with job(world, folder, final=named) as ours:
            assert ours.mark == mark
            ours.confirm()


@pytest.mark.parametrize("stuck", ["rename", "rmdir"])
def test_what_cannot_be_removed_is_tried_again_later(world, folder, monkeypatch, stuck):
    real = getattr(os, stuck)

    def busy(path, *rest, **options):
        if "000001" in Path(path).name:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(path, *rest, **options)

    with job(world, folder, keep=1) as ours:
        ours.save(1)
        monkeypatch.setattr(os, stuck, busy)
        ours.save(2)
    with job(world, folder, keep=1) as ours:
        ours.save(3)
        assert len(list(folder.glob("checkpoints/*"))) == 2
        monkeypatch.undo()
        last = ours.save(4)
    assert list(folder.glob("checkpoints/*")) == [last]
