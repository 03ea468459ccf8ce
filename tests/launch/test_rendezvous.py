"""Programs with no hpcload in them find each other under `hpcload launch`, as under torchrun."""

import json
import re

import pytest

# Rank 0 listens as PyTorch's store does, and the others connect. Importing torch would take longer.
MEET = """
import json, os, socket, time
env = os.environ
address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
mine = [socket.gethostname(), *(int(env[name]) for name in names.split())]
if env["RANK"] == "0":
    server = socket.create_server(("", address[1]))
    others = [json.load(server.accept()[0].makefile()) for _ in range(mine[2] - 1)]
    places = sorted([mine, *others], key=lambda place: place[1])
    print("met", json.dumps([address[0], *places]), flush=True)
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.02)
    peer.sendall(json.dumps(mine).encode())
    peer.close()
"""
STALE = {"RANK": "7", "WORLD_SIZE": "9", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}


def meetings(output):
    return [json.loads(line) for line in re.findall(r"^met (.*)", output, re.M)]


@pytest.fixture
def plain(tmp_path):
    def write(text):
        (tmp_path / "plain.py").write_text(text)
        return tmp_path / "plain.py"

    return write


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_ranks_meet_on_two_hosts_and_again_without_the_first(start, plain, mpi):
    program = MEET + "if mine[0] == 'node-b' and mine[1] == 0: os.kill(os.getpid(), 9)\n"
    program += "if mine[2] == 3: time.sleep(60)\n"
    layout = "hosts", "-n", 3, "--hosts", "node-b,node-a"
    result = start(plain(program), layout, mpi, env=STALE).wait().ok()
    both = [["node-b", 0, 3, 0, 2, 0, 2], ["node-b", 1, 3, 1, 2, 0, 2]]
    both = ["node-b", *both, ["node-a", 2, 3, 0, 1, 1, 2]]
    assert meetings(result.out) == [both, both, ["127.0.0.1", ["node-a", 0, 1, 0, 1, 0, 1]]]


def test_two_jobs_on_one_host_each_start_a_process_group(start, plain):
    program = plain(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.ones(1))\n"
        "assert dist.is_torchelastic_launched()\n"
        "print(os.environ['MASTER_ADDR'] + f' sums to {total.item()}')\n"
        "dist.destroy_process_group()\n"
    )
    jobs = [start(program, ("here", "-n", n, "--restarts", 0), env=STALE) for n in (1, 2)]
    for n, job in enumerate(jobs, 1):
        assert job.wait().ok().out.count(f"127.0.0.1 sums to {n}") == n
