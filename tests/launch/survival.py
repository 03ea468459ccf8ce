"""The faults that `hpcload launch` must survive, for the tests of each launcher."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.launch.trained import losses, weights

FAULTY = Path(__file__).with_name("faulty.py")
KILLED = "a rank on node-{} was killed by SIGKILL"
SCENARIOS = {  # options, faults, the causes, and what is left
    "kills": (
        ("--min-nodes", 2, "--restarts", 4),
        ["kill:3:4", "kill:2:start", "kill:0:8", "save:0:10"],
        [KILLED.format(host) for host in "bbaa"],
        "4 ranks on 2 nodes",
    ),
    "host": (
        ("--host-timeout", 4),
        ["host:2:7"],
        ["node-b stopped answering"],
        "2 ranks on 1 nodes",
    ),
    "link": (
        ("--host-timeout", 4),
        ["link:2:7"],
        ["node-b stopped answering"],
        "2 ranks on 1 nodes",
    ),
}


def cases(*quick):
    """Run a test on the `quick` pairs of an MPI and a scenario, or on all if KILLS is set."""
    every = list(itertools.product(["mpich", "openmpi"], SCENARIOS))
    return pytest.mark.parametrize(("mpi", "scenario"), every if os.environ.get("KILLS") else quick)


@functools.cache
def unbroken():
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, FAULTY, f"{folder}/run"]
        out = subprocess.check_output(line, text=True, timeout=60)
        return weights(out), losses(Path(folder, "run"))


def restarts(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "restart"]


def survive(start, folder, where, mpi, scenario):
    options, faults, causes, left = SCENARIOS[scenario]
    result = start(FAULTY, (where, "-n", 4, *options), mpi, ["run", *faults]).wait().ok()
    assert left in result.out, str(result)
    assert (weights(result.out), losses(folder / "run")) == unbroken()
    told = [event["cause"] for event in restarts(folder / "run")]
    assert set(told) & set(causes), str(result)
    for found, cause in zip(told, causes, strict=True):
        # On a busy machine MPI may end the job before the news of a kill is out.
        assert found == cause or ("SIGKILL" in cause and "with status" in found), str(result)
    assert "\x1e" not in result.err
