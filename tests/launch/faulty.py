"""A training job in which each start meets the next of some faults: faulty.py FOLDER [FAULT...]

A fault is KIND:RANK:STEP. The kinds "host" and "link" are for tests/cluster/hosts alone.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import hpcload
from hpcload.checkpoint import format as checkpoint

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.models import InNumpy


def kill(*_):
    signal.raise_signal(signal.SIGKILL)


def test_host():
    assert Path("/run/hosts", socket.gethostname()).exists()
    return socket.gethostname()


def kill_host():
    test_host()
    network, others = os.readlink("/proc/self/ns/net"), []
    for link in Path("/proc").glob("[0-9]*/ns/net"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == network and int(link.parts[2]) != os.getpid():
                os.kill(int(link.parts[2]), signal.SIGSTOP)  # so that none has a last word
                others.append(int(link.parts[2]))
    for pid in others:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    kill()


def cut_link():
    switch = "nsenter", "--target", "1", "--net"
    subprocess.run([*switch, "/sbin/ip", "link", "set", test_host(), "nomaster"], check=True)


FAULTS = {
    "kill": kill,
    "save": lambda: setattr(checkpoint, "write_manifest", kill),  # its parts are written by then
    "host": kill_host,
    "link": cut_link,
    "hang": lambda: time.sleep(999),
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
}

folder, *faults = sys.argv[1:]
with hpcload.init(timeout=float(os.environ.get("TIMEOUT", 600))) as world:
    starts = Path(f"{folder}.starts")
    number = world.broadcast(len(starts.read_text()) if starts.exists() else 0)
    if world.rank == 0:
        starts.write_text("." * (number + 1))
    world.barrier()
    kind, rank, at = faults[number].split(":") if number < len(faults) else ("", -1, "")

    def meet(step):
        if (int(rank), at) == (world.rank, str(step)):
            FAULTS[kind]()

    model = InNumpy(world, True, "sharded")
    meet("start")
    with hpcload.Run(world, folder, state=model.state, save_every=3) as run:
        for _ in model.loader.epochs(5):
            for batch in model.loader:
                meet(run.global_step)
                model.step(batch, run.log)
                run.step()
    if world.rank == 0:
        print(f"{world.size} ranks on {world.num_nodes} nodes: weights {model.weights()}")
