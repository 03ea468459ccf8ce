"""Log-normal documents packed to 2,048 tokens, on one core."""

import functools
import struct
import tempfile
import time
from collections import deque
from pathlib import Path

import grain
import numpy as np

import hpcload
from benchmarks.measure import OURS, Figure, race, speed_up
from hpcload.store.ragged import offsets_of

LENGTH, BATCH = 2048, 32
GRAIN_BINS = 32, 256


def lengths(n: int) -> np.ndarray:
    """The median document has 400 tokens, and one in twenty is longer than a row."""
    return np.random.default_rng(0).lognormal(6, 1, n).astype(np.int64) + 1


def hollow(folder: str, n: int) -> Path:
    """Write Megatron's index of `n` documents, and a sparse file for their tokens."""
    sizes = lengths(n)
    offsets = 2 * offsets_of(sizes)
    parts = sizes.astype("<i4"), offsets[:-1], np.arange(n + 1)
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, n, n + 1)
    Path(folder, "corpus.idx").write_bytes(b"".join([head, *(part.data for part in parts)]))
    with (path := Path(folder, "corpus.bin")).open("wb") as file:
        file.truncate(offsets[-1])
    return path


def epoch() -> None:
    """Ours includes the planning. Grain refuses long documents, so it gets them cut beforehand."""
    offsets = offsets_of(lengths(100_000))
    docs = hpcload.Ragged(np.ones(offsets[-1], np.int32), offsets)
    store = hpcload.Store.from_arrays(world, {"tokens": docs})
    pieces = [{"tokens": doc[k : k + LENGTH]} for doc in docs for k in range(0, len(doc), LENGTH)]
    source, rows = grain.MapDataset.source(pieces).shuffle(0), {}

    def ours() -> None:
        rows[OURS] = len(packed := store.packed("tokens", LENGTH))
        deque(hpcload.Loader(world, packed, batch_size=BATCH, workers=0), 1)

    def first_fit(bins: int) -> None:
        packed = grain.experimental.FirstFitPackIterDataset(
            source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
            length_struct={"tokens": LENGTH},
            num_packing_bins=bins,
        )
        rows[f"Grain, {bins} bins"] = sum(len(batch["tokens"]) for batch in packed.batch(BATCH))

    times = race({OURS: ours}, 5)
    for bins in GRAIN_BINS:  # long enough to need no warming up
        began = time.perf_counter()
        first_fit(bins)
        times[f"Grain, {bins} bins"] = time.perf_counter() - began
    speed_up("A packed, shuffled epoch of 100,000 documents", times, "Grain")
    Figure("Its rate", len(docs.values) / times[OURS] / 1e6, "M tokens/s").tell()
    for name, count in rows.items():
        padding = 100 * (1 - len(docs.values) / (count * LENGTH))
        Figure(f"Padding, {name}", padding, "%").tell()


def planning() -> None:
    """The plan sees only lengths, so the tokens stay on disk."""
    times = {}
    for n in 10**6, 10**7:
        with tempfile.TemporaryDirectory() as folder:
            store = hpcload.Store.open(world, {"tokens": hollow(folder, n)}, placement="mapped")
            plan = functools.partial(store.packed, "tokens", LENGTH)
            times |= race({f"{n:,} documents": plan}, 3)
    small, large = times.values()
    Figure("Planning 10M documents", large, "s").tell()
    Figure("Ten times the documents", large / small, "times as long", times).tell()


with hpcload.init() as world:
    epoch()
    planning()
