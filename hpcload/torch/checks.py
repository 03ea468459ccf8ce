"""Notice the ordinary lines by which a program would not give the result of one process."""

import sys
import warnings
from typing import Any

import numpy as np
import torch

from hpcload import reproducibility
from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.exchange.replicas import differences
from hpcload.torch import compat, fsdp, sharding
from hpcload.trees.arrays import replica_digest

_WHAT = "opt.step"
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def check_arguments(model: Any, optimizer: Any, algorithm: str, shard: bool) -> None:
    """Refuse what cannot be wrapped."""
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentTypeError(f"optimizer must be PyTorch's, not {type(optimizer).__name__}.")
    fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    wrapped = isinstance(model, (torch.nn.parallel.DistributedDataParallel, fsdp1))
    if wrapped or isinstance(optimizer, compat.Scaled):
        raise ArgumentError("The gradients would be exchanged twice. Pass the bare objects.")
    if fsdp.is_sharded(model) and (algorithm != "torch" or shard):
        raise ArgumentError(
            'The gradients of an FSDP model would be exchanged twice. Pass algorithm="torch", '
            "and no shard=True."
        )
    if hasattr(optimizer, "__sharded__"):
        raise ArgumentError(
            "This optimizer's state has been sharded. Make another, and give it this one's "
            "state_dict()."
        )
    if shard:
        sharding.check_optimizer(optimizer)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ArgumentError("Run the model once first, so that its lazy layers have a shape.")


def _drops_out(module: Any) -> bool:
    """Tell whether a layer is a dropout, has a rate for one, or calls the function."""
    dropout = "Drop" in type(module).__name__ or "Stochastic" in type(module).__name__
    calls = "dropout" in getattr(getattr(module.forward, "__code__", None), "co_names", ())
    names = ("p", "drop_prob", "dropout") if dropout or calls else ("dropout",)
    if rates := [getattr(module, name) for name in names if hasattr(module, name)]:
        return any(isinstance(rate, float) and rate > 0 for rate in rates)
    return calls


class Checks:
    """The warnings of one optimizer. Each is given once, by rank 0 if it is the whole job's."""

    def __init__(
        self, channel: Channel, model: torch.nn.Module, optimizer: Any, reproducible: bool
    ) -> None:
        self._channel, self._model, self._optimizer = channel, model, optimizer
        self._reproducible, self._told, self._updates = reproducible, set[str](), 0
        self.clips_too_early = channel.size > 1  # were the program to clip
        self._clipping: compat.ClipWatch | None = compat.ClipWatch(self._trained().values())
        self._hook = optimizer.register_step_pre_hook(self._on_bare_step)
        self.rates = self._rates()
        if (
            reproducible
            and channel.rank == 0
            and any(map(compat.tracks_statistics, model.modules()))
        ):
            reproducibility.warn("BatchNorm's running statistics do, though the weights do not.")
        if channel.size > 1 and any(type(m) is torch.nn.SyncBatchNorm for m in model.modules()):
            self.warn(
                "batch norm",
                "hpcload does not synchronise SyncBatchNorm, since a collective in the forward "
                "pass would hang on an empty share: each rank normalises by its own batch. Use "
                "BatchNorm for the same, or GroupNorm or LayerNorm for the result of one process.",
            )

    def warn(self, kind: str, text: str) -> None:
        """Give a warning, unless one of its kind has been given."""
        if kind not in self._told and self._channel.rank == 0:
            warnings.warn(text, RuntimeWarning, stacklevel=4)
        self._told.add(kind)

    def _trained(self) -> dict[int, torch.Tensor]:
        return {id(p): p for group in self._optimizer.param_groups for p in group["params"]}

    def _rates(self) -> tuple[float, ...]:
        return tuple([float(group.get("lr") or 0) for group in self._optimizer.param_groups])

    def _on_bare_step(self, *_: object) -> None:
        self.bypassed("step")

    def bypassed(self, method: str) -> None:
        """Hear that the wrapped optimizer has been called on gradients that are not reduced."""
        self.warn(
            "bypassed",
            f"{type(self._optimizer).__name__}.{method} was called before the gradients were "
            "exchanged, so the replicas part ways. Only the DistributedOptimizer's step exchanges "
            "them; give it a closure for a second pass.",
        )

    def on_step(self, within_window: bool) -> None:
        """Read the learning rates."""
        before, self.rates = self.rates, self._rates()
        if within_window and before != self.rates:
            self.warn(
                "schedule",
                f"The learning rate changed from {before} to {self.rates} within an accumulation "
                "window, as when a schedule runs too fast. Step it only `if not opt.accumulated`, "
                "or, if it goes by epochs, after opt.flush().",
            )

    def stop_watching(self) -> bool:
        """Let go of PyTorch's functions and the optimizer. Return whether the program clipped."""
        watch, self._clipping = self._clipping, None
        self._hook.remove()
        if watch is not None:
            watch.stop()
        return watch is not None and watch.seen

    def before_exchange(self) -> None:
        """Judge what the program has done in its first step. Collective."""
        if self._clipping is None:
            return
        if self._channel.agree(_WHAT, self.stop_watching() and self.clips_too_early)[1]:
            self.warn(
                "clip",
                "The program clips gradients before opt.step() has formed their mean, so it clips "
                "nothing, or only one part. Pass max_norm to DistributedOptimizer instead, and "
                "read opt.norm.",
            )
        if self._channel.size > 1 and not self._reproducible:
            on_gpu = any(p.is_cuda for p in self._model.parameters())
            seed = torch.cuda.initial_seed() if on_gpu else torch.initial_seed()
            least, most = self._channel.agree(_WHAT, seed % 2**62)
            if least == most and any(m.training and _drops_out(m) for m in self._model.modules()):
                self.warn(
                    "seed",
                    f"All ranks have PyTorch's seed {seed}, so their dropout masks are the same. "
                    "Call torch.manual_seed(seed + world.rank); the weights start as rank 0's.",
                )

    def after_update(self, rates_agree: bool, changed_buffers: list[str]) -> None:
        """Compare the ranks, at updates 1, 2, 4, 8 and so on. Collective."""
        self._updates = count = self._updates + 1
        if not rates_agree and "rates" not in self._told:
            rates = self._channel.gather(_WHAT, self.rates)
            ranks = [rank for rank, each in enumerate(rates) if each != rates[0]] or [0]
            self.warn(
                "rates",
                f"At update {count:,} the learning rate is {rates[0]} on rank 0, but "
                f"{rates[ranks[0]]} on {self._channel.topology.names(ranks)}, so the replicas part "
                "ways. Step the scheduler on every rank, with a value from metrics.reduce().",
            )
        if not count & (count - 1):
            self.compare(f"After update {count:,}")
        names = [k for k in changed_buffers if not k.endswith(_STATISTICS)]
        if names and self._reproducible and self._channel.rank == 0:
            reproducibility.warn(
                f"the buffer {names[0]!r} changes with each rank's forward passes."
            )

    def compare(self, when: str = "At a save") -> None:
        """Warn if the ranks' parameters differ, frozen ones too. Collective."""
        if self._channel.size == 1 or "drift" in self._told:
            return
        params, others = dict(self._model.named_parameters()), self._trained()
        for param in params.values():
            others.pop(id(param), None)
        held = params | {f"parameter {k}": param for k, param in enumerate(others.values())}
        digests = {name: np.array(replica_digest(each), np.uint64) for name, each in held.items()}
        if found := differences(self._channel, "comparing the replicas", digests):
            first = next((name for name in held if name in found[1]), found[1][0])
            self.warn(
                "drift",
                f"{when} the parameter {first!r} differs on "
                f"{self._channel.topology.names(found[0])}. The usual causes are a scheduler that "
                "is given a rank's own loss, a layer that changes its weights in the forward "
                "pass, as Embedding(max_norm=) does, and a change made on only some ranks or with "
                "random numbers. Make such changes alike on all ranks, after opt.step().",
            )
