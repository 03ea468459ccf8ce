"""Find a state's modules, parameters and optimizers, and name them alike in every job."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hpcload.checkpoint.fit import has_state
from hpcload.checkpoint.framework import Leaves
from hpcload.gate import participant_of
from hpcload.trees import walk

_DEPTH = 4  # how deep a user's own object is searched for modules
_MAX_ITEMS = 64  # a longer container is taken to hold data, and is not searched


def bare(key: Any) -> Any:
    """Drop what wrappers such as torch.compile and DDP add to a name."""
    if not isinstance(key, str):
        return key
    *scopes, last = key.split(".")
    return ".".join([*(k for k in scopes if k != "module" and not k.startswith("_")), last])


def renaming(ours: Any, saved: Any) -> dict[Any, Any]:
    """Return our key for each saved one, where the two differ by wrappers alone."""
    by_bare = {bare(key): key for key in ours}
    alike = len(by_bare) == len(ours) == len(saved) and by_bare.keys() == set(map(bare, saved))
    if alike and set(ours) != set(saved):
        return {key: by_bare[bare(key)] for key in saved}
    return {key: key for key in saved}


def renamed(ours: Mapping[str, Any], saved: Any) -> Any:
    """Return a module's saved state under the keys of `ours`."""
    keys = renaming(ours, saved)
    if list(keys.values()) == list(keys):
        return saved
    result = OrderedDict((keys[key], value) for key, value in saved.items())
    for name, layers in getattr(ours, "__dict__", {}).items():  # `_metadata`, the layers' versions
        theirs = getattr(saved, name, {})
        theirs = {bare(f"{layer}.".lstrip(".")): each for layer, each in theirs.items()}
        versions = {k: theirs.get(bare(f"{k}.".lstrip(".")), x) for k, x in layers.items()}
        vars(result)[name] = versions
    return result


def is_module(value: Any) -> bool:
    """Tell whether an object is a module, or stands in for one."""
    return hasattr(value, "named_parameters") and hasattr(value, "named_modules")


def is_optimizer(value: Any) -> bool:
    """Tell whether an object is an optimizer, or a wrapper of one."""
    return hasattr(value, "param_groups")


def inner_optimizer(optimizer: Any) -> Any:
    """Return the optimizer itself, without any DistributedOptimizer around it."""
    if participant_of(optimizer):
        return optimizer.optimizer
    return optimizer


def optimizers(leaves: Leaves) -> dict[walk.Path, Any]:
    """Return the state's optimizers, without any DistributedOptimizer around them."""
    return {path: inner_optimizer(each) for path, each in leaves.items() if is_optimizer(each)}


def _held_modules(value: Any, path: walk.Path, depth: int) -> Iterator[tuple[walk.Path, Any]]:
    if isinstance(value, torch.nn.Module):
        yield path, value
    elif depth and not (is_optimizer(value) or participant_of(value)):
        held: Any = {}
        if has_state(value):
            held = getattr(value, "__dict__", {})
        elif isinstance(value, dict | list | tuple) and len(value) <= _MAX_ITEMS:
            held = walk.children(value)
        for key, each in held.items():
            yield from _held_modules(each, (*path, key), depth - 1)


def modules(leaves: Leaves) -> dict[walk.Path, Any]:
    """Return the state's modules, and then those that are attributes of its other objects."""
    found = {path: each for path, each in leaves.items() if is_module(each)}
    for path, each in leaves.items():
        if has_state(each) and not is_module(each):
            for place, module in _held_modules(each, path, _DEPTH):
                if not any(module is other for other in found.values()):
                    found[place] = module
    return found


def parameters(leaves: Leaves) -> dict[str, Any]:
    """Return the parameters of the state's modules, and its tensors that could be trained."""
    found: dict[str, Any] = {}
    for path, module in modules(leaves).items():
        for name, param in module.named_parameters():
            found[f"{walk.name_of(path)}/{name}"] = param
    for path, each in leaves.items():
        if isinstance(each, torch.Tensor) and each.is_leaf:
            found[str(walk.name_of(path))] = each
    return found


def _by_owner(names: Any) -> dict[str, dict[str, str]]:
    owners: dict[str, dict[str, str]] = {}
    for name in names:
        owner, _, key = name.rpartition("/")
        owners.setdefault(owner, {})[key] = name
    return owners


def translation(ours: Any, saved: Any) -> dict[str, str]:
    """Return our name for each of the `saved` names of parameters that the program has too."""
    owners = _by_owner(ours)
    found = {}
    for owner, theirs in _by_owner(saved).items():
        mine = owners.get(owner, {})
        for saved_key, key in renaming(mine, theirs).items():
            if key in mine:
                found[theirs[saved_key]] = mine[key]
    return found
