"""Whatever the shape of its loop, a job that is killed and run again ends as an unbroken one.

`PROGRAMS=100:400` chooses other seeds.
"""

import os
import shutil

import pytest

from tests.run.programs import Program, Shape

pytestmark = [pytest.mark.mpi, pytest.mark.slow]
SEEDS = range(*map(int, (os.environ.get("PROGRAMS") or "0:16").split(":")))


class Kills:
    """Copies a run's folder whenever a kill would leave other checkpoints than the last."""

    def __init__(self, world, folder):
        self.world = world
        self.folder = folder
        self.copies = []
        self.seen = None

    def __call__(self, run):
        run._checkpointer.wait()
        if self.world.rank == 0:
            found = {x: x.read_bytes() for x in run.directory.glob("checkpoints/**/manifest.json")}
            if found != self.seen:
                self.copies.append(self.folder / f"killed-{len(self.copies)}-{run.global_step}")
                shutil.copytree(run.directory, self.copies[-1])
            self.seen = found
        self.world.barrier()


def logged(folder):
    return (folder / "metrics.jsonl").read_text()


def killed_everywhere(world, shape, folder, run):
    """Run a job that saves at every step. Return its result and draws, and what kills leave."""
    kills = Kills(world, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hpcload.run.leaders._MOST_WAITED", 0 if shape.urgent else 100)
        program = Program(world, shape, kills)
        result = program.job(run, save_every=1, save_seconds=None, keep=1)
    return result, program.own["draws"].splitlines(), world.broadcast(kills.copies)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_program_ends_as_an_unbroken_one(world, alone, folder, seed):
    shape = Shape.draw(seed)
    whole = folder / f"whole-{world.rank}"
    expected = Program(alone, shape).job(whole, save_seconds=None)

    result, draws, copies = killed_everywhere(world, shape, folder / "first", folder / "saving")
    assert result == expected, shape
    assert len(copies) > 1, "it must save, or a rerun has nothing to get wrong"

    # One rerun is killed everywhere again, on all ranks. The others each have one rank.
    middle = copies.pop(len(copies) // 2)
    result, draws_again, more = killed_everywhere(world, shape, folder / "second", middle)
    assert result == expected, (shape, middle.name)
    assert draws_again == draws, (shape, middle.name)
    for copy in [*copies, *more[1:3]][world.rank :: world.size]:
        assert Program(alone, shape).job(copy, save_seconds=None) == expected, (shape, copy.name)
        assert logged(copy) == logged(whole), (shape, copy.name)
