"""How many simulated accelerators one rank keeps 90% busy, beside DataLoader.

The sample sizes, batch sizes and step times are MLPerf Storage 1.0's, for an H100. As there, a step
is a sleep, and samples are read but not decoded. Unlike there, the files are in the page cache, and
n accelerators are one loop whose steps take 1/n of the time. So this is no MLPerf result.
"""

import io
import os
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, get_worker_info

import hpcload
from benchmarks.measure import OURS, Figure

BUSY = 0.9
TRIAL_SECONDS = 1.5
LEAST_STEPS = 12
WARM_STEPS = 6  # by which any batches that were ready beforehand have been used
DATA_BYTES = 1 << 30
FOLDER = Path(os.environ["SCRATCH"])

Place = tuple[Path, int]  # a file, and where a sample begins in it


class Workload(NamedTuple):
    sample_bytes: int
    samples_a_file: int
    batch: int
    step_seconds: float


WORKLOADS = {
    "ResNet-50": Workload(114_660, 1251, 400, 0.224),
    "CosmoFlow": Workload(2_828_486, 1, 1, 0.0035),
}


def write(folder: Path, work: Workload) -> list[Place]:
    """Write tar shards in place of TFRecord's, or else one file for each sample."""
    sample = np.random.default_rng(0).bytes(work.sample_bytes)
    places = []
    folder.mkdir()
    for number in range(DATA_BYTES // (work.sample_bytes * work.samples_a_file)):
        if work.samples_a_file == 1:
            places.append((folder / f"{number}.record", 0))
            places[-1][0].write_bytes(sample)
            continue
        path = folder / f"{number}.tar"
        with tarfile.open(path, "w") as archive:
            for k in range(work.samples_a_file):
                member = tarfile.TarInfo(f"{number}-{k}.record")
                member.size = len(sample)
                archive.addfile(member, io.BytesIO(sample))
        with tarfile.open(path) as archive:
            places += [(path, member.offset_data) for member in archive]
    return places


class Records:
    """Reads each sample straight into the batch, which in a worker is shared memory."""

    def __init__(self, places: list[Place], sample_bytes: int) -> None:
        self.places = places
        self.sample_bytes = sample_bytes

    def __len__(self) -> int:
        return len(self.places)

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        batch = torch.empty((len(rows), self.sample_bytes), dtype=torch.uint8)
        if get_worker_info():
            batch.set_(torch.UntypedStorage._new_shared(batch.nbytes), 0, batch.shape)
        for row, target in zip(rows, batch.numpy(), strict=True):
            path, offset = self.places[row]
            with open(path, "rb", buffering=0) as file:
                os.preadv(file.fileno(), [target], offset)
        return batch


def busy(batches: Iterator[Any], step_seconds: float) -> float:
    """Return the share of the time that the steps would fill."""
    for _ in range(WARM_STEPS):
        next(batches)
        time.sleep(step_seconds)
    steps = 0
    began = time.perf_counter()
    while steps < LEAST_STEPS or time.perf_counter() - began < TRIAL_SECONDS:
        next(batches)
        time.sleep(step_seconds)
        steps += 1
    return steps * step_seconds / (time.perf_counter() - began)


def most(batches: Callable[[], Iterator[Any]], step_seconds: float) -> int:
    """Return the most accelerators that stay busy, by doubling and then by bisection."""
    passed = 0
    failed = None
    while failed is None or failed - passed > 1:
        count = max(2 * passed, 1) if failed is None else (passed + failed) // 2
        if busy(batches(), step_seconds / count) >= BUSY:
            passed = count
        else:
            failed = count
    return passed


def compare(world: hpcload.World, name: str, work: Workload) -> None:
    folder = FOLDER / name
    places = write(folder, work)
    with hpcload.Store.open(world, folder, placement="mapped") as store:

        def ours() -> Iterator[Any]:
            return iter(hpcload.Loader(world, store, batch_size=work.batch).steps(10**9))

        counts = {OURS: most(ours, work.step_seconds)}
    data = Records(places, work.sample_bytes)
    for workers in 1, 2:
        loader = DataLoader(
            data,
            work.batch,
            sampler=RandomSampler(data, num_samples=10**9),
            num_workers=workers,
            collate_fn=lambda batch: batch,
        )
        counts[f"DataLoader, workers: {workers}"] = most(loader.__iter__, work.step_seconds)
    for contender, count in counts.items():
        Figure(f"{name}, {contender}", count, "accelerators 90% busy").tell()


torch.set_num_threads(1)
with hpcload.init() as world:
    for name, work in WORKLOADS.items():
        compare(world, name, work)
