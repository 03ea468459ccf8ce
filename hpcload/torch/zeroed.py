"""Make `zero_grad(set_to_none=False)` act as in one process: unused parameters step on zeros.

Sharded steps leave no gradient to zero, and no checkpoint holds one. So each parameter group lists
under `KEY` the indices of those that would have one, and the optimizer's state dict saves that.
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
    """Call this when `opt.zero_grad` has zeroed the gradients in place."""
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
    """Put zeros into this rank's last add for zeroed parameters, so that they count as used.

    With `by_optimizer`, those are the ones listed under `KEY`. Other code may also have zeroed a
    gradient, or the placeholder of a parameter whose id is in `spent`. Return whether any of these
    has happened.
    """
    if not (by_optimizer or spent or any(map(_IS_ZEROED, exchange.stages))):
        return False
    listed: set[int] = set()
    if by_optimizer:
        listed = {id(group["params"][k]) for group in groups for k in group.get(KEY, ())}
    for k, stage in enumerate(exchange.stages):
        stage.note_cleared()
        stage.zeroed |= id(stage.param) in spent
        is_zero = stage.zeroed or (id(stage.param) in listed and not stage.cleared)
        if is_zero and stage.param.requires_grad and exchange.window.adds and not stage.taken:
            exchange.window.put(k, stage.zeros())
        stage.taken = False
        stage.cleared = False
    return True


def note(groups: Groups, exchange: Exchange, were_zeroed: bool) -> None:
    """After an update, list the parameters that it used, if the program zeroes in place."""
    for stage in exchange.stages:
        stage.taken = False
        stage.zeroed = False
    if were_zeroed:
        _list_used(groups, exchange)
    else:
        for group in groups:
            group.pop(KEY, None)
