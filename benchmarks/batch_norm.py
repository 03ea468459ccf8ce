"""What the global batch costs a step of ResNet-18, beside each rank's own batch."""

from collections.abc import Callable

import torch
from torch import nn

import hpcload
from benchmarks.measure import Figure, race
from benchmarks.resnet import resnet18


def stepper(world: hpcload.World, batch_norm: str, x: torch.Tensor) -> Callable[[], None]:
    """Return a function that takes one step."""
    model = resnet18()
    sgd = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    opt = hpcload.torch.DistributedOptimizer(world, model, sgd, batch_norm=batch_norm)
    labels = torch.randint(1000, (len(x),))

    def step() -> None:
        opt.zero_grad()
        opt.backward(nn.functional.cross_entropy(model(x), labels), len(x))
        opt.step()

    return step


with hpcload.init() as world:
    for rows, side, rounds in (8, 224, 15), (32, 32, 40):
        x = torch.randn(rows, 3, side, side)
        times = race({way: stepper(world, way, x) for way in ("global", "local")}, rounds)
        work = f"Global BatchNorm in ResNet-18, {rows} images of {side} px a rank"
        Figure(work, 100 * (times["global"] / times["local"] - 1), "% of a step", times).tell()
