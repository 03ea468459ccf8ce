"""A batch that fails is made again on the next request, and leaves no thread meanwhile."""

import threading

import numpy as np
import pytest

from hpcload import DataError, Loader, Store
from hpcload.loader.batches import faults


def loader_threads():
    return {each for each in threading.enumerate() if each.name.startswith("hpcload-loader")}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["store", "data set"])
def test_an_outage_fails_one_request(alone, monkeypatch, workers, kind):
    monkeypatch.setattr(faults, "_PAUSES", (0,))
    is_down = False

    def fetch(row, rng=None):
        if is_down and row >= 9:
            raise OSError("the server is away")
        return row

    class Rows:
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return {"x": fetch(row)}

    data = Store.from_arrays(alone, {"x": np.arange(40)}) if kind == "store" else Rows()
    options = {"transform": {"x": fetch}} if kind == "store" else {}
    before = loader_threads()
    with Loader(alone, data, batch_size=4, shuffle=False, workers=workers, **options) as loader:
        is_down = True
        batches = iter(loader)
        rows = [*next(batches)["x"], *next(batches)["x"]]
        for _ in range(2):
            with pytest.raises(DataError, match="the server is away"):
                next(batches)
            assert loader_threads() <= before
        is_down = False
        rows += [row for batch in batches for row in batch["x"]]
    assert rows == list(range(40))
