import json

import pytest

from hpcload.cli import survey
from tests.cluster.launch import BIN


def test_it_measures_two_nodes(start):
    found = json.loads(
        start(BIN / "hpcload", "2+1", arguments=["doctor", "--json"]).wait().ok().out
    )
    assert found["mpi"]["thread_level"] == "MPI_THREAD_MULTIPLE"
    assert sorted(len(host["ranks"]) for host in found["hosts"]) == [1, 2]
    assert found["one_sided"]["remote"] and all(each["seconds"] for each in found["allreduce"])
    assert any("unequal rank counts" in line for line in found["advice"])


def test_without_a_launcher_it_says_to_use_one(command):
    done = command("doctor")
    assert done.returncode == 0 and "This is one rank" in done.stdout
    for topic in "MPI", "binding", "NUMA", "memory", "GPUs", "RDMA", "One-sided":
        assert topic in done.stdout


def test_it_says_that_a_wheel_wins_and_counts_the_jobs_gpus(command, tmp_path, monkeypatch):
    (tmp_path / "libmpi.so.40").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    out = command("doctor").stdout
    assert f"The mpich wheel wins over the MPI in {tmp_path}" in out
    assert "the job has 2 GPUs and 1 ranks" in out


@pytest.mark.mpi
def test_slingshot_is_a_fabric(world, tmp_path, monkeypatch):
    (tmp_path / "cxi/cxi0").mkdir(parents=True)
    monkeypatch.setattr(survey, "_CLASSES", tmp_path)
    assert [host["rdma_devices"] for host in survey._hosts(world)] == [["cxi0"]] * world.num_nodes


def test_it_says_what_debians_open_mpi_needs(start):
    out = start(BIN / "hpcload", "1+1", "debian", ["doctor"]).wait().ok().out
    assert "One-sided  refused" in out and "--mca osc ucx" in out and "wheel" not in out
