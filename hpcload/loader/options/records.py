"""A loader's options as records. Each `parse` checks its arguments one by one.

The `Loader` docstring says what they mean. None of this communicates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hpcload.errors import ArgumentTypeError, amount, choice, integer
from hpcload.loader.options.per_sample import Cost, Weights
from hpcload.loader.position.stored import MOST_SEED
from hpcload.loader.transforms.chains import Chain, chains
from hpcload.loader.transforms.normalize import Normalizer, normalizers
from hpcload.store.mixed_rows import MixedRows
from hpcload.store.schema import Name

_MOST_WORKERS = 1024
_MOST_PROCESSES = 512
_MOST_PREFETCH = 4096


@dataclass(frozen=True)
class OrderOptions:
    """Which samples each global batch has, and which rank takes them."""

    shuffle: bool | str
    seed: int
    sampler: Any
    weights: Weights | None
    cost: Cost | None
    is_mixture: bool

    @classmethod
    def parse(
        cls,
        data: Any,
        shuffle: Any,
        seed: Any,
        sampler: Any,
        weights: Any,
        cost: Any,
        micro_batch_cost: Any,
    ) -> Self:
        if weights is not None:
            weights = Weights(weights, len(data))
        if cost is not None or micro_batch_cost is not None:
            cost = Cost(data, cost, micro_batch_cost)
        return cls(
            shuffle=choice("shuffle", shuffle, (True, False, "local", "blocks")),
            seed=integer("seed", seed, 0, MOST_SEED),
            sampler=sampler,
            weights=weights,
            cost=cost,
            is_mixture=isinstance(data, MixedRows),
        )


@dataclass(frozen=True)
class BatchOptions:
    """What is made of a rank's samples."""

    micro_batch_size: int | None
    drop_last: bool
    chains: list[Chain]  # from `transform`
    normalizers: dict[Name, Normalizer]
    collate: Any  # True for the loader's own, a function, or else false
    ragged: dict[Name, bool] | None
    pad: bool
    skip_bad: int

    @classmethod
    def parse(
        cls,
        micro_batch_size: Any,
        drop_last: Any,
        transform: Any,
        normalize: Any,
        collate: Any,
        ragged: Any,
        pad: Any,
        skip_bad: Any,
    ) -> Self:
        if micro_batch_size is not None:
            micro_batch_size = integer("micro_batch_size", micro_batch_size, 1)
        if not callable(collate) and not isinstance(collate, bool | None):
            raise ArgumentTypeError(f"collate must be a function, True or False, not {collate!r}.")
        return cls(
            micro_batch_size=micro_batch_size,
            drop_last=bool(drop_last),
            chains=chains(transform),
            normalizers=normalizers(normalize),
            collate=collate,
            ragged=_parse_ragged(ragged),
            pad=bool(pad),
            skip_bad=integer("skip_bad", skip_bad),
        )


def _parse_ragged(ragged: Any) -> dict[Name, bool] | None:
    if ragged is None:
        return None
    if not isinstance(ragged, Mapping) or not all(type(x) is bool for x in ragged.values()):
        raise ArgumentTypeError(f"ragged must map fields to True or False, not {ragged!r}.")
    return dict(ragged)


@dataclass(frozen=True)
class ExecutionOptions:
    """Where and when batches are made. None of this changes what they hold."""

    workers: int | None  # None leaves the choice to the loader
    processes: int
    prefetch: int
    pin: bool
    timeout: float | None

    @classmethod
    def parse(cls, workers: Any, processes: Any, prefetch: Any, pin: Any, timeout: Any) -> Self:
        if workers is not None:
            workers = integer("workers", workers, 0, _MOST_WORKERS)
        if timeout is not None:
            timeout = amount("timeout", timeout)
        return cls(
            workers=workers,
            processes=integer("processes", processes, 0, _MOST_PROCESSES),
            prefetch=integer("prefetch", prefetch, 1, _MOST_PREFETCH),
            pin=bool(pin),
            timeout=timeout,
        )

    @property
    def is_default(self) -> bool:
        """Whether the loader is free to use threads or not, as it finds best."""
        return self.workers is None and not self.pin and self.timeout is None
