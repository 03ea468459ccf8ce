"""Runs that count steps, keep milestones, and branch."""

import json

import pytest

from hpcload import Loader, Permutation, Run, load_checkpoint
from tests.run.test_loop import steps_kept, whole

pytestmark = pytest.mark.mpi
ORDER = [sorted(list(Permutation(10, 0, e))[k : k + 4]) for e in range(9) for k in (0, 4, 8)]


def train(world, folder, steps, skip_at=None, **options):
    loader, seen = Loader(world, range(10), global_batch_size=4, workers=0), []
    with Run(world, folder, state={"loader": loader, "seen": seen}, **options) as run:
        if run.global_step == skip_at:
            loader.skip(4)
        for batch in loader.steps(steps):
            seen.append(whole(world, batch))
            run.log({"first": seen[-1][0]})
            run.step()
    return seen


def files(folder):
    return {x: (x.stat().st_ctime_ns, x.is_file() and x.read_bytes()) for x in folder.rglob("*")}


def test_steps_count_over_jobs_and_rank_counts(world, alone, folder):
    assert train(world, folder, 3) == train(world, folder, 2) == ORDER[:3]
    assert train(world, folder, 5) == ORDER[:5]
    world.barrier()
    assert world.rank or train(alone, folder, 10) == ORDER[:10]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"save_every": 1, "keep": 2, "keep_every": 3}, [3, 6, 7, 8]),
        ({"save_every": 2, "keep": None}, [2, 4, 6, 8]),
        ({"keep": 1, "keep_every": 4}, [4, 8]),
    ],
)
def test_milestones_stay(world, folder, options, kept):
    train(world, folder, 8, save_seconds=None, **options)
    assert steps_kept(folder) == kept


def test_a_branch_rolls_back_skips_and_leaves_its_parent_alone(world, folder):
    train(world, folder / "main", 8, keep_every=2)
    [milestone] = folder.glob("main/checkpoints/*-step-2")
    before = files(folder / "main")
    for steps in 4, 6:
        seen = train(world, folder / "branch", steps, skip_at=2, start_from=milestone)
    assert seen == ORDER[:2] + ORDER[6:10] == load_checkpoint(folder / "branch")["seen"]
    lines = (folder / "branch/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["metrics"]["first"] for line in lines] == [rows[0] for rows in seen]
    assert files(folder / "main") == before


def test_finish_ends_steps_but_not_a_branch(world, folder):
    for name, origin, last in ("a", None, 2), ("a", None, 2), ("b", folder / "a", 9):
        loader = Loader(world, range(10), global_batch_size=4)
        with Run(world, folder / name, state={"loader": loader}, start_from=origin) as run:
            for _ in loader.steps(9):
                run.step()
                if run.global_step == 2:
                    run.finish()
        assert run.global_step == last
