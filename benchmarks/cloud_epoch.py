"""A first epoch from S3, beside obstore fetching the same objects whole; and the wait for data."""

import asyncio
import time
from functools import partial

import obstore.store

import hpcload
from benchmarks import cloud_data
from benchmarks.cloud_data import BATCH
from benchmarks.cloud_trials import LATENCIES, compare, named, ours, tell_speed
from benchmarks.measure import OURS, Figure
from tests.cloud.servers import Bucket


def whole_objects(url: str, at_once: int) -> tuple[float, float]:
    """List a prefix, and fetch this rank's share of its objects. Nothing is decoded or kept."""
    began = time.perf_counter()
    store = obstore.store.from_url(url, client_options={"allow_http": True})
    keys = iter([each["path"] for each in store.list().collect()][world.rank :: world.size])
    listed = time.perf_counter()

    async def fetch() -> None:
        for key in keys:
            response = await store.get_async(key)
            async for _ in response.stream(min_chunk_size=1 << 20):
                pass

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch() for _ in range(at_once)))

    asyncio.run(fetch_all())
    return listed - began, time.perf_counter() - listed


def waiting(work: str, url: str, fetch_seconds: float) -> None:
    """Steps that sleep, as for an accelerator, and need half of obstore's rate."""
    waits = []
    with hpcload.Store.open(world, url, placement="mapped") as store:
        began = ready = time.perf_counter()
        with hpcload.Loader(world, store, batch_size=BATCH, shuffle="blocks") as loader:
            step = 2 * fetch_seconds / len(loader)
            for _ in loader:
                waits.append(time.perf_counter() - ready)
                time.sleep(step)
                ready = time.perf_counter()
    seconds = {"the epoch": ready - began, "the first batch": waits[0], "a step": step}
    Figure(f"{work}: waiting for data", 100 * sum(waits) / (ready - began), "%", seconds).tell()
    later = 100 * sum(waits[1:]) / (ready - began - waits[0])
    Figure(f"{work}: waiting after the first batch", later, "%").tell()


def first_epochs(format_name: str) -> None:
    """Race one format at each latency."""
    bucket = Bucket(world)
    url = bucket.upload(None if world.rank else cloud_data.write(format_name))
    contenders = {OURS: ours(world, url, {"batch_size": BATCH})}
    contenders |= {f"obstore, {n} at once": partial(whole_objects, url, n) for n in (8, 32, 128)}
    for latency in LATENCIES:
        bucket.latency(latency / 1000)
        trials = compare(bucket, contenders)
        work = f"{format_name}, nodes: {world.num_nodes}, {latency} ms"
        tell_speed(work, trials, OURS, "obstore")
        if latency and world.size == 1:
            waiting(work, url, trials[named(trials, "obstore")].epoch)
    bucket.close()


with hpcload.init() as world:
    for name in cloud_data.FORMATS:
        first_epochs(name)
