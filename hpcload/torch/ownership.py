"""Which rank steps which elements of each parameter."""

import heapq
import math
from collections.abc import Iterator

import torch

from hpcload.gradients.layout import Slice
from hpcload.torch.optimizer_state import axes_of
from hpcload.trees.pieces import Piece, boxes_of

# Cuts fall on multiples of this many elements, so each element meets the same vector instruction
# of a kernel wherever they are.
_GRAIN = 1024


def flat(param: torch.Tensor) -> torch.Tensor:
    """Return a dense parameter's elements in memory order, as a view that autograd ignores."""
    return param.data.permute(axes_of(param)).view(-1)


def pieces(param: torch.Tensor, held: Slice, values: torch.Tensor) -> Iterator[Piece]:
    """Yield `values`, the slice `held` of `flat(param)`, as boxes with their offsets in `param`."""
    axes = axes_of(param)
    inverse = [axes.index(axis) for axis in range(param.ndim)]
    start = 0
    for offset, shape in boxes_of(tuple(param.shape[axis] for axis in axes), held.start, held.stop):
        stop = start + math.prod(shape)
        view = values[start:stop].view(shape).permute(inverse)
        yield Piece(tuple(offset[axis] for axis in inverse), view)
        start = stop


class Ownership:
    """Balances the elements over the ranks. Assignments are final, so no state ever moves."""

    def __init__(self, size: int) -> None:
        self._loads = [0] * size
        self.slices: dict[torch.Tensor, list[Slice]] = {}

    def add(self, params: list[torch.Tensor], cut: bool) -> None:
        """Assign new parameters to ranks. With `cut`, large ones may be split between ranks."""
        whole = []
        cuttable = []
        for param in params:
            if cut and param.numel() > _GRAIN and not param.is_complex():
                cuttable.append(param)
            else:
                whole.append(param)
        self._assign_whole(whole)
        self._assign_slices(cuttable)

    def _assign_whole(self, params: list[torch.Tensor]) -> None:
        """Give each, the largest first, to the rank with the least load."""
        loads = self._loads
        heap = [(load, rank) for rank, load in enumerate(loads)]
        heapq.heapify(heap)
        for param in sorted(params, key=lambda param: -param.numel()):
            _, rank = heap[0]
            loads[rank] += param.numel()
            heapq.heapreplace(heap, (loads[rank], rank))
            self.slices[param] = [Slice(rank, 0, param.numel())]

    def _assign_slices(self, params: list[torch.Tensor]) -> None:
        """Fill the ranks in order, each up to an even share of all elements."""
        loads = self._loads
        total = sum(loads) + sum(param.numel() for param in params)
        even = _divide_up(total, len(loads))
        rank = 0
        for param in params:
            self.slices[param] = []
            start = 0
            while start < param.numel():
                while loads[rank] >= even:
                    rank += 1
                room = _divide_up(even - loads[rank], _GRAIN) * _GRAIN
                stop = min(start + room, param.numel())
                self.slices[param].append(Slice(rank, start, stop))
                loads[rank] += stop - start
                start = stop


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
