import pytest

import hpcload
from tests.models import InNumpy, InTorch, rows_of_samples

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error", "ignore:A full shuffle")]


def trained(world, kind, **options):
    model, metrics = kind(world, True, **options), hpcload.Metrics(world)
    for _ in model.loader.epochs(2):
        for batch in model.loader:
            model.step(batch, lambda values, weight: metrics.add("loss", values["loss"], weight))
    return model.weights(), metrics.reduce()


@pytest.mark.parametrize("kind", [InNumpy, InTorch])
@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "mpi"}, {"algorithm": "ring", "placement": "sharded"}]
)
def test_weights_and_metrics_are_those_of_one_process(world, alone, kind, options):
    assert trained(world, kind, **options) == trained(alone, kind)


def from_xarray(world, rows, placement):
    import xarray

    variables = {name: (("time", f"{name}_axis"), each) for name, each in rows.items()}
    dataset = xarray.Dataset(variables).chunk(time=100)
    return hpcload.Store.from_xarray(world, dataset, placement=placement)


def from_patches(world, rows, placement):
    series = {name: each.T for name, each in rows.items()}
    return hpcload.Store.from_patches(world, series, (1,), placement=placement)


@pytest.mark.parametrize("placement", ["mapped", "sharded"])
@pytest.mark.parametrize("opener", [from_xarray, from_patches])
def test_grids_give_the_bits_of_plain_arrays(world, alone, opener, placement):
    with opener(world, rows_of_samples(), placement) as store:
        assert trained(world, InNumpy, store=store) == trained(alone, InNumpy)
