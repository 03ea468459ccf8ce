"""The peers that read a bucket, each in several settings. Run by `cloud_loaders`, without MPI.

    python -m benchmarks.cloud_peers NAME URL

It prints the settings' names, then runs a job for each name that it reads. A setting opens the
data and returns an epoch's batches. Starting worker processes counts as part of the epoch.
"""

import gc
import importlib.util
import json
import os
import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks import jpegs
from benchmarks.cloud_data import BATCH, CHUNK, ROW_BYTES

CORES = len(os.sched_getaffinity(0))
SCRATCH = Path(os.environ["SCRATCH"])

Settings = dict[str, Callable[[], Iterable[Any]]]
Share = Callable[[int, int], Iterable[Any]]  # the batches of one worker, of so many


class InProcesses(IterableDataset):
    def __init__(self, share: Share) -> None:
        self._share = share

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        return iter(self._share(worker.id, worker.num_workers))


def in_processes(share: Share, count: int) -> Iterable[Any]:
    """Return the batches that DataLoader's workers make."""
    return DataLoader(InProcesses(share), batch_size=None, num_workers=count)


def in_threads(share: Share, count: int) -> Iterator[Any]:
    """Yield the batches that threads make, which spares a copy."""
    batches: queue.Queue[Any] = queue.Queue(4 * count)

    def work(number: int) -> None:
        try:
            for batch in share(number, count):
                batches.put(batch)
        finally:
            batches.put(None)

    with ThreadPoolExecutor(count) as pool:
        results = pool.map(work, range(count))
        for _ in range(count):
            while (batch := batches.get()) is not None:
                yield batch
        list(results)


def _image_batch(samples: list[tuple[bytes, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Decode straight into shared memory, as the default collation would stack."""
    images = torch.empty((len(samples), jpegs.SIDE, jpegs.SIDE, 3), dtype=torch.uint8)
    if get_worker_info():
        images.set_(torch.UntypedStorage._new_shared(images.nbytes), 0, images.shape)
    for target, (data, _) in zip(images.numpy(), samples, strict=True):
        target[:] = jpegs.cropped(data)
    return images, torch.tensor([int(label) for _, label in samples])


def webdataset(url: str) -> Settings:
    """It streams signed URLs through curl, which starts far sooner than the `aws` command."""
    import boto3
    from webdataset import WebDataset

    client = boto3.client("s3")
    bucket, prefix = url.removeprefix("s3://").split("/", 1)

    def opened(workers: int) -> Iterable[Any]:
        listed = client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
        places = [{"Bucket": bucket, "Key": each["Key"]} for each in listed]
        urls = [client.generate_presigned_url("get_object", place) for place in places]
        data = WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).to_tuple("jpg", "cls")
        batches = data.batched(jpegs.BATCH, collation_fn=_image_batch)
        return DataLoader(batches, batch_size=None, num_workers=workers)

    return {f"{n} workers": partial(opened, n) for n in (2, 4)}  # there are four shards


def _labelled(path: Path) -> tuple[bytes, int]:
    return path.read_bytes(), int(path.parent.name)


def litdata(url: str) -> Settings:
    """Convert the JPEGs first, as they are, for the caller to upload. Each job's cache is empty."""
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(SCRATCH / "chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(SCRATCH / "data")
    import boto3
    import obstore.store  # noqa: F401  Each worker would else import it in every job.
    from litdata import StreamingDataLoader, StreamingDataset, optimize
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for that
    boto3.client("s3")  # which imports more
    files = sorted(SCRATCH.glob("folder/*/*"))
    optimize(
        lambda k: _labelled(files[k]),
        list(range(len(files))),
        output_dir=str(SCRATCH / "converted"),
        chunk_size=len(files) // 8,
        num_workers=1,
        start_method="fork",
    )

    def opened(workers: int) -> Iterable[Any]:
        cache = tempfile.mkdtemp(dir=SCRATCH)
        data = StreamingDataset(url, cache_dir=cache, shuffle=True, max_pre_download=8)
        options = {"batch_size": jpegs.BATCH, "num_workers": workers, "collate_fn": _image_batch}
        return StreamingDataLoader(data, **options)

    return {f"{n} workers": partial(opened, n) for n in (CORES, 2 * CORES)}


def datasets(url: str) -> Settings:
    """Streaming through s3fs, in Arrow's format, which is its fastest."""
    from datasets import config, disable_progress_bars, load_dataset

    config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # else a shuffled epoch ends with 5 s of sleep
    disable_progress_bars()

    def opened(run: Callable[[Share, int], Iterable[Any]], workers: int) -> Iterable[Any]:
        data = load_dataset("parquet", data_files=f"{url}*.parquet", split="train", streaming=True)

        def share(number: int, count: int) -> Iterator[Any]:
            rows = data.shard(count, number).with_format("arrow")
            # Together the workers' buffers hold what the block shuffle does.
            for table in rows.shuffle(seed=0, buffer_size=64 * CHUNK // count).iter(BATCH):
                x = table["x"].combine_chunks()
                _, offsets, values = x.buffers()
                start = np.frombuffer(offsets, np.int32)[x.offset]
                flat = np.frombuffer(values, np.uint8, len(x) * ROW_BYTES, start)
                yield flat.reshape(len(x), ROW_BYTES), table["y"].to_numpy()

        return run(share, min(workers, data.num_shards))

    settings = {f"{n} threads": partial(opened, in_threads, n) for n in (1, 4, 16)}
    return settings | {f"{n} workers": partial(opened, in_processes, n) for n in (CORES, 2 * CORES)}


def xbatcher(url: str) -> Settings:
    """Over obstore, with no dask. It shuffles runs of chunks, and not the rows within them."""
    import obstore.store
    import xarray
    import zarr
    from xbatcher import BatchGenerator

    zarr.config.set({"async.concurrency": 64})

    def opened(threads: int, chunks: int) -> Iterable[Any]:
        bucket = obstore.store.from_url(url)
        store = zarr.storage.ObjectStore(bucket, read_only=True)
        data = xarray.open_zarr(store, chunks=None, consolidated=False, zarr_format=3)
        data["y"].load()
        runs = BatchGenerator(data, {"sample": chunks * CHUNK, "value": ROW_BYTES})
        order = np.random.default_rng(0).permutation(len(runs)).tolist()

        def share(number: int, count: int) -> Iterator[Any]:
            for run in map(runs.__getitem__, order[number::count]):
                columns = [run[name].values for name in "xy"]
                for at in range(0, chunks * CHUNK, BATCH):
                    yield [column[at : at + BATCH] for column in columns]

        return in_threads(share, threads)

    choices = (32, 1), (4, 16), (16, 16)
    return {f"{n} threads of {k} chunks": partial(opened, n, k) for n, k in choices}


PEERS = {  # with the modules that each needs
    "webdataset": (webdataset, ["webdataset"]),
    "litdata": (litdata, ["litdata"]),
    "datasets": (datasets, ["datasets", "s3fs"]),
    "xbatcher": (xbatcher, ["xbatcher"]),
}


def main(name: str, url: str) -> None:
    """Answer in lines of JSON. There are no settings if the peer is not installed."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    os.environ["AWS_ALLOW_HTTP"] = "true"
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    os.environ["HF_HOME"] = str(SCRATCH / "huggingface")
    torch.set_num_threads(1)
    Image.preinit()  # before the workers are forked
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what a peer prints is no answer

    prepare, modules = PEERS[name]
    settings = {}
    if all(map(importlib.util.find_spec, modules)):
        settings = prepare(url)
    print(json.dumps(list(settings)), file=answers)
    gc.freeze()  # or each forked worker would walk, and so copy, all that was imported
    for line in sys.stdin:
        began = time.perf_counter()
        batches = settings[line.strip()]()
        opened = time.perf_counter()
        rows = 0
        for x, _ in batches:
            rows += len(x)
            ended = time.perf_counter()  # ending the workers is not timed
        result = {"rows": rows, "opening": opened - began, "epoch": ended - opened}
        print(json.dumps(result), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
