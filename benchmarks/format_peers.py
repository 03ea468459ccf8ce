"""A shuffled epoch from disk, beside the usual loader of each format. All cores.

Each peer is tried with and without worker processes, and at its cheapest kind of shuffle.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import h5py
import numpy as np
import pyarrow as pa
import webdataset
import xarray
import xbatcher
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import hpcload
from benchmarks import chunked_data, fashion
from benchmarks.measure import OURS, race, speed_up

BATCH, CHUNK, BUFFER, SHARDS = 256, 256, 64 * 256, 8  # the buffer is what our lanes hold
WORKERS = 0, len(os.sched_getaffinity(0))
INLINE = f"{OURS}, workers=0"
Epoch = Callable[[], Iterable[Any]]


class ShuffledChunks(IterableDataset):
    """The hand-written best over h5py: random chunks into a buffer, which is then shuffled."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Any]:
        info, rng = get_worker_info(), np.random.default_rng(0)
        with h5py.File(self.path) as file:
            arrays = {name: file[name] for name in "xy"}
            starts = rng.permutation(np.arange(0, len(arrays["y"]), CHUNK))
            starts = starts[info.id :: info.num_workers] if info else starts
            for group in np.array_split(starts, -(-len(starts) * CHUNK // BUFFER)):
                held = {
                    k: np.concatenate([a[at : at + CHUNK] for at in group])
                    for k, a in arrays.items()
                }
                order = rng.permutation(len(held["y"]))
                for at in range(0, len(order), BATCH):
                    yield {name: values[order[at : at + BATCH]] for name, values in held.items()}


class Batches(Dataset):
    """xbatcher's batches, each one chunk: they are shuffled, and their rows are not."""

    def __init__(self, path: Path) -> None:
        data = xarray.open_zarr(path, chunks=None, consolidated=False)
        self.batches = xbatcher.BatchGenerator(data, {"sample": BATCH, "pixel": 784})

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, k: int) -> Any:
        batch = self.batches[k]
        return {name: batch[name].values for name in "xy"}


def loaders(name: str, data: Any, **options: Any) -> dict[str, Epoch]:
    """Return a DataLoader over whole batches for each number of workers."""
    made = {
        f"{name}, workers: {n}": DataLoader(
            data, batch_size=None, num_workers=n, persistent_workers=n > 0, **options
        )
        for n in WORKERS
    }
    return {name: loader.__iter__ for name, loader in made.items()}


def over_h5py(folder: Path, x: Any, y: Any) -> tuple[Path, dict[str, Epoch]]:
    path = chunked_data.hdf5(folder / "data.h5", x, y, CHUNK)
    return path, loaders("DataLoader over h5py", ShuffledChunks(path))


def over_xbatcher(folder: Path, x: Any, y: Any) -> tuple[Path, dict[str, Epoch]]:
    path = chunked_data.zarr(folder / "data.zarr", x, y, CHUNK)
    return path, loaders("xbatcher", Batches(path), shuffle=True)


def over_datasets(folder: Path, x: Any, y: Any) -> tuple[Path, dict[str, Epoch]]:
    images = pa.FixedSizeListArray.from_arrays(x.reshape(-1), 784)
    datasets.Dataset(pa.table({"x": images, "y": y})).save_to_disk(folder, num_shards=SHARDS)
    data = datasets.load_from_disk(folder)

    def from_arrow(rows: Any) -> Iterator[Any]:
        for table in rows.with_format("arrow").iter(BATCH):
            pixels = table["x"].combine_chunks().flatten().to_numpy()
            yield {"x": pixels.reshape(-1, 784), "y": table["y"].to_numpy()}

    stream = data.to_iterable_dataset(SHARDS).shuffle(seed=0, buffer_size=BUFFER)
    return folder, {
        "datasets, NumPy format": lambda: (
            data.shuffle(keep_in_memory=True).with_format("numpy").iter(BATCH)
        ),
        "datasets, Arrow format": lambda: from_arrow(data.shuffle(keep_in_memory=True)),
        "datasets, iterable": lambda: from_arrow(stream),
    }


def _stacked(samples: list[Any]) -> Any:
    pixels = np.frombuffer(bytearray().join(each["x"] for each in samples), np.uint8)
    return {"x": pixels.reshape(-1, 784), "y": np.array([int(each["cls"]) for each in samples])}


def over_webdataset(folder: Path, x: Any, y: Any) -> tuple[Path, dict[str, Epoch]]:
    paths = [str(folder / f"{k}.tar") for k in range(SHARDS)]
    for k, path in enumerate(paths):
        with webdataset.TarWriter(path, format="USTAR") as writer:
            for row in range(k, len(y), SHARDS):
                writer.write({"__key__": str(row), "x": x[row].tobytes(), "cls": int(y[row])})
    data = webdataset.WebDataset(paths, shardshuffle=SHARDS).shuffle(BUFFER)
    return folder, loaders("webdataset", data.batched(BATCH, collation_fn=_stacked))


def compare(world: hpcload.World, peer: str, path: Path, epochs: dict[str, Epoch], n: int) -> None:
    """Each of our epochs has a new store, so nothing is in its cache."""
    stores: list[hpcload.Store] = []

    def reopen(name: str) -> None:
        if name.startswith(OURS):
            stores[:] = [hpcload.Store.open(world, path, placement="mapped")]

    def run(epoch: Epoch) -> None:
        assert sum(len(batch["x"]) for batch in epoch()) == n

    def ours(**options: Any) -> Epoch:
        return lambda: hpcload.Loader(
            world, stores[0], batch_size=BATCH, shuffle="blocks", **options
        )

    epochs |= {OURS: ours(), INLINE: ours(workers=0)}
    seconds = race({name: lambda e=e: run(e) for name, e in epochs.items()}, 3, reopen)
    inline, work = seconds.pop(INLINE), f"A shuffled epoch of {n:,} images from disk"
    speed_up(work, seconds, peer)
    speed_up(f"{work}, workers=0", seconds | {OURS: inline}, peer)


PEERS = {  # with the number of images, which is smaller for the slowest
    "DataLoader over h5py": (over_h5py, 234 * BATCH),
    "xbatcher": (over_xbatcher, 234 * BATCH),
    "datasets": (over_datasets, 234 * BATCH),
    "webdataset": (over_webdataset, 40 * BATCH),
}
datasets.disable_progress_bars()
with hpcload.init() as world:
    x, y = fashion.arrays()
    for peer, (make, n) in PEERS.items():
        with tempfile.TemporaryDirectory() as own:
            compare(world, peer, *make(Path(own), x[:n], y[:n]), n)
