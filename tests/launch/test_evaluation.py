"""An evaluation that a signal falls into leaves what an unbroken run leaves."""

import re
import time
from pathlib import Path

import numpy as np
import pytest

import hpcload
from tests.launch.trained import losses

SCRIPT = Path(__file__).with_name("evaluated.py")
STOPPING = ["plain", "all_in_the_state", "gathered", "uneven_lists", "first_in_a_step"]
STOPPING += ["after_the_epochs", "with_a_counter"]
FINISHING = ["after_a_step", "before_a_step", "from_a_kept_pass", "two_loaders"]
FINISHING += ["half_accumulated", "finished_within", "cut_short"]


def outcomes(job):
    """Return each way's exit status, and how many validation batches it took."""
    found = re.findall(r"(\w+) (\d+) (\d+);", job.wait().ok().out)
    return {way: (int(status), int(seen)) for way, status, seen in found}


def assert_same(folder, way):
    cut, whole = folder / "cut" / way, folder / "whole" / way
    assert losses(cut) == losses(whole) != [], way
    for best in {False, way == "sharded_torch" or len(list(whole.glob("checkpoints/*"))) > 1}:
        ours, theirs = (hpcload.load_checkpoint(each, best=best) for each in (cut, whole))
        for key in ours.keys() & {"own", "loader", "scheduler"}:
            np.testing.assert_equal(ours[key], theirs[key], way)
        for key, value in ours.get("model", {}).items():
            assert value.equal(theirs["model"][key])


def test_every_way_resumes_on_another_rank_count(start, tmp_path):
    def launch(ranks, prefix, ways):
        return start(SCRIPT, ranks, arguments=[f"{prefix}:{way}" for way in ways])

    ways = STOPPING + FINISHING
    outcomes(launch(1, "whole:0", ways))
    # Batch 7 is in the last epoch's evaluation, or in the second set of an earlier one.
    stopped = outcomes(job := launch(3, "cut:7", ways))
    assert {stopped[way] for way in STOPPING} == {(75, 7)}, stopped
    assert all(stopped[way][0] == 75 and stopped[way][1] >= 9 for way in FINISHING), stopped
    assert job.output(1).count("finishing the evaluation despite SIGUSR1") >= len(FINISHING)
    again = outcomes(launch(2, "cut:1", STOPPING))
    assert set(again.values()) <= {(75, 1), (75, 2)}, again
    assert not any(end for end, _ in outcomes(launch(2, "cut:0", ways)).values())
    for way in ways[:-1]:  # a resume takes up the rest of an epoch that was cut short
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
@pytest.mark.parametrize(("ahead", "last"), [(0, "000002-step-4"), (1, "000001-step-4")])
def test_a_sampler_that_runs_ahead_is_not_saved_short_of_its_end(world, folder, ahead, last):
    sampler = hpcload.Sampler(8, world.rank, world.size, global_batch_size=2)
    with hpcload.Run(world, folder, state={"sampler": sampler}) as run:
        assert len(run.preemptible([1, 2])) == 2
        batches = iter(sampler)
        for _ in range(ahead):
            next(batches)
        for _ in range(4):
            next(batches, None)
            run.step()
        with pytest.raises(TypeError, match="iterable, not int"):
            run.preemptible(3)
    assert [path.name for path in folder.glob("checkpoints/*")] == [last]
