"""A second epoch and a second job with `cache_dir`, beside the same files on the local disk."""

import os
import time
from pathlib import Path

import hpcload
from benchmarks import cloud_data
from benchmarks.cloud_data import BATCH
from benchmarks.cloud_trials import LATENCIES, compare, ours
from benchmarks.measure import OURS, Figure
from tests.cloud.servers import Bucket, Request

LOCAL = "local files"


def object_reads(requests: list[Request]) -> int:
    """Count the requests for an object's bytes, which leaves out listings."""
    return sum(each.method == "GET" and "list-type" not in each.query for each in requests)


def second_epoch(bucket: Bucket, path: str | Path, **options: Path) -> tuple[float, int]:
    """Return the seconds and the object reads of a job's second epoch."""
    with (
        hpcload.Store.open(world, path, placement="mapped", **options) as store,
        hpcload.Loader(world, store, batch_size=BATCH, shuffle="blocks") as loader,
    ):
        for _ in range(2):
            bucket.requests(clear=True)
            began = time.perf_counter()
            assert sum(len(batch["x"]) for batch in loader) == len(store)
            seconds = time.perf_counter() - began
    return seconds, object_reads(bucket.requests())


def reread(work: str, bucket: Bucket, url: str, folder: Path, cache: Path) -> None:
    """The first job fills `cache`, and the later ones find it full."""
    own, reads = second_epoch(bucket, url, cache_dir=cache)
    local, _ = second_epoch(bucket, folder)
    title = f"{work}: a second epoch, with {reads} object reads"
    Figure(title, own / local, "times as long", {OURS: own, LOCAL: local}).tell()

    contenders = {
        OURS: ours(world, url, {"batch_size": BATCH}, cache_dir=cache),
        LOCAL: ours(world, folder, {"batch_size": BATCH}),
    }
    trials = compare(bucket, contenders)
    reads = object_reads(trials[OURS].requests)
    title = f"{work}: a later job's epoch, with {reads} object reads ({trials[OURS].traffic})"
    seconds = {name: each.epoch for name, each in trials.items()}
    Figure(title, seconds[OURS] / seconds[LOCAL], "times as long", seconds).tell()
    seconds = {f"{name} opens in": each.opening for name, each in trials.items()}
    ratio = trials[OURS].total / trials[LOCAL].total
    Figure(f"{work}: a later job, with opening", ratio, "times as long", seconds).tell()


with hpcload.init() as world:
    for name in cloud_data.FORMATS:
        bucket = Bucket(world)
        folder = cloud_data.write(name)
        url = bucket.upload(folder)
        for latency in LATENCIES:
            bucket.latency(latency / 1000)
            cache = Path(os.environ["SCRATCH"], f"cache-{folder.name}-{latency}")
            reread(f"{name}, {latency} ms", bucket, url, folder, cache)
        bucket.close()
