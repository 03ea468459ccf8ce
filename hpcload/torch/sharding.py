"""The sharded step: each rank takes its slice of the mean, steps it, and hands on the result."""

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
_CUT_ANYWHERE = [getattr(torch.optim, name) for name in _BY_ELEMENT.split()]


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
        self._known = type(optimizer) in _CUT_ANYWHERE
        self._cut = bool(self._channel.agree(_WHAT, self._known and exact)[0])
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
        self._state.assign([p for p in trained.values() if p not in self._slices], self._cut)
        self._replica.route(self._slices)
        return [  # a complex number is two in the sums
            [Slice(k, a << p.is_complex(), b << p.is_complex()) for k, a, b in self._slices[p]]
            for p in trained.values()
        ]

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
        """Let the optimizer step this rank's slices, then give all ranks all. Collective."""
        with self._channel.together("opt.step"), self._state.stepping():
            yield
        self._replica.gather()
        for param in self._slices:
            torch.autograd.graph.increment_version(param)
        self._shared.accept(self._slices)
        self._updates += 1
        if not self._updates & (self._updates - 1):
            trim_heap()  # making the state leaves holes between the freed gradients
            if not self._known:
                self._compare_groups()

    def _compare_groups(self) -> None:
        """An optimizer that sums over its parameters, as Prodigy does, keeps the sums there."""
        groups = enumerate(self._optimizer.param_groups)
        mine = {(n, k): x for n, g in groups for k, x in g.items() if isinstance(x, float)}
        first = self._channel.share("opt.step", lambda: mine)
        odd = {key for n, key in mine if key != "lr" and first.get((n, key)) != mine[n, key]}
        if odd := self._channel.merge("opt.step", odd, set.union):
            kind = type(self._optimizer).__name__
            raise shared_by_all(refusals.SHARDED_SUM(kind=kind, key=min(odd)))

    def close(self) -> None:
        """Give each rank parameters of its own again. The state stays sharded."""
        self._replica.close()
        self._optimizer.register_step_pre_hook(_refuse_step)
        self._state.follow()
