import pytest
import torch


@pytest.fixture
def data():
    draw = torch.Generator().manual_seed(1)
    return torch.randn(23, 6, generator=draw), torch.randn(23, 2, generator=draw)


@pytest.fixture
def pair(world):
    """Builds a model that differs on each rank, and a copy of rank 0's for one process."""

    def pair(build=None):
        models = []
        for seed in world.rank, 0:
            torch.manual_seed(seed)
            layers = torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
            models.append(build() if build else torch.nn.Sequential(*layers))
        return models

    return pair


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that small models, too, are lent, and go between nodes early and in several buckets."""
    monkeypatch.setattr("hpcload.gradients.window._WATCHED", 0)
    monkeypatch.setattr("hpcload.torch.exchange._BYTES_A_HOOK", 64)
    monkeypatch.setattr("hpcload.gradients.transports.node._MIN_SPAN", 8)
    monkeypatch.setattr("hpcload.gradients.transports.overlap._BUCKET_BYTES", 64)
