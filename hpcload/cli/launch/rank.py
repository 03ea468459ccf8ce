"""The parent of each rank: it sets the rank's variables, sends heartbeats, and reports the exit.

Launchers differ in what they say of a dead rank, and say nothing of a host that is cut off. This
runs as a script that imports nothing of hpcload, so that it adds only milliseconds to a start.
"""

import ctypes
import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress

SCRIPT = sys.executable, "-IS", __file__
PROBE = "probe"  # the argument on which it only names its host and a free port
_PR_SET_PDEATHSIG = 1
# Launchers send these to the whole process group, so the rank has them already.
_FOR_THE_RANK = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def shell_status(returncode: int) -> int:
    """Turn Python's negative code for a death by a signal into the shell's 128 plus the signal."""
    if returncode < 0:
        return 128 - returncode
    return returncode


def slurm_counts(text: str) -> list[int]:
    """Read Slurm's "2(x3),1"."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def free_port() -> int:
    """Return a port that nothing on this host uses."""
    with socket.socket() as holder:
        holder.bind(("", 0))
        return int(holder.getsockname()[1])


def _reserve(port: int) -> socket.socket:
    """Keep the kernel from giving `port` to others. PyTorch's store can still listen on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with suppress(OSError):  # only a program that needs the port should fail for it
        holder.bind(("", port))
    return holder


def place(rank_variable: str, counts: list[int]) -> dict[str, int]:
    """Return this rank's place under torchrun's names. `counts` are the ranks of each host."""
    rank = int(os.environ[rank_variable])
    if rank_variable == "SLURM_PROCID":  # Slurm has the last word on which ranks go where
        counts = slurm_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        node = int(os.environ["SLURM_NODEID"])
        local_rank = int(os.environ["SLURM_LOCALID"])
    else:
        node = 0
        local_rank = rank
        while local_rank >= counts[node]:
            local_rank -= counts[node]
            node += 1
    return {
        "RANK": rank,
        "WORLD_SIZE": sum(counts),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": counts[node],
        "GROUP_RANK": node,
        "NODE_RANK": node,
        "GROUP_WORLD_SIZE": len(counts),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": sum(counts),
    }


def _exec(command: list[str]) -> None:
    die_with_parent()
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        advice = ""
        if command[0].endswith(".py"):
            advice = " Put `python` before it."
        os.write(2, f"hpcload: {command[0]} cannot be run: {error.strerror}.{advice}\n".encode())
    os._exit(127)


def main(variable: str, rank_variable: str) -> int:
    """Run the command that the supervisor has put in `variable`, and return its status."""
    launch = json.loads(os.environ[variable])

    def tell(kind: str, **facts: int) -> None:
        news = json.dumps({"kind": kind, "host": os.uname().nodename, **facts})
        os.write(2, f"{launch['mark']}{len(news)}{news}\n".encode())

    mine = place(rank_variable, launch["counts"])
    os.environ.update({name: str(number) for name, number in mine.items()})
    threads = max(len(os.sched_getaffinity(0)) // mine["LOCAL_WORLD_SIZE"], 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    if mine["RANK"] == 0:
        _reserve(int(os.environ["MASTER_PORT"])).detach()  # open until this process ends
    die_with_parent()
    child = os.fork()
    if child == 0:
        _exec(launch["command"])
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FOR_THE_RANK, signal.SIGCHLD})
    while True:
        ended, wait_status = os.waitpid(child, os.WNOHANG)
        if ended:
            break
        if mine["LOCAL_RANK"] == 0:
            tell("alive")
        signal.sigtimedwait([signal.SIGCHLD], 1)
    status = shell_status(os.waitstatus_to_exitcode(wait_status))
    tell("exit" if status else "done", status=status)
    return status


if __name__ == "__main__":
    if sys.argv[1] == PROBE:
        os.write(2, f"hpcload host {os.uname().nodename} port {free_port()}\n".encode())
    else:
        sys.exit(main(*sys.argv[1:]))
