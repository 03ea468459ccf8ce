"""Small stores whose rows are known."""

import numpy as np
import pytest

from hpcload import Store


@pytest.fixture
def numbers(world):
    """Makes stores in which `y` counts the samples."""
    stores = []

    def numbers(n, **options):
        y = np.array_split(np.arange(n), world.size)[world.rank]
        x = (y[:, None] + np.arange(6)).astype(np.uint8).reshape(-1, 2, 3)
        stores.append(Store.from_arrays(world, {"x": x, "y": y}, **options))
        return stores[-1]

    yield numbers
    for store in stores:
        store.close()


@pytest.fixture
def joined(world):
    """Returns the global batches, given each rank's batches."""

    def joined(batches, field="y"):
        everyone = world.comm.allgather([batch[field] for batch in batches])
        return [np.concatenate(step).tolist() for step in zip(*everyone, strict=True)]

    return joined
