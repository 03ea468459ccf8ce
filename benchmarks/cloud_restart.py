"""The first batch of a job, and of its restart, over many tar members in S3 with `cache_dir`.

MEMBERS sets their number. Each takes 1 KiB of the server's memory.
"""

import json
import os
from pathlib import Path

from benchmarks import cloud_data
from benchmarks.cloud_trials import LATENCIES, trial
from benchmarks.measure import Figure
from tests.cloud.servers import Bucket
from tests.cluster import launch

SHARDS = 16
MEMBERS = int(os.environ.get("MEMBERS", 1_000_000)) // SHARDS * SHARDS


def first_batch(work: str, bucket: Bucket, folder: Path) -> None:
    """Start a job, whose process has nothing of the last one in its memory."""

    def job() -> tuple[float, float]:
        line = ["-m", "benchmarks.cloud_restart_job", bucket.url, folder]
        result = json.loads(launch.Job(line, 1).wait(400).ok().out.splitlines()[-1])
        assert result["rows"] == MEMBERS
        return result["opening"], result["batch"]

    result = trial(bucket, job)
    seconds = {"opening": result.opening, "the first batch": result.epoch}
    Figure(f"{work} ({result.traffic})", result.total, "s", seconds).tell()


bucket = Bucket()
size = MEMBERS // SHARDS
for shard in range(SHARDS):
    bucket.put(f"{shard:02}.tar", cloud_data.small_members(shard * size, size))
for latency in LATENCIES:
    bucket.latency(latency / 1000)
    folder = Path(os.environ["SCRATCH"], str(latency))
    folder.mkdir()
    for start in "the first start", "a restart":
        first_batch(f"{MEMBERS:,} tar members, {latency} ms: {start}", bucket, folder)
bucket.close()
