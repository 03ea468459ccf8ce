"""The Accelerator: it prepares hpcload's loaders, and weighs each rank's loss.

The program calls it on every rank, from its training loop. Before a `PreparedLoader` yields a
batch, it passes the accelerator a `Turn` with that batch's loss weight, which `backward` applies.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import accelerate
import torch

from hpcload.accelerate import joining, weights
from hpcload.accelerate.gathering import gather_rows
from hpcload.accelerate.prepared import Hooks, PreparedLoader, Turn
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError
from hpcload.loader.loader import Loader
from hpcload.trainers import batch_norm


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """accelerate's Accelerator, with the result of one process on any ranks. Collective to make.

    `prepare` takes a `Loader`, whose position is then in `save_state`. `backward` takes the mean
    loss of the batch last delivered: a mean over its rows, or over `count_items(batch)` items,
    such as tokens. Other arguments are as for accelerate.
    """

    def __init__(
        self, world: World, *, count_items: Callable[[Any], int] | None = None, **as_theirs: Any
    ) -> None:
        channel = channel_of(world)
        if world.size > 1:
            as_theirs["cpu"] = as_theirs.get("cpu") or joining.has_no_gpu()
            joining.start_group(world, as_theirs["cpu"])
        super().__init__(**as_theirs)
        with channel.together("Accelerator") as details:
            joining.confirm(world)
            self._check_plugins()
            details["gradient_accumulation_steps"] = self.gradient_accumulation_steps
        self._world = world
        self._count_items = count_items
        self._turns: dict[PreparedLoader, Turn] = {}  # of unfinished passes, the newest last
        self._had_filler = False  # on this rank, in the last pass that has ended
        self._checked_models = 0
        self._batch_norms: list[torch.nn.Module] = []
        self._normalising = contextlib.ExitStack()

    def _check_plugins(self) -> None:
        kind = self.distributed_type.value
        config = self.parallelism_config
        if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
            raise ArgumentError(f"hpcload's Accelerator does not take {kind}. Use DDP or FSDP.")
        if config is not None and config.non_data_parallel_size > 1:
            raise ArgumentError(
                "hpcload's Accelerator gives each rank other rows, so it takes no "
                "parallelism_config in which ranks share a batch. Use DDP or FSDP."
            )

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """Prepare loaders too, and register them for `save_state`."""
        placements = device_placement or [self.device_placement] * len(args)
        objects = []
        for each, is_placed in zip(args, placements, strict=True):
            if isinstance(each, Loader):
                each = self._prepare_loader(each, is_placed)
            objects.append(each)
        return super().prepare(*objects, device_placement=device_placement)

    def _prepare_loader(self, loader: Loader, is_placed: bool) -> PreparedLoader:
        hooks = Hooks(
            lambda: self.gradient_accumulation_steps,
            self._count_items,
            self._begin_turn,
            self._normalise,
            self._end_pass,
        )
        prepared = PreparedLoader(self._world, loader, self.device if is_placed else None, hooks)
        self.register_for_checkpointing(prepared)
        return prepared

    def prepare_data_loader(self, data_loader: Any, *others: Any, **options: Any) -> Any:
        """Prepare a `Loader`. A DataLoader is refused, since its shares are padded."""
        if not isinstance(data_loader, Loader):
            raise ArgumentError(
                "hpcload's Accelerator weighs only the batches of a hpcload.Loader. Make one from "
                "the DataLoader's data set."
            )
        return self._prepare_loader(data_loader, self.device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Have a scheduler step once a step, and not once for each rank."""
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """Return the loader, which `load_state` has put after these batches already."""
        if not isinstance(dataloader, PreparedLoader):
            raise ArgumentError("skip_first_batches takes a loader that has been prepared.")
        dataloader.go_on_after(num_batches)
        return dataloader

    def _begin_turn(self, turn: Turn) -> None:
        self._turns.pop(turn.loader, None)
        self._turns[turn.loader] = turn
        self._count_towards(turn)
        if self._world.size > 1 and self._checked_models != len(self._models):
            self._batch_norms = batch_norm.layers_of(torch.nn.ModuleList(self._models))
            self._checked_models = len(self._models)
        self._normalise()

    def _count_towards(self, turn: Turn) -> None:
        """Have `accumulate` end its window with the loader's, which may be short."""
        self.step = self.gradient_accumulation_steps - 1 if turn.ends_window else 0

    def _normalise(self) -> None:
        """Make BatchNorm global for the current batch, and plain outside all loops."""
        self._normalising.close()
        turns = [turn for loader, turn in self._turns.items() if loader.is_open]
        if turns and not turns[-1].step.total:
            self._normalising.enter_context(batch_norm.at_rest(torch.nn.ModuleList(self._models)))
        if turns and self._batch_norms:
            is_filler = not turns[-1].step.rows
            self._normalising.enter_context(batch_norm.over_all_ranks(self._batch_norms, is_filler))

    def _end_pass(self, loader: PreparedLoader, had_filler: bool) -> None:
        self._turns.pop(loader, None)
        self._had_filler = had_filler
        turn = self._turn()
        if turn is not None:  # an evaluation has run within its batch
            self._count_towards(turn)

    def _turn(self) -> Turn | None:
        return next(reversed(self._turns.values()), None)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Run the backward pass of a batch's mean loss, at its weight in the step."""
        turn = self._turn()
        if turn is None or any(each.is_open for each in self._turns if each is not turn.loader):
            raise ArgumentError(
                "backward weighs the loss by the batch in hand, so call it within a loop over one "
                "loader that this accelerator has prepared. Join several with hpcload.mix."
            )
        if self._batch_norms and not turn.loader.is_open:
            raise ArgumentError(
                "BatchNorm has the global batch's statistics only while a pass is under way. Keep "
                "the loader's iterator until backward has run."
            )
        is_silent = weights.reaches_no_gradient(
            turn.weight, turn.step.rows, bool(self._batch_norms)
        )
        weight = turn.weight * self.gradient_accumulation_steps  # by which accelerate divides
        with weights.no_gradients(self._models) if is_silent else contextlib.nullcontext():
            super().backward(weights.weighted(loss, weight), **kwargs)
        turn.loader.train_on(turn)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Return all ranks' results for the batch in hand, in order, with no filler. Collective."""
        turn = self._turn()
        is_within_pass = turn is not None and turn.loader.is_open
        channel = channel_of(self._world)
        if not is_within_pass and any(channel.gather("gather_for_metrics", self._had_filler)):
            raise ArgumentError(
                "A rank was given a filler in the last pass, which these results may hold. Call "
                "gather_for_metrics on each batch's results, within the loop."
            )
        is_filler = turn is not None and is_within_pass and not turn.step.rows
        if use_gather_object or not _has_only_tensors(input_data):
            own = [] if is_filler else list(input_data)
            shares = channel.gather("gather_for_metrics", own)
            return [each for share in shares for each in share]
        return gather_rows(self._world, input_data, is_filler)


def _has_only_tensors(data: Any) -> bool:
    try:
        accelerate.utils.recursively_apply(id, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
