"""The messages of a mean between nodes: counted on real ranks, and modelled for 1,024 nodes."""

from typing import Any

import numpy as np
from mpi4py import MPI

from benchmarks.measure import COMM, Figure
from hpcload.comm import schedules
from hpcload.comm.context import Context
from hpcload.kernels import doubling

SIZES = {"4 KiB": 1 << 12, "1 MiB": 1 << 20, "64 MiB": 1 << 26}
NODES, SECONDS_A_ROUND, BYTES_A_SECOND = 1024, 5e-6, 12.5e9


class Counting(MPI.Intracomm):
    """A real communicator, whose duplicates count what they send."""

    sent = 0

    def Isend(self, *arguments: Any) -> MPI.Request:
        Counting.sent += 1
        return super().Isend(*arguments)


def count(nodes: int) -> None:
    """Tell what the busiest of the first `nodes` ranks sends, with its sync point."""
    if not (comm := COMM.Split(0 if COMM.rank < nodes else MPI.UNDEFINED)):
        return
    context = Context(Counting(comm), 600)
    assert context.channel.topology.num_nodes == nodes
    for label, nbytes in SIZES.items():
        for algorithm in "auto", "ring":
            Counting.sent = 0
            context.allreducer.allreduce(np.ones(nbytes // 4, np.float32), "mean", algorithm)
            most = comm.allreduce(Counting.sent, MPI.MAX)
            Figure(f"{nodes} nodes, {label}, {algorithm}", most, "messages a node").tell()
    context.close()


def model(label: str, nbytes: int, algorithm: schedules.Algorithm | None) -> None:
    """Tell the time of the real schedule, if each round costs a latency and its bytes."""
    rounds = len(doubling.rounds(NODES, 0))
    if algorithm is None and nbytes <= schedules.carried_bytes(NODES, 1):
        sent = rounds * nbytes
    else:
        out, _ = (algorithm or schedules.choose(NODES, nbytes))(NODES, 0, nbytes, nbytes)
        rounds += len({message.after for message in out})
        sent = sum(message.stop - message.start for message in out)
    seconds = rounds * SECONDS_A_ROUND + sent / BYTES_A_SECOND
    work = f"Model of {NODES:,} nodes, {label}, {'ring' if algorithm else 'auto'}, {rounds} rounds"
    Figure(work, seconds * 1e3, "ms").tell()


for nodes in 2, 3, 4, 8, 12, 16:
    count(nodes)
for label, nbytes in (SIZES | {"1 GiB": 1 << 30}).items():
    for algorithm in None, schedules.ring:
        model(label, nbytes, algorithm)
