"""Have `opt.backward` visit every operation that any rank's loss has used.

An operation's backward pass is collective, but autograd runs only the nodes that this rank's loss
depends on. So `Coupling.backward` calls `root_of` first. It agrees with the other ranks on the
operations in use, and adds graph edges to those that the loss lacks.
"""

from typing import Any, NamedTuple

import torch

from hpcload.torch.global_batch.gradients import Link, Links
from hpcload.torch.global_batch.requests import Forward, Stage
from hpcload.torch.global_batch.state import GlobalBatch

_WHAT = "opt.backward"


class _Use(NamedTuple):
    numbers: frozenset[int]  # of the operations that a loss depends on
    has_weight: bool


def _either(one: _Use, other: _Use) -> _Use:
    return _Use(one.numbers | other.numbers, one.has_weight or other.has_weight)


class _Roots(Forward):
    def run(self, batch: GlobalBatch, mine: _Use) -> _Use:
        least, most = batch.channel.synchronize(self, hash(mine) >> 2)
        if least == most:
            return mine
        return batch.channel.merge(_WHAT, mine, _either)

    def answer(self, batch: GlobalBatch) -> None:
        self.run(batch, _Use(frozenset(), False))


def _find_links(loss: torch.Tensor, batch: GlobalBatch, enough: set[int] | None) -> list[Link]:
    """Return the operations behind `loss`. The search ends once it has found `enough`."""
    found = []
    nodes: list[Any] = []
    if loss.grad_fn:
        nodes.append(loss.grad_fn)
    seen = set(nodes)
    for node in nodes:
        link = getattr(node, "link", None)
        if isinstance(link, Link) and link.batch is batch:
            found.append(link)
            if enough is not None:
                enough.discard(link.number)
                if not enough:
                    break
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return found


def root_of(batch: GlobalBatch, loss: torch.Tensor, counts: bool) -> torch.Tensor | None:
    """Return what to differentiate in place of `loss`, or None if there is nothing.

    A loss that `counts` for nothing gives no gradient of its own, not even NaN. Its graph still
    carries the other ranks' gradients to this rank's rows.
    """
    held = batch.part(Links).held()
    if counts and not held:
        return loss
    enough = None
    if counts:
        enough = {each.link.number for each in held}
    links = _find_links(loss, batch, enough)
    owned = {link.number for link in [*links, *(each.link for each in held)] if link.is_owner}
    if not counts and not owned:
        return None
    mine = _Use(frozenset(link.number for link in links), counts)
    used = _Roots(batch, _WHAT, Stage.ROOTS, {}).run(batch, mine)
    wanted = used.numbers & owned
    if counts and wanted <= mine.numbers:
        return loss
    if not used.has_weight or not wanted:
        return None
    tokens = [each.token for each in held if each.link.number in wanted]
    if not counts and len(tokens) == len(wanted):
        loss = loss.detach()  # so that hooks on the way are not called with None
    with torch.enable_grad():
        root: torch.Tensor = _Joined.apply(loss, counts, *tokens)  # type: ignore[no-untyped-call]
    return root


class _Joined(torch.autograd.Function):
    """The loss, with edges to more nodes. Autograd runs a node even if it gets no gradient."""

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, counts: bool, *tokens: torch.Tensor) -> torch.Tensor:
        ctx.counts = counts
        ctx.tokens = len(tokens)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        of_loss = None
        if ctx.counts:
            of_loss = gradient
        return of_loss, None, *[None] * ctx.tokens
