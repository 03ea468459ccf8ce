"""The sharded step: each rank takes its slice of the mean, steps it, and hands on the result."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError
from hpcload.gate import Gate
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.reducer import Slice
from hpcload.torch.exchange import Exchange
from hpcload.torch.ownership import flat
from hpcload.torch.process_group import Group
from hpcload.torch.sharded_state import ShardedState
from hpcload.torch.shared_parameters import Named, SharedParameters, trim_heap
from hpcload.trees.arrays import bits

_WHAT = "DistributedOptimizer"
_BY_ELEMENT = "SGD Adam AdamW RMSprop Adagrad Adamax Adadelta NAdam RAdam ASGD Rprop"
_CUT_ANYWHERE = [getattr(torch.optim, name) for name in _BY_ELEMENT.split()]


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Refuse one whose update of a tensor is known to depend on the other tensors."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ArgumentError("LBFGS needs all parameters at once, so not shard=True.")
    if hasattr(optimizer, "eval"):
        raise ArgumentError(
            f"{type(optimizer).__name__}.eval forms parameters from the state, of which shard=True "
            "gives a rank only some."
        )
    if any(group.get("max_grad_norm") for group in optimizer.param_groups):
        raise ArgumentError(
            f"With shard=True, {type(optimizer).__name__}'s max_grad_norm would see only one "
            "rank's gradients. Switch it off, and pass max_norm to DistributedOptimizer."
        )


def _refuse_step(*_: object) -> None:
    raise ArgumentError(
        "This optimizer's state has been sharded, so it cannot step alone. Make another, and give "
        "it this one's state_dict()."
    )


class Sharding:
    """With a `group` each rank has its own parameters; without, a node's ranks share them."""

    def __init__(self, world: World, optimizer: Any, options: Options, group: Group | None) -> None:
        self._channel, self._optimizer, self._group = channel_of(world), optimizer, group
        context = context_of(world)
        self._lanes = list(context.allreducer.hierarchy.lanes.values())
        self._shared = context.attribute(SharedParameters)
        context.attribute(Gate).watch(self._shared)
        # Threads would cut a slice at other places than the whole, and round its ends otherwise.
        exact = not options.reproducible or torch.get_num_threads() == 1
        self._known = type(optimizer) in _CUT_ANYWHERE
        self._cut = bool(self._channel.agree(_WHAT, self._known and exact)[0])
        self._state, self._updates = ShardedState(self._channel, optimizer), 0
        self._slices = self._state.ownership.slices
        self._watched: Named = {}
        self._token = object()  # stands for this one in records that must not keep it alive

    def cover(self, trained: Named, frozen: Named) -> list[list[Slice]]:
        """Assign the `trained` that are new, and return each one's slices. Collective."""
        with self._channel.together(_WHAT):
            for name, param in trained.items():
                if not self._group and not param.is_cpu:
                    raise ArgumentError(
                        f'{name!r} is on {param.device}, where shard=True needs algorithm="torch".'
                    )
                if param.is_sparse or type(param) not in (torch.Tensor, torch.nn.Parameter):
                    raise ArgumentError(f"{name!r} is no plain tensor, so not shard=True.")
        if self._group:
            for param in trained.values():
                if torch.empty_like(param, device="meta").stride() != param.stride():
                    param.data = param.data.clone()  # it has gaps
        else:
            plain = {k: p for k, p in frozen.items() if type(p) is torch.nn.Parameter and p.is_cpu}
            self._watched = trained | {k: p for k, p in plain.items() if not p.is_sparse}
            self._shared.add(self._channel, _WHAT, self._watched, self._token, trained)
        self._state.assign([p for p in trained.values() if p not in self._slices], self._cut)
        self._routes = [(lane, self._bytes_of(lane.owners)) for lane in self._lanes]
        return [  # a complex number is two in the sums
            [Slice(k, a << p.is_complex(), b << p.is_complex()) for k, a, b in self._slices[p]]
            for p in trained.values()
        ]

    def _bytes_of(self, owners: list[int | None]) -> list[list[Any]]:
        """Return the shared memory of each of these ranks' slices."""
        found: dict[int | None, list[Any]] = {rank: [] for rank in owners}
        for param, slices in () if self._group else self._slices.items():
            for rank, start, stop in slices:
                if rank in found:
                    found[rank].append(bits(flat(param)[start:stop]))
        return [found[rank] for rank in owners]

    def check(self, what: str = "saving a checkpoint") -> None:
        """Raise if the program has written to shared parameters. Collective."""
        if self._watched:
            self._shared.check(self._channel, what, self._watched, self._slices)

    def reduce(self, exchange: Exchange, skip: bool, mark: bool) -> bool:
        """Give this rank's slices their mean gradient, if there is one. Collective."""
        self.check("opt.step")
        if (shard := exchange.sums.reduce_scatter(skip=skip, mark=mark)) is None:
            return False
        if self._group:  # `param.data = new` is harmless where each rank has its own
            self._state.follow()
        for stage in exchange.used():
            if held := self._state.held.get(stage.param):
                mean = stage.mean[held.slice.start : held.slice.stop]
                if shard.clip != 1:
                    mean.mul_(shard.clip)
                if held.tensor is stage.param:
                    stage.give()
                else:
                    held.tensor.grad = mean.to(held.tensor)
        return True

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Let the optimizer step this rank's slices, then give all ranks all. Collective."""
        with self._channel.together("opt.step"), self._state.stepping():
            yield
        with self._channel:
            self._gather()
        for param in self._slices:
            torch.autograd.graph.increment_version(param)
        self._shared.accept(self._slices)
        self._updates += 1
        if not self._updates & (self._updates - 1):
            trim_heap()  # making the state leaves holes between the freed gradients
            if not self._known:
                self._compare_groups()

    def _gather(self) -> None:
        if self._group:
            works = [
                self._group.backend.broadcast(flat(param)[start:stop], rank)
                for param, slices in self._slices.items()
                for rank, start, stop in slices
            ]
            for work in works:
                work.wait()
        elif not self._channel.one_node:
            for lane, shares in self._routes:
                lane.all_gather(shares)
            self._channel.mailboxes.barrier()

    def _compare_groups(self) -> None:
        """An optimizer that sums over its parameters, as Prodigy does, keeps the sums there."""
        groups = enumerate(self._optimizer.param_groups)
        mine = {(n, k): x for n, g in groups for k, x in g.items() if isinstance(x, float)}
        first = self._channel.share("opt.step", lambda: mine)
        odd = {key for n, key in mine if key != "lr" and first.get((n, key)) != mine[n, key]}
        if odd := self._channel.merge("opt.step", odd, set.union):
            text = (
                f"{type(self._optimizer).__name__}'s {min(odd)!r} differs between the ranks. It "
                "seems to be formed from all parameters, of which shard=True shows each rank some."
            )
            raise shared_by_all(ArgumentError(text))

    def close(self) -> None:
        """Give each rank parameters of its own again. The state stays sharded."""
        self._shared.release(self._watched.values(), self._token)
        self._watched, self._routes = {}, []
        self._optimizer.register_step_pre_hook(_refuse_step)
        self._state.follow()
