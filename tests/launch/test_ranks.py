"""Run every test that is marked `mpi`, through pytest-mpi."""

import pytest

from tests.cluster import launch

ALL = "comm", "data", "exchange", "run", "torch"
SUMS = "comm", "exchange"  # quick, and where a layout matters most
LAYOUTS = {
    ("mpich", "1"): ("comm", "data", "exchange"),  # runs and PyTorch have a one-rank reference
    ("mpich", "2"): ALL,
    ("mpich", "2+1"): ALL,
    ("openmpi", "2+2"): ALL,
    ("openmpi", "3"): SUMS,
    ("openmpi", "4"): SUMS,
    ("openmpi", "1+1"): SUMS,
}
PYTEST = ["-m", "pytest", "--with-mpi", "-m", "mpi", "-q", "-s", "-p", "no:cacheprovider"]


@pytest.mark.parametrize(("mpi", "layout"), LAYOUTS)
def test_on_ranks(mpi, layout):
    if reason := launch.unavailable(mpi, layout):
        pytest.skip(reason)
    folders = [f"tests/{name}" for name in LAYOUTS[mpi, layout]]
    result = launch.Job([*PYTEST, *folders], layout, mpi, {"LAYOUT": layout}).wait(400).ok()
    assert result.out.count(" passed") == sum(map(int, layout.split("+")))


def test_a_failure_on_one_rank_ends_the_run_with_its_traceback(tmp_path):
    (tmp_path / "test_odd.py").write_text(
        "import pytest\n"
        "@pytest.mark.mpi\n"
        "def test_odd(world):\n"
        "    assert world.rank == 0\n"
        "    world.barrier()\n"
    )
    result = launch.Job([*PYTEST, "-p", "tests.conftest", tmp_path]).wait(60)
    assert result.status != 0
    assert "failed on rank 1" in result.err
    assert "assert 1 == 0" in result.err
