"""Refuse an optimizer that steps within a Run, if a resume would lose its state or its weights."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hpcload.checkpoint.fit import saved_leaves
from hpcload.checkpoint.framework import Leaves
from hpcload.errors import CheckpointError
from hpcload.torch import compat, names
from hpcload.trees import torch_tensors
from hpcload.trees.arrays import describe, digest, is_array, is_sharded, kind_of

_HOW = 'before making the Run, as in state={"model": model, "opt": opt}'
_MAX_RECHECKS = 2  # a bound, since a program may make a new optimizer at every step


@dataclasses.dataclass
class _Record:
    wrapped: bool  # by a DistributedOptimizer
    older: bool  # known to have been made before the Run
    options: list[Any]  # at its first step
    scheduled: bool = False  # by one of PyTorch's schedulers
    read: bool = False  # saving the Run's state calls its `state_dict`
    problem: str = ""  # raised if it steps again


def _options(optimizer: Any) -> list[Any]:
    return [
        {key: value for key, value in group.items() if isinstance(value, float | tuple)}
        for group in optimizer.param_groups
    ]


def _storage_of(tensor: Any) -> object:
    """Return what a tensor has in common with its views in a state dict."""
    if is_sharded(tensor):
        tensor = tensor.detach().to_local()
    if torch_tensors.structure(tensor):
        return id(tensor)
    return tensor.untyped_storage()


class _SavedTensors:
    """The tensors that a checkpoint of the state would hold."""

    def __init__(self, leaves: Leaves, captured: Mapping[str, Any]) -> None:
        self._ids = set(map(id, names.parameters(leaves).values()))
        self._captured = captured
        self._arrays: list[Any] | None = None
        self._storages: set[object] = set()

    def has(self, tensor: Any, *, copies: bool = False) -> bool:
        """Tell whether `tensor`, a view of it, or with `copies` an equal tensor is saved."""
        if id(tensor) in self._ids:
            return True
        if self._arrays is None:
            self._arrays = [x for x in saved_leaves(self._captured).values() if is_array(x)]
            self._storages = {_storage_of(x) for x in self._arrays if isinstance(x, torch.Tensor)}
        if _storage_of(tensor) in self._storages:
            return True
        if not copies or is_sharded(tensor):
            return False
        alike = [x for x in self._arrays if describe(x) == describe(tensor)]
        return digest(tensor) in (digest(x) for x in alike if not kind_of(x).flaw(x, False))


class OptimizerAudit:
    """The optimizers that have stepped within one Run.

    One that may have been made for a single step, as for a probe or a local round, is refused
    only once it has stepped both before and after a check.
    """

    def __init__(self) -> None:
        self._records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
        self._problem = ""
        self._rechecks = 0
        self.older: weakref.WeakSet[object] = weakref.WeakSet()

    def note_step(self, optimizer: Any, wrapper: object = None) -> bool:
        """Record a step. Return true for an optimizer's first, which calls for a `check`."""
        record = self._records.get(optimizer)
        if record is None:
            older = wrapper is not None and wrapper in self.older
            record = _Record(wrapper is not None, older, _options(optimizer))
            record.scheduled = any(map(compat.has_scheduler, {optimizer, wrapper or optimizer}))
            self._records[optimizer] = record
            return True
        if record.problem:
            self._problem = record.problem
        return False

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Find those whose `state_dict` is called in this block, also by the user's own objects."""

        def note_read(optimizer: Any) -> None:
            self._records[optimizer].read = True

        with contextlib.ExitStack() as stack:
            for optimizer, record in self._records.items():
                record.read = False
                stack.enter_context(optimizer.register_state_dict_pre_hook(note_read))
            yield

    def check(self, leaves: Leaves, captured: Mapping[str, Any]) -> bool:
        """As `Framework.check`. Call it after `reading` the state."""
        if self._problem:
            raise CheckpointError(self._problem)
        contents = _SavedTensors(leaves, captured)
        listed = set(map(id, names.optimizers(leaves).values()))
        needs_recheck = False
        for optimizer, record in list(self._records.items()):
            record.read |= id(optimizer) in listed
            lost_state, lost_weights = _what_is_lost(optimizer, record, contents)
            problem = lost_state or lost_weights
            # The only check of a Run that counts no step is at its end, and a rerun repeats it all.
            if record.older and (lost_state or (lost_weights and record.problem)):
                raise CheckpointError(problem)
            if problem and not record.problem and self._rechecks < _MAX_RECHECKS:
                self._rechecks += 1
                needs_recheck = True
            record.problem = problem
        self._check_schedulers(captured)
        return needs_recheck

    def _check_schedulers(self, captured: Mapping[str, Any]) -> None:
        scheduled = [k for k, record in self._records.items() if record.scheduled and record.read]
        # By their contents, since an object of the user's may hold one.
        if scheduled and len(scheduled) > _count_schedulers(captured):
            raise CheckpointError(
                f"An optimizer ({type(scheduled[-1]).__name__}) has a scheduler that is not in the "
                "Run's state, so a resume would begin its schedule again. Put it in the state "
                'before making the Run, as in state={"opt": opt, "scheduler": scheduler}.'
            )


def _count_schedulers(captured: Mapping[str, Any]) -> int:
    return sum(path[-1] == "last_epoch" for path in saved_leaves(captured))


def _what_is_lost(optimizer: Any, record: _Record, contents: _SavedTensors) -> tuple[str, str]:
    """Return two messages, for lost optimizer state and for lost weights. Each may be empty."""
    name = type(optimizer).__name__
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if not (record.wrapped or record.read or any(map(contents.has, params))):
        return "", ""  # it has nothing to do with the run
    if not record.read and _has_unsaved_state(optimizer, record, contents):
        lost_state = (
            f"An optimizer ({name}) steps within the Run, but is not in its state, so a resume "
            f"would lose its momentum or its learning rate. Put it in the state {_HOW}."
        )
        return lost_state, ""
    for param in params:
        if not contents.has(param, copies=True):
            return "", (
                f"An optimizer ({name}) trains a parameter, {describe(param)}, that is not in the "
                f"Run's state, so a resume would lose it. Put its model in the state {_HOW}."
            )
    return "", ""


def _has_unsaved_state(optimizer: Any, record: _Record, contents: _SavedTensors) -> bool:
    held = [x for x in saved_leaves(list(optimizer.state.values())).values() if x is not None]
    tensors = [each for each in held if isinstance(each, torch.Tensor) and each.ndim]
    if tensors and all(map(contents.has, tensors)):
        return False  # another optimizer wraps it, and saves its state as its own
    scheduled = any("initial_lr" in group for group in optimizer.param_groups)
    return bool(held) or scheduled or _options(optimizer) != record.options
