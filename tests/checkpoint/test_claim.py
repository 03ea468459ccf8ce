"""One live job at a time, on a file system without locks."""

import contextlib
import errno
import fcntl
import os
import subprocess
import sys

import pytest

from hpcload import CheckpointError
from hpcload.checkpoint.claim import Claim
from hpcload.comm import claim
from tests.checkpoint.jobs import job, on_first, steps_kept

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(claim, "_DYING", 0.1)


def from_another_host(monkeypatch):
    monkeypatch.setattr(claim, "_host", lambda: "elsewhere")


def age(directory):
    for path in directory.glob("claims/*"):
        os.utime(path, (0, 0))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_second_job_is_refused_until_the_first_has_ended(tmp_path, monkeypatch, elsewhere):
    with contextlib.closing(Claim(tmp_path)) as first:
        if elsewhere:
            from_another_host(monkeypatch)
        with pytest.raises(CheckpointError, match=f"in use by a live job .process {os.getpid()}"):
            Claim(tmp_path)
        first.check()
    monkeypatch.setattr(claim, "_SILENCE", float("inf"))
    with contextlib.closing(Claim(tmp_path)) as second:
        second.check()


def test_a_killed_job_on_this_host_is_not_waited_for(tmp_path, monkeypatch):
    source = (
        "import os, sys, pathlib; from hpcload.comm import claim;"
        "claim._take_lock = lambda *_: False;"
        "held = claim.Claim(pathlib.Path(sys.argv[1]), OSError); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", source, tmp_path], timeout=60).returncode == -9
    monkeypatch.setattr(claim, "_SILENCE", float("inf"))
    with contextlib.closing(Claim(tmp_path)):
        assert os.listdir(tmp_path / "claims") == ["2"]


@pytest.mark.mpi
def test_a_silent_job_is_taken_over_and_then_changes_nothing(world, folder, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT", 999)
    with job(world, folder, keep=1) as ours:
        ours.save(1, resumable=False)
        from_another_host(monkeypatch)
        on_first(world, lambda: age(folder))
        on_first(world, lambda: Claim(folder).close())
        with pytest.raises(CheckpointError, match="Another job has taken over"):
            ours.confirm()
        with pytest.raises(CheckpointError, match="Another job has taken over"):
            ours.save(2)
        assert ours.checkpointer.failed == (world.rank == 0)
    assert steps_kept(folder) == [1]
    assert not list(folder.glob("checkpoints/*/resumable"))
