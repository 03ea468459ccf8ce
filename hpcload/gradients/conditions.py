"""What the user's own computation must have in common for results to repeat, where we see it."""

import platform
import sys
import warnings
from collections.abc import Mapping

import numpy as np
import threadpoolctl

from hpcload.comm.world import World


def warn(cause: str) -> None:
    """Warn that reproducible=True cannot keep its promise."""
    warnings.warn(f"Results may depend on the ranks: {cause}", RuntimeWarning, stacklevel=2)


def contrast(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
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
    return {key: str(value) for key, value in found.items()}


class Conditions:
    """Compares the ranks' conditions, and leaves them for a `Run` to store. Collective to make."""

    def __init__(self, world: World) -> None:
        self._world, channel = world, world._channel
        mine = _observe()
        first = channel.share("reproducible=True", lambda: mine)
        if difference := contrast(mine, first):
            warn(f"{channel.topology.name(world.rank)} differs from rank 0: {difference}.")
        if world.rank == 0 and (difference := contrast(mine, world._conditions)):
            warn(f"this job differs from the one before: {difference}.")
        world._conditions = first
        self._samples, self._pieces = channel.timer.samples, world._micro_batches
        self._warned = False

    def check_adds(self, adds: int, weightless: int) -> None:
        """Warn, once, if a loader is in use but a step's adds were not of its micro-batches."""
        world = self._world
        pieces, self._pieces = world._micro_batches - self._pieces, world._micro_batches
        # Earlier pieces may have been an evaluation's, so only the last batch's must all be added.
        astray = adds > pieces or 0 < adds < min(pieces, world._last_pieces) - weightless
        if astray and world._channel.timer.samples > self._samples and not self._warned:
            self._warned = True
            warn(
                "a rank's batch changes with the rank count. Give the loader a micro_batch_size, "
                "and add one gradient for each of loader.micro_batches(batch)."
            )
