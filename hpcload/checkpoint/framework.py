"""What checkpoints need of a framework whose models and optimizers are more than state dicts."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from hpcload.trees import walk

Leaves = Mapping[walk.Path, Any]  # the arrays and objects of a state
_ADAPTERS = {"torch": "hpcload.torch.state"}  # by the framework's module


class Restore(NamedTuple):
    """A restore that is about to be made."""

    leaves: Leaves  # of the entries that take part
    saved: Mapping[str, Any]  # those entries, with their arrays not yet read
    layout: Mapping[str, Any] | None  # what `Framework.layout` gave, if the saving job had one
    branching: bool
    again: bool  # whether this job has restored the same checkpoint before


class Framework(Protocol):
    """The adapter that tells checkpoints about one framework's models and optimizers.

    `State` and `resume.restore` call it, on the program's thread. It is not thread-safe, and no
    method is collective. An adapter's module has a class `Adapter`, which is made with the state's
    first `Leaves` and serves that state for one job.
    """

    def signature(self, value: Any) -> Mapping[str, str] | None:
        """Describe, by part, what an object must share with the one that a rerun puts there.

        A part that is described as "" must be there, in any form. Return None for an object that
        is not this framework's.
        """

    def layout(self, leaves: Leaves, keep_modes: bool) -> dict[str, Any]:
        """Return what state dicts leave out. `keep_modes` is as `State.keep_modes`."""

    def flags(self, leaves: Leaves) -> Hashable:
        """Summarise what is frozen and what is in evaluation mode."""

    def adopt_flags(self, leaves: Leaves) -> None:
        """Have later restores in this job give the present flags, and not the saved ones."""

    def from_first_rank(self, restore: Restore) -> set[walk.Path]:
        """Return the saved paths at which, by the framework's own rule, rank 0's value counts."""

    def prepare(self, restore: Restore) -> None:
        """Raise `CheckpointError` unless the objects can take what was saved. Change nothing."""

    def before_load(self, restore: Restore) -> None:
        """Give the objects the structure and the flags that they had, as `prepare` has found."""

    def owns(self, value: Any) -> bool:
        """Tell whether an object is one of this framework's models or optimizers."""

    def frozen(self, leaves: Leaves) -> list[str]:
        """Return the names of the models' parameters that are not trained."""

    def weights_digest(self, leaves: Leaves) -> int:
        """Hash the models' weights, if the framework may have divided them among the ranks."""

    def is_model(self, value: Any) -> bool:
        """Tell whether an object is to be loaded before the others, and locally."""

    def load(self, value: Any, saved: Any, path: walk.Path) -> bool:
        """Have an object take its saved state. Return false if it is not this framework's."""

    def watching(
        self, older: Iterable[object], clock: Callable[[], int]
    ) -> contextlib.AbstractContextManager[None]:
        """Record optimizers' steps within this block.

        The trainers in `older` were made before it. `clock` returns the Run's step.
        """

    def is_accumulating(self, leaves: Leaves) -> bool:
        """Tell whether gradients are being accumulated by hand, for a later update."""

    def note_step(self, trainer: object) -> bool:
        """Record that a DistributedOptimizer steps. Return true for its first step."""

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Mark the block in which the state is read for `check`."""

    def check(self, leaves: Leaves, captured: Mapping[str, Any]) -> bool:
        """Raise `CheckpointError` if a resume would lose what is trained.

        Return true for a new suspicion, which only the next steps can confirm.
        """


class Frameworks(dict[str, Framework]):
    """The adapters of one state, by name."""

    def add_imported(self, leaves: Leaves) -> list[Framework]:
        """Add and return those whose framework the program has imported since the last call."""
        names = [name for name in _ADAPTERS if name in sys.modules and name not in self]
        for name in names:
            self[name] = importlib.import_module(_ADAPTERS[name]).Adapter(leaves)
        return [self[name] for name in names]
