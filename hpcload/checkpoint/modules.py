"""Match saved PyTorch modules and optimizers to the program's, by their parameters' names.

A state dict knows an optimizer's parameters only by number, and not which are frozen, so a
checkpoint keeps a `layout` beside it.
"""

import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from hpcload.errors import CheckpointError
from hpcload.gate import participant_of
from hpcload.trees import walk
from hpcload.trees.optimizer_state import state_misfit

Objects = Mapping[walk.Path, Any]
_SAME_STATE = {"Adam", "AdamW", "RAdam", "SparseAdam"}


def misfit(path: walk.Path, problem: str) -> CheckpointError:
    """Return the error for an entry that cannot be restored."""
    name = walk.name_of(path)
    return CheckpointError(f"The checkpoint does not fit the program: {name!r} {problem}.")


def _bare(key: Any) -> Any:
    """Drop what wrappers such as torch.compile and DDP add to a name."""
    if not isinstance(key, str):
        return key
    *scopes, last = key.split(".")
    return ".".join([*(k for k in scopes if k != "module" and not k.startswith("_")), last])


def _renaming(ours: Any, saved: Any) -> dict[Any, Any]:
    """Return our key for each saved one, where the two differ by wrappers alone."""
    by_bare = {_bare(key): key for key in ours}
    alike = len(by_bare) == len(ours) == len(saved) and by_bare.keys() == set(map(_bare, saved))
    alike &= set(ours) != set(saved)
    return {key: by_bare[_bare(key)] if alike else key for key in saved}


def renamed(ours: Mapping[str, Any], saved: Any) -> Any:
    """Return a module's saved state under the keys of `ours`."""
    if list((keys := _renaming(ours, saved)).values()) == list(keys):
        return saved
    result = OrderedDict((keys[key], value) for key, value in saved.items())
    for name, layers in getattr(ours, "__dict__", {}).items():  # their versions
        theirs = getattr(saved, name, {})
        theirs = {_bare(f"{layer}.".lstrip(".")): each for layer, each in theirs.items()}
        vars(result)[name] = {
            k: theirs.get(_bare(f"{k}.".lstrip(".")), v) for k, v in layers.items()
        }
    return result


def _parameters(objects: Objects) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, each in objects.items():
        if hasattr(each, "named_parameters"):
            found |= {f"{walk.name_of(path)}/{k}": param for k, param in each.named_parameters()}
        elif getattr(each, "is_leaf", False):
            found[str(walk.name_of(path))] = each
    return found


def _modes(objects: Objects) -> dict[str, bool]:
    """Return which layers are in training mode, in the models that are as a whole."""
    return {
        f"{walk.name_of(path)}/{_bare(f'{name}.')[:-1]}": layer.training
        for path, each in objects.items()
        if hasattr(each, "named_modules") and each.training
        for name, layer in each.named_modules()
    }


def _optimizers(objects: Objects) -> dict[walk.Path, Any]:
    """Return the optimizers themselves, without any DistributedOptimizer around them."""
    found = {path: each for path, each in objects.items() if hasattr(each, "param_groups")}
    return {k: each.optimizer if participant_of(each) else each for k, each in found.items()}


def is_optimizer_state(saved: Any) -> bool:
    """Tell whether a state dict is laid out as those of PyTorch's optimizers are."""
    return isinstance(saved, Mapping) and saved.keys() >= {"state", "param_groups"}


def group_counts(objects: Objects) -> dict[walk.Path, int]:
    """Return how many groups each optimizer has."""
    return {path: len(each.param_groups) for path, each in _optimizers(objects).items()}


def layout(objects: Objects, first_counts: dict[walk.Path, int]) -> dict[str, Any]:
    """Return what is trained or in eval mode, and each optimizer's class, groups and count."""
    params = _parameters(objects)
    names = {id(param): name for name, param in reversed(params.items())}
    return {
        "trained": {name: param.requires_grad for name, param in params.items()},
        "in_eval": [name for name, training in _modes(objects).items() if not training],
        "optimizers": {
            str(walk.name_of(path)): [
                type(each).__name__,
                [[names.get(id(p)) for p in group["params"]] for group in each.param_groups],
                first_counts.get(path, 0),
            ]
            for path, each in _optimizers(objects).items()
        },
    }


def _by_owner(names: Any) -> dict[str, dict[str, str]]:
    owners: dict[str, dict[str, str]] = {}
    for name in names:
        owner, _, key = name.rpartition("/")
        owners.setdefault(owner, {})[key] = name
    return owners


class Matching:
    """The program's `objects` beside a saved `layout`, which version 1 has not."""

    def __init__(self, objects: Objects, saved: Mapping[str, Any] | None) -> None:
        self._objects, self._layout = objects, saved or {"trained": {}, "optimizers": {}}
        self._params: dict[str, Any] = {}  # by their saved names
        owners = _by_owner(ours := _parameters(objects))
        for owner, theirs in _by_owner(self._layout["trained"]).items():
            keys = _renaming(mine := owners.get(owner, {}), theirs)
            self._params |= {theirs[k]: ours[mine[keys[k]]] for k in theirs if keys[k] in mine}
        self.warnings: list[str] = []
        self._added: list[tuple[Any, list[str]]] = []

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless each optimizer can take its state, which is among the `saved` entries."""
        for path, optimizer in _optimizers(self._objects).items():
            state: Any = saved
            for key in path:
                state = (walk.children(state) or {}).get(key)
            if is_optimizer_state(state):
                self._check(path, optimizer, state)

    def _check(self, path: walk.Path, optimizer: Any, state: Mapping[str, Any]) -> None:
        kind, groups, first = self._layout["optimizers"].get(str(walk.name_of(path)), (None, [], 0))
        ours, theirs = optimizer.param_groups, state["param_groups"]
        # Another version of one class adds options, but does not also drop some.
        lacking = sorted(getattr(optimizer, "defaults", {}).keys() - theirs[0].keys())
        other = kind != type(optimizer).__name__ if kind else theirs[0].keys() - ours[0].keys()
        if lacking and other:
            was = f"was saved by {kind or 'another optimizer'}, without {lacking[0]!r}"
            raise misfit(path, f"is {type(optimizer).__name__}, but {was}")
        if kind and other and state["state"]:
            self._other_class(path, type(optimizer).__name__, kind)
        if first > len(ours):
            raise misfit((*path, "param_groups", len(ours)), "is only in the checkpoint")
        params = [group["params"] for group in ours]
        for number, names in enumerate(groups):
            if number >= len(ours):
                if unknown := [name for name in names if name not in self._params]:
                    what = unknown[0] or "a parameter that is in no model of the state"
                    raise misfit((*path, "param_groups", number), f"was added later, with {what}")
                params.append([self._params[name] for name in names])
                self._added.append((optimizer, names))
            for place, (name, param) in enumerate(zip(names, params[number], strict=False)):
                if self._params.get(name, param) is not param:
                    where = *path, "param_groups", number, place
                    raise misfit(where, f"was {name!r}, and is another parameter now")
        for group, held in zip(theirs, params, strict=False):
            for number, param in zip(group.get("params", ()), held, strict=False):
                for name, value in (walk.children(state["state"].get(number)) or {}).items():
                    if problem := state_misfit(optimizer, param, name, value):
                        raise misfit((*path, "state", number, name), problem)

    def _other_class(self, path: walk.Path, ours: str, theirs: str) -> None:
        stock = all(hasattr(sys.modules["torch"].optim, name) for name in (ours, theirs))
        if stock and not {ours, theirs} <= _SAME_STATE:
            raise misfit(path, f"is {ours}, but was saved by {theirs}")
        self.warnings.append(
            f"{walk.name_of(path)!r} is {ours}, and takes the state and options that {theirs} "
            "saved. To start it afresh, read the weights with load_checkpoint into a new run."
        )

    def add_groups(self) -> None:
        """Give the optimizers the groups that the saving job had added."""
        for optimizer, names in self._added:
            for name in names:
                self._params[name].requires_grad_(self._layout["trained"][name])
            optimizer.add_param_group({"params": [self._params[name] for name in names]})

    def left_eval(self) -> list[str]:
        """Name the layers that are in training mode, though they were not while the rest was."""
        now = _modes(self._objects)
        return [name for name in self._layout.get("in_eval", ()) if now.get(name)]

    def switched(self) -> list[str]:
        """Name the parameters that are frozen but were trained, or the other way round."""
        was = self._layout["trained"]
        return [k for k in was if k in self._params and self._params[k].requires_grad != was[k]]
