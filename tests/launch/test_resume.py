import os
import random
import re
import signal
import time

import numpy as np
import pytest

import hpcload
from tests.launch.trained import TRAIN, losses, pids, weights


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        (["--torch"], (2,), (2,)),
        (["--reproducible"], (2,), ("2+1", "openmpi")),
    ],
)
def test_a_stopped_run_ends_with_the_bits_of_an_unbroken_one(start, tmp_path, flags, before, after):
    whole = start(TRAIN, 1 if "--reproducible" in flags else 2, arguments=["whole", *flags])
    stopped = start(TRAIN, *before, arguments=["cut", "--stop-at", 7, *flags]).wait()
    assert stopped.status == 75 and "saved step 7" in stopped.err, str(stopped)
    resumed = start(TRAIN, *after, arguments=["cut", *flags]).wait().ok()
    assert "from step 7" in resumed.out
    assert weights(resumed.out) == weights(whole.wait().ok().out)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")


def test_another_rank_count_is_equal_to_rounding(start, tmp_path):
    start(TRAIN, 1, arguments=["whole"]).wait().ok()
    assert start(TRAIN, 4, arguments=["cut", "--stop-at", 7]).wait().status == 75
    start(TRAIN, 3, arguments=["cut"]).wait().ok()
    whole, cut = (hpcload.load_checkpoint(tmp_path / name)["params"] for name in ("whole", "cut"))
    for name in whole:
        np.testing.assert_allclose(cut[name], whole[name], atol=1e-6)


@pytest.mark.parametrize(
    ("mpi", "number", "times"),
    [("mpich", signal.SIGUSR1, 1), ("mpich", signal.SIGTERM, 2), ("openmpi", signal.SIGTERM, 2)],
)
def test_a_signal_to_one_rank_stops_all(start, tmp_path, mpi, number, times):
    job = start(TRAIN, 3, mpi, ["run", "--epochs", 9999, "--pause", 0.05])
    target = pids(job)[1]
    for _ in range(times):
        os.kill(target, number)
        time.sleep(0.03)
    result = job.wait()
    assert result.status == 75, str(result)
    step = int(re.search(rf"stopping for {number.name}: saved step (\d+)", result.err)[1])
    assert [line["step"] for line in losses(tmp_path / "run")] == list(range(step))


def test_it_stops_short_of_the_time_limit(start):
    result = start(TRAIN, arguments=["run", "--epochs", 9999, "--time-limit", 1]).wait()
    assert result.status == 75 and "stopping for the time limit" in result.err, str(result)


def test_an_evaluation_loop_can_handle_a_signal(start):
    result = start("""
        import signal
        with hpcload.init() as world, hpcload.Run(world, "run", state={}) as run:
            for k in range(100):
                if (world.rank, k) == (1, 3):
                    signal.raise_signal(signal.SIGTERM)
                if run.preempted():
                    print(f"left at {k}.")
                    run.save()
    """).wait()
    assert result.status == 75 and result.out.count("left at 3.") == 2, str(result)


def test_a_signal_after_the_last_step_stops_the_next_run(start):
    result = start("""
        import signal
        with hpcload.init() as world:
            with hpcload.Run(world, "first", state={}):
                if world.rank:
                    signal.raise_signal(signal.SIGTERM)
            with hpcload.Run(world, "second", state={}) as run:
                run.step()
    """).wait()
    assert result.status == 75 and "saved step 1" in result.err, str(result)


def test_kills_at_random_moments_lose_and_corrupt_nothing(start, tmp_path):
    kills, draw = int(os.environ.get("KILLS") or 5), random.Random(0)
    flags = ["--reproducible", "--epochs", 12 * kills]
    published = 0
    for kill in range(kills):
        # Every step saves, so most kills fall within a save.
        job = start(
            TRAIN,
            draw.randint(1, 3),
            arguments=["cut", *flags, "--save-every", 1, "--pause", 0.004],
        )
        victim = draw.choice(pids(job))
        assert f"from step {published} " in job.output()
        deadline = time.monotonic() + 60
        while kill and not any((tmp_path / "cut/checkpoints").glob("*[0-9]")):  # on a busy machine
            assert time.monotonic() < deadline
            time.sleep(0.01)
        time.sleep(draw.uniform(0, 0.2))
        job.kill() if draw.random() < 0.5 else os.kill(victim, signal.SIGKILL)
        assert job.wait().err.count("Warning") <= (not published)  # of starting afresh
        names = [path.name for path in (tmp_path / "cut/checkpoints").glob("*[0-9]")]
        steps = [int(name.split("-")[-1]) for name in names]
        assert max(steps, default=0) >= published
        published = max(steps, default=0)
    assert published
    cut, whole = (
        start(TRAIN, arguments=[name, *flags]).wait(300).ok() for name in ("cut", "whole")
    )
    assert weights(cut.out) == weights(whole.out)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")
