import pytest

import hpcload
from tests.models import InNumpy, InTorch

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]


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
