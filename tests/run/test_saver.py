"""When a rerun can resume from a `run.save` within a loop."""

import shutil
import time

import numpy as np
import pytest

from hpcload import Loader, Run
from hpcload.checkpoint.writer import Writer


@pytest.mark.parametrize(("saved_at", "killed_at"), [(1, 1), (3, 4)])
def test_a_kill_soon_after_a_save_resumes_from_it(
    alone, tmp_path, monkeypatch, saved_at, killed_at
):
    def slowly(method):
        def call(*arguments):
            time.sleep(0.1)
            method(*arguments)

        return call

    def run_in(name):
        loader = Loader(alone, np.arange(6), batch_size=2)
        return loader, Run(alone, tmp_path / name, state={"loader": loader}, save_seconds=None)

    for name in "_write", "_confirm":
        monkeypatch.setattr(Writer, name, slowly(getattr(Writer, name)))
    loader, run = run_in("run")
    with run:
        for _ in range(2):
            for _ in loader:
                if run.global_step == killed_at:
                    shutil.copytree(run.directory / "checkpoints", tmp_path / "left/checkpoints")
                run.step()
                if run.global_step == saved_at:
                    run.save()
    with run_in("left")[1] as rerun:
        assert rerun.global_step == saved_at
