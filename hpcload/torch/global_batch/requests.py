"""Orders the ranks' requests for operations over the global batch, when they differ.

Ranks may ask for different things at once: one has no rows and is a batch ahead, or one runs a
layer that the others skip. Every rank then chooses the same request, and those that did not make it
answer with no rows. Where that order proves wrong, the program is refused.

BatchNorm, `all_gather`, `roots.py` and `statistics.py` subclass `Forward`, and `gradients.py`
subclasses `Backward`. The channel calls `arbitrate` only when the ranks' calls differ.
"""

import abc
import enum
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from hpcload.comm.call import OpenCall
from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World
from hpcload.errors import MismatchError
from hpcload.torch import compat, refusals
from hpcload.torch.global_batch.state import GlobalBatch, Moment, global_batch_of


class Stage(enum.IntEnum):
    """The order of different requests at one moment."""

    STATISTICS = enum.auto()
    LAYER = enum.auto()
    GATHER = enum.auto()
    ROOTS = enum.auto()


class Request(OpenCall):
    """A collective that other ranks can join without having called it.

    When the ranks' calls differ, the channel calls `arbitrate` on every rank, on the thread that is
    in the collective. Requests with the same `place` are one operation, so their `details` must
    agree.
    """

    def __init__(self, what: str, place: Hashable, details: Mapping[str, Any]) -> None:
        super().__init__(what, {**details, "place": place})
        self.place = place

    @abc.abstractmethod
    def answer(self, batch: GlobalBatch) -> None:
        """Take part with no rows. Collective."""

    def arbitrate(self, world: World, calls: Sequence["Request | None"]) -> None:
        batch = global_batch_of(world)
        chosen = _choose(batch, calls)
        _check_alike(batch, chosen, calls)
        mine = calls[world.rank]
        if mine is None:
            chosen.answer(batch)
        elif mine.place != chosen.place:
            if isinstance(chosen, Forward):
                batch.missed.add(chosen.place)
            chosen.answer(batch)


class Forward(Request):
    """A request outside backward passes, or of a layer that one of them computes again."""

    def __init__(
        self,
        batch: GlobalBatch,
        what: str,
        stage: Stage,
        details: Mapping[str, Any],
        layer: int = 0,
    ) -> None:
        self.share = batch.updates.share()
        self.moment = batch.moment_of(self.share)
        self.stage = stage
        self.layer = layer
        self.with_grad = torch.is_grad_enabled()
        # One rank's forward pass under no_grad is no part of the others' training pass.
        mode = stage is Stage.LAYER and self.with_grad
        super().__init__(what, (*self.moment, stage.value, layer, mode), details)

    def check_turn(self, batch: GlobalBatch, refusal: refusals.Refusal) -> None:
        """Raise on every rank if this operation has already run without this rank's rows."""
        batch.moment = self.moment
        if batch.ran_backward and not compat.is_in_backward():
            batch.ran_backward = False
            batch.missed.clear()
        if self.place in batch.missed:
            batch.missed.clear()
            batch.channel.fail(self.what, refusal(what=self.what))


class Backward(Request):
    """A request for the gradient of operation `number`, in which `owners` ranks have rows."""

    def __init__(
        self, what: str, details: Mapping[str, Any], number: int, owners: int, is_owner: bool
    ) -> None:
        super().__init__(f"the backward pass of {what}", number, details)
        self.number = number
        self.owners = owners
        self.is_owner = is_owner


def _choose(batch: GlobalBatch, calls: Sequence[Request | None]) -> Request:
    backward = [each for each in calls if isinstance(each, Backward)]
    backward.sort(key=lambda each: -each.number)  # as autograd takes them
    present = Counter(each.number for each in backward if each.is_owner)
    for each in backward:
        if present[each.number] == each.owners:
            return each
    forward = [each for each in calls if isinstance(each, Forward)]
    if forward:
        return _earliest(batch, forward)
    first = backward[0]
    ranks = [rank for rank, each in enumerate(calls) if each and each.place == first.place]
    names = batch.channel.topology.names(ranks)
    raise shared_by_all(refusals.LOST_GRADIENT(ranks=names, what=first.what))


def _earliest(batch: GlobalBatch, requests: Sequence[Forward]) -> Forward:
    rows: Counter[Moment] = Counter()
    for each in requests:
        if each.share is not None:
            rows[each.moment] += each.share.rows

    def lateness(each: Forward) -> tuple[float, ...]:
        """A rank gets ahead by having no rows, so a batch whose rows are all here is earlier."""
        if each.share is None or each.share.stepped:
            return (each.moment.steps,)
        absent = 1 - rows[each.moment] / max(each.share.total, 1)
        return each.moment.steps, absent > 0, each.with_grad, absent

    moment = min(requests, key=lateness).moment
    last = -1
    if batch.last_layer is not None and batch.last_layer[0] == moment:
        last = batch.last_layer[1]

    def order(each: Forward) -> tuple[int, ...]:
        """Layers are taken to run as the model lists them, and then to begin again."""
        return each.stage, each.layer <= last, each.layer, each.with_grad

    return min((each for each in requests if each.moment == moment), key=order)


def _check_alike(batch: GlobalBatch, chosen: Request, calls: Sequence[Request | None]) -> None:
    name = batch.channel.topology.name
    for rank, each in enumerate(calls):
        if each and each.place == chosen.place and each.signature != chosen.signature:
            ours, theirs = chosen.contrast(each)
            raise shared_by_all(
                MismatchError(
                    f"{name(calls.index(chosen))} called {ours}, but {name(rank)} called {theirs}. "
                    "Only the number of rows may differ. A rank makes all of a step's calls, in "
                    "the same order, or none."
                )
            )
