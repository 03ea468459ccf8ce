"""Each view, on each placement, through each way in which a loader makes batches."""

import itertools

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from hpcload import Loader, Store, mix

pytestmark = pytest.mark.mpi

VIEWS = {
    "packed": lambda s: s.packed("doc", 8, separator=-1).split([0.8, 0.2])[0],
    "windows": lambda s: s.subset(np.arange(60) % 9 > 0).windows({"doc": ("x", [-1, 0, 2])}),
    "windows of packed": lambda s: s.packed("doc", 8, method="concat").windows({"doc": ("doc", 1)}),
    "packed windows": lambda s: s.windows({"doc": ("doc", -1)}, stride=2).packed("doc", 8),
    "mixture": lambda s: mix(
        {"a": s.packed("doc", 8), "b": s.packed("x", 8, method="concat").windows(RENAMED)},
        {"a": 2, "b": 1},
    ),
}
RENAMED = {"doc": ("x", 0), "positions": ("positions", 0), "segments": ("segments", 0)}


def jitter(row, rng):
    return row + rng.random()


def ways(view, mixed):
    numbers = np.arange(len(view)) % 5
    yield {"shuffle": "blocks", "workers": 2, "normalize": {"doc": (1, 2)}}
    yield {"transform": {"doc": jitter}, "cost": numbers, "micro_batch_cost": 6}
    yield {"pad": True, "weights": None if mixed else numbers}


def steps(world, batches, loader):
    """Return each global batch, in an order that no assignment changes."""
    for batch in batches:
        rows = batch["doc"][: len(loader.indices)].tolist()
        yield sorted(world.comm.allreduce(rows))


@pytest.fixture
def opened(world, folder):
    if world.rank == 0:
        table = {"x": np.arange(60), "doc": [np.arange(k * 7 % 13) + 100 * k for k in range(60)]}
        pyarrow.parquet.write_table(pyarrow.table(table), folder / "a.parquet", row_group_size=7)
    world.barrier()
    return lambda world, placement: Store.open(world, folder / "a.parquet", placement=placement)


@pytest.mark.parametrize("placement", ["replicated", "sharded", "mapped"])
@pytest.mark.parametrize("kind", VIEWS)
def test_one_rank_resumes_on_several(world, alone, opened, kind, placement):
    with opened(alone, "mapped") as whole, opened(world, placement) as store:
        theirs, ours = VIEWS[kind](whole), VIEWS[kind](store)
        for options in ways(ours, kind == "mixture"):
            reference = Loader(alone, theirs, global_batch_size=2, **options)
            next(batches := iter(reference))
            with Loader(world, ours, global_batch_size=2, **options) as loader:
                loader.load_state_dict(reference.state_dict())
                expected = [*steps(alone, itertools.chain(batches, reference), reference)]
                loaded = itertools.chain.from_iterable([loader] * 2)
                assert [*steps(world, loaded, loader)] == expected


def test_a_mixture_of_views_in_processes(world, opened):
    with opened(world, "sharded") as store:
        view, options = VIEWS["mixture"](store), {"batch_size": 9, "transform": {"doc": jitter}}
        expected = [batch["doc"].tolist() for batch in Loader(world, view, **options)]
        with Loader(world, view, processes=1, **options) as loader:
            assert [batch["doc"].tolist() for batch in loader] == expected
