"""JPEGs like ImageNet's, and what the peers do with them. It needs nothing of hpcload."""

import importlib.util
import io
import math
import os
import random
import tarfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, get_worker_info

COUNT = int(os.environ.get("IMAGES", 1024))
BATCH, SIDE, WIDTH, HEIGHT = 64, 224, 500, 375
MEAN, STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
_LINE_MEAN, _LINE_SCALE = (torch.from_numpy(np.tile(each, SIDE)) for each in (MEAN, 1 / STD))
_PHOTOS = "astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"

Place = tuple[str, int, int]  # a file, and the offset and size of a JPEG in it


def write(root: Path, count: int = COUNT) -> tuple[list[Place], list[Place]]:
    """Save windows of scikit-image's photographs, in class folders and in four tar shards."""
    data = Path(importlib.util.find_spec("skimage").submodule_search_locations[0], "data")
    photos, chance = [Image.open(data / name).convert("RGB") for name in _PHOTOS], random.Random(0)
    files, members = [], []
    for shard in range(4):
        with tarfile.open(path := root / f"{shard}.tar", "w") as archive:
            for k in range(shard, count, 4):
                photo = photos[label := k % len(photos)]
                width = min(photo.width, photo.height * 4 / 3) * chance.uniform(0.9, 1)
                left = chance.uniform(0, photo.width - width)
                top = chance.uniform(0, photo.height - width * 3 / 4)
                box = left, top, left + width, top + width * 3 / 4
                (file := root / f"folder/{label}/{k}.JPEG").parent.mkdir(
                    parents=True, exist_ok=True
                )
                photo.resize((WIDTH, HEIGHT), box=box).save(file, "JPEG", quality=90)
                files.append((str(file), 0, file.stat().st_size))
                (root / "label").write_text(str(label))
                archive.add(file, f"{k}.jpg")
                archive.add(root / "label", f"{k}.cls")
        with tarfile.open(path) as archive:
            members += [(str(path), m.offset_data, m.size) for m in archive if "jpg" in m.name]
    return files, members


def _read(place: Place) -> bytes:
    with open(place[0], "rb", buffering=0) as file:
        return os.pread(file.fileno(), place[2], place[1])


def _window() -> tuple[int, int, int, int]:
    for _ in range(10):
        area, ratio = WIDTH * HEIGHT * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if width <= WIDTH and height <= HEIGHT:
            left, top = random.randint(0, WIDTH - width), random.randint(0, HEIGHT - height)
            return left, top, left + width, top + height
    return 0, 0, WIDTH, HEIGHT


def cropped(data: bytes) -> np.ndarray[Any, Any]:
    """Decode, random resized crop and flip."""
    image = Image.open(io.BytesIO(data)).resize((SIDE, SIDE), Image.BILINEAR, _window())
    return np.array(image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def by_pillow(place: Place) -> np.ndarray[Any, Any]:
    return cropped(_read(place))


def normalize(image: Any, out: torch.Tensor) -> None:
    # Whole lines at a time, which vectorises, and one image at a time, which stays in cache.
    out.copy_(torch.as_tensor(image).view(SIDE, -1)).sub_(_LINE_MEAN).mul_(_LINE_SCALE)


def normalized(batches: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield float32 batches, normalising those of uint8 into one buffer."""
    out = torch.empty((BATCH, SIDE, SIDE * 3))
    for batch in map(torch.as_tensor, batches):
        if batch.dtype == torch.uint8:
            deque(map(normalize, batch, out), 0)
        yield out if batch.dtype == torch.uint8 else batch


class _Files:
    """Writes straight into the batch, as uint8 if the main process is to normalise."""

    def __init__(self, places: list[Place], dtype: torch.dtype) -> None:
        self._places, self._dtype = places, dtype

    def __len__(self) -> int:
        return len(self._places)

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        batch = torch.empty((len(rows), SIDE, SIDE * 3), dtype=self._dtype)
        if get_worker_info():  # as the default collation does, to save a copy
            batch.set_(torch.UntypedStorage._new_shared(batch.nbytes), 0, batch.shape)
        for row, target in zip(rows, batch, strict=True):
            image = torch.from_numpy(by_pillow(self._places[row])).view(SIDE, -1)
            target.copy_(image) if self._dtype == torch.uint8 else normalize(image, target)
        return batch


def data_loader(places: list[Place], workers: int, dtype: torch.dtype) -> Iterable[Any]:
    """DataLoader over Pillow."""
    options = {"num_workers": workers, "persistent_workers": True, "collate_fn": lambda b: b}
    return DataLoader(_Files(places, dtype), BATCH, True, **options)


def grain(places: list[Place], threads: int) -> Iterable[Any]:
    """Grain over Pillow, which lets go of the GIL."""
    import grain

    images = grain.MapDataset.source(places).shuffle(0).map(by_pillow).batch(BATCH)
    return images.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=4))


def _by_ffmpeg(place: Place) -> Any:
    import spdl.io

    left, top, right, bottom = _window()
    filters = f"crop={right - left}:{bottom - top}:{left}:{top},scale={SIDE}:{SIDE}:flags=bilinear"
    filters += ",hflip" * (random.random() < 0.5) + ",format=pix_fmts=rgb24"
    return spdl.io.decode_packets(spdl.io.demux_image(_read(place)), filter_desc=filters)


class Spdl:
    """SPDL's threads, over its own FFmpeg decoder or over Pillow."""

    def __init__(self, places: list[Place], threads: int, ffmpeg: bool) -> None:
        self._places, self._threads, self._ffmpeg = places, threads, ffmpeg

    def _batch(self, places: list[Place]) -> Any:
        import spdl.io

        if not self._ffmpeg:
            return np.stack([*map(by_pillow, places)])
        return spdl.io.to_numpy(spdl.io.convert_frames([*map(_by_ffmpeg, places)]))

    def __iter__(self) -> Iterator[Any]:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(random.sample(self._places, len(self._places)))
        builder = builder.aggregate(BATCH).pipe(self._batch, concurrency=self._threads).add_sink(4)
        pipeline = builder.build(num_threads=self._threads)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)


class Ffcv:
    """FFCV over its own file of JPEGs. The conversion is not timed."""

    def __init__(self, places: list[Place], path: Path, normalize: bool) -> None:
        from ffcv import DatasetWriter, Loader, fields, loader, transforms

        self._places = places
        path, field = str(path), fields.RGBImageField("jpg", jpeg_quality=90)
        DatasetWriter(path, {"image": field}, num_workers=2).from_indexed_dataset(self)
        decoder = fields.rgb_image.RandomResizedCropRGBImageDecoder((SIDE, SIDE))
        steps = {"image": [decoder, transforms.RandomHorizontalFlip()]}
        steps["image"] += [transforms.NormalizeImage(MEAN, STD, np.float32)] * normalize
        self._loader = Loader(path, BATCH, 2, order=loader.OrderOption.RANDOM, pipelines=steps)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, k: int) -> tuple[Any]:
        return (np.asarray(Image.open(io.BytesIO(_read(self._places[k])))),)

    def __iter__(self) -> Iterator[Any]:
        return (images for (images,) in self._loader)
