"""Loader threads on one rank: image augmentation, and samples of very unequal cost."""

from collections import deque
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

import hpcload
from benchmarks.measure import OURS, race, speed_up

SIDE, PADDING, BATCH = 224, 16, 64
MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 57])
LINE_MEAN, LINE_SCALE = (torch.from_numpy(np.tile(each, SIDE)) for each in (MEAN, 1 / STD))
images = np.random.default_rng(0).integers(0, 256, (2048, 256, 256, 3), np.uint8)


def _normalized(image: torch.Tensor, out: torch.Tensor) -> None:
    # Whole lines at a time, which vectorises, and one image at a time, which stays in cache.
    out.copy_(image).sub_(LINE_MEAN).mul_(LINE_SCALE)


class Augmented:
    """Writes straight into the batch, as uint8 if the main process is to normalise."""

    def __init__(self, normalize: bool) -> None:
        self._dtype = torch.float32 if normalize else torch.uint8

    def __len__(self) -> int:
        return len(images)

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        batch = torch.empty((len(rows), SIDE, SIDE * 3), dtype=self._dtype)
        if get_worker_info():  # as the default collation does, to save a copy
            batch.set_(torch.UntypedStorage._new_shared(batch.nbytes), 0, batch.shape)
        draws = torch.randint(0, 2 * PADDING + 1, (len(rows), 3)).tolist()
        for row, (top, left, flip), target in zip(rows, draws, batch, strict=True):
            window = images[row, top : top + SIDE, left : left + SIDE]
            if flip % 2:  # a channel at a time is NumPy's fastest way to mirror pixels
                window = np.stack([window[:, ::-1, channel] for channel in range(3)], -1)
            image = torch.from_numpy(window).flatten(1)
            target.copy_(image) if self._dtype == torch.uint8 else _normalized(image, target)
        return batch


def torch_epoch(loader: DataLoader[Any], threads: int) -> None:
    """Take every batch, and normalise it here if the data set has not."""
    torch.set_num_threads(threads)
    out = torch.empty((BATCH, SIDE, SIDE * 3))
    for batch in loader:
        for image, target in zip(batch, out, strict=True) if batch.dtype == torch.uint8 else ():
            _normalized(image, target)


def augmentation(world: hpcload.World) -> None:
    """Cut 224 x 224 windows out of 256 x 256 images, flip them, and normalise."""
    transform = {"x": [hpcload.random_crop(SIDE, SIDE), hpcload.random_flip()]}
    with hpcload.Store.from_arrays(world, {"x": images}) as store:
        loader = hpcload.Loader(
            world, store, batch_size=BATCH, transform=transform, normalize={"x": (MEAN, STD)}
        )
        contenders = {OURS: partial(deque, loader, 1)}
        for count, early, threads in [
            (0, True, 1),
            (0, True, 2),
            (1, False, 1),
            (2, False, 1),
            (2, True, 1),
            (3, True, 1),
        ]:
            options = {"num_workers": count, "persistent_workers": count > 0}
            theirs = DataLoader(Augmented(early), BATCH, True, collate_fn=lambda b: b, **options)
            how = (
                f"{count} workers, {'float32' if early else 'uint8'}"
                if count
                else f"{threads} threads"
            )
            contenders[f"DataLoader, {how}"] = partial(torch_epoch, theirs, threads)
        source, target = np.ones((2, BATCH, SIDE, SIDE, 3), np.float32)
        steps = range(len(loader))
        contenders["limit: a plain copy"] = lambda: [np.copyto(target, source) for _ in steps]
        speed_up("Crop, flip and normalise 224 x 224 x 3", race(contenders, 7), "DataLoader")


@numba.njit(nogil=True)
def _uneven(row: Any, rng: Any) -> Any:
    value = row[0]
    for _ in range(int(row[1])):
        value = np.sin(value) + 1
    return row * value


def stealing(world: hpcload.World) -> None:
    """One sample in eight costs 20 times as much as the others."""
    rows = np.ones((4096, 2))
    rows[:, 1] = np.where(np.arange(len(rows)) % 8, 1000, 20_000)
    store = hpcload.Store.from_arrays(world, {"x": rows})
    one, two = (
        hpcload.Loader(world, store, batch_size=BATCH, transform={"x": _uneven}, workers=count)
        for count in (1, 2)
    )
    times = race({OURS: partial(deque, two, 1), "one worker": partial(deque, one, 1)}, 9)
    speed_up("Two workers, costs that vary 20-fold", times, "one worker")


torch.set_num_threads(1)
with hpcload.init() as world:
    stealing(world)
    augmentation(world)
