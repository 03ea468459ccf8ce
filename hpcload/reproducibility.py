"""What the user's own computation must have in common for results to repeat, where we see it."""

import platform
import sys
import warnings
from collections.abc import Callable, Mapping

import numpy as np
import threadpoolctl

from hpcload.comm.channel import Channel


def warn(cause: str) -> None:
    """Warn that reproducible=True cannot keep its promise."""
    warnings.warn(f"Results may depend on the ranks: {cause}", RuntimeWarning, stacklevel=2)


def _contrast(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Say how two sets of conditions differ, or nothing."""
    keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
    return "; ".join(f"{key} {ours[key]} against {theirs[key]}" for key in keys)


def _observe() -> dict[str, str]:
    simd = np.show_config("dicts")["SIMD Extensions"]
    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    found = {
        "processor": " ".join([platform.machine(), *simd.get("found", ())]),
        "NumPy": np.__version__,
        "BLAS": " ".join(
            sorted(
                f"{pool['prefix']} {pool['version']} {pool.get('architecture')}" for pool in pools
            )
        ),
        "BLAS threads": str(max((pool["num_threads"] for pool in pools), default=1)),
    }
    if torch := sys.modules.get("torch"):
        found.update({"PyTorch": torch.__version__, "PyTorch threads": torch.get_num_threads()})
    if jax := sys.modules.get("jax"):
        found["JAX"] = jax.__version__
    return {key: str(value) for key, value in found.items()}


class Reproducibility:
    """What a world's loaders, gradients and runs must know of each other for results to repeat."""

    def __init__(self) -> None:
        self.conditions: dict[str, str] = {}  # rank 0's, which checkpoints keep
        self.reseed: Callable[[int], None] | None = None  # a framework's generator
        self.micro_batches = self.last_pieces = 0  # yielded in all, and of the latest batch

    def compare(self, channel: Channel) -> None:
        """Warn if this rank's conditions are not those of rank 0 or the last job. Collective."""
        mine = _observe()
        first = channel.share("reproducible=True", lambda: mine)
        if difference := _contrast(mine, first):
            warn(f"{channel.topology.name(channel.rank)} differs from rank 0: {difference}.")
        before, self.conditions = self.conditions, first
        self.resume(channel, before)

    def resume(self, channel: Channel, before: dict[str, str]) -> None:
        """Warn if the conditions are not those of the job `before`."""
        if channel.rank == 0 and (difference := _contrast(self.conditions, before)):
            warn(f"this job differs from the one before: {difference}.")
        self.conditions = self.conditions or before


class AddCheck:
    """Warns, once, if a loader is in use but a step's adds were not of its micro-batches."""

    def __init__(self, record: Reproducibility, channel: Channel) -> None:
        self._record, self._timer, self._warned = record, channel.timer, False
        self._samples, self._pieces = channel.timer.samples, record.micro_batches

    def __call__(self, adds: int, weightless: int) -> None:
        record = self._record
        pieces, self._pieces = record.micro_batches - self._pieces, record.micro_batches
        # Earlier pieces may have been an evaluation's, so only the last batch's must all be added.
        astray = adds > pieces or 0 < adds < min(pieces, record.last_pieces) - weightless
        if astray and self._timer.samples > self._samples and not self._warned:
            self._warned = True
            warn(
                "a rank's batch changes with the rank count. Give the loader a micro_batch_size, "
                "and add one gradient for each of loader.micro_batches(batch)."
            )
