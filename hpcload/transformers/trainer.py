"""A subclass of Transformers' Trainer that loads and weights the batches, and keeps its loop.

It overrides methods that Transformers' loop calls on every rank. For each optimizer step,
`get_batch_samples` fetches the batches and computes their loss weights, and `training_step` then
applies one weight to each.
"""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from hpcload.accelerate import weights
from hpcload.comm.abort import say
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, integer
from hpcload.loader.loader import Loader
from hpcload.probe.probe import PROBE
from hpcload.trainers import batch_norm
from hpcload.transformers import arguments, hooks, loaders, packed, position, probing
from hpcload.transformers.evaluation import Evaluation
from hpcload.transformers.feed import Feed, Share, Shares

_OWN_LOADER = (
    "hpcload's Trainer weighs only the batches that it has loaded. Do not override {}: pass a data "
    "set, or a hpcload.Loader."
)


class _WindowCheck(transformers.TrainerCallback):  # type: ignore[misc]
    """Refuses a step whose losses were not weighed."""

    def __init__(self, window: collections.deque[tuple[Share, float]]) -> None:
        self._window = window

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._window:
            raise ArgumentError(
                "This subclass's training_step does not call super().training_step, which weighs "
                "each rank's loss. Call that, or override compute_loss instead."
            )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' Trainer, with the result of one process on any ranks. Collective to make.

    `train_dataset` and `eval_dataset` are stores, views, anything that `Loader` takes, or loaders.
    The order is seeded by `args.data_seed`, or else `args.seed`. `global_batch_size` is all ranks'
    samples of one forward pass, by default `per_device_train_batch_size` for each rank. A step
    takes `gradient_accumulation_steps` such batches. Other arguments are as for Transformers.
    """

    def __init__(
        self,
        world: World,
        model: Any = None,
        args: Any = None,
        *,
        train_dataset: Any = None,
        global_batch_size: int | None = None,
        **as_theirs: Any,
    ) -> None:
        self._world = world
        self._channel = channel_of(world)
        if global_batch_size is not None:
            global_batch_size = integer("global_batch_size", global_batch_size, 1)
        self._global_batch_size = global_batch_size
        self._start: dict[str, Any] | None = None  # of a loader that is the user's
        if isinstance(train_dataset, Loader):
            loaders.check_own_loader(global_batch_size, as_theirs.get("data_collator"))
            self._start = train_dataset.state_dict()
        self._feed: Feed | None = None
        self._resumed: position.Position | None = None
        self._trained = (0, 0)  # the epoch, and how many of its batches
        self._window: collections.deque[tuple[Share, float]] = collections.deque()
        self._window_size = 0
        self._is_checked = False
        self._batch_norms: list[torch.nn.Module] = []
        if args is None:
            args = transformers.TrainingArguments("tmp_trainer")
        arguments.adopt(world, args)
        self._own_output_dir = Path(args.output_dir).resolve()
        if PROBE is not None:
            probing.redirect(PROBE, args)
        super().__init__(model, args, train_dataset=train_dataset, **as_theirs)
        with self._channel.together("Trainer"):
            arguments.check_devices(args, self.model)
        self.add_callback(_WindowCheck(self._window))
        if PROBE is not None:
            self.add_callback(probing.Reporter(PROBE, world))

    # Loaders

    def _batch_size(self) -> dict[str, int]:
        """Return the loader's argument. Another rank count alone does not change a saved size."""
        if self._global_batch_size is not None:
            return {"global_batch_size": self._global_batch_size}
        per_device = self.args.per_device_train_batch_size
        sizes = (per_device, self.args.gradient_accumulation_steps)
        saved = self._resumed
        if saved is None or sizes != (saved.per_device, saved.accumulation):
            return {"batch_size": per_device}
        if self._world.rank == 0 and saved.global_batch_size != per_device * self._world.size:
            say(f"keeping the global batch size of {saved.global_batch_size:,}, which was saved.")
        return {"global_batch_size": saved.global_batch_size}

    def get_train_dataloader(self) -> Feed:
        """Return the training batches, from their start or the checkpoint's place. Collective."""
        if self.train_dataset is None:
            raise ArgumentError("Training needs a train_dataset.")
        args = self.args
        feed = loaders.feed_for(
            self._world,
            self,
            self.train_dataset,
            processes=args.dataloader_num_workers,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shuffle=args.train_sampling_strategy == "random",
            drop_last=args.dataloader_drop_last,
            **self._batch_size(),
        )
        if self.is_in_train and self._feed is None:
            self._feed = feed
            self._restore(feed)
        return feed

    def _restore(self, feed: Feed) -> None:
        saved = self._resumed
        accumulation = self.args.gradient_accumulation_steps
        self._trained = (0, 0)
        if saved is not None:
            steps_an_epoch = -(-len(feed) // accumulation)
            saved = saved.recounted(steps_an_epoch)
            feed.batches.load_state_dict(saved.loader)
            saved.check_step(feed.batches.loader.global_batch_size, accumulation)
            saved.check_count(steps_an_epoch)
            steps = -(-saved.batches // saved.accumulation)
            self._trained = (saved.epoch, steps * accumulation)
        elif self._start is not None:
            feed.batches.load_state_dict(self._start)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip nothing: the loader has been put at the checkpoint's place."""
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Feed:
        """Return each sample once, in order. Collective."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        if eval_dataset is None:
            raise ArgumentError("Evaluation needs an eval_dataset.")
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Feed:
        """Return each sample once, in order. Collective."""
        size = self.args.per_device_eval_batch_size * self._world.size
        return loaders.feed_for(
            self._world, self, test_dataset, global_batch_size=size, shuffle=False
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        """Return the samples of a full step."""
        if self._feed is None:
            return int(super().get_total_train_batch_size(args))
        return int(self._feed.batches.loader.global_batch_size * args.gradient_accumulation_steps)

    # Checkpoints

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        """Train. Collective. True resumes from the newest whole checkpoint, if there is any."""
        checkpoint = resume_from_checkpoint or None
        if PROBE is not None:
            checkpoint = probing.checkpoint(PROBE, checkpoint, self._own_output_dir)
        if checkpoint is True:
            checkpoint = self._channel.share("train", lambda: position.newest(self.args.output_dir))
        self._resumed = None
        if checkpoint is not None:
            checkpoint = str(checkpoint)
            with self._channel.together("train"):
                self._resumed = position.read(checkpoint)
        self._is_checked = False
        try:
            output = super().train(checkpoint, *others, **options)
            return output._replace(training_loss=output.metrics["train_loss"])
        finally:
            if self._feed is not None:
                self._feed.batches.loader.close()
            self._feed = None
            self._resumed = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, and in a checkpoint the position too. Collective."""
        super().save_model(output_dir, _internal_call)
        if self._feed is None or output_dir is None or not _internal_call:
            return
        with self._channel.together("save_model"):
            saved = position.Position(
                self._feed.batches.state_dict(),
                self.state.global_step,
                *self._trained,
                self._feed.batches.loader.global_batch_size,
                self.args.per_device_train_batch_size,
                self.args.gradient_accumulation_steps,
            )
            if self.args.should_save:
                saved.write(output_dir)

    # Steps

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], torch.Tensor | None]:
        """Fetch a step's batches, and count its items over all ranks. Collective."""
        if not isinstance(epoch_iterator, Shares):
            raise ArgumentError(_OWN_LOADER.format("get_train_dataloader"))
        if self.state.global_step >= self.state.max_steps:  # the loop asks only after a step
            self.control.should_training_stop = True
            return [], None
        shares = epoch_iterator.take(num_batches)
        window = weights.weigh(self._world, [share.items for share in shares])
        self._window.clear()
        self._window.extend(zip(shares, window.weights, strict=True))
        self._window_size = len(shares)
        if not self._is_checked:
            self._check_model()
        batches = [share.inputs for share in shares]
        is_taken = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        if is_taken and batches and "labels" in batches[0]:
            return batches, torch.tensor(window.items, device=device)
        return batches, None

    def _check_model(self) -> None:
        assert self._feed is not None
        with self._channel.together("train"):
            if loaders.has_packed_rows(self._feed):
                packed.check_model(self.model, self.args.device)
            self.model.train()
            if self._world.size > 1:
                self._batch_norms = batch_norm.layers_of(self.model)
        self._is_checked = True

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Run a batch's forward and backward pass, at its weight in the step."""
        if self._feed is None or not self._window:
            raise ArgumentError("training_step must be called once for each batch, by train().")
        share, weight = self._window.popleft()
        self._feed.batches.begin(share.step)
        self.current_gradient_accumulation_steps = 1  # the weight has that in it
        compute_loss = hooks.mean_loss(self.compute_loss, share.items, weight)
        rows = share.step.rows
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooks.replaced(self, "compute_loss", compute_loss))
            if self._batch_norms:
                stack.enter_context(batch_norm.over_all_ranks(self._batch_norms, not rows))
            if not share.step.total:
                stack.enter_context(batch_norm.at_rest(model))
            if weights.reaches_no_gradient(weight, rows, bool(self._batch_norms)):
                stack.enter_context(weights.no_gradients([model]))
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not rows:
            _remove_rows(share.inputs)
        if not self._window:
            self._count_step(self._feed, share)
        return loss

    def _count_step(self, feed: Feed, last: Share) -> None:
        assert feed.epoch is not None
        feed.batches.trained(last.step)
        epoch, batches = self._trained
        if epoch != feed.epoch:
            batches = 0
        self._trained = (feed.epoch, batches + self._window_size)

    def log(self, logs: dict[str, float], *others: Any, **options: Any) -> None:
        """Log. In the summary of training, steps since the last log have only this rank's part."""
        if self.is_in_train and {"train_loss", "train_runtime"} <= logs.keys():
            losses = self._channel.gather("train", logs["train_loss"])
            logs["train_loss"] = sum(losses) / len(losses)
        super().log(logs, *others, **options)

    def evaluation_loop(self, dataloader: Any, *others: Any, **options: Any) -> Any:
        """Count each sample once. The loss is the mean over all items. Collective."""
        if not isinstance(dataloader, Feed):
            raise ArgumentError(_OWN_LOADER.format("get_eval_dataloader or get_test_dataloader"))
        evaluation = Evaluation(self._world, self, dataloader)
        with (
            hooks.replaced(self, "prediction_step", evaluation.prediction_step),
            hooks.replaced(self, "gather_function", evaluation.gather),
        ):
            output = super().evaluation_loop(dataloader, *others, **options)
        name = f"{options.get('metric_key_prefix', 'eval')}_loss"
        if name in output.metrics:
            output.metrics[name] = evaluation.mean_loss()
        if dataloader.owns_loader:
            dataloader.batches.loader.close()
        return output


def _remove_rows(inputs: dict[str, Any]) -> None:
    """Keep a filler from the counts of tokens and operations, which the loop takes next."""
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.ndim:
            inputs[name] = value[:0]
