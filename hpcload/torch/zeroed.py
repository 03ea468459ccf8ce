"""After `zero_grad(set_to_none=False)`, step on zeros for parameters that go unused.

Sharded steps leave no gradient to zero, and no checkpoint holds one. So each group lists the
places of those that would have one, and the optimizer's state dict carries that list.
"""

from typing import Any

from hpcload.torch.exchange import Exchange

KEY = "zeroed_gradients"
Groups = list[dict[str, Any]]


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


def add(groups: Groups, exchange: Exchange) -> None:
    """Complete this rank's last add with zeros, so that all ranks count the listed as used."""
    listed = {id(group["params"][k]) for group in groups for k in group.get(KEY, ())}
    for k, stage in enumerate(exchange.stages):
        stage.note_cleared()
        stands = id(stage.param) in listed and stage.param.requires_grad and not stage.cleared
        if stands and exchange.window.adds and not stage.taken:
            exchange.window.put(k, stage.zeros())
        stage.taken = stage.cleared = False


def note(groups: Groups, exchange: Exchange, by_optimizer: bool) -> str | None:
    """Hear of an update. Name a parameter that it left out, though other code had zeroed it."""
    if listing := [group for group in groups if KEY in group]:
        _list_used(listing, exchange)
    if by_optimizer or all(used := exchange.window.used):
        return None
    pairs = zip(exchange.stages, used, strict=True)
    return next((stage.name for stage, is_used in pairs if stage.zeroed and not is_used), None)
