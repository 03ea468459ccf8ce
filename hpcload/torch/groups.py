"""Parameter groups that a restore has added, which the program may go on to add again."""

import weakref
from collections.abc import Iterator
from typing import Any


def _ids(param_group: Any) -> set[int]:
    params = None
    if isinstance(param_group, dict):
        params = param_group["params"]
    if isinstance(params, Iterator):  # the optimizer must still be able to read it
        params = list(params)
        param_group["params"] = params
    if not isinstance(params, list | tuple):
        params = [params]
    ids = set()
    for each in params:
        if type(each) is tuple:  # from `named_parameters`
            each = each[1]
        ids.add(id(each))
    return ids


class _AddParamGroup:
    """Replaces an optimizer's `add_param_group`, and skips each `restored` group once."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.restored: list[set[int]] = []

    def __call__(self, param_group: dict[str, Any]) -> None:
        ids = _ids(param_group)
        if ids in self.restored:
            self.restored.remove(ids)
        else:
            optimizer: Any = self._optimizer()
            type(optimizer).add_param_group(optimizer, param_group)


def add_restored(optimizer: Any, params: list[Any]) -> None:
    """Add a group of `params`, so that the program's adding the same again does nothing."""
    optimizer.add_param_group({"params": params})
    if not isinstance(optimizer.add_param_group, _AddParamGroup):
        optimizer.add_param_group = _AddParamGroup(optimizer)
    optimizer.add_param_group.restored.append(set(map(id, params)))
