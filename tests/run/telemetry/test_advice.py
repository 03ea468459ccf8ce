import pytest

from hpcload import Run
from hpcload.run.telemetry.advice import Advisor


@pytest.mark.parametrize(
    ("size", "memory", "advice"),
    [(32, 0.95, 25), (32, 0.5, 38), (32, 0.75, 32), (1, 0.99, 1), (1, 0.1, 2), (4, 0.1, 5)],
)
def test_memory_decides(size, memory, advice):
    advisor = Advisor()
    assert advisor.advise(size) is None
    advisor.read(100, memory)
    assert advisor.advise(size) == advice


def test_growth_stops_with_throughput_and_readings_are_bounded():
    advisor, size = Advisor(), 32
    for _ in range(200):
        advisor.read(min(size, 45), 0.1)
        size = advisor.advise(size)
    assert size == 54
    assert len(advisor.readings) == 100


@pytest.mark.mpi
def test_the_fullest_rank_decides(world, folder):
    with Run(world, folder, state={}) as run:
        assert run.advise_batch_size(32) is None
        run.step()
        assert run.advise_batch_size(32, memory=0.95 if world.rank == world.size - 1 else 0) == 25


@pytest.mark.mpi
def test_memory_is_held_against_slurms_limit(world, folder, monkeypatch):
    with Run(world, folder, state={}) as run:
        run.step()
        with monkeypatch.context() as patch:
            patch.setenv("SLURM_MEM_PER_NODE", "10")
            assert run.advise_batch_size(32) == 25
