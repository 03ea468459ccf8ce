"""Carry gradients back to the ranks whose rows an operation has used.

The update is the sum of weight * gradient over the ranks, divided by the sum of the weights. So
what a rank's backward pass sends is multiplied by its weight, and what it receives is divided.

BatchNorm and `all_gather` call `new_link` in the forward pass. Their autograd nodes call the
`add_up` functions, which are collective, in the backward pass.
"""

import weakref
from collections import deque
from typing import Any, NamedTuple

import torch

from hpcload.torch import compat, refusals
from hpcload.torch.global_batch.requests import Backward
from hpcload.torch.global_batch.state import GlobalBatch, Moment, Summand
from hpcload.torch.global_batch.vectors import Vectors

_HELD_GATHERS = 16  # a loop that never steps must not keep all its graphs


class Link(NamedTuple):
    """An operation over the global batch. `owners` ranks need the gradient of their rows in it."""

    batch: GlobalBatch
    what: str
    number: int
    owners: int
    is_owner: bool


class Held(NamedTuple):
    """An empty output of an operation, which keeps its node, but not its result, in memory."""

    link: Link
    token: torch.Tensor


class Links:
    """A world's recorded operations, and the weight of the backward pass under way."""

    def __init__(self) -> None:
        self.count = 0
        self._layers: dict[int, Held] = {}  # the latest call of each
        self._gathers: deque[Held] = deque(maxlen=_HELD_GATHERS)
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.weight: float | None = None  # scales the gradients between ranks, in `opt.backward`
        self.given_weight = 0.0  # to that call
        # This rank's weight in the last pass that sent gradients.
        self.crossed_with: float | None = None
        self._moment: Moment | None = None  # of the operations that are held
        self._judged = -1, False

    def hold(self, link: Link, token: torch.Tensor, layer: int | None = None) -> None:
        """Keep an operation, in case another rank's loss uses it and this rank's does not."""
        if compat.is_in_backward():  # it would keep what activation checkpointing has recomputed
            return
        if link.batch.moment != self._moment:
            self._moment = link.batch.moment
            self.release()
        self.crossed_with = None
        if layer is None:
            self._gathers.append(Held(link, token))
        else:
            self._layers[layer] = Held(link, token)

    def held(self) -> list[Held]:
        """Return the operations since the last step, as far as they have been kept."""
        return [*self._layers.values(), *self._gathers]

    def release(self) -> None:
        """Drop the held operations."""
        self._layers.clear()
        self._gathers.clear()

    def is_training(self) -> bool:
        """Tell whether this pass is for the parameters, and not for an input, as forces are."""
        if compat.is_whole_backward():
            return True
        task = compat.backward_pass()
        if self._judged[0] != task:
            groups = [group for each in self.optimizers for group in each.param_groups]
            params = (param for group in groups for param in group["params"])
            self._judged = task, any(map(compat.will_get_gradient, params))
        return self._judged[1]


def new_link(batch: GlobalBatch, what: str, owners: float, is_owner: bool) -> Link | None:
    """Number an operation, on every rank. Return its link if this rank is to record it."""
    links = batch.part(Links)
    links.count += 1
    if not owners or not torch.is_grad_enabled():
        return None
    return Link(batch, what, links.count, int(owners), is_owner)


def needs_gradient(x: torch.Tensor) -> bool:
    """Tell whether `x` has elements for which autograd is recording."""
    return x.requires_grad and x.numel() > 0 and torch.is_grad_enabled()


def recorded(x: torch.Tensor) -> torch.Tensor:
    """Have autograd visit an operation on `x`, since other ranks' rows need its gradient."""
    if x.requires_grad:
        return x
    return x.detach().requires_grad_()


def weight_of_pass(link: Link) -> float:
    """Return this rank's weight in the backward pass under way."""
    batch = link.batch
    links = batch.part(Links)
    if not links.is_training():
        return 1.0
    weight = links.weight
    if weight is None:
        share = batch.updates.share()
        weight = 1.0
        if share is not None:
            weight = float(share.rows)
        links.crossed_with = weight or None
    else:
        links.crossed_with = links.given_weight
    if link.is_owner and not weight:
        batch.channel.fail(link.what, refusals.ROWS_WITHOUT_WEIGHT(what=link.what))
    return weight


class _Sum(Backward):
    def __init__(self, link: Link, form: Summand) -> None:
        self.form = form
        super().__init__(link.what, self.form._asdict(), link.number, link.owners, link.is_owner)

    def run(
        self, batch: GlobalBatch, values: Vectors | None, is_owner: bool
    ) -> tuple[Vectors, Link | None]:
        total, (owners,) = batch.add_up(self, self.form, values, [is_owner])
        batch.last_layer = None
        batch.ran_backward = True
        return total, new_link(batch, self.what, owners, is_owner)

    def answer(self, batch: GlobalBatch) -> None:
        self.run(batch, None, False)


def add_up(link: Link, values: torch.Tensor) -> torch.Tensor:
    """Within a backward pass, return the ranks' sum of float32 or float64 `values`. Collective.

    It overwrites them, and can itself be differentiated.
    """
    flat = values.detach().reshape(-1).contiguous()
    is_owner = link.is_owner and needs_gradient(values)
    form = Summand(len(flat), flat.dtype, link.batch.is_on_device(flat))
    flat, second = _Sum(link, form).run(link.batch, flat, is_owner)
    total: torch.Tensor = flat.view(values.shape)
    if second is None:
        return total
    return connect(second, values, total.clone(), slice(None))


def add_up_weighted(link: Link, gradient: torch.Tensor) -> torch.Tensor:
    """Return the gradient of all ranks' losses, in the scale of this rank's own. Collective."""
    weight = weight_of_pass(link)
    if not weight:  # the mean over no rows is NaN
        return add_up(link, torch.zeros_like(gradient))
    return add_up(link, gradient * weight) / weight


def add_up_vectors(link: Link, values: Vectors) -> Vectors:
    """As `add_up_weighted`, for float64 `vectors` in a pass that is not itself recorded."""
    weight = weight_of_pass(link)
    flat = values.reshape(-1) * weight
    if not weight:
        flat[:] = 0
    form = Summand(len(flat), torch.float64, isinstance(flat, torch.Tensor))
    total, _ = _Sum(link, form).run(link.batch, flat, False)
    return total.reshape(values.shape) / (weight or 1.0)


def connect(link: Link, x: torch.Tensor, result: torch.Tensor, rows: slice) -> torch.Tensor:
    """Return `result`, whose `rows` depend on this rank's `x` with a derivative of one."""
    result, token = _Shared.apply(recorded(x), link, [result], rows)  # type: ignore[no-untyped-call]
    link.batch.part(Links).hold(link, token)
    return result


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, link: Link, boxed: list[torch.Tensor], rows: slice
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.link = link
        ctx.rows = rows
        return boxed[0], x.new_empty(0)  # an input would come back as a view

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> Any:
        if gradient.is_complex():
            parts = add_up_weighted(ctx.link, torch.view_as_real(gradient.resolve_conj()))
            total = torch.view_as_complex(parts.contiguous())
        else:
            wide = torch.promote_types(gradient.dtype, torch.float32)
            total = add_up_weighted(ctx.link, gradient.to(wide))
        # A copy, so that a leaf's gradient does not keep all ranks' rows in memory.
        return total[ctx.rows].to(gradient.dtype, copy=True), None, None, None
