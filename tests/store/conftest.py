import numpy as np
import pytest

from hpcload import Store


@pytest.fixture
def spread(world):
    """Makes a store of whole fields, of which each rank brings its block."""
    stores = []

    def spread(fields, **options):
        n = len(next(iter(fields.values())))
        start, stop = np.array([world.rank, world.rank + 1]) * n // world.size
        stores.append(
            Store.from_arrays(world, {k: v[start:stop] for k, v in fields.items()}, **options)
        )
        return stores[-1]

    yield spread
    for store in stores:
        store.close()
