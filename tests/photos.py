"""Image files for tests, made from the two photographs that come with scikit-learn."""

import functools
import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import hpcload


@functools.cache
def photos():
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photo(k=0, size=(200, 150)):
    return photos()[k % 2].resize(size)


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def store_of(world, placement="auto", **fields):
    """A store of files, or of arrays."""
    rows = {
        name: [np.frombuffer(x, np.uint8) if isinstance(x, bytes) else x for x in values]
        for name, values in fields.items()
    }
    samples = [dict(zip(rows, sample, strict=True)) for sample in zip(*rows.values(), strict=True)]
    return hpcload.Store.from_dataset(world, samples, placement=placement)
