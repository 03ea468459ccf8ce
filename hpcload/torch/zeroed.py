"""After any `zero_grad(set_to_none=False)`, step on zeros for parameters that go unused.

Sharded steps leave no gradient to zero, and no checkpoint holds one. So each group lists the
places of those that would have one, and the optimizer's state dict carries that list.
"""

import operator
from typing import Any

from hpcload.torch.exchange import Exchange

KEY = "zeroed_gradients"
Groups = list[dict[str, Any]]
_IS_ZEROED = operator.attrgetter("zeroed")


def _list_used(groups: Groups, exchange: Exchange) -> None:
    used = {id(stage.param) for stage in exchange.used()}
    for group in groups:
        group[KEY] = [k for k, param in enumerate(group["params"]) if id(param) in used]


def begin(groups: Groups, exchange: Exchange, within_window: bool) -> None:
    """Hear that the gradients have been zeroed in place."""
    new = [group for group in groups if KEY not in group]
    for group in new:
        group[KEY] = []
    if new and exchange.window.norm is not None:
        _list_used(new, exchange)
    for stage in exchange.stages:
        stage.taken &= within_window
        stage.note_cleared()
        stage.remember()


def add(groups: Groups, exchange: Exchange, by_optimizer: bool, spent: set[int]) -> bool:
    """Complete this rank's last add with zeros, so that all ranks count the zeroed as used.

    Those are the listed, if the optimizer has zeroed them, and any that other code has: the
    gradient itself, or its stand-in if its id is in `spent`. Return whether there are any.
    """
    if not (by_optimizer or spent or any(map(_IS_ZEROED, exchange.stages))):
        return False
    listing = groups if by_optimizer else []
    listed = {id(group["params"][k]) for group in listing for k in group.get(KEY, ())}
    for k, stage in enumerate(exchange.stages):
        stage.note_cleared()
        stage.zeroed |= id(stage.param) in spent
        stands = stage.zeroed or (id(stage.param) in listed and not stage.cleared)
        if stands and stage.param.requires_grad and exchange.window.adds and not stage.taken:
            exchange.window.put(k, stage.zeros())
        stage.taken = stage.cleared = False
    return True


def note(groups: Groups, exchange: Exchange, were_zeroed: bool) -> None:
    """Hear of an update, and list those that it has used if the program zeroes in place."""
    for stage in exchange.stages:
        stage.taken = stage.zeroed = False
    if were_zeroed:
        _list_used(groups, exchange)
    else:
        for group in groups:
            group.pop(KEY, None)
