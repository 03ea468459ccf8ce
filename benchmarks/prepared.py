"""Training from folders that `map(to=)` has written: the next job's start, and tokens a second.

Zephon and litdata are raced if they import, also from the folders that PEERS lists. SCALE shrinks
the data.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hpcload
from benchmarks.measure import OURS, Figure, race, speed_up
from benchmarks.prepared_peers import BATCH, BATCHES, LENGTH, SCALE, WEIGHTS, best_seconds, corpus
from hpcload.store.ragged import offsets_of

END = 0


def _blank_documents(rows: dict[str, Any]) -> dict[str, Any]:
    offsets = offsets_of(rows["length"])
    return {"tokens": hpcload.Ragged(np.ones(offsets[-1], np.uint16), offsets)}


def next_job(folder: Path) -> None:
    """The documents are short, 50 tokens on average, so that they take only 1 GB of disk."""
    count = int(10**7 * SCALE)
    lengths = np.random.default_rng(0).lognormal(3.4, 1, count).astype(np.int32) + 1
    with hpcload.Store.from_arrays(world, {"length": lengths}) as source:
        source.map(_blank_documents, to=folder, batch_size=16384).close()

    def start() -> None:
        with hpcload.Store.open(world, folder) as store:
            packed = store.packed("tokens", LENGTH, separator=END)
            next(iter(hpcload.Loader(world, packed, batch_size=BATCH)))

    times = race({OURS: start}, 3)
    Figure(f"From Store.open to a packed batch, {count:,} documents", times[OURS], "s").tell()


def _peer_times(peer: str) -> dict[str, float]:
    paths = [os.environ.get(name) for name in ("PYTHONPATH", "PEERS")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "benchmarks.prepared_peers", peer, folder]
        output = subprocess.check_output(line, text=True, timeout=600, env=env)
    return json.loads(output.splitlines()[-1]) if output else {}


def _batches(folder: Path, **options: Any) -> hpcload.Loader:
    """Open the folders anew, as the peers do, so that no run finds their pages mapped."""
    stores = {name: hpcload.Store.open(world, folder / name) for name in WEIGHTS}
    sources = {name: store.packed("tokens", LENGTH) for name, store in stores.items()}
    return hpcload.Loader(world, hpcload.mix(sources, WEIGHTS), batch_size=BATCH, **options)


def rate(folder: Path) -> None:
    """Ours keeps documents whole, and shuffles all rows. The peers get their cheapest ways."""
    for name in WEIGHTS:
        with hpcload.Store.from_arrays(world, {"tokens": hpcload.Ragged(*corpus(name))}) as source:
            source.map(lambda rows: rows, to=folder / name).close()
    ours = {
        work: best_seconds(partial(_batches, folder, **options))
        for work, options in (("Packed and mixed", {}), ("The same, workers=0", {"workers": 0}))
    }
    for work, taken in ours.items():
        Figure(work, BATCHES * BATCH * LENGTH / taken / 1e6, "M tokens/s").tell()
    for peer in "Zephon", "litdata":
        times = _peer_times(peer.lower())
        if times:
            for work, taken in ours.items():
                speed_up(work, {OURS: taken, **times}, peer)


with hpcload.init() as world:
    for work in next_job, rate:
        with tempfile.TemporaryDirectory() as scratch:
            work(Path(scratch, "prepared"))
