"""Parameter groups that a restore has added, which the program may go on to add again."""

import weakref
from collections.abc import Iterator
from typing import Any


def _ids(param_group: Any) -> set[int]:
    given = param_group["params"] if isinstance(param_group, dict) else None
    if isinstance(given, Iterator):
        given = list(given)
        param_group["params"] = given
    listed = given if isinstance(given, list | tuple) else [given]
    return {id(each[1] if type(each) is tuple else each) for each in listed}


class _AddParamGroup:
    """Stands in for an optimizer's method, and passes over each `restored` group once."""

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
