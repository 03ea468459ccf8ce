"""A first epoch from S3, beside the usual loader of each format. PART is jpegs, Parquet or Zarr.

A peer is raced if it imports, also from the folders that PEERS lists; `datasets` needs s3fs.
IMAGES sets the number of JPEGs, a multiple of 256. With few, the start of a peer's workers weighs
much, so quote figures from 8,192 or more.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import hpcload
from benchmarks import cloud_data
from benchmarks.cloud_trials import LATENCIES, Contender, compare, ours, tell_speed
from benchmarks.measure import OURS, Figure
from tests.cloud.servers import Bucket

SCRATCH = Path(os.environ["SCRATCH"])


@contextlib.contextmanager
def peer(name: str, url: str, rows: int) -> Iterator[dict[str, Contender]]:
    """Yield a peer's settings, which a process of its own runs, with its own versions and forks."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), os.environ.get("PEERS")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    line = [sys.executable, "-m", "benchmarks.cloud_peers", name, url]
    pipe = subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, env=env) as process:

        def run(setting: str) -> tuple[float, float]:
            print(setting, file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            assert result["rows"] == rows
            return result["opening"], result["epoch"]

        settings = json.loads(process.stdout.readline())
        if not settings:
            Figure(f"{name} is left out: it does not import", 0, "runs").tell()
        yield {f"{name}, {setting}": partial(run, setting) for setting in settings}


def race(bucket: Bucket, works: dict[str, str], contenders: dict[str, Contender]) -> None:
    """Race each of our contenders, which `works` describes, against each peer."""
    peers = sorted({name.split(",")[0] for name in contenders} - set(works))
    for latency in LATENCIES:
        bucket.latency(latency / 1000)
        trials = compare(bucket, contenders)
        for own, work in works.items():
            for name in peers:
                tell_speed(f"{work}, {latency} ms", trials, own, name)


def arrays(bucket: Bucket, format_name: str, peer_name: str) -> None:
    """Rows as they are stored."""
    url = bucket.upload(cloud_data.write(format_name))
    own = {OURS: ours(world, url, {"batch_size": cloud_data.BATCH})}
    with peer(peer_name, url, cloud_data.ROWS) as theirs:
        race(bucket, {OURS: format_name}, own | theirs)


def images(bucket: Bucket) -> None:
    """Decode, random resized crop and flip. litdata's conversion is not timed."""
    from benchmarks import jpegs

    jpegs.write(SCRATCH)
    for path in SCRATCH.glob("*.tar"):
        bucket.upload(path, f"tars/{path.name}")
    tars = f"{bucket.url}tars/"
    objects = bucket.upload(SCRATCH / "folder")
    steps = [hpcload.decode_image(), hpcload.random_resized_crop(jpegs.SIDE), hpcload.random_flip()]

    def job(url: str, field: str) -> Contender:
        options = {"batch_size": jpegs.BATCH, "transform": {field: steps}}
        return ours(world, url, options)

    single = f"{OURS} on single objects"
    own = {OURS: job(tars, "jpg"), single: job(objects, "image")}
    with (
        peer("webdataset", tars, jpegs.COUNT) as webdataset,
        peer("litdata", f"{bucket.url}converted", jpegs.COUNT) as litdata,
    ):
        if litdata:
            bucket.upload(SCRATCH / "converted")
        works = {OURS: "JPEGs from tars", single: "JPEGs from single objects"}
        race(bucket, works, own | webdataset | litdata)


with hpcload.init() as world, contextlib.closing(Bucket(world)) as bucket:
    {
        "jpegs": lambda: images(bucket),
        "Parquet": lambda: arrays(bucket, "Parquet", "datasets"),
        "Zarr": lambda: arrays(bucket, "Zarr", "xbatcher"),
    }[os.environ["PART"]]()
