"""Differentiable operations over all ranks' rows, with the gradient that one process would get.

These are BatchNorm over the global batch (`layers.py`, `batch_norm.py`) and `all_gather`
(`gather.py`). They are collective, and run within the program's forward and backward passes. Read
`coupling.py` first, which `DistributedOptimizer` calls, and then `requests.py` and `gradients.py`.
Terms:

request  a collective call that other ranks can join without having made it
answer   to join another rank's request with no rows, as a rank with an empty share does
moment   the step and batch that a rank is at. `Moments`, though, are a mean and a variance
link     the record, in the autograd graph, of one such operation
owner    a rank whose rows in an operation need a gradient
token    an empty output that keeps an operation's autograd node alive
cross    of gradients: to pass from one rank's loss to another rank's rows
"""
