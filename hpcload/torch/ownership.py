"""Which rank steps which elements of each parameter."""

import heapq
import math
from collections.abc import Iterator

import torch

from hpcload.gradients.layout import Slice
from hpcload.torch.optimizer_state import axes_of
from hpcload.trees.pieces import Piece, boxes_of

# Elements. Each then meets the same vector instruction of a kernel wherever the cuts are.
_GRAIN = 1024


def flat(param: torch.Tensor) -> torch.Tensor:
    """Return a dense parameter's elements in memory order, as a view that autograd ignores."""
    return param.data.permute(axes_of(param)).view(-1)


def pieces(param: torch.Tensor, held: Slice, values: torch.Tensor) -> Iterator[Piece]:
    """Yield views of `values`, which stand for a slice of `flat(param)`, with their places."""
    axes = axes_of(param)
    back, at = [axes.index(axis) for axis in range(param.ndim)], 0
    for offset, shape in boxes_of(tuple(param.shape[axis] for axis in axes), held.start, held.stop):
        view = values[at : (at := at + math.prod(shape))].view(shape).permute(back)
        yield Piece(tuple(offset[axis] for axis in back), view)


class Ownership:
    """Evens out the ranks' elements. What has been assigned stays, and so no state ever moves."""

    def __init__(self, size: int) -> None:
        self._loads = [0] * size
        self.slices: dict[torch.Tensor, list[Slice]] = {}

    def add(self, params: list[torch.Tensor], cut: bool) -> None:
        """Assign parameters: whole, or else `cut` into a stretch of them for each rank."""
        loads = self._loads
        whole, cuttable = list[torch.Tensor](), list[torch.Tensor]()
        for p in params:
            (cuttable if cut and p.numel() > _GRAIN and not p.is_complex() else whole).append(p)
        heapq.heapify(least := [(load, rank) for rank, load in enumerate(loads)])
        for param in sorted(whole, key=lambda param: -param.numel()):
            rank = least[0][1]
            loads[rank] += param.numel()
            heapq.heapreplace(least, (loads[rank], rank))
            self.slices[param] = [Slice(rank, 0, param.numel())]
        even, rank = -(-(sum(loads) + sum(p.numel() for p in cuttable)) // len(loads)), 0
        for param in cuttable:
            self.slices[param], start = [], 0
            while start < param.numel():
                while loads[rank] >= even:
                    rank += 1
                stop = min(start - (loads[rank] - even) // _GRAIN * _GRAIN, param.numel())
                self.slices[param].append(Slice(rank, start, stop))
                loads[rank], start = loads[rank] + stop - start, stop
