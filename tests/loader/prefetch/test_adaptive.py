import itertools

import numpy as np
import pytest

from hpcload import Loader, Permutation, Store
from hpcload.loader.prefetch import adaptive

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize(
    ("making", "training", "inline"),
    [
        ([1e-5], 1, 40),
        ([1, 1e-5, 1e-5], 1, 40),
        ([1e-3], 0, 40),
        ([1e-3], 1e-3, 5),
        ([1e-5] * 3 + [1] * 99, 0, 7),
    ],
)
def test_threads_take_over_only_if_they_pay(alone, tmp_path, monkeypatch, making, training, inline):
    gaps = (gap for each in itertools.cycle(making) for gap in (training, each))
    monkeypatch.setattr(adaptive, "perf_counter", itertools.accumulate(gaps).__next__)
    np.save(tmp_path / "x.npy", np.arange(80))
    with Store.open(alone, {"x": tmp_path / "x.npy"}, placement="mapped") as store:
        loader = Loader(alone, store, batch_size=4)
        for epoch in range(2):
            assert [row for batch in loader for row in batch["x"]] == list(
                Permutation(80, 0, epoch)
            )
        assert loader.stats().batches == 40
        on_threads = sum(worker.tasks for worker in loader.stats().workers)
        assert 39 - inline <= on_threads <= 40 - inline  # a thread counts its task afterwards
