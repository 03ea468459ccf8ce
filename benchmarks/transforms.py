"""Loader threads on one rank: image augmentation, and samples of very unequal cost."""

from collections import deque
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch.utils.data import DataLoader

import hpcload
from benchmarks.measure import OURS, race, speed_up

SIDE, PADDING, BATCH = 224, 16, 64
MEAN, STD = np.float32([124, 116, 104]), np.float32([58, 57, 57])
images = np.random.default_rng(0).integers(0, 256, (2048, 256, 256, 3), np.uint8)


class Augmented:
    """Crops and flips straight into a uint8 batch, so that workers send back the fewest bytes."""

    def __len__(self) -> int:
        return len(images)

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        batch = torch.empty((len(rows), SIDE, SIDE, 3), dtype=torch.uint8)
        draws = torch.randint(0, 2 * PADDING + 1, (len(rows), 3)).tolist()
        # Whole pixels as single items: NumPy reverses those several times as fast as channels.
        source, target = (each.view("V3")[..., 0] for each in (images, batch.numpy()))
        for k, (row, (top, left, flip)) in enumerate(zip(rows, draws, strict=True)):
            window = source[row, top : top + SIDE, left : left + SIDE]
            target[k] = window[:, ::-1] if flip % 2 else window
        return batch


def torch_epoch(loader: DataLoader[Any]) -> None:
    """Normalise whole lines at a time into one buffer, which vectorises."""
    mean, scale = (torch.from_numpy(np.tile(each, SIDE)) for each in (MEAN, 1 / STD))
    out = torch.empty((BATCH, SIDE, SIDE * 3))
    for batch in loader:
        for image, target in zip(batch.flatten(2), out, strict=True):  # each stays in cache
            target.copy_(image).sub_(mean).mul_(scale)


def augmentation(world: hpcload.World) -> None:
    """Cut 224 x 224 windows out of 256 x 256 images, flip them, and normalise."""
    transform = {"x": [hpcload.random_crop(SIDE, SIDE), hpcload.random_flip()]}
    with hpcload.Store.from_arrays(world, {"x": images}) as store:
        loader = hpcload.Loader(
            world, store, batch_size=BATCH, transform=transform, normalize={"x": (MEAN, STD)}
        )
        contenders = {OURS: partial(deque, loader, 1)}
        for count in range(4):
            options = {"num_workers": count, "persistent_workers": count > 0}
            theirs = DataLoader(Augmented(), BATCH, True, collate_fn=lambda b: b, **options)
            contenders[f"DataLoader, {count} workers"] = partial(torch_epoch, theirs)
        source, target = np.ones((2, BATCH, SIDE, SIDE, 3), np.float32)
        steps = range(len(loader))
        contenders["limit: a plain copy"] = lambda: [np.copyto(target, source) for _ in steps]
        speed_up("Crop, flip and normalise 224 x 224 x 3", race(contenders, 9), "DataLoader", 3)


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
    speed_up("Two workers, costs that vary 20-fold", times, "one worker", 1.7)


torch.set_num_threads(1)
with hpcload.init() as world:
    stealing(world)
    augmentation(world)
