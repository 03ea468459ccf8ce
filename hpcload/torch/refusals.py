"""All that a `DistributedOptimizer` refuses. Each gives the cause and the fix."""

import inspect
import sys
from typing import Any, NamedTuple

import torch

from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, MismatchError
from hpcload.gradients import review
from hpcload.gradients.options import Options
from hpcload.torch import compat
from hpcload.trees.arrays import is_sharded


class Refusal(NamedTuple):
    """Call it with the values that its text names, and raise what it returns."""

    text: str
    kind: type[HpcloadError] = ArgumentError

    def __call__(self, **values: Any) -> HpcloadError:
        return self.kind(self.text.format(**values))


# What cannot be wrapped

NO_MODULE = Refusal("model must be a torch.nn.Module, not {kind}.", ArgumentTypeError)
NO_OPTIMIZER = Refusal("optimizer must be PyTorch's, not {kind}.", ArgumentTypeError)
WRAPPED_TWICE = Refusal("The gradients would be exchanged twice. Pass the bare objects.")
FSDP_OPTIONS = Refusal(
    "FSDP exchanges the gradients and shards the state itself, so they would be exchanged twice. "
    'Pass no shard, reproducible or compression, and no algorithm but "auto" or "torch".'
)
LAZY_LAYERS = Refusal("Run the model once first, so that its lazy layers have a shape.")
LBFGS_ACCUMULATES = Refusal("LBFGS calls its closure again, so accumulate within that.")
ALREADY_SHARDED = Refusal(
    "This optimizer's state has been sharded, so it cannot step alone, or be wrapped again. "
    "Make another, and give it this one's state_dict()."
)

# What the sums on a device, and FSDP, cannot do

DEVICES = Refusal(
    'algorithm="torch" takes a model on the CPU or on one GPU a rank, not on {devices}.'
)
COMPLEX = Refusal('{name!r} is complex, so not algorithm="torch".')
CLEARED_IN_FLIGHT = Refusal(
    "Some ranks cleared gradients that were on their way, and others kept theirs. Pass last=False "
    "to a backward pass that zero_grad may drop, or overlap=False."
)
FSDP_MESH = Refusal(
    "{name!r} is not sharded as the others, or not by fully_shard alone over all {size} ranks. "
    "Apply fully_shard to the whole model, with one mesh."
)
FSDP_UNITS = Refusal(
    "In the {which} pass some ranks come to {one!r} while others leave it unused and come to "
    "{other!r}, so FSDP would mix their weights and gradients. Apply fully_shard only to modules "
    "that every rank's loss depends on, such as the one that holds all heads or experts."
)
FSDP_UNUSED = Refusal(
    "The ranks left different parameters unused, so FSDP has mixed their gradients. Use PyTorch "
    "2.13 or later, not {version}."
)

# What shard=True cannot do

SHARDED_KIND = Refusal("{name!r} is no plain tensor, so not shard=True.")
SHARDED_OFF_HOST = Refusal(
    '{name!r} is on {device}, where shard=True needs the gradients too. Pass algorithm="torch", '
    "and neither reproducible nor compression."
)
SHARDED_SUM = Refusal(
    "{kind}'s {key!r} differs between the ranks. It seems to be formed from all parameters, of "
    "which shard=True shows each rank some."
)
SHARDED_LBFGS = Refusal("LBFGS needs all parameters at once, so not shard=True.")
SHARDED_EVAL = Refusal(
    "{kind}.eval forms parameters from the state, of which shard=True gives a rank only some."
)
SHARDED_NORM = Refusal(
    "With shard=True, {kind}'s max_grad_norm would see only one rank's gradients. Switch it off, "
    "and pass max_norm to DistributedOptimizer."
)
SHARDED_CLOSURE = Refusal(
    "{kind} may call its closure between changes of the parameters, which shard=True and FSDP "
    "forbid. Call it before the step."
)
SHARDED_METHOD = Refusal(
    "With shard=True, {method} would see the state of only this rank's slices."
)
SHARED_MEMORY = Refusal(
    "{one!r} and {other!r} are two parameters in the same memory, which shard=True cannot keep so. "
    "Tie them as one: `b.weight = a.weight`."
)
ALSO_UNSHARDED = Refusal(
    "{name!r} is also stepped by an optimizer without shard=True.", HpcloadError
)
WRITTEN = Refusal(
    "{name!r} has been changed outside opt.step(). With shard=True a node's ranks share the "
    "parameters, so each rank's write is applied to all. Change them within "
    "`with opt.edit_parameters():`.",
    HpcloadError,
)
RETYPED_IN_EDIT = Refusal("{name!r} has become {now}, from {before}.")

# Calls out of place

CLOSED = Refusal("The optimizer has been closed.", HpcloadError)
COPIED = Refusal(
    "A DistributedOptimizer cannot be copied. Use its state_dict().", ArgumentTypeError
)
NO_LOSS = Refusal("loss must be a tensor, not {kind}.", ArgumentTypeError)
ADDED_IN_WINDOW = Refusal("Add or unfreeze parameters between updates, not within one.")
RETYPED = Refusal(
    "The {what} of {name!r} has changed, from {dtype} of shape {shape}. Change the model before "
    "making the DistributedOptimizer."
)
STEP_IN_EDIT = Refusal("opt.step() cannot be called within opt.edit_parameters().")
NESTED_EDIT = Refusal("One block of opt.edit_parameters() cannot be within another.")
SCALED_BACKWARD = Refusal(
    "A GradScaler cannot see the gradients of opt.backward. Call scaler.scale(loss).backward(), or "
    "use bfloat16, which needs no scaler."
)
UNKNOWN_SCALER = Refusal(
    "This GradScaler does not pass itself to the optimizer, so the ranks' scales would part ways. "
    "Use torch.amp.GradScaler of PyTorch 2.4 to 2.13, or bfloat16, which needs no scaler."
)
ACCUMULATED_CLOSURE = Refusal(
    "{kind} may call its closure for a second pass, which accumulate= cannot give it. Accumulate "
    "within the closure, or, if one pass is enough, call the closure before opt.step()."
)

# What would not give the result of one process

EDITED = Refusal(
    "The program clips or otherwise changes gradients before opt.step() has formed their mean, "
    "which does not do the same to the mean. Pass max_norm= to DistributedOptimizer instead, and "
    "read opt.norm. Make other changes, such as clipping by value, in a hook of "
    "opt.register_step_pre_hook, where the gradients are the means."
)
CLIPPED_IN_HOOK = Refusal(
    "A parameter's backward hook clips this rank's gradient, which does not do the same to the "
    "mean. Call clip_grad_value_ in a hook of opt.register_step_pre_hook instead, where the "
    "gradients are the means, or pass max_norm= to DistributedOptimizer."
)
TAKEN = Refusal(
    "The program clips or reads gradients between opt.backward and opt.step(), where `grad` does "
    "not hold them. Pass max_norm= to DistributedOptimizer instead, and read opt.norm. The means "
    "are in `grad` after the step, and in a hook of opt.register_step_pre_hook."
)
MIXED_LOADERS = Refusal(review.MIXED)
UNSURE_ROWS = Refusal(review.UNSURE)
PLAIN_MICRO_BATCHES = Refusal(
    "Plain loss.backward() was called for a micro-batch. Its weight depends on whether the loss "
    "was divided by this rank's rows, which cannot be seen. Call opt.backward(loss) with the "
    "micro-batch's own mean loss. With a GradScaler, use smaller batches and accumulate=."
)
ADDED_WITHOUT_ROWS = Refusal(
    "The program has added to gradients that it accumulates by hand, and a rank has no rows in the "
    "last batch, so that term would be weighted wrongly. Add it to the loss, or use accumulate=."
)
NEVER_ZEROED = Refusal(
    "loss.backward() would add to the last step's gradients, which a sharded step does not keep. "
    "Call opt.zero_grad() before it."
)
OF_NO_WEIGHT = (MIXED_LOADERS, UNSURE_ROWS, PLAIN_MICRO_BATCHES)
BYPASSED = Refusal(
    "{method} was called on gradients that have not been averaged. Only the DistributedOptimizer's "
    "step does that, so call that, with a closure for a second pass. To go on with the wrapped "
    "optimizer alone, call opt.close() first."
)
UNEVEN_CLOSURE = Refusal(
    "The line search needs the closure's loss, which covers batches that divide differently among "
    "the ranks, so no one weight fits it. Call opt.backward(loss) for each batch, and return the "
    "mean over this rank's rows. Or return the loss of all ranks, as from world.allreduce."
)
RATES_DIFFER = Refusal(
    "At update {count:,} the learning rate is {first} on rank 0, but {other} on {ranks}. Step the "
    "scheduler on every rank, with a value from metrics.reduce().",
    MismatchError,
)
REPLICAS_DIFFER = Refusal(
    "{when} the parameter {name!r} on {ranks} differs from rank 0's. The usual causes are a layer "
    "that changes its weights in the forward pass, as Embedding(max_norm=) does, and a change made "
    "on only some ranks or with random numbers. Make such changes alike on all ranks, after "
    "opt.step(), or within `with opt.edit_parameters():`. Keep what is meant to differ out of "
    "the model that is wrapped.",
    MismatchError,
)

# What BatchNorm and all_gather cannot do over the global batch

OUT_OF_REACH = Refusal(
    "The layer {name!r} has been compiled by TorchScript, or its forward is no method, so it "
    'cannot use the global batch. Wrap the plain model, or pass batch_norm="local".'
)
OWN_STATISTICS = Refusal(
    "{kind} does not call torch.nn.functional.batch_norm, so {what} cannot use the global batch. "
    'Put it in eval mode if it is frozen, or pass batch_norm="local".'
)
ONE_VALUE = Refusal(
    "In training, {what} needs more than one value a channel, but the global batch has only one. "
    "Give the loader drop_last=True."
)
STRAY_LAYER = Refusal(
    "A {layer} outside the wrapped model runs in train mode, so it normalises each rank's rows by "
    "themselves. Wrap all that runs in a step, as in nn.ModuleList([student, teacher]), or put it "
    'in eval mode. If that is what you want, pass batch_norm="local".'
)
LISTED_MICRO_BATCHES = Refusal(
    "The loop over loader.micro_batches(batch) has ended, so {what} cannot tell which micro-batch "
    "it is given. Compute each as it is yielded, not from a list."
)
_ORDER = "The ranks came to {what} in different orders, so some went on without the others' rows. "
LAYER_ORDER = Refusal(
    _ORDER + "Define the layers that only some ranks use in the order in which they run, or call "
    'them on every rank, with no rows if need be. Or pass batch_norm="local".',
    MismatchError,
)
GATHER_ORDER = Refusal(
    _ORDER + "Call it at the same place on every rank that has rows, and in the same batch.",
    MismatchError,
)
LOST_GRADIENT = Refusal(
    "Only {ranks} came to {what}, but other ranks have rows in it, whose gradient would be lost. "
    "Every such rank must call opt.backward, with weight=0 if it has no loss. With loss.backward() "
    "or autograd.grad, every rank's loss must use the result, if only as 0 * result.sum(). Run a "
    "forward pass that is only one rank's in eval mode, or under torch.no_grad().",
    MismatchError,
)
ROWS_WITHOUT_WEIGHT = Refusal(
    "A rank of weight 0 has rows in {what}, such as padding, whose gradient loss.backward() and "
    "FSDP would lose. Leave those rows out of the forward pass. Without FSDP, opt.backward works."
)
LATE_WEIGHT = Refusal(
    "opt.backward(None) got the weight {given:g}, but these gradients have passed through "
    "BatchNorm or all_gather with the weight {used:g}. Give the loss and its weight to "
    "opt.backward, and the same weight to every optimizer."
)

# What reproducible=True cannot hold with

REPRODUCIBLE_CLOSURE = Refusal(
    "reproducible=True cannot hold: {kind} may decide by the loss of its closure, which is rounded "
    "on each rank. If it does not, have the closure return None. Otherwise drop reproducible=True."
)
REPRODUCIBLE_BUFFER = Refusal(
    "reproducible=True cannot hold: the forward pass changes the buffer {name!r}, which thus "
    "depends on how many micro-batches a rank takes. Change it after opt.step() instead, or drop "
    "reproducible=True."
)
REPRODUCIBLE_STATISTICS = Refusal(
    'reproducible=True cannot hold: with batch_norm="local", or running statistics that are not '
    "the layer's own buffers, those of {what} depend on the rank count. Drop one of the two."
)
REPRODUCIBLE_WHOLE_BATCH = Refusal(
    "With reproducible=True {what} trains only within micro-batches, since a sum over the ranks' "
    "rows is rounded by the rank count. Give the loader a micro_batch_size, and run the model on "
    "each of loader.micro_batches(batch)."
)


def check_arguments(
    model: Any, optimizer: Any, options: Options, accumulate: int, shard: bool
) -> None:
    """Refuse what cannot be wrapped."""
    if not isinstance(model, torch.nn.Module):
        raise NO_MODULE(kind=type(model).__name__)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise NO_OPTIMIZER(kind=type(optimizer).__name__)
    fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    wrapped = isinstance(model, (torch.nn.parallel.DistributedDataParallel, fsdp1))
    if wrapped or isinstance(optimizer, compat.Scaled):
        raise WRAPPED_TWICE()
    needs_our_sums = options.reproducible or options.compression or shard
    needs_our_sums = needs_our_sums or options.algorithm not in ("auto", "torch")
    if needs_our_sums and any(map(is_sharded, model.parameters())):
        raise FSDP_OPTIONS()
    if hasattr(optimizer, "__sharded__"):
        raise ALREADY_SHARDED()
    if shard:
        _check_shardable(optimizer)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise LAZY_LAYERS()
    if accumulate > 1 and isinstance(optimizer, torch.optim.LBFGS):
        raise LBFGS_ACCUMULATES()


def _check_shardable(optimizer: torch.optim.Optimizer) -> None:
    """Refuse one whose update of a tensor is known to depend on the other tensors."""
    kind = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS):
        raise SHARDED_LBFGS()
    if hasattr(optimizer, "eval"):
        raise SHARDED_EVAL(kind=kind)
    if any(group.get("max_grad_norm") for group in optimizer.param_groups):
        raise SHARDED_NORM(kind=kind)


def check_batch_norms(
    model: torch.nn.Module, is_global: bool, reproducible: bool, ranks: int
) -> None:
    """Refuse a model whose BatchNorm layers cannot do as the options say."""
    for name, module in model.named_modules():
        if reproducible and not is_global and compat.tracks_statistics(module):
            raise REPRODUCIBLE_STATISTICS(what=f"the layer {name!r}")
        if is_global and (ranks > 1 or reproducible) and _is_out_of_reach(module):
            raise OUT_OF_REACH(name=name)


def _is_out_of_reach(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in module.original_name and getattr(module, "training", False)
    return compat.is_batch_norm(module) and not inspect.ismethod(module.forward)
