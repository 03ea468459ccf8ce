"""PyTorch's `Framework` adapter: what a checkpoint must know of modules and optimizers."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from hpcload.checkpoint.fit import value_at
from hpcload.checkpoint.framework import Leaves, Restore
from hpcload.errors import CheckpointError
from hpcload.torch import compat, loading, names
from hpcload.torch.accumulating import ManualAccumulation
from hpcload.torch.flags import Flags
from hpcload.torch.matching import Matching, group_names
from hpcload.torch.stepping import OptimizerAudit
from hpcload.trees import walk
from hpcload.trees.arrays import describe, is_sharded, replica_digest

_NO_FLAGS: dict[str, Any] = {"requires_grad": {}, "training": {}, "first_known": True}
_NO_LAYOUT: dict[str, Any] = {
    "parameters": [],
    "optimizers": {},
    "flags": _NO_FLAGS,
    "distributed": False,
}


def _unwrapped(module: Any) -> Any:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    if isinstance(module, torch.nn.Module) and compat.uncompiled(module) is not module:
        return _unwrapped(compat.uncompiled(module))
    return module


def _uses_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _bare_groups(leaves: Leaves) -> dict[walk.Path, list[list[Any]]]:
    """Return each optimizer's groups, as parameter names without wrappers' prefixes."""

    def bare(name: str | None) -> Any:
        if not name:
            return name
        owner, _, key = name.rpartition("/")
        return f"{owner}/{names.bare(key)}".lstrip("/")

    return {
        path: [[bare(name) for name in group] for group in groups]
        for path, groups in group_names(leaves).items()
    }


class Adapter:
    """See `hpcload.checkpoint.framework.Framework`."""

    _matching: Matching

    def __init__(self, leaves: Leaves) -> None:
        self._flags = Flags(leaves)
        self._adopted_flags: dict[str, Any] | None = None
        self._stepping = OptimizerAudit()
        self._accumulating = ManualAccumulation(int)
        self._first_groups = _bare_groups(leaves)
        self._first_tensors = {path for path, x in leaves.items() if isinstance(x, torch.Tensor)}

    def signature(self, value: Any) -> Mapping[str, str] | None:
        if names.is_optimizer(value):
            return {"class": type(names.inner_optimizer(value)).__name__}
        if not names.is_module(value):
            return None
        module = _unwrapped(value)
        lazy = getattr(module, "cls_to_become", None)
        found = {"class": (lazy or type(module)).__name__}
        params = {names.bare(name) for name, _ in value.named_parameters()}
        for name, each in value.state_dict().items():
            name = names.bare(name)
            # Buffers may be resized as they load, and a lazy layer has no shape yet.
            fixed = name in params and not torch.nn.parameter.is_lazy(each)
            found[repr(name)] = ""
            if fixed:
                found[repr(name)] = describe(each)
        return found

    def layout(self, leaves: Leaves, keep_modes: bool) -> dict[str, Any]:
        groups = group_names(leaves)
        optimizers = {}
        for path, each in names.optimizers(leaves).items():
            first_count = len(self._first_groups.get(path, ()))
            optimizers[str(walk.name_of(path))] = [type(each).__name__, groups[path], first_count]
        return {
            "parameters": list(names.parameters(leaves)),
            "optimizers": optimizers,
            "flags": self._flags.to_save(leaves, keep_modes),
            "distributed": _uses_process_group(),
        }

    def flags(self, leaves: Leaves) -> Hashable:
        return self._flags.digest(leaves)

    def adopt_flags(self, leaves: Leaves) -> None:
        self._adopted_flags = self._flags.to_save(leaves, keep_modes=True)

    def from_first_rank(self, restore: Restore) -> set[walk.Path]:
        """DDP gives all ranks rank 0's buffers. The state may hold just the module within it."""
        distributed = (restore.layout or _NO_LAYOUT)["distributed"] or _uses_process_group()
        paths = set()
        for path, module in restore.leaves.items():
            saved = value_at(restore.saved, path)
            if names.is_module(module) and isinstance(saved, Mapping):
                buffers = {names.bare(name) for name, _ in module.named_buffers()}
                for key in saved:
                    if names.bare(key) in buffers and (distributed or key.startswith("module.")):
                        paths.add((*path, key))
        return paths

    def prepare(self, restore: Restore) -> None:
        self._matching = Matching(restore, restore.layout or _NO_LAYOUT)

    def before_load(self, restore: Restore) -> None:
        flags = (restore.layout or _NO_LAYOUT)["flags"]
        if restore.branching and not flags["first_known"]:
            flags = _NO_FLAGS  # a branch may well begin with other flags
        our_names = self._matching.our_names
        if self._adopted_flags is not None:
            flags = self._adopted_flags
            our_names = {name: name for name in names.parameters(restore.leaves)}
        self._flags.restore(restore.leaves, flags, our_names)
        self._matching.restore_groups()

    def owns(self, value: Any) -> bool:
        return names.is_module(value) or names.is_optimizer(value)

    def frozen(self, leaves: Leaves) -> list[str]:
        return [
            f"{walk.name_of(path)}/{name}"
            for path, module in leaves.items()
            if names.is_module(module)
            for name, parameter in module.named_parameters()
            if not parameter.requires_grad
        ]

    def weights_digest(self, leaves: Leaves) -> int:
        """Return 0 with no process group: ranks may then rightly hold different models."""
        if not _uses_process_group():
            return 0
        params = names.parameters(leaves).values()
        plain = [x for x in params if not (is_sharded(x) or torch.nn.parameter.is_lazy(x))]
        return hash(tuple(replica_digest(each) for each in plain if not each.is_sparse))

    def is_model(self, value: Any) -> bool:
        return names.is_module(value)

    def load(self, value: Any, saved: Any, path: walk.Path) -> bool:
        if names.is_module(value) and isinstance(saved, Mapping):
            loading.load_module(value, saved, path)
        elif names.is_optimizer(value):
            loading.load_optimizer(value, saved, path)
        else:
            return False
        return True

    def watching(
        self, older: Iterable[object], clock: Callable[[], int]
    ) -> contextlib.AbstractContextManager[None]:
        self._accumulating = ManualAccumulation(clock)
        self._stepping.older.update(older)
        return compat.hearing_steps(self._note_plain_step)

    def _note_plain_step(self, optimizer: Any) -> None:
        self._flags.note_step()
        self._accumulating.note_step()
        self._stepping.note_step(optimizer)

    def note_step(self, trainer: Any) -> bool:
        self._flags.note_step()
        self._accumulating.note_step()
        return self._stepping.note_step(trainer.optimizer, trainer)

    def is_accumulating(self, leaves: Leaves) -> bool:
        return self._accumulating.is_under_way(names.optimizers(leaves).values())

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return self._stepping.reading()

    def check(self, leaves: Leaves, captured: Mapping[str, Any]) -> bool:
        self._flags.follow(leaves)
        self._check_groups(leaves)
        return self._stepping.check(leaves, captured)

    def _check_groups(self, leaves: Leaves) -> None:
        """Raise unless a rerun's optimizers could be given the groups that they have now."""
        lasting = {
            path: each
            for path, each in leaves.items()
            if path in self._first_tensors or not isinstance(each, torch.Tensor)
        }
        for path, groups in _bare_groups(lasting).items():
            first = self._first_groups.get(path, [])
            name = walk.name_of(path)
            if groups[: len(first)] != first:
                raise CheckpointError(
                    f"The optimizer {name!r} has other parameters than when the Run began, or "
                    "their model has been replaced in the state, so a rerun could not restore it. "
                    "Add parameters with add_param_group, and load new weights into the model."
                )
            if any(None in group for group in groups[len(first) :]):
                raise CheckpointError(
                    f"The optimizer {name!r} has been given a parameter that was not in the state "
                    "when the Run began, so a rerun could not restore it. Put the parameter or its "
                    "model in the state before making the Run."
                )
