"""An evaluation that a signal falls into leaves what an unbroken run leaves."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import hpcload
from tests.launch.trained import losses

SCRIPT = Path(__file__).with_name("evaluated.py")
WAYS = ["plain", "all_in_the_state", "gathered", "uneven_lists", "first_in_a_step"]
WAYS += ["after_the_epochs", "with_a_counter", "after_a_step", "before_a_step", "from_a_kept_pass"]
WAYS += ["two_loaders", "half_accumulated", "finished_within", "cut_short"]
WITHOUT_BEST = {"gathered", "first_in_a_step", "after_the_epochs", "before_a_step"}
WITHOUT_BEST |= {"from_a_kept_pass"}


def outcomes(job):
    """Return each way's exit status, and how many validation batches it took."""
    found = re.findall(r"(\w+) (\d+) (\d+);", job.wait().ok().out)
    return {way: (int(status), int(seen)) for way, status, seen in found}


def assert_same(folder, way):
    cut, whole = folder / "cut" / way, folder / "whole" / way
    assert losses(cut) == losses(whole) != [], way
    for best in {False, way not in WITHOUT_BEST}:
        ours, theirs = (hpcload.load_checkpoint(each, best=best) for each in (cut, whole))
        for key in ours.keys() & {"own", "loader", "scheduler"}:
            np.testing.assert_equal(ours[key], theirs[key], way)
        for key, value in ours.get("model", {}).items():
            assert value.equal(theirs["model"][key])


def test_every_way_resumes_on_another_rank_count(start, tmp_path):
    def launch(ranks, prefix):
        return start(SCRIPT, ranks, arguments=[f"{prefix}:{way}" for way in WAYS])

    outcomes(launch(1, "whole:0"))
    # Batch 7 is in the last epoch's evaluation, or in the second set of an earlier one.
    stopped = outcomes(launch(3, "cut:7"))
    assert stopped == dict.fromkeys(WAYS, (75, 7))
    again = outcomes(launch(2, "cut:1"))
    assert {status for status, _ in again.values()} == {75}, again
    assert not any(status for status, _ in outcomes(launch(2, "cut:0")).values())
    for way in WAYS:
        assert_same(tmp_path, way)


def test_pytorch_resumes_with_the_same_bits(start, tmp_path):
    jobs = [f"{each}:sharded_torch" for each in ("whole:0", "cut:4", "cut:0")]
    result = start(SCRIPT, arguments=jobs).wait().ok()
    assert re.findall(r"\d+ \d+", result.out) == ["0 9", "75 4", "0 6"], str(result)
    assert "Warning" not in result.err
    assert_same(tmp_path, "sharded_torch")


def test_the_time_limit_stops_an_evaluation(start):
    result = start("""
        import itertools
        world = hpcload.init()
        loader = hpcload.Loader(world, range(8), batch_size=2)
        with hpcload.Run(world, "run", state={"loader": loader}, time_limit=2) as run:
            endless = run.preemptible(itertools.count())
            for _ in loader:
                run.step()
            for _ in endless:
                pass
    """).wait()
    assert result.status == 75 and "stopping for the time limit" in result.err, str(result)


@pytest.mark.mpi
def test_the_time_limit_allows_for_an_evaluation_that_cannot_stop(world, folder):
    with hpcload.Run(world, folder, state={}, progress=False) as run:
        batches = run.preemptible(range(10))
        run.step()
        for _ in batches:
            time.sleep(0.02)
        run.step()
        assert run._preemption._longest_gap >= 0.2


@pytest.mark.mpi
def test_evaluations_at_even_intervals_have_a_save_just_before(world, folder):
    loader, behind = hpcload.Loader(world, range(99), global_batch_size=2), []
    with hpcload.Run(world, folder, state={"loader": loader}, save_seconds=None) as run:
        batches = run.preemptible([1, 2])
        for _ in loader.steps(16):
            run.step()
            if run.global_step % 5 == 0:
                assert list(batches) == [1, 2] and len(batches) == 2
                behind.append(run.global_step - run._saver.saved_step)
        with pytest.raises(TypeError, match="iterable, not int"):
            run.preemptible(3)
    assert behind == [5, 1, 1]
