"""Feed and synchronise data-parallel training under MPI.

The names here and in `hpcload.torch`, `hpcload.accelerate`, `hpcload.lightning` and
`hpcload.transformers` are public. All other modules are private.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from hpcload.checkpoint.reading import load_checkpoint
from hpcload.comm.vote import Vote
from hpcload.comm.world import World, init
from hpcload.errors import (
    ArgumentError,
    ArgumentTypeError,
    CapacityError,
    CheckpointError,
    DataError,
    DeadlineError,
    HpcloadError,
    MismatchError,
    NonFiniteError,
)
from hpcload.exchange.federated import federated_average
from hpcload.exchange.replicas import check_replicas, repair_replicas
from hpcload.exchange.server.client import ParameterServer
from hpcload.exchange.stream import stream
from hpcload.gradients.gradients import Gradients
from hpcload.kernels.permutation import Permutation
from hpcload.kernels.shards import Shards
from hpcload.loader.loader import Loader
from hpcload.loader.sampler import Sampler
from hpcload.loader.transforms.augment import (
    center_crop,
    decode_image,
    random_crop,
    random_flip,
    random_resized_crop,
)
from hpcload.probe.probe import PROBE as _PROBE
from hpcload.run.run import Run
from hpcload.run.schedule import CosineSchedule
from hpcload.run.telemetry.metrics import Metrics, Summary
from hpcload.store.formats.field import Field
from hpcload.store.ragged import Ragged
from hpcload.store.store import Store, mix

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CapacityError",
    "CheckpointError",
    "CosineSchedule",
    "DataError",
    "DeadlineError",
    "Field",
    "Gradients",
    "HpcloadError",
    "Loader",
    "Metrics",
    "MismatchError",
    "NonFiniteError",
    "ParameterServer",
    "Permutation",
    "Ragged",
    "Run",
    "Sampler",
    "Shards",
    "Store",
    "Summary",
    "Vote",
    "World",
    "center_crop",
    "check_replicas",
    "decode_image",
    "federated_average",
    "init",
    "load_checkpoint",
    "mix",
    "random_crop",
    "random_flip",
    "random_resized_crop",
    "repair_replicas",
    "stream",
]

if _PROBE is not None:
    _PROBE.start()


def __getattr__(name: str) -> _ModuleType:
    if name in ("torch", "accelerate", "lightning", "transformers"):
        return _importlib.import_module(f"hpcload.{name}")
    raise AttributeError(f"module 'hpcload' has no attribute {name!r}")
