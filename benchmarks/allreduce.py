"""The mean of freshly written float32 buffers, on one host or two, with the watchdog on."""

import numpy as np
from mpi4py import MPI

import hpcload
from benchmarks.measure import COMM, OURS, race, speed_up

PEER = "MPI_Allreduce"
SIZES = {"4 B": 2, "4 KiB": 12, "64 KiB": 16, "256 KiB": 18, "512 KiB": 19, "1 MiB": 20}
SIZES |= {"4 MiB": 22, "16 MiB": 24, "64 MiB": 26}


def compare(world: hpcload.World, label: str, nbytes: int) -> None:
    """Time one size."""
    count = nbytes // 4
    plain, theirs, other = np.ones((3, count), np.float32)
    inputs = {"plain arrays": plain}
    if world.local_size > 1:
        inputs["world.empty"] = world.empty(count)

    def in_place() -> None:
        COMM.Allreduce(MPI.IN_PLACE, theirs)
        np.multiply(theirs, 1 / world.size, out=theirs)

    def apart() -> None:
        COMM.Allreduce(theirs, other)
        np.multiply(other, 1 / world.size, out=other)

    contenders = {
        **{name: lambda a=array: world.allreduce(a, "mean") for name, array in inputs.items()},
        f"{PEER}, in place": in_place,
        f"{PEER}, two buffers": apart,
        "the bare sum, with no scaling": lambda: COMM.Allreduce(MPI.IN_PLACE, theirs),
        "limit: a plain copy": lambda: np.copyto(other, theirs),
    }
    rounds = min(max((1 << 28) // nbytes, 11), 500)
    times = race(contenders, rounds, lambda name: inputs.get(name, theirs).fill(world.rank + 1))
    where, library = "two hosts" if world.num_nodes > 1 else "one host", MPI.get_vendor()[0]
    for name, time in {name: times.pop(name) for name in inputs}.items():
        point = f"The mean on {world.size} ranks of {where}", f"{name}, {library}", label
        speed_up(f"Mean of {label}, {name}, {where}, {library}", {OURS: time, **times}, PEER, point)


with hpcload.init() as world:
    for label, shift in SIZES.items():
        compare(world, label, 1 << shift)
