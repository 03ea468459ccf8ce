"""ResNet-18. It needs nothing of hpcload."""

import torch
from torch import nn


def normalised(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    """Return a convolution and its BatchNorm."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """Two convolutions, with a shortcut round them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalised(inputs, outputs, 3, stride)
        self.second = normalised(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Add the two ways."""
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def resnet18() -> nn.Module:
    """Return the network, with its 20 BatchNorm layers."""
    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    stem = normalised(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)
