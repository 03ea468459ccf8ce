"""JPEGs on one rank: decode, random resized crop to 224, flip and normalise."""

import ctypes.util
import gc
import importlib.util
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import hpcload
from benchmarks import jpegs
from benchmarks.measure import OURS, Action, Figure, race, speed_up

STEPS = [hpcload.decode_image(), hpcload.random_resized_crop(jpegs.SIDE), hpcload.random_flip()]


def ours(store: hpcload.Store, **options: Any) -> hpcload.Loader:
    """Return a loader of a folder's or a tar's images."""
    field = "image" if "image" in store.fields else "jpg"
    options |= {"transform": {field: STEPS}, "normalize": {field: (jpegs.MEAN, jpegs.STD)}}
    return hpcload.Loader(world, store, batch_size=jpegs.BATCH, **options)


def epoch(batches: Iterable[Any]) -> Action:
    """Return a pass over our loader, or over a peer's with normalising."""

    def run() -> None:
        own = isinstance(batches, hpcload.Loader)
        count = sum(1 for _ in (batches if own else jpegs.normalized(batches)))
        assert count * jpegs.BATCH == jpegs.COUNT  # SPDL skips what fails

    return run


def held() -> np.ndarray[Any, Any]:
    """Return the summed PSS of this process and its children, in MiB.

    A second figure also counts shared memory that nobody maps, as a batch in DataLoader's queue.
    """
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    text = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in family)
    pss, mapped = (sum(map(int, re.findall(rf"{k}: +(\d+)", text))) for k in ("Pss", "Pss_Shmem"))
    return np.array([pss, pss - mapped + psutil.virtual_memory().shared / 1024]) / 1024


def memory(make: Callable[[], Iterable[Any]]) -> np.ndarray[Any, Any]:
    """Return the most that is held above idle in an epoch whose steps are slower than loading."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    idle, most = held(), np.zeros(2)
    for batch in make():
        (batch["image"] if isinstance(batch, dict) else batch).sum()
        time.sleep(0.15)
        most = np.maximum(most, held() - idle)
    return most


def memories(folder: Path, files: list[jpegs.Place]) -> None:
    """The files stay on disk for all."""
    with hpcload.Store.open(world, folder, placement="mapped") as store:
        own = {n: memory(partial(ours, store, prefetch=n)) for n in (4, 1)}
    for dtype in torch.float32, torch.uint8:
        theirs = memory(lambda dtype=dtype: jpegs.normalized(jpegs.data_loader(files, 2, dtype)))
        for prefetch, figures in own.items():
            for kind, a, b in zip(("PSS", "PSS and queues"), figures, theirs, strict=True):
                work = f"{kind}: {a:.0f} MiB at prefetch={prefetch}; {b:.0f} sending {dtype}"
                Figure(work, a / b, "times DataLoader").tell()


def speeds(name: str, path: Path, places: list[jpegs.Place]) -> None:
    """Race a store in memory, and one left on disk, against DataLoader."""
    store, mapped = (hpcload.Store.open(world, path, placement=p) for p in ("auto", "mapped"))
    began = time.perf_counter()
    next(iter(ours(store)))
    Figure("The first batch", time.perf_counter() - began, "s").tell()
    contenders = {OURS: ours(store), "left on disk": ours(mapped)}
    contenders |= {"one thread": ours(store, workers=1), "prefetch=1": ours(store, prefetch=1)}
    for count, dtype in (2, torch.uint8), (2, torch.float32), (3, torch.uint8):
        contenders[f"DataLoader, {count} workers, {dtype}"] = jpegs.data_loader(
            places, count, dtype
        )
    times = race({name: epoch(batches) for name, batches in contenders.items()}, 3)
    speed_up(f"From {name}", times, "DataLoader")
    speed_up(f"From {name}, left on disk", times | {OURS: times["left on disk"]}, "DataLoader")
    speed_up("Two threads", times, "one thread")


def other_loaders(root: Path, files: list[jpegs.Place]) -> None:
    """Race Grain, SPDL and FFCV. The last, and the FFmpeg that SPDL is best with, may be absent."""
    contenders = {OURS: ours(hpcload.Store.open(world, root / "folder"))}
    contenders |= {f"Grain, {n} threads": jpegs.grain(files, n) for n in (2, 4)}
    if ctypes.util.find_library("avdevice"):
        contenders |= {f"SPDL, {n} threads, FFmpeg": jpegs.Spdl(files, n, True) for n in (2, 4)}
    contenders["SPDL, 2 threads, Pillow"] = jpegs.Spdl(files, 2, False)
    if importlib.util.find_spec("ffcv"):
        contenders["FFCV, uint8"] = jpegs.Ffcv(files, root / "a.beton", False)
        contenders["FFCV, float32"] = jpegs.Ffcv(files, root / "b.beton", True)
    times = race({name: epoch(batches) for name, batches in contenders.items()}, 3)
    for peer in sorted({name.split(",")[0] for name in times} - {OURS}):
        speed_up("From a folder", times, peer)


torch.set_num_threads(1)
with hpcload.init() as world, tempfile.TemporaryDirectory() as scratch:
    files, members = jpegs.write(root := Path(scratch))
    {
        "folder": lambda: speeds("a folder", root / "folder", files),
        "tars": lambda: speeds("tar shards", root / "*.tar", members),
        "peers": lambda: other_loaders(root, files),
        "memory": lambda: memories(root / "folder", files),
    }[os.environ["PART"]]()
