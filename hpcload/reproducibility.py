"""The checks of `reproducible=True`.

Bits repeat only with the same processor, libraries and thread counts on all ranks and in all jobs,
and if gradients are added a micro-batch at a time.
"""

import platform
import sys
from collections.abc import Callable, Mapping

import numpy as np
import threadpoolctl

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError

_WHAT = "reproducible=True"


def _refusal(cause: str) -> Exception:
    return shared_by_all(ArgumentError(f"{_WHAT} cannot hold: {cause}"))


def _libraries(blas: str) -> set[tuple[str, ...]]:
    words = blas.split()
    return {tuple(words[k : k + 3]) for k in range(0, len(words), 3)}


def _agree(key: str, ours: str, theirs: str) -> bool:
    if key != "BLAS":
        return ours == theirs
    # Importing SciPy loads a second BLAS, and leaves NumPy's as it was.
    return _libraries(ours) <= _libraries(theirs) or _libraries(theirs) <= _libraries(ours)


def _describe_differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Say how two sets of conditions differ, or nothing."""
    keys = [key for key in ours if not _agree(key, ours[key], theirs.get(key, ours[key]))]
    return "; ".join(f"{key} {ours[key]} against {theirs[key]}" for key in keys)


def _observe() -> dict[str, str]:
    simd = np.show_config("dicts")["SIMD Extensions"]
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    blas = sorted(
        f"{pool['prefix']} {pool['version']} {pool.get('architecture')}" for pool in pools
    )
    found = {
        "processor": " ".join([platform.machine(), *simd.get("found", ())]),
        "NumPy": np.__version__,
        "BLAS": " ".join(blas),
        "BLAS threads": str(max((pool["num_threads"] for pool in pools), default=1)),
    }
    torch = sys.modules.get("torch")
    if torch:
        found.update({"PyTorch": torch.__version__, "PyTorch threads": torch.get_num_threads()})
    jax = sys.modules.get("jax")
    if jax:
        found["JAX"] = jax.__version__
    return {key: str(value) for key, value in found.items()}


class Reproducibility:
    """A world's record for `reproducible=True`, shared by its loaders, gradients and runs."""

    def __init__(self) -> None:
        self.conditions: dict[str, str] = {}  # rank 0's, which checkpoints keep
        self.reseed: Callable[[int], None] | None = None  # seeds the framework's generator
        self.micro_batches = 0  # that loaders have yielded in all
        self.last_pieces = 0  # the micro-batches of the latest batch

    def compare(self, channel: Channel) -> None:
        """Raise if a rank's conditions are not those of rank 0 or the last job. Collective."""
        mine = _observe()
        first = channel.share(_WHAT, lambda: mine)
        difference = _describe_differences(mine, first)
        text = ""
        if difference:
            text = f"{channel.topology.name(channel.rank)} has {difference} on rank 0."
        text = channel.merge(_WHAT, text, lambda one, other: one or other)
        if text:
            raise _refusal(f"{text} Make the ranks alike, or drop {_WHAT}.")
        before = self.conditions
        self.conditions = first
        self.resume(before)

    def resume(self, before: dict[str, str]) -> None:
        """Raise if the conditions are not those of the job `before`. All ranks decide alike."""
        difference = _describe_differences(self.conditions, before)
        if difference:
            raise _refusal(
                f"this job has {difference} in the job before. Restore those, as threads with "
                f"OMP_NUM_THREADS, or drop {_WHAT}."
            )
        self.conditions = self.conditions or before


class AddCheck:
    """Raises if a loader is in use, but a step's adds were not of its micro-batches.

    Call it at each step, with the numbers of adds that had a weight and that had none. Collective.
    """

    def __init__(self, record: Reproducibility, channel: Channel) -> None:
        self._record = record
        self._channel = channel
        self._samples = channel.timer.samples
        self._pieces = record.micro_batches

    def __call__(self, adds: int, weightless: int) -> None:
        record = self._record
        pieces = record.micro_batches - self._pieces
        self._pieces = record.micro_batches
        # Earlier pieces may have been an evaluation's, so only the last batch's must all be added.
        too_few = adds + weightless < min(pieces, record.last_pieces)
        has_loader = self._channel.timer.samples > self._samples
        mismatched = has_loader and adds > 0 and (too_few or not pieces)
        _, on_any_rank = self._channel.agree(_WHAT, mismatched)
        if on_any_rank:
            raise _refusal(
                "a rank's batch changes with the rank count. Give the loader a micro_batch_size, "
                "and add a gradient for each of loader.micro_batches(batch), with weight 0 for one "
                "that is to be left out."
            )
