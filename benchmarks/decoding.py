"""JPEGs on one rank: decode, random resized crop to 224, flip and normalise."""

import ctypes
import gc
import importlib.util
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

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
    own = isinstance(batches, hpcload.Loader)
    return lambda: deque(batches if own else jpegs.normalized(batches), 1)


def held() -> int:
    """Return the summed PSS of this process and its children."""
    family = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(each.memory_full_info().pss for each in family)


def memory(make: Callable[[], Iterable[Any]]) -> int:
    """Return the most PSS above idle in an epoch whose steps read the batch, and are slower."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    idle, most = held(), 0
    for batch in make():
        (batch["image"] if isinstance(batch, dict) else batch).sum()
        time.sleep(0.1)
        most = max(most, held() - idle)
    return most


def memories(folder: Path, files: list[jpegs.Place]) -> None:
    """The files stay on disk for both."""
    with hpcload.Store.open(world, folder, placement="mapped") as store:
        own = memory(lambda: ours(store))
    Figure("Summed PSS above idle", own / 2**20, "MiB").tell()
    for dtype in torch.float32, torch.uint8:
        theirs = memory(lambda dtype=dtype: jpegs.normalized(jpegs.data_loader(files, 2, dtype)))
        work = f"That, against {theirs / 2**20:.0f} MiB for 2 workers that send {dtype}"
        Figure(work, own / theirs, "times DataLoader", most=0.5).tell()


def speeds(name: str, path: Path, places: list[jpegs.Place], peers: dict[str, Any]) -> None:
    """Race a store in memory, and one left on disk, against DataLoader and other `peers`."""
    store, mapped = (hpcload.Store.open(world, path, placement=p) for p in ("auto", "mapped"))
    contenders = {OURS: ours(store), "left on disk": ours(mapped), **peers}
    contenders["one thread"] = ours(store, workers=1)
    for count, dtype in (2, torch.uint8), (2, torch.float32), (3, torch.uint8):
        contenders[f"DataLoader, {count} workers, {dtype}"] = jpegs.data_loader(
            places, count, dtype
        )
    times = race({name: epoch(batches) for name, batches in contenders.items()}, 3)
    speed_up(f"From {name}", times, "DataLoader", 2.2)
    speed_up(f"From {name}, left on disk", times | {OURS: times["left on disk"]}, "DataLoader", 2.2)
    speed_up("Two threads", times, "one thread", 1.8)
    for peer in sorted({name.split(",")[0] for name in peers}):
        speed_up(f"From {name}", times, peer, 1)


def installed(files: list[jpegs.Place], root: Path) -> dict[str, Any]:
    """Return the other peers that are there."""
    peers: dict[str, Any] = {}
    if importlib.util.find_spec("grain"):
        peers |= {f"Grain, {n} threads": jpegs.grain(files, n) for n in (2, 4)}
    if importlib.util.find_spec("spdl"):
        peers |= {f"SPDL, {n} threads, FFmpeg": jpegs.Spdl(files, n, True) for n in (2, 4)}
        peers["SPDL, 2 threads, Pillow"] = jpegs.Spdl(files, 2, False)
    if importlib.util.find_spec("ffcv"):
        peers["FFCV"] = jpegs.Ffcv(files, root)
    return peers


torch.set_num_threads(1)
with hpcload.init() as world, tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    files, members = jpegs.write(root)
    Figure("A JPEG", sum(size for *_, size in files) / len(files) / 1024, "KiB").tell()
    memories(root / "folder", files)
    speeds("tar shards", root / "*.tar", members, {})
    speeds("a folder", root / "folder", files, installed(files, root))
