"""The options that `Gradients` and `DistributedOptimizer` have in common."""

from typing import NamedTuple

from hpcload.comm.allreduce import ALGORITHMS
from hpcload.errors import ArgumentError, amount, choice


class Options(NamedTuple):
    """How gradients are reduced; the same on every rank."""

    max_norm: float | None
    algorithm: str
    reproducible: bool
    compression: str | None
    nonfinite: str

    def checked(self, algorithms: tuple[str, ...] = ALGORITHMS) -> "Options":
        """Return the options in plain form, or refuse them."""
        choice("algorithm", self.algorithm, algorithms)
        choice("nonfinite", self.nonfinite, ("raise", "skip"))
        choice("compression", self.compression, (None, "bfloat16"))
        if self.reproducible and self.algorithm == "torch":
            raise ArgumentError('reproducible=True needs our own sums, so not algorithm="torch".')
        if self.compression and (self.reproducible or self.algorithm in ("mpi", "torch")):
            other = f'algorithm="{self.algorithm}"'
            if self.reproducible:
                other = "reproducible=True"
            raise ArgumentError(f"compression rounds what our own exchange sends, so not {other}.")
        max_norm = self.max_norm
        if max_norm is not None:
            max_norm = amount("max_norm", max_norm)
        return self._replace(max_norm=max_norm, reproducible=bool(self.reproducible))

    def model_wide(self) -> list[str]:
        """Name those in use that must see all of a model's gradients."""
        used = {"max_norm": self.max_norm is not None, 'nonfinite="skip"': self.nonfinite == "skip"}
        return [name for name, is_used in used.items() if is_used]

    def clip(self, norm: float) -> float:
        """Return the factor that brings `norm` within `max_norm`."""
        if self.max_norm is None or norm <= self.max_norm:
            return 1.0
        return self.max_norm / norm
