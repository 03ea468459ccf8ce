"""How far a loader has come, so that a resume goes on with the right batch.

A program does not say which batches it trains on. It may also peek, evaluate, or break off a loop.
So this package infers it from how requests for batches and training steps interleave. Its terms:

step         `opt.step()`, `grads.reduce()` or `run.step()`
pass         one `iter(loader)`. Variables call it `walk`, since `pass` is a keyword
place        an epoch, and an offset in it between two global batches
delivered    of a batch: handed to the program
consumed     of a batch: followed by a step. A checkpoint holds the place after the last of those
look         batches that are delivered and never consumed, as in an evaluation
second pass  a further pass within one epoch of `loader.epochs()`. It moves no position
turn         one iteration of `loader.epochs()`, or a whole loop over `loader.steps()`
round        the time between two steps that each follow some batch
feed         the loaders of one world, among which it chooses those that a step consumes
share        how many of a global batch's samples this rank has, which weights its gradient
rerun        the program after a restart, on its way back to where the checkpoint was taken
marks        what a checkpoint keeps of the loop and the pass that were under way
in hand      of a batch: the one that the loop is working on, which need not be the last delivered
clock        the feed's count of steps

Begin with `passes.py`, `position.py` and `feed.py`. A loader's iterator reports each request to its
`Position`, the optimizers and the Run report each step to the `Feed`, and the feed tells the
positions that the step has consumed. All that runs on the thread of the loop, and is local, though
a Run may take a collective checkpoint within a request.
"""
