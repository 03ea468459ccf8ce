"""MPI tests are selected and reported one by one."""

import subprocess
import sys

from tests.cluster.launch import ROOT

TESTS = """
import os, pytest
pytestmark = [pytest.mark.mpi, pytest.mark.slow]

def note(world):
    if world.rank == 0:
        print(os.getpid(), file=open(__file__ + ".pids", "a"))

def test_first(world): note(world)
def test_second(world): note(world)
def test_unwanted(world): note(world)
def test_across(nodes): pass
def test_odd(world):
    assert world.rank == 0
    world.barrier()
def test_after(world): note(world)
"""


def test_a_layout_takes_one_launch_and_a_failure_on_one_rank_shows_its_traceback(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "pytest.ini").touch()
    line = [sys.executable, "-m", "pytest", "-v", "-p", "tests.conftest", "--layout=mpich-2"]
    line += ["-k", "not unwanted", tmp_path]
    out = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=200).stdout
    for name in "first", "second", "after":
        assert f"test_{name}[mpich-2] PASSED" in out
    assert "test_across[mpich-2] SKIPPED" in out and "test_odd[mpich-2] FAILED" in out
    assert "failed on rank 1" in out and "assert 1 == 0" in out
    first, second, after = (tmp_path / "test_some.py.pids").read_text().split()
    assert first == second != after
