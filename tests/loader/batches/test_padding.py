import numpy as np
import pytest

from hpcload import ArgumentError, Loader, Permutation, Store

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 2}, {"device": "cpu"}])
def test_every_step_has_one_shape(world, numbers, workers, options):
    data = numbers(15, placement="sharded")
    if "device" in options:
        data = [{"x": np.full((2, 3), k), "y": k, "name": str(k)} for k in range(15)]
    loader = Loader(world, data, global_batch_size=7, pad=True, workers=workers, **options)
    shapes, seen = set(), []
    for batch in loader:
        y, valid = np.asarray(batch["y"].tolist()), np.asarray(batch["valid"].tolist())
        assert y[valid].tolist() == loader.indices.tolist() and valid.dtype == bool
        assert batch["x"][:, 0, 0].tolist() == y.tolist()
        assert batch.get("name", [*map(str, y)]) == [*map(str, y)]
        pieces = list(loader.micro_batches(batch))
        assert sum(int(piece["valid"].sum()) for piece in pieces) == valid.sum()
        assert all(len(p["y"]) == options.get("micro_batch_size", len(y)) for p in pieces)
        shapes.add(tuple(batch["x"].shape))
        seen.append(sorted(np.concatenate(world.comm.allgather(y[valid]))))
    assert len(set.union(*world.comm.allgather(shapes))) == 1
    assert seen == [sorted(Permutation(15)[k : k + 7]) for k in (0, 7, 14)]


def test_what_cannot_be_padded_is_refused(world):
    for fields, cause in ({"t": [[1], [2, 3]]}, "ragged field 't'"), ({"valid": [1]}, "Rename"):
        with pytest.raises(ArgumentError, match=cause):
            Loader(world, Store.from_arrays(world, fields), batch_size=1, pad=True)
    with pytest.raises(ArgumentError, match="collate=False"):
        Loader(world, range(9), batch_size=1, pad=True, collate=False)
    with pytest.raises(ArgumentError, match="must be a dict, not a tuple"):
        list(Loader(world, [(1, 2)], batch_size=1, pad=True))
