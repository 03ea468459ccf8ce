import pytest

from hpcload import Loader
from hpcload.loader.pipeline import Pipeline

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_after_a_batch_is_made_skips_nothing(alone, monkeypatch, workers):
    batches = iter(
        Loader(alone, range(6), batch_size=2, shuffle=False, collate=tuple, workers=workers)
    )
    assert next(batches) == (0, 1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Pipeline, "unwrap", lambda *_: 1 / 0)  # as if the device had no memory left
        next(batches)
    assert list(batches) == [(2, 3), (4, 5)]
