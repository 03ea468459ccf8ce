"""`shard=True`, as in ZeRO-1: each rank steps its slices, and the results are all-gathered."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.layout import Slice
from hpcload.gradients.options import Options
from hpcload.torch import compat, refusals
from hpcload.torch.backends.backend import Replica
from hpcload.torch.exchange import Exchange
from hpcload.torch.ownership import pieces
from hpcload.torch.sharded_state import ShardedState
from hpcload.torch.shared_parameters import Named, SharedParameters, trim_heap
from hpcload.torch.staging import give_all
from hpcload.trees.arrays import dtype_name
from hpcload.trees.pieces import Piece, Sharded
from hpcload.trees.torch_tensors import NAME

_WHAT = "DistributedOptimizer"
_BY_ELEMENT = "SGD Adam AdamW RMSprop Adagrad Adamax Adadelta NAdam RAdam ASGD Rprop"
_ELEMENTWISE_OPTIMIZERS = [getattr(torch.optim, name) for name in _BY_ELEMENT.split()]


def _refuse_step(*_: object) -> None:
    raise refusals.ALREADY_SHARDED()


class Sharding:
    """Has `optimizer` step this rank's slices of the parameters, which `replica` keeps whole."""

    def __init__(self, world: World, optimizer: Any, options: Options, replica: Replica) -> None:
        self._channel = channel_of(world)
        self._optimizer = optimizer
        self._replica = replica
        self._shared = context_of(world).attribute(SharedParameters)
        # Threads would cut a slice at other places than the whole, and round its ends otherwise.
        exact = not options.reproducible or torch.get_num_threads() == 1
        self._is_elementwise = type(optimizer) in _ELEMENTWISE_OPTIMIZERS
        self._can_cut = bool(self._channel.agree(_WHAT, self._is_elementwise and exact)[0])
        self._state = ShardedState(self._channel, optimizer)
        self._slices = self._state.ownership.slices
        self._updates = 0

    def cover(self, trained: Named, frozen: Named) -> list[list[Slice]]:
        """Assign the `trained` that are new, and return each one's slices. Collective."""
        with self._channel.together(_WHAT):
            for name, param in trained.items():
                if param.is_sparse or type(param) not in (torch.Tensor, torch.nn.Parameter):
                    raise refusals.SHARDED_KIND(name=name)
        self._replica.hold(trained, frozen)
        self._state.assign([p for p in trained.values() if p not in self._slices], self._can_cut)
        self._replica.route(self._slices)
        found = []
        for param in trained.values():
            reals = 1 + param.is_complex()  # a complex element is two in the sums
            slices = self._slices[param]
            found.append([Slice(rank, start * reals, stop * reals) for rank, start, stop in slices])
        return found

    def check(self, what: str = "saving a checkpoint") -> None:
        """Raise if the program has written to shared parameters. Collective."""
        self._replica.check(what)

    def give(self, exchange: Exchange, clip: float) -> None:
        """Give this rank's slices `clip` times their mean gradient."""
        self._state.follow()
        whole = []
        parts = []
        for stage in exchange.used():
            held = self._state.held.get(stage.param)
            if held is None:
                continue
            if held.tensor is stage.param:
                whole.append(stage)
            else:
                parts.append((held.tensor, stage.mean[held.slice.start : held.slice.stop]))
        compat.scale_each([stage.mean for stage in whole] + [mean for _, mean in parts], clip)
        give_all(whole)
        for tensor, mean in parts:
            tensor.grad = mean.to(tensor)

    def mean_of(self, param: torch.Tensor) -> Sharded:
        """Return views of this rank's part of the mean gradient that `reduce` has given."""
        held = self._state.held.get(param)
        own: list[Piece] = []
        if held is not None and held.tensor.grad is not None:
            own = [Piece((0,) * param.ndim, held.tensor.grad)]
            if held.tensor is not param:
                own = list(pieces(param, held.slice, held.tensor.grad))
        return Sharded(NAME, dtype_name(param), tuple(param.shape), own)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Let the optimizer step this rank's slices, then all-gather the parameters. Collective."""
        with self._channel.together("opt.step"), self._state.stepping():
            yield
        self._replica.gather()
        for param in self._slices:
            torch.autograd.graph.increment_version(param)
        self._shared.accept(self._slices)
        self._updates += 1
        if self._updates.bit_count() == 1:  # at updates 1, 2, 4, 8 and so on
            trim_heap()  # making the state leaves holes between the freed gradients
            if not self._is_elementwise:
                self._compare_groups()

    def _compare_groups(self) -> None:
        """Refuse an optimizer that sums over its parameters, as Prodigy does. Collective.

        Such sums are kept in the parameter groups, where they then differ between the ranks.
        """
        mine = {}
        for number, group in enumerate(self._optimizer.param_groups):
            for key, value in group.items():
                if isinstance(value, float) and key != "lr":
                    mine[number, key] = value
        first = self._channel.share("opt.step", lambda: mine)
        differing = {
            key for (number, key), value in mine.items() if first.get((number, key)) != value
        }
        differing = self._channel.merge("opt.step", differing, set.union)
        if differing:
            kind = type(self._optimizer).__name__
            raise shared_by_all(refusals.SHARDED_SUM(kind=kind, key=min(differing)))

    def close(self) -> None:
        """Give each rank parameters of its own again. The state stays sharded."""
        self._replica.close()
        self._optimizer.register_step_pre_hook(_refuse_step)
        self._state.follow()
