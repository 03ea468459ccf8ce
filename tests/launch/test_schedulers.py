"""PBS, LSF, Grid Engine and PALS, against stand-ins."""

import sys

import pytest

from hpcload.cli.launch.allocation import allocated_ranks
from hpcload.cli.launch.choice import mpich_launcher
from hpcload.cli.launch.hosts import Hosts
from hpcload.cli.launch.job import Job
from hpcload.cli.launch.news import new_mark
from hpcload.comm.torchrun.place import find_place
from hpcload.errors import ArgumentError, HpcloadError

PALS = """
import argparse, os, subprocess
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--cpu-bind", choices=["none"], required=True)
parser.add_argument("--no-transfer", action="store_true", required=True)
parser.add_argument("--hosts", required=True)
parser.add_argument("--ppn", type=int, required=True)
parser.add_argument("-n", type=int, required=True)
parser.add_argument("command", nargs=argparse.REMAINDER)
given = parser.parse_args()
for rank in range(given.n):
    host = given.hosts.split(",")[rank // given.ppn]
    env = {**os.environ, "PALS_RANKID": str(rank), "ON": host}
    subprocess.run(given.command, env=env, check=True)
"""


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PBS_NODEFILE", "b.site\r\na\nb.site\n\n"),
        ("PE_HOSTFILE", "b.site 1 all.q@b UNDEFINED\na 1 all.q@a 0,0\nb.site 1 long.q@b <NULL>\n"),
        ("LSB_MCPU_HOSTS", "b.site 2 a 1 "),
    ],
)
def test_the_hosts_of_a_job(monkeypatch, tmp_path, variable, text):
    (tmp_path / "hosts").write_text(text)
    monkeypatch.setenv(variable, str(tmp_path / "hosts") if "FILE" in variable else text)
    assert list(allocated_ranks().items()) == [("b.site", 2), ("a", 1)]
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    with pytest.raises(HpcloadError, match=variable):
        allocated_ranks()


def test_pals_starts_each_rank_on_its_host(tmp_path):
    program = tmp_path / "pals/1.4/bin/mpiexec"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable} -IS{PALS}")
    program.chmod(0o755)
    launcher = mpich_launcher(str(program))
    hosts = Hosts(launcher, {"a": 2, "b": 1}, 1, 20, lambda: False)
    assert hosts.choose([], []) == []
    command = ["sh", "-c", 'echo $ON $RANK $LOCAL_RANK $GROUP_RANK >> "$0"', str(tmp_path / "out")]
    told = {"command": command, "counts": [2, 1], "mark": new_mark()}
    assert Job(launcher, hosts, told, {"MASTER_PORT": "0"}).wait().status == 0
    assert (tmp_path / "out").read_text() == "a 0 0 0\na 1 1 0\nb 2 0 1\n"
    with pytest.raises(ArgumentError, match="multiple of 3"):
        launcher.line({"a": 2, "b": 1, "c": 1}, [])


def test_under_pals_init_leaves_the_ranks_to_mpi(monkeypatch):
    variables = {"PALS_RANKID": "1", "RANK": "1", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "hpcload-0a1b"}
    monkeypatch.setattr("os.environ", variables)
    assert find_place() is None


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_pbs_job_uses_all_its_hosts(start, tmp_path, mpi):
    (tmp_path / "nodes").write_text("node-a\nnode-b\nnode-b\n")
    program = "print(f'{os.uname().nodename} of {hpcload.init().size}')"
    env = {"PBS_NODEFILE": str(tmp_path / "nodes")}
    out = start(program, ("pbs",), mpi, env=env).wait().ok().out
    assert out.count("node-a of 3") == 1 and out.count("node-b of 3") == 2
