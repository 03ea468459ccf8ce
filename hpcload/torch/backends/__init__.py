"""Where a model's gradients are summed: in host memory, on its device, or by FSDP.

`DistributedOptimizer` gets one backend from `choice.py` as it is made. Read `backend.py` first, for
the protocols. `host.py`, `device.py` and `fsdp.py` implement them, and the other files are parts of
the last two. Terms, mostly from `hpcload.gradients`:

window        the backward passes that are accumulated for one optimizer step
stage         one parameter's place in the flat gradient buffers (`torch.staging`)
array `k`     the gradient sum of the parameter with that number in the layout
bucket        a span of a flat buffer that one collective reduces
accumulator   adds weight * gradient into those buffers, locally
transport     turns the ranks' sums into their weighted mean
slice, owner  with `shard=True` (ZeRO), a range of a parameter, and the rank that updates it
replica       the whole parameters, which the owners' updates are gathered into
"""
