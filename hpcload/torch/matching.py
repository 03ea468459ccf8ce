"""Match saved modules and optimizers to the program's, by their parameters' names.

A state dict knows an optimizer's parameters only by number, so a checkpoint keeps their names.
"""

from collections.abc import Mapping
from typing import Any

import torch

from hpcload.checkpoint.fit import compare, compare_keys, misfit, value_at
from hpcload.checkpoint.framework import Leaves, Restore
from hpcload.torch import names
from hpcload.torch.groups import add_restored
from hpcload.torch.optimizer_state import state_misfit
from hpcload.trees import walk


def is_optimizer_state(saved: Any) -> bool:
    """Tell whether a state dict is laid out as those of PyTorch's optimizers are."""
    return isinstance(saved, Mapping) and saved.keys() >= {"state", "param_groups"}


def group_names(leaves: Leaves) -> dict[walk.Path, list[list[str | None]]]:
    """Return the names in each optimizer's groups: None for a parameter that the state lacks."""
    known = {id(param): name for name, param in reversed(names.parameters(leaves).items())}
    return {
        path: [[known.get(id(p)) for p in group["params"]] for group in each.param_groups]
        for path, each in names.optimizers(leaves).items()
    }


def _compare_module(module: Any, saved: Any, path: walk.Path) -> None:
    """PyTorch would load the layers that fit before it complained."""
    mine = module.state_dict()
    saved = names.renamed(mine, saved)
    compare_keys(mine, saved, path)
    for name, _ in module.named_parameters():
        if name in mine and not torch.nn.parameter.is_lazy(mine[name]):
            compare(mine[name], saved[name], (*path, name))


class Matching:
    """Pairs the program's objects with the saved ones. Raises `CheckpointError` unless they fit."""

    def __init__(self, restore: Restore, layout: Mapping[str, Any]) -> None:
        self._optimizers = layout["optimizers"]
        self._again = restore.again
        self._added: list[tuple[Any, list[str]]] = []
        self._counts: list[tuple[Any, int]] = []
        for path, each in restore.leaves.items():
            saved = value_at(restore.saved, path)
            if names.is_module(each) and isinstance(saved, Mapping):
                _compare_module(each, saved, path)
        ours = names.parameters(restore.leaves)
        self.our_names = names.translation(ours, layout["parameters"])
        self._params = {saved: ours[name] for saved, name in self.our_names.items()}
        for path, each in restore.leaves.items():
            saved = value_at(restore.saved, path)
            if names.is_optimizer(each) and is_optimizer_state(saved):
                self._match(path, names.inner_optimizer(each), saved)

    def _match(self, path: walk.Path, optimizer: Any, state: Mapping[str, Any]) -> None:
        kind, groups, first = self._optimizers.get(str(walk.name_of(path)), (None, [], 0))
        _compare_classes(path, optimizer, kind, state)
        params = [group["params"] for group in optimizer.param_groups]
        if first > len(params):
            raise misfit((*path, "param_groups", len(params)), "is only in the checkpoint")
        if self._again:
            self._counts.append((optimizer, len(state["param_groups"])))
        for number, group in enumerate(groups):
            if number == len(params):
                unknown = [name for name in group if name not in self._params]
                if unknown:
                    what = unknown[0] or "a parameter that is in no model of the state"
                    raise misfit((*path, "param_groups", number), f"was added later, with {what}")
                params.append([self._params[name] for name in group])
                self._added.append((optimizer, group))
            for place, (name, param) in enumerate(zip(group, params[number], strict=False)):
                if self._params.get(name, param) is not param:
                    where = *path, "param_groups", number, place
                    raise misfit(where, f"was {name!r}, and is another parameter now")
        for saved_group, ours in zip(state["param_groups"], params, strict=False):
            for number, param in zip(saved_group.get("params", ()), ours, strict=False):
                for name, value in (walk.children(state["state"].get(number)) or {}).items():
                    problem = state_misfit(optimizer, param, name, value)
                    if problem:
                        raise misfit((*path, "state", number, name), problem)

    def restore_groups(self) -> None:
        """Give the optimizers the groups that they had, no more and no fewer."""
        for optimizer, count in self._counts:
            del optimizer.param_groups[count:]
        for optimizer, group in self._added:
            params = [self._params[name] for name in group]
            add_restored(optimizer, params)


def _compare_classes(
    path: walk.Path, optimizer: Any, kind: str | None, state: Mapping[str, Any]
) -> None:
    """Raise if another class has saved the state. `kind` is its name, if that is known."""
    ours = type(optimizer).__name__
    options = state["param_groups"][0].keys()
    lacking = getattr(optimizer, "defaults", {}).keys() - options
    other = kind != ours
    if kind is None:
        # Another version of one class adds options, but does not also drop some.
        other = bool(lacking and options - optimizer.param_groups[0].keys())
    if other:
        problem = (
            f"is {ours}, but was saved by {kind or 'another optimizer'}. To begin a new optimizer "
            "from these weights, give it another key, in a new run with start_from"
        )
        raise misfit(path, problem)
