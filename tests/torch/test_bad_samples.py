"""Training with `skip_bad` is that of one plain process that left out the same samples."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hpcload

pytestmark = pytest.mark.mpi

X = torch.from_numpy(np.random.default_rng(0).normal(size=(36, 2, 3)))
Y = X.sum((1, 2))[:, None]
# In batches of 6: one is bad, all are, a rank's share is, none is, two are, and all are.
BAD = {1, *range(6, 15), 24, 29, *range(30, 36)}
GOOD = [[k for k in range(first, first + 6) if k not in BAD] for first in range(0, 36, 6)]


class Samples:
    def __len__(self):
        return len(X)

    def __getitem__(self, k):
        if k in BAD:
            raise ValueError("bad")
        return X[k], Y[k]


def network(norm):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 1), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)
    net = nn.Sequential(*layers).double()
    return net, torch.optim.SGD(net.parameters(), 0.05, momentum=0.9)


def loader_of(world, **options):
    options.update(global_batch_size=6, shuffle=False, device="cpu", skip_bad=len(BAD))
    return hpcload.Loader(world, Samples(), **options)


def reference(norm, window, is_summed):
    net, opt = network(norm)
    for first in [*range(0, len(GOOD), window)] * 2:
        batches = [rows for rows in GOOD[first : first + window] if rows]
        total = sum(map(len, batches))
        opt.zero_grad()
        for rows in batches:
            loss = functional.mse_loss(net(X[rows]), Y[rows])
            (loss if is_summed else loss * len(rows) / total).backward()
        opt.step()
    return net


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("style", ["plain", "plain if rows", "opt"])
def test_the_update_is_one_processs(world, alone, style, window):
    wanted = reference(nn.BatchNorm1d, window, style != "opt")
    for each in world, alone:
        net, opt = network(nn.BatchNorm1d)
        opt = hpcload.torch.DistributedOptimizer(each, net, opt)
        loader = loader_of(each)
        for _ in loader.epochs(2):
            for number, (x, y) in enumerate(loader, 1):
                if len(x) or style != "plain if rows":
                    loss = functional.mse_loss(net(x), y)
                    opt.backward(loss) if style == "opt" else loss.backward()
                if number % window == 0:
                    opt.step()
                    opt.zero_grad()
        for name, value in wanted.state_dict().items():
            if "num_batches" not in name:  # which PyTorch raises for an empty batch too
                torch.testing.assert_close(net.state_dict()[name], value)


def test_reproducible_mode_gives_the_same_bits(world, alone):
    results = []
    for each in world, alone:
        net, opt = network(nn.Identity)
        opt = hpcload.torch.DistributedOptimizer(each, net, opt, reproducible=True)
        loader = loader_of(each, micro_batch_size=2)
        metrics = hpcload.Metrics(each)
        for batch in loader:
            for x, y in loader.micro_batches(batch):
                opt.backward(functional.mse_loss(net(x), y))
                metrics.add("y", y.mean())
            opt.step()
            opt.zero_grad()
        results.append(nn.utils.parameters_to_vector(net.parameters()))
        good = [k for rows in GOOD for k in rows]
        assert metrics.reduce()["y"].mean == pytest.approx(float(Y[good].mean()))
    assert torch.equal(*results)
