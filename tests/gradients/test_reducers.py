import numpy as np
import pytest

from hpcload.gradients.options import Options
from hpcload.gradients.reducers.choice import make_reducer

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("second", ["f4", "f8"])
@pytest.mark.parametrize(
    ("algorithm", "reproducible", "overlap"),
    [("auto", False, False), ("auto", False, True), ("ring", False, False), ("auto", True, False)],
)
def test_the_halves_give_the_whole_and_a_shard_can_be_changed_between(
    world, monkeypatch, second, algorithm, reproducible, overlap
):
    monkeypatch.setattr("hpcload.gradients.reducers.local._LEAST", 8)
    monkeypatch.setattr("hpcload.gradients.reducers.overlap._BUCKET_BYTES", 64)
    forms = {"a": (300, np.dtype("f4")), "b": (77, np.dtype(second))}
    options = Options(10.0, algorithm, reproducible, None, "raise")
    reducer = make_reducer(world, "test", forms, options, overlap=overlap)

    def add():
        reducer.begin(world.rank + 1)
        if reducer.has_threads:
            reducer.start()
        for k, (length, dtype) in enumerate(forms.values()):
            reducer.lend(k, np.arange(length, dtype=dtype) * (world.rank + 1))

    add()
    assert reducer.reduce()
    whole = np.concatenate(reducer.results)
    assert np.linalg.norm(whole) == pytest.approx(10)
    add()
    reducer.all_gather(reducer.reduce_scatter())
    np.testing.assert_allclose(np.concatenate(reducer.results), whole, 1e-6)
    add()
    shard = reducer.reduce_scatter()
    for part in shard.parts:
        part.mean[:] = part.start + np.arange(len(part.mean))
    reducer.all_gather(shard._replace(clip=1))
    places = [k for slot in reducer.slots for k in range(slot.start, slot.stop)]
    assert np.concatenate(reducer.results).tolist() == places
    assert reducer.reduce_scatter() is None
    reducer.close()
