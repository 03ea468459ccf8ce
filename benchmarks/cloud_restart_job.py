"""A job that `cloud_restart` starts. It takes one batch, and leaves a position in mid-epoch.

python -m benchmarks.cloud_restart_job URL FOLDER
"""

import json
import sys
import time
from pathlib import Path

import boto3  # noqa: F401  Imports are not timed.
import obstore  # noqa: F401
from mpi4py import MPI  # noqa: F401

import hpcload

url = sys.argv[1]
cache = Path(sys.argv[2], "cache")
position = Path(sys.argv[2], "position.json")

began = time.perf_counter()
with (
    hpcload.init() as world,
    hpcload.Store.open(world, url, placement="mapped", cache_dir=cache) as store,
):
    opened = time.perf_counter()
    with hpcload.Loader(world, store, batch_size=256, shuffle="blocks") as loader:
        if position.exists():
            loader.load_state_dict(json.loads(position.read_text()))
        batches = iter(loader)
        next(batches)
        ended = time.perf_counter()
        loader.skip(len(loader) // 3)
        position.write_text(json.dumps(loader.state_dict()))
    print(json.dumps({"rows": len(store), "opening": opened - began, "batch": ended - opened}))
