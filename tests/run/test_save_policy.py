import subprocess
import sys

import numpy as np
import pytest

import hpcload
from hpcload.run.save_interval import SaveInterval


def test_auto_keeps_the_pause_and_the_writing_under_a_hundredth():
    now, cpu, spent, busy_until, saves = 0.0, 0.0, 0.0, 0.0, 0
    interval = SaveInterval("auto", 0, lambda: None if now < busy_until else cpu)
    interval.restart(now)
    while (now := now + 0.5) < 20_000:
        if interval.due(now):
            assert now >= busy_until
            pause, writing = (0.1, 0.3) if now < 10_000 else (0.2, 1.0)
            now, cpu, spent, saves = now + pause, cpu + writing, spent + pause + writing, saves + 1
            interval.restart(now, pause)
            busy_until = now + 30  # mostly waiting for the disk
    assert 0.007 < spent / now < 0.01 and saves > 250


@pytest.mark.mpi
def test_a_run_saves_by_itself_and_pushes_out_no_other_checkpoint(world, folder, monkeypatch):
    monkeypatch.setattr("hpcload.run.save_interval._TIME_SHARE", 0.5)
    with hpcload.Run(world, folder, state={}, keep=1) as run:
        asked = run.save()
        while not world.broadcast(any(folder.glob("checkpoints/000005-*[0-9]"))):
            run.step()
        run._checkpointer.wait()
        assert asked.exists() and len(list(folder.glob("checkpoints/*"))) == 2
    with pytest.raises(hpcload.ArgumentError, match="a number or \"auto\", not 'often'"):
        hpcload.Run(world, folder, state={}, save_seconds="often")


@pytest.mark.mpi
@pytest.mark.parametrize("within_a_window", [False, True])
def test_finish_outlasts_a_crash(world, folder, within_a_window):
    grads = hpcload.Gradients(world, params := {"w": np.ones(3)})
    with pytest.raises(KeyError), hpcload.Run(world, folder, state={}) as run:
        if within_a_window:
            grads.add(params)
        run.finish()
        if within_a_window:
            grads.reduce()
            run.step()
        raise KeyError
    with hpcload.Run(world, folder, state={}) as run:
        assert run.finished


@pytest.mark.mpi
def test_the_lock_is_a_record_lock_that_reading_the_file_does_not_drop(world, folder):
    take = f"from fcntl import *; lockf(open('{folder}/lock', 'a'), LOCK_EX | LOCK_NB)"
    with hpcload.Run(world, folder, state={}):
        assert "process" in (folder / "lock").read_text()
        assert (
            b"BlockingIOError"
            in subprocess.run([sys.executable, "-c", take], capture_output=True).stderr
        )
