"""The mean of freshly written float32 buffers, with the watchdog on as it always is."""

import numpy as np
from mpi4py import MPI

import hpcload
from benchmarks.measure import COMM, OURS, Figure, race, speed_up

PEER = "MPI_Allreduce"
SIZES = {"4 KiB": 12, "256 KiB": 18, "1 MiB": 20, "4 MiB": 22, "16 MiB": 24, "64 MiB": 26}


def compare(world: hpcload.World, label: str, nbytes: int) -> None:
    """Time one size."""
    count = nbytes // 4
    shared, plain, theirs, other = world.empty(count), *np.ones((3, count), np.float32)

    def in_place() -> None:
        COMM.Allreduce(MPI.IN_PLACE, theirs)
        np.multiply(theirs, 1 / world.size, out=theirs)

    def apart() -> None:
        COMM.Allreduce(theirs, other)
        np.multiply(other, 1 / world.size, out=other)

    contenders = {
        "shared": lambda: world.allreduce(shared, "mean"),
        "plain": lambda: world.allreduce(plain, "mean"),
        f"{PEER}, in place": in_place,
        f"{PEER}, two buffers": apart,
        "limit: a plain copy": lambda: np.copyto(other, theirs),
    }
    if nbytes == 4096:
        contenders[f"{PEER}, bare"] = lambda: COMM.Allreduce(MPI.IN_PLACE, theirs)
    inputs = {"shared": shared, "plain": plain}
    rounds = min(max((1 << 30) // nbytes, 25), 1000)
    times = race(contenders, rounds, lambda name: inputs.get(name, theirs).fill(world.rank + 1))
    ours = {name: times.pop(name) for name in inputs}
    where = f"{label}, {MPI.get_vendor()[0]}"
    if nbytes == 4096:
        bare = times[f"{PEER}, bare"]
        seconds = {OURS: ours["plain"], f"{PEER}, bare": bare}
        extra = (ours["plain"] - bare) * 1e6
        Figure(f"Mean of plain arrays, {where}", extra, "µs over MPI", None, 5, seconds).tell()
        return
    speed_up(f"Mean of world.empty buffers, {where}", {OURS: ours["shared"], **times}, PEER, 4)
    least = 2 if label == "64 MiB" else 1
    speed_up(f"Mean of plain arrays, {where}", {OURS: ours["plain"], **times}, PEER, least)


with hpcload.init() as world:
    for label, shift in SIZES.items():
        compare(world, label, 1 << shift)
