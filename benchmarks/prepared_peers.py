"""Zephon and litdata, packing and mixing their own prepared data. Run by `prepared`, without MPI.

python -m benchmarks.prepared_peers NAME FOLDER
"""

import importlib.util
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

LENGTH = 2048
BATCH = 32
WEIGHTS = {"web": 0.7, "code": 0.3}
SCALE = float(os.environ.get("SCALE", "1"))
BATCHES = int(400 * SCALE)  # that are timed: 26M tokens, of 40M
SHARDS = 4  # a source

Variants = dict[str, Callable[[], Iterable[Any]]]


def corpus(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a source's tokens and offsets. The median document has 400 tokens."""
    rng = np.random.default_rng(list(WEIGHTS).index(name))
    lengths = rng.lognormal(6, 1, int(60_000 * SCALE * WEIGHTS[name])).astype(np.int64) + 1
    offsets = np.concatenate([[0], lengths.cumsum()])
    return rng.integers(1, 50_000, offsets[-1], np.int32), offsets


def seconds(batches: Iterable[Any]) -> float:
    """Return the time for BATCHES at the pace after the first, so that no start or end counts.

    A peer's epoch may end a little early, when one of its workers has used up a source.
    """
    arrivals = [time.perf_counter() for _ in itertools.islice(batches, BATCHES + 1)]
    assert len(arrivals) > BATCHES // 2, len(arrivals)
    return (arrivals[-1] - arrivals[0]) * BATCHES / (len(arrivals) - 1)


def best_seconds(make: Callable[[], Iterable[Any]]) -> float:
    """Return the least of up to five runs, or of as many as begin within three seconds."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 3:
        times.append(seconds(make()))
    return min(times)


def zephon(folder: Path) -> Variants:
    """Parquet shards. Its fastest packing, "wrap", splits documents at the end of each row."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    for name in WEIGHTS:
        tokens, offsets = corpus(name)
        table = pa.table({"tokens": pa.LargeListArray.from_arrays(offsets, tokens)})
        rows = -(-len(table) // SHARDS)
        (folder / name).mkdir()
        for shard in range(SHARDS):
            path = folder / name / f"{shard}.parquet"
            part = table.slice(shard * rows, rows)
            pq.write_table(part, path, 1000, compression="none", use_dictionary=False)

    def batches(runner: str, fetchers: int) -> Iterator[Any]:
        sources = [Dataset.from_path(name, str(folder / name)) for name in WEIGHTS]
        chunk = int(16384 * SCALE)  # its default, at full size
        pipeline = Pipeline(StaticMixtureWorkSource(sources, WEIGHTS, chunk_size=chunk))
        pipeline = pipeline.fetch(fetchers, 512).pack_flat(LENGTH, algorithm="wrap").batch(BATCH)
        for batch in pipeline.options(runner=runner):
            yield batch.to_training(dtype=np.int32)

    settings = ("inline", 1), ("threads", 2)
    return {f"Zephon, {runner} {n}": partial(batches, runner, n) for runner, n in settings}


def litdata(folder: Path) -> Variants:
    """Token chunks, which it cuts into blocks with no positions and no trace of the documents."""
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache, TokensLoader

    for name in WEIGHTS:
        tokens, offsets = corpus(name)
        cache = Cache(str(folder / name), chunk_bytes="32MB", item_loader=TokensLoader())
        for number, document in enumerate(np.split(tokens, offsets[1:-1])):
            cache[number] = document
        cache.done()
        cache.merge()

    def batches(workers: int, batching: str) -> Any:
        sources = [
            StreamingDataset(str(folder / name), item_loader=TokensLoader(LENGTH), shuffle=True)
            for name in WEIGHTS
        ]
        mixed = CombinedStreamingDataset(
            sources, weights=[*WEIGHTS.values()], iterate_over_all=False, batching_method=batching
        )
        return StreamingDataLoader(mixed, batch_size=BATCH, num_workers=workers)

    settings = (0, "stratified"), (0, "per_stream"), (2, "per_stream")
    return {f"litdata, {n} workers, {way}": partial(batches, n, way) for n, way in settings}


def main(peer: str, folder: str) -> None:
    """Print the best seconds of each of a peer's variants, or nothing if it is not installed."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    if importlib.util.find_spec(peer) is None:
        return
    variants = {"zephon": zephon, "litdata": litdata}[peer](Path(folder))
    times = {name: best_seconds(make) for name, make in variants.items()}
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
