"""The code that `hpcload.lightning`, `hpcload.transformers` and `hpcload.accelerate` share.

Those trainers keep their own loop and their own DDP or FSDP, and say which batches they have
trained on. Read `batches.py` first, which moves the loader's position, and then `steps.py`, which
reads the batches. Terms, here and in the adapters:

share   this rank's rows of a global batch. Shares may be uneven, or empty
filler  one real sample that a rank with an empty share is given, since it must still run the
        forward and backward pass. It has weight 0
`Step`  one global batch as this rank sees it, and not an optimizer step
window  the batches whose gradients are accumulated for one optimizer step
"""
