"""How contenders are timed, and how a job tells its figures. It needs nothing of hpcload."""

from __future__ import annotations  # Horovod is built for Python 3.9

import json
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from benchmarks import MARK

OURS = "hpcload"
FASHION = os.environ.get("DATA") or "/usr/share/datasets/fashion-mnist"
COMM = MPI.COMM_WORLD

Action = Callable[[], object]


class Figure(NamedTuple):
    """A result, and the seconds of each contender behind it."""

    work: str
    value: float
    unit: str
    seconds: Mapping[str, float] = {}
    point: tuple[str, str, str] | None = None  # on a plot: the panel, the curve and the size

    def tell(self) -> None:
        """Hand the figure to `python -m benchmarks`."""
        if COMM.rank == 0:
            print(MARK + json.dumps(self._asdict()), flush=True)


def race(
    contenders: Mapping[str, Action], rounds: int, before: Callable[[str], object] = str
) -> dict[str, float]:
    """Return each one's median seconds on the slowest rank.

    They take turns in a changing order, so that noise affects all alike, after a round that warms
    them up. `before` is given the name, and is not timed.
    """
    rounds = max(rounds // 3, 2) if "QUICK" in os.environ else rounds
    times = np.empty((rounds + 1, len(contenders)))
    turns, order = list(enumerate(contenders.items())), random.Random(0)
    for row in times:
        order.shuffle(turns)
        for k, (name, action) in turns:
            before(name)
            COMM.Barrier()
            began = time.perf_counter()
            action()
            row[k] = time.perf_counter() - began
    COMM.Allreduce(MPI.IN_PLACE, times, MPI.MAX)
    return {name: float(np.median(times[1:, k])) for k, name in enumerate(contenders)}


def speed_up(
    work: str, seconds: Mapping[str, float], peer: str, point: tuple[str, str, str] | None = None
) -> None:
    """Tell how many times as fast we are as the best contender whose name begins with `peer`."""
    best = min(time for name, time in seconds.items() if name.startswith(peer))
    Figure(work, best / seconds[OURS], f"times {peer}", seconds, point).tell()


class Peak:
    """The highest summed PSS of one node's ranks within a `with` block, from when it is made."""

    def __init__(self) -> None:
        self._pids, self._over = COMM.allgather(os.getpid()), threading.Event()
        self._idle, self.above_idle = self._now(), 0
        COMM.Barrier()

    def _now(self) -> int:
        lines = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in self._pids)
        return 1024 * sum(int(text.split("Pss:")[1].split()[0]) for text in lines)

    def _watch(self) -> None:
        while COMM.rank == 0 and not self._over.wait(0.02):
            self.above_idle = max(self.above_idle, self._now() - self._idle)

    def __enter__(self) -> None:
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        COMM.Barrier()
        self._over.set()
        self._thread.join()
        COMM.Barrier()
