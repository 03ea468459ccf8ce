"""The examples' data: Fashion-MNIST, or scikit-learn's handwritten digits."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hpcload

DEBIAN = "/usr/share/datasets/fashion-mnist"


class Images(NamedTuple):
    """Stores with the fields "x" and "y", and the `normalize` argument that suits them."""

    train: hpcload.Store
    test: hpcload.Store
    normalize: dict[str, tuple[float, float]]
    pixels: int


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a command line that has --data."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--data",
        default=DEBIAN,
        help='a folder with the four IDX files of Fashion-MNIST, or "digits" (default: where '
        "Debian's dataset-fashion-mnist puts them)",
    )
    return result


def _file(folder: str, stem: str) -> Path:
    # Some downloads keep a file both plain and compressed.
    found = [path for path in Path(folder).expanduser().glob(f"{stem}*") if path.is_file()]
    if not found:
        raise FileNotFoundError(
            f"{folder} has no {stem}* file. Give --data the folder of Fashion-MNIST, or digits."
        )
    return min(found)


def load(world: hpcload.World, data: str = DEBIAN) -> Images:
    """Read the data set that --data names. Collective."""
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        mine = np.array_split(np.arange(len(digits.target)), world.size)[world.rank]
        fields = {"x": digits.images[mine].astype(np.uint8), "y": digits.target[mine]}
        train, test = hpcload.Store.from_arrays(world, fields).split([0.8, 0.2])
        return Images(train, test, {"x": (4.9, 6.0)}, 8 * 8)
    train, test = (
        hpcload.Store.open(
            world, {"x": _file(data, f"{part}-images"), "y": _file(data, f"{part}-labels")}
        )
        for part in ("train", "t10k")
    )
    return Images(train, test, {"x": (73.0, 90.0)}, 28 * 28)
