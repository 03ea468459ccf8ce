"""Check `TrainingArguments`, and give them the world's ranks.

`Trainer.__init__` calls `adopt` before the base class's constructor, and `check_devices` after it,
on every rank.
"""

from typing import Any

from hpcload.accelerate import joining
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError


def _refusals(args: Any) -> dict[str, tuple[bool, str]]:
    config = args.accelerator_config
    return {
        "auto_find_batch_size": (
            args.auto_find_batch_size,
            "it would change the global batch on one rank. Set the size yourself",
        ),
        "ignore_data_skip": (
            args.ignore_data_skip,
            "it would repeat samples, and a resume reads none that it passes over. Leave it out",
        ),
        "train_sampling_strategy": (
            args.train_sampling_strategy not in ("random", "sequential"),
            "its order depends on the rank count. Use 'random', 'sequential' or a Loader",
        ),
        "batch_eval_metrics": (
            args.batch_eval_metrics,
            "it would count fillers. Use preprocess_logits_for_metrics to save memory",
        ),
        "eval_use_gather_object": (
            args.eval_use_gather_object,
            "it would count fillers. Have the model return tensors",
        ),
        "split_batches": (config.split_batches, "pass global_batch_size instead"),
        "dispatch_batches": (bool(config.dispatch_batches), "each rank loads its own share"),
        "deepspeed": (bool(args.deepspeed), "it scales losses by itself. Use DDP or FSDP"),
        "parallelism_config": (
            args.parallelism_config is not None,
            "each rank is given other rows. Use DDP or FSDP",
        ),
    }


def _check(args: Any) -> None:
    for name, (is_set, reason) in _refusals(args).items():
        if is_set:
            raise ArgumentError(f"hpcload's Trainer does not take {name}: {reason}.")


def adopt(world: World, args: Any) -> None:
    """Check `args`, and change them in place to be those of this rank. Collective.

    They have looked for a launcher when they were made, and miss mpiexec unless `use_cpu` is set.
    """
    channel = channel_of(world)
    with channel.together("Trainer") as details:
        _check(args)
        details["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    if args.world_size == 1 and world.size > 1:
        args.use_cpu = args.use_cpu or joining.has_no_gpu()
        joining.start_group(world, args.use_cpu)
        del args._setup_devices  # noqa: SLF001 - a cached property, which now looks again
        _ = args.device
    with channel.together("Trainer"):
        joining.confirm(world)
    # Each batch's loss is its own mean, and is weighed afterwards.
    args.average_tokens_across_devices = False


def check_devices(args: Any, model: Any) -> None:
    """Refuse what would share a rank's batch out once more, or need it on several ranks."""
    if args.n_gpu > 1:
        raise ArgumentError(
            f"This one process sees {args.n_gpu} GPUs, over which DataParallel would average means "
            "of uneven parts. Launch a rank for each GPU, or set CUDA_VISIBLE_DEVICES to one."
        )
    if (getattr(model, "tp_size", None) or 1) > 1:
        raise ArgumentError(
            "hpcload's Trainer does not take a tensor parallel model: each rank is given other "
            "rows. Use DDP or FSDP."
        )
