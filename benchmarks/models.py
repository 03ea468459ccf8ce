"""The MLPs that the benchmarks train. It needs no data set, and nothing of hpcload."""

from __future__ import annotations  # Horovod is built for Python 3.9

import torch
from torch import nn

SMALL = 784, 256, 128, 100, 10
LARGE = 784, *[2048] * 6, 1024, 10  # 24.7M parameters

torch.set_num_threads(1)


def build(widths: tuple[int, ...], fused: bool = True) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return an MLP and its optimizer."""
    torch.manual_seed(0)
    linear = [nn.Linear(*widths[k : k + 2]) for k in range(len(widths) - 1)]
    layers = [part for each in linear for part in (each, nn.ReLU())]
    model = nn.Sequential(*layers[:-1])
    return model, torch.optim.AdamW(model.parameters(), fused=fused)
