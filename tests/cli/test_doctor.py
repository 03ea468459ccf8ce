import json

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
