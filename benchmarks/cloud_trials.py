"""How a job that reads a bucket is timed, and its traffic counted. ROUNDS sets the repeats."""

import os
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpi4py import MPI

import hpcload
from benchmarks.measure import COMM, Figure
from tests.cloud.servers import Bucket, Request

LATENCIES = 0, 50  # milliseconds added to each request
ROUNDS = int(os.environ.get("ROUNDS", 3))

Contender = Callable[[], tuple[float, float]]  # runs a job; returns the seconds of opening, epoch


class Trial(NamedTuple):
    """A whole job: the slowest rank's seconds, and all ranks' requests."""

    opening: float
    epoch: float
    requests: list[Request]

    @property
    def total(self) -> float:
        return self.opening + self.epoch

    @property
    def bytes(self) -> int:
        return sum(request.bytes for request in self.requests)

    @property
    def traffic(self) -> str:
        return f"{self.bytes / 2**20:.1f} MiB in {len(self.requests):,} requests"


def ours(
    world: hpcload.World,
    path: str | Path,
    loader_options: Mapping[str, Any],
    **store_options: Any,
) -> Contender:
    """Return a job of one epoch. Making the loader counts as part of the epoch."""

    def run() -> tuple[float, float]:
        began = time.perf_counter()
        with hpcload.Store.open(world, path, placement="mapped", **store_options) as store:
            opened = time.perf_counter()
            with hpcload.Loader(world, store, shuffle="blocks", **loader_options) as loader:
                for _ in loader.epochs(1):  # or it would begin to read the next
                    count = sum(len(next(iter(batch.values()))) for batch in loader)
                ended = time.perf_counter()
            assert COMM.allreduce(count) == len(store)
        return opened - began, ended - opened

    return run


def trial(bucket: Bucket, contender: Contender) -> Trial:
    """Run a job once. Collective."""
    bucket.requests(clear=True)
    opening, epoch = contender()
    opening = COMM.allreduce(opening, MPI.MAX)
    epoch = COMM.allreduce(epoch, MPI.MAX)
    return Trial(opening, epoch, bucket.requests())


def compare(bucket: Bucket, contenders: Mapping[str, Contender]) -> dict[str, Trial]:
    """Return the median trial of each contender. Collective.

    Names that agree up to a comma are settings of one contender. A first round warms all up and
    picks its fastest setting, which then takes turns with the others in a changing order.
    """
    first = {name: trial(bucket, contender) for name, contender in contenders.items()}
    fastest: dict[str, str] = {}
    for name in sorted(first, key=lambda name: first[name].epoch):
        fastest.setdefault(name.split(",")[0], name)
    trials: dict[str, list[Trial]] = {name: [] for name in first if name in fastest.values()}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name in order.sample(list(trials), len(trials)):
            trials[name].append(trial(bucket, contenders[name]))
    return {
        name: sorted(each, key=lambda one: one.total)[ROUNDS // 2] for name, each in trials.items()
    }


def named(trials: Mapping[str, Trial], contender: str) -> str:
    """Return the name of the setting that `compare` chose."""
    return next(name for name in trials if name.split(",")[0] == contender)


def tell_speed(work: str, trials: Mapping[str, Trial], own: str, peer: str) -> None:
    """Tell how many times as fast we are, over the epoch and with the opening, and the traffic."""
    setting = named(trials, peer)
    mine = trials[own]
    theirs = trials[setting]
    seconds = {own: mine.epoch, setting: theirs.epoch}
    Figure(f"{work}: the epoch", theirs.epoch / mine.epoch, f"times {peer}", seconds).tell()
    seconds = {f"{own} opens in": mine.opening, f"{peer} opens in": theirs.opening}
    Figure(f"{work}: with opening", theirs.total / mine.total, f"times {peer}", seconds).tell()
    traffic = f"{work}: {mine.traffic}, against {theirs.traffic}"
    Figure(traffic, mine.bytes / theirs.bytes, f"times the bytes of {peer}").tell()
