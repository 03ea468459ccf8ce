"""Bring back `requires_grad` and the train and eval modes, which no state dict holds.

A checkpoint has only the flags that were switched during the run. So a program that now begins
with other flags, as one that freezes a backbone does, keeps its own.
"""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

from hpcload.checkpoint.framework import Leaves
from hpcload.torch import names
from hpcload.trees import walk

_mode = operator.attrgetter("training")


def _wraps(layer: Any, child: str) -> bool:
    """Tell whether a layer is one such as torch.compile and DDP put around its `child`."""
    named_so = child in ("module", "_orig_mod") or child.endswith("_wrapped_module")
    return named_so and len(list(layer.children())) == 1


def _layers(path: walk.Path, model: Any) -> dict[str, list[Any]]:
    """Return a model's layers by name. A wrapper has the name of the layer within it."""
    found: dict[str, list[Any]] = {}
    plain_names = {"": f"{walk.name_of(path)}/"}
    layers = dict(model.named_modules())
    for name, layer in layers.items():
        if name:
            parent, _, own = name.rpartition(".")
            plain_names[name] = plain_names[parent]
            if not _wraps(layers[parent], own):
                if not plain_names[name].endswith("/"):
                    plain_names[name] += "."
                plain_names[name] += own
        found.setdefault(plain_names[name], []).append(layer)
    return found


class _Modes:
    """The modes of one model's layers, as they are and as they were at its last step."""

    def __init__(self, path: walk.Path, model: Any) -> None:
        self.layers = _layers(path, model)
        self._innermost = [each[-1] for each in self.layers.values()]
        self._at_step = self.now()

    def now(self) -> tuple[bool, ...]:
        """Return which layers are in training mode."""
        return tuple(map(_mode, self._innermost))

    def note_step(self) -> None:
        """Take the present modes for those that the model trains in."""
        self._at_step = self.now()

    def to_save(self, keep_modes: bool) -> dict[str, bool]:
        """Return the modes by name, but not those of an evaluation unless `keep_modes`."""
        modes = self.now()
        if not (any(modes) or keep_modes):
            modes = self._at_step
        return dict(zip(self.layers, modes, strict=True))


def _switched(now: Mapping[str, bool], first: Mapping[str, bool]) -> dict[str, bool]:
    return {name: flag for name, flag in now.items() if flag != first.get(name)}


class Flags:
    """Records the flags as the job begins, to tell later which have been switched."""

    def __init__(self, leaves: Leaves) -> None:
        self._models: dict[walk.Path, _Modes] = {}
        self._has_stepped = False
        self.follow(leaves)
        self._first_modes = self._modes(keep_modes=True)
        params = names.parameters(leaves)
        self._first_requires_grad = {name: each.requires_grad for name, each in params.items()}

    def follow(self, leaves: Leaves) -> None:
        """Pick up the models and layers that the program has replaced."""
        known = self._models
        self._models = {}
        for path, model in names.modules(leaves).items():
            modes = _Modes(path, model)
            if path in known and known[path].layers == modes.layers:
                modes = known[path]
            # A program that updates its weights by hand shows its steps only by its checks.
            if not self._has_stepped and any(modes.now()):
                modes.note_step()
            self._models[path] = modes

    def note_step(self) -> None:
        """Record the modes at an optimizer's step, which are those of training."""
        self._has_stepped = True
        for each in self._models.values():
            each.note_step()

    def _modes(self, keep_modes: bool) -> dict[str, bool]:
        found: dict[str, bool] = {}
        for each in self._models.values():
            found |= each.to_save(keep_modes)
        return found

    def _first_of(self, params: Mapping[str, Any]) -> dict[str, bool]:
        """Return the first `requires_grad` by the present names, which wrapping changes."""
        first = self._first_requires_grad
        return {now: first[was] for was, now in names.translation(params, first).items()}

    def digest(self, leaves: Leaves) -> Hashable:
        """Summarise all flags as they are."""
        self.follow(leaves)
        frozen = tuple(each.requires_grad for each in names.parameters(leaves).values())
        return hash((frozen, tuple(each.now() for each in self._models.values())))

    def to_save(self, leaves: Leaves, keep_modes: bool) -> dict[str, Any]:
        """Return the flags that have been switched."""
        self.follow(leaves)
        params = names.parameters(leaves)
        requires_grad = {name: each.requires_grad for name, each in params.items()}
        return {
            "requires_grad": _switched(requires_grad, self._first_of(params)),
            "training": _switched(self._modes(keep_modes), self._first_modes),
            "first_known": True,
        }

    def restore(
        self, leaves: Leaves, saved: Mapping[str, Any], our_names: Mapping[str, str]
    ) -> None:
        """Set the flags of `leaves`. `our_names` translates the saved names of parameters."""
        params = names.parameters(leaves)
        switched = {our_names[k]: x for k, x in saved["requires_grad"].items() if k in our_names}
        for name, flag in (self._first_of(params) | switched).items():
            if params[name].requires_grad != flag:
                params[name].requires_grad_(flag)
        modes = self._first_modes | saved["training"]
        for path, model in names.modules(leaves).items():
            for name, layers in _layers(path, model).items():  # a layer comes before its own
                for layer in layers:
                    if layer.training != modes.get(name, layer.training):
                        layer.train(modes[name])  # which a layer may override, as to merge weights
            self._models[path] = _Modes(path, model)
